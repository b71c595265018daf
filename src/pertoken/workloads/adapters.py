"""Addresses each prompt to one of a workload's LoRA adapters."""

import itertools
import random
from collections.abc import Iterator

from msgspec.structs import replace

from pertoken.workloads.prompt import Prompt, PromptBuilder


def with_adapters(prompts: Iterator[Prompt], builder: PromptBuilder) -> Iterator[Prompt]:
    """The number of shards changes no prompt's adapter."""
    workload, (shard, shards) = builder.workload, builder.shard
    names, rng = workload.lora_modules, random.Random(f"adapters {workload.seed}")
    drawn = (rng.choice(names) for _ in itertools.count())
    chosen = itertools.cycle(names) if workload.lora_assignment == "round-robin" else drawn
    return map(_addressed, prompts, itertools.islice(chosen, shard, None, shards))


def _addressed(prompt: Prompt, adapter: str) -> Prompt:
    """A conversation keeps its adapter."""
    follow = prompt.next_turn
    return replace(
        prompt,
        settings=(prompt.settings or {}) | {"model": adapter},
        next_turn=follow and (lambda reply: _addressed(follow(reply), adapter)),
    )
