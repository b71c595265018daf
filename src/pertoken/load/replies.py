"""Replies that are not one stream of completion chunks. Each is translated into such chunks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from pertoken.load import chunks
from pertoken.load.bodies import Body
from pertoken.load.chunks import Choice, Chunk, Delta, PromptDetails, Tokens, Usage
from pertoken.load.completion import Completion
from pertoken.spec.workload import Endpoint

# Twenty log probabilities take about 3 KiB, and 8,192 dimensions as decimals about 180 KiB.
_BYTES_PER_TOKEN, _BYTES_PER_EMBEDDING = 8 << 10, 256 << 10


def reader_for(endpoint: Endpoint, body: Body, max_tokens: int) -> Completion:
    """What collects the reply to this request."""
    if endpoint == "embeddings":
        texts = body["input"]
        batched = isinstance(texts, list) and not isinstance(next(iter(texts), 0), int)
        count = len(texts) if batched else 1
        return _Pooled(count * _BYTES_PER_EMBEDDING, fewest=count)
    if endpoint == "rerank":
        return _Pooled(0, fewest=1)  # The request may ask for only the best documents.
    room = max_tokens * _BYTES_PER_TOKEN
    if endpoint == "responses":
        return _Response(room)
    if isinstance(choices := body.get("n"), int) and choices > 1:
        return _SeveralChoices(room * choices, choices)
    return Completion(room)


class _SeveralChoices(Completion):
    """The reply to `n` above 1. Its gaps are those of its longest choice."""

    plain = False

    def __init__(self, room: int, asked: int) -> None:
        super().__init__(room)
        self._asked = asked
        self._times = defaultdict[int, list[float]](list)
        self._finish_reasons: dict[int, str] = {}

    @property
    def choices(self) -> int:
        return len(self._times)

    @property
    def timed(self) -> Sequence[float]:
        return max(self._times.values(), key=len, default=())

    def close(self) -> None:
        if self._finish_reasons.keys() == self._times.keys():  # A server may ignore `n`.
            self._finish()
        super().close()

    def _beyond(self, counted: int, count: Callable[[str], int | None]) -> int:
        """llama.cpp sends the usage of each choice apart, so the last one counts only its own."""
        if (last := self._times.get(next(reversed(self._finish_reasons), 0))) and self.choices > 1:
            others = len(self.times) - len(last)
            if len(last) - 1 <= counted < len(last) + others / 2:
                return others
        return super()._beyond(counted, count)

    def _add_choices(self, choices: list[Choice], at: float) -> None:
        for choice in choices:
            if (index := choice.index or 0) in self._finish_reasons:
                continue
            times, before = self._times[index], len(self.times)
            self._add_text(choice, at, visible=index == 0)
            times += self.times[before:]
            if choice.finish_reason:
                self._finish_reasons[index] = choice.finish_reason
        if len(self._finish_reasons) >= self._asked:
            self._finish()

    def _finish(self) -> None:
        reasons = self._finish_reasons.values()
        self.finish_reason = max(reasons, key=lambda one: one in chunks.ABORTED, default=None)


class _ResponseUsage(Struct, gc=False):
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_tokens_details: PromptDetails | None = None


class _ResponseEvent(Struct, gc=False):
    """An event of the Responses API, or the response that such an event holds."""

    type: str = ""
    delta: Any = None
    response: "_ResponseEvent | None" = None
    status: str | None = None
    usage: _ResponseUsage | None = None
    error: Any = None


class _Response(Completion):
    plain = False
    _decode_event = msgspec.json.Decoder(_ResponseEvent).decode

    def _decode(self, data: bytes) -> Chunk:
        event = self._decode_event(data)
        if event.type.endswith(".delta") and isinstance(text := event.delta, str):
            shown = event.type in ("response.output_text.delta", "response.refusal.delta")
            return Chunk([Choice(delta=Delta(content=text) if shown else Delta(reasoning=text))])
        # A server that does not stream sends the response alone.
        response = event.response or event
        if response.error or event.type == "error":
            return Chunk(error=True)
        if event.type and not event.response:
            return Chunk()
        reason = {"completed": "stop", "incomplete": "length"}.get(response.status or "")
        if response.status in ("failed", "cancelled"):
            reason = "abort"
        counts = response.usage or _ResponseUsage()
        usage = Usage(counts.input_tokens, counts.output_tokens, counts.input_tokens_details)
        return Chunk([Choice(finish_reason=reason)], usage) if reason else Chunk()


class _PooledBody(Struct, gc=False):
    # The vectors and scores are counted, and not decoded.
    data: list[Raw] | None = None
    results: list[Raw] | None = None
    usage: Usage | None = None
    error: Any = None


class _Pooled(Completion):
    """Embeddings or rerank scores: one JSON document, which counts as one chunk."""

    streams = False
    _decode_body = msgspec.json.Decoder(_PooledBody | list[Raw]).decode

    def __init__(self, room: int, fewest: int) -> None:
        super().__init__(room)
        self._fewest = fewest

    def _decode(self, data: bytes) -> Chunk:
        body = self._decode_body(data)
        body = _PooledBody(results=body) if isinstance(body, list) else body
        if body.error:
            return Chunk(error=True)
        if (count := len(body.data or body.results or ())) < self._fewest:
            self.fail("protocol", f"the reply holds {count:,} results, not {self._fewest:,}")
        counts = body.usage or Usage()
        usage = Usage(prompt_tokens=counts.prompt_tokens or counts.total_tokens)
        return Chunk([Choice(finish_reason="stop")], usage)
