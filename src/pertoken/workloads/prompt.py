"""A prompt, and the state from which every kind of workload builds its prompts."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import Struct

from pertoken.errors import InputError
from pertoken.request_log.bodies import Message
from pertoken.spec.workload import Workload
from pertoken.workloads.cut_text import CutText
from pertoken.workloads.synthetic_text import Segment, SyntheticText
from pertoken.workloads.tokenizer import Tokenizer


class Prompt(Struct, frozen=True, kw_only=True):
    # Text or token ids for completions, and messages for chat and responses. For embeddings: text,
    # token ids, or a batch of texts. For rerank: the query, and then the documents.
    content: str | list[int] | list[Message] | list[str]
    # The count that the server should report, without a chat template. None if it is unknown.
    input_tokens: int | None
    output_tokens: int
    # The length of the prefix that it deliberately shares with earlier prompts.
    shared_tokens: int = 0
    # A recorded request's own keys, such as its tools and sampling settings.
    settings: dict[str, Any] | None = None
    # If false, `output_tokens` is only a limit, whatever the workload's `ignore_eos` says.
    forced: bool = True
    # In a trace: seconds since the first row.
    time: float | None = None
    # In a conversation: the user, the turn (from 0), and the wait since the last reply's end.
    session: int | None = None
    turn: int | None = None
    pause: float = 0.0
    # It builds the next turn from the text of this one's reply, and is None on a last turn.
    next_turn: Callable[[str], "Prompt"] | None = None


@dataclass
class PromptBuilder:
    """The settings and counters of one stream of prompts.

    Shard k of n goes through every row and builds prompts k, k + n and so on, so the number of
    shards changes no prompt. A warm-up is a separate, endless stream without times or later turns.
    """

    workload: Workload
    tokenizer: Tokenizer
    salt: int = 0
    shard: tuple[int, int] = (0, 1)
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    warmup: bool = False
    # The rows accepted so far, for all shards together.
    accepted: int = 0
    skipped_rows: int = 0
    # The number of finished passes over the workload's file.
    epoch: int = 0

    @property
    def run_key(self) -> str | None:
        """What sets this run's prompts apart, or None if all runs send the same ones."""
        return None if self.workload.reuse_prompts and not self.warmup else str(self.salt)

    @cached_property
    def synthetic(self) -> SyntheticText:
        path = getattr(self.workload, "text", None)
        return CutText(self.tokenizer, path) if path else SyntheticText(self.tokenizer)

    def segment(self, tokens: int, *key: object) -> Segment:
        """A segment whose tokens differ in every run, epoch and warm-up."""
        place = (self.workload.seed, self.warmup, self.epoch, *key)
        return Segment((self.run_key, *place), tokens, place)

    def accepts(self, tokens: int) -> bool:
        """Count a row of this many input plus output tokens. Return whether this shard sends it."""
        if self.max_model_len and tokens > self.max_model_len:
            self.skip()
            return False
        self.accepted += 1
        return (self.accepted - 1) % self.shard[1] == self.shard[0]

    def skip(self) -> None:
        """Count a row as too long. Only the first shard's first epoch counts it."""
        self.skipped_rows += self.shard[0] == 0 and self.epoch == 0

    def epochs(self, path: str, *, repeat: bool) -> Iterator[int]:
        """Count the passes over a file: one, or without end if `repeat` is set."""
        for self.epoch in itertools.count() if repeat or self.warmup else range(1):  # noqa: B020
            yield self.epoch
            if not self.accepted:
                limit = f" (the model takes {self.max_model_len:,})" if self.max_model_len else ""
                raise InputError(
                    f"{path}: no row can be sent: all have too many or too few tokens{limit}"
                )

    def synthetic_prompt(
        self, segments: list[Segment], output_tokens: int, shared: int, time: float | None = None
    ) -> Prompt:
        """A prompt whose length, as the server counts it, is the sum of the segments."""
        content: str | list[int] | list[Message]
        if self.workload.prompt_format == "token_ids":
            content = self.synthetic.ids(*segments)
            tokens = len(content)
        else:
            special = self.synthetic.special_tokens
            tokens = max(sum(segment.tokens for segment in segments), special + 1)
            content = self.synthetic.text(*_truncated(segments, tokens - special))
            if self.workload.sends_messages:
                content = [{"role": "user", "content": content}]
        return Prompt(
            content=content,
            input_tokens=tokens,
            output_tokens=output_tokens,
            shared_tokens=tokens if self.workload.reuse_prompts else shared,
            time=time,
        )


def _truncated(segments: list[Segment], tokens: int) -> Iterator[Segment]:
    for segment in segments:
        yield Segment(segment.key, min(segment.tokens, tokens), segment.place)
        tokens = max(0, tokens - segment.tokens)
