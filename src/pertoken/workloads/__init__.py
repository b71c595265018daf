"""Builds the prompts of each kind of workload.

The seed decides lengths, rows and pauses. The salt changes only the start of each prompt, so that
a server's prefix cache cannot recognise it from an earlier run.
"""

from collections.abc import Iterator
from typing import Any

from pertoken.spec.load import FEWEST_REQUESTS, Load, closed_loop_requests
from pertoken.spec.workload import (
    Custom,
    Hf,
    Random,
    RandomMm,
    Sessions,
    ShareGpt,
    Sonnet,
    SpecBench,
    Trace,
    Workload,
)
from pertoken.workloads.adapters import with_adapters
from pertoken.workloads.base import WorkloadKind
from pertoken.workloads.batches import EmbeddingsKind, RerankKind
from pertoken.workloads.datasets import CustomKind, ShareGptKind
from pertoken.workloads.images import RandomMmKind
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.public_datasets import HfKind, SpecBenchKind
from pertoken.workloads.random_prompts import RandomKind
from pertoken.workloads.sessions import SessionsKind
from pertoken.workloads.sonnet import SonnetKind
from pertoken.workloads.traces import TraceKind

KINDS: dict[type, type[WorkloadKind[Any]]] = {
    Random: RandomKind,
    ShareGpt: ShareGptKind,
    Custom: CustomKind,
    Trace: TraceKind,
    Sessions: SessionsKind,
    RandomMm: RandomMmKind,
    Sonnet: SonnetKind,
    SpecBench: SpecBenchKind,
    Hf: HfKind,
}
_BATCH_KINDS: dict[str, type[WorkloadKind[Any]]] = {
    "embeddings": EmbeddingsKind,
    "rerank": RerankKind,
}
# These decide the number of requests when the load gives neither `requests` nor `duration`.
_BURST_REQUESTS = 100
_PACED_SECONDS = 60


def kind(workload: Workload) -> WorkloadKind[Workload]:
    if isinstance(workload, Random) and not workload.generates:
        return _BATCH_KINDS[workload.endpoint](workload)
    return KINDS[type(workload)](workload)


def prompts(builder: PromptBuilder) -> Iterator[Prompt]:
    """Check the builder's workload, and return its prompts, which are built on demand."""
    of_kind = kind(builder.workload)
    of_kind.check(builder.max_model_len, skip_long=True)
    built = of_kind.prompts(builder)
    return with_adapters(built, builder) if builder.workload.lora_modules else built


def request_count(workload: Workload, load: Load, kv_cache_tokens: int | None = None) -> int | None:
    """How many requests a trial sends, or None where a duration or a steady window decides."""
    if load.steady:
        return None
    if load.requests or load.duration is not None:
        return load.requests
    if size := kind(workload).size(kv_cache_tokens):
        return size
    if load.ramp:
        return max(FEWEST_REQUESTS, round((load.ramp.start + load.ramp.end) / 2 * _PACED_SECONDS))
    if load.rate:
        return max(FEWEST_REQUESTS, round(load.rate * _PACED_SECONDS))
    if load.concurrency:
        return closed_loop_requests(load.concurrency)
    return _BURST_REQUESTS
