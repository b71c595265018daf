"""Collects a streamed completion: its text, its tokens' arrival times, and how it ended."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise, repeat

from pertoken.load import chunks
from pertoken.load.chunks import Choice, Chunk, Usage
from pertoken.load.sse import Event
from pertoken.records.request import Failure

# No engine takes a step in less time.
_SHORTEST_STEP = 0.001
# A stream disproves a server's count if both its chunks and its text are this many times more.
_FAR_MORE = 1.5


class Completion:
    """`room` is how many bytes its tokens may take. All times are from time.monotonic()."""

    # Whether it may come as server-sent events, and whether plain chunks may take the fast path.
    streams = plain = True

    def __init__(self, room: int = 0) -> None:
        self.room = room
        # When each chunk with a token arrived.
        self.times = array("d")
        self.first_visible: float | None = None
        self.text = bytearray()
        self.hidden_text = bytearray()
        self.usage = Usage()
        self.finish_reason: str | None = None
        # When [DONE] came.
        self.done: float | None = None
        self.failure: Failure | None = None
        self.error: str | None = None
        self._reasoning_chunks = 0
        # The positions in `times` of the chunks that had no text.
        self._empty: list[int] = []
        self._empty_finish: float | None = None

    @property
    def first(self) -> float | None:
        return self.times[0] if self.times else None

    @property
    def last(self) -> float | None:
        return self.times[-1] if self.times else None

    @property
    def choices(self) -> int:
        return 1

    @property
    def timed(self) -> Sequence[float]:
        """The arrival times of one choice's chunks."""
        return self.times

    def gaps_us(self) -> list[int]:
        """The inter-token latencies in microseconds. Two chunks in one read have a gap of 0."""
        return [int((b - a) * 1e6 + 0.5) if b > a else 0 for a, b in pairwise(self.timed)]

    def uncounted_tokens(self, count: Callable[[str], int | None]) -> int:
        """The tokens that it streamed and the server's usage leaves out."""
        if not (counted := self.usage.output_tokens):
            return max(count((self.hidden_text + self.text).decode()) or 0, len(self.times))
        reasoning = self._reasoning_chunks
        # A parser may split a token in two, so a few chunks too many prove nothing.
        if reasoning and counted < len(self.times) - reasoning / 2:
            return max(count(self.hidden_text.decode()) or 0, reasoning)
        return self._beyond(counted, count)

    def _beyond(self, counted: int, count: Callable[[str], int | None]) -> int:
        """As when the reasoning is in the text. A gateway may split tokens into several chunks."""
        if len(self.times) <= _FAR_MORE * counted + 2:
            return 0
        text = (self.hidden_text + self.text).decode()
        streamed = min(len(self.times), count(text) or len(text.split()))
        return streamed - counted if streamed > _FAR_MORE * counted + 2 else 0

    def add(self, events: Iterable[Event]) -> None:
        for name, data, at in events:
            try:
                chunk: Chunk | None = self._decode(data)
            except chunks.DECODE_ERRORS:
                chunk = self._decode_irregular(name, data, at)
            if name == b"error" or (chunk and chunk.is_error()):
                self.fail("server", chunks.error_message(data))
            if self.failure:
                return
            if chunk is None:
                continue
            if chunk.usage:
                self.usage = chunk.usage
            if chunk.choices:
                self._add_choices(chunk.choices, at)

    def add_payloads(self, payloads: list[bytes], times: list[float]) -> None:
        """Like `add`, for the data of unnamed events. It has a fast path for plain text chunks."""
        done = 0
        while done < len(payloads) and self.first_visible is None and not self.failure:
            self.add([(b"", payloads[done], times[done])])
            done += 1
        if self.failure:
            return
        if self.plain:
            texts, usage = chunks.plain_texts(payloads[done:])
            self.text += "".join(texts).encode()
            self.usage = usage or self.usage
            self.times.fromlist(times[done : (done := done + len(texts))])
        self.add(zip(repeat(b""), payloads[done:], times[done:]))

    def fail(self, failure: Failure, error: str) -> None:
        """The first failure is the cause, so it is the one kept."""
        if self.failure is None:
            self.failure, self.error = failure, error

    def close(self) -> None:
        self._drop_surplus_empty_chunks()
        if self._empty_finish is not None and self._finish_held_token(self._empty_finish):
            self.times.append(self._empty_finish)
        if self.finish_reason is None:
            self.fail("truncated", "the reply ended before a finish reason")
        elif self.finish_reason in chunks.ABORTED:
            self.fail("server", f'the server gave the finish reason "{self.finish_reason}"')

    def _decode(self, data: bytes) -> Chunk:
        return chunks.decode(data)

    def _decode_irregular(self, name: bytes, data: bytes, at: float) -> Chunk | None:
        if data.strip() == b"[DONE]":
            self.done = at
            return None
        chunk = None
        with suppress(*chunks.DECODE_ERRORS):
            chunk = self._decode(chunks.repaired(data))
        if chunk is None and data.strip() and name in (b"", b"message"):
            what = "an event is not a completion" if self.streams else "the reply has no results"
            self.fail("protocol", f"{what}: {data.decode(errors='replace')}")
        return chunk

    def _add_choices(self, choices: list[Choice], at: float) -> None:
        self._add_text(choices[0], at)
        self.finish_reason = choices[0].finish_reason or self.finish_reason

    def _add_text(self, choice: Choice, at: float, *, visible: bool = True) -> None:
        text, hidden = choice.text, None
        if delta := choice.delta or choice.message:
            text, hidden = delta.content, delta.hidden_text()
            self._reasoning_chunks += bool(delta.reasoning or delta.reasoning_content)
            if delta.role and not text:
                text = None
        if text:
            (self.text if visible else self.hidden_text).extend(text.encode("utf-8", "replace"))
            if self.first_visible is None:
                self.first_visible = at
        if hidden:
            self.hidden_text += hidden.encode("utf-8", "replace")
        if text or hidden is not None:
            self.times.append(at)
        elif self.finish_reason:
            return  # An empty chunk after the end only carries the usage, or keeps the line open.
        elif choice.finish_reason:
            self._empty_finish = at if text is not None or not self.times else None
        elif text is not None:
            self._empty.append(len(self.times))
            self.times.append(at)  # A special token, or a part of a character.

    def _drop_surplus_empty_chunks(self) -> None:
        """If there are more chunks than tokens, the first empty ones were no tokens."""
        counted = self.usage.output_tokens
        surplus = set(self._empty[: max(0, len(self.times) - counted)]) if counted else None
        if surplus:
            self.times = array("d", (at for n, at in enumerate(self.times) if n not in surplus))

    def _finish_held_token(self, at: float) -> bool:
        """Whether an empty last chunk was a token. vLLM's is the EOS token; llama.cpp's is none."""
        if not self.times:
            return True
        unaccounted = (self.usage.completion_tokens or 0) - len(self.times)
        took_a_step = at - self.times[-1] >= _SHORTEST_STEP
        return unaccounted == 1 or (unaccounted > 1 and took_a_step)
