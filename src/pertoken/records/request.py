"""What the load generator saw."""

from typing import Literal

from msgspec import Struct

Failure = Literal["connect", "http", "server", "stalled", "truncated", "too-large", "protocol"]


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One line of requests.jsonl. It succeeded unless it has a `failure` or is `cancelled`."""

    index: int
    sent: float
    ended: float
    # When it was scheduled to be sent; None in a burst or a closed loop.
    planned: float | None = None
    # From `sent` to the first token chunk, the first visible text, and the last token chunk.
    ttft: float | None = None
    visible_ttft: float | None = None
    e2el: float | None = None
    gaps_us: list[int] = []
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    counted_locally: bool = False
    asked_input_tokens: int | None = None
    # Set only where the request had ignore_eos.
    asked_output_tokens: int | None = None
    # Set only where it had none: the most that the reply should have.
    max_tokens: int | None = None
    # A reply with several choices has the gaps of its longest, which had this many of the tokens.
    timed_tokens: int | None = None
    # How much of the prompt the workload repeats on purpose.
    shared_tokens: int = 0
    # Token chunks that came in the same read as the one before, and so share its time.
    merged_chunks: int = 0
    finish_reason: str | None = None
    status: int | None = None
    failure: Failure | None = None
    error: str | None = None
    # It was in flight when a steady run's load stopped. It has its chunks so far, and no counts.
    cancelled: bool = False
    replica: str | None = None
    session: int | None = None
    turn: int | None = None
    # The visible reply, where the job asked to keep it.
    text: str | None = None

    @property
    def tpot(self) -> float | None:
        """A reply that came in one chunk has none, however many tokens it held."""
        tokens = self.timed_tokens or self.output_tokens or 0
        if tokens < 2 or not self.gaps_us or self.e2el is None or self.ttft is None:
            return None
        decoding = sum(self.gaps_us) / 1e6 if self.timed_tokens else self.e2el - self.ttft
        return decoding / (tokens - 1)


class Window(Struct, frozen=True, kw_only=True):
    """The measured part of a steady run. Its requests are those sent from `start` until `end`."""

    start: float
    end: float
    # Why the load stopped before all those requests had ended, if it did: a probe clearly missed
    # this limit, like {"p99_ttft": 2}, or the backlog grew too quickly to wait for.
    missed: dict[str, float] = {}
    overloaded: bool = False


class ClientFacts(Struct, frozen=True, kw_only=True):
    """The load generator's own load, which shows whether it limited the result."""

    # From the end of the warm-up to the end of the last request.
    started: float
    ended: float
    # Only a steady run has one, and only if it got through its ramp.
    window: Window | None = None
    # From when until when the load generator did not run, as after Ctrl-Z. Only the longest.
    pauses: tuple[tuple[float, float], ...] = ()
    # The busiest worker's share of one core, and the share of the span it waited for a core.
    cpu_share: float | None = None
    starved_share: float | None = None
    # How long data waited in a socket before it was read, and how late requests were sent.
    p99_read_lag: float | None = None
    p99_send_lag: float | None = None
    kernel_timestamps: bool = False
    reconnects: int = 0
    skipped_rows: int = 0
    # The processes that sent the load, on all nodes together.
    workers: int = 1
