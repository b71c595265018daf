"""Measures the load generator's own load, to show whether it was the bottleneck."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pertoken.records.request import ClientFacts, Window

_MOST_PAUSES = 20


class ClientLoad:
    """The CPU use, read lag and send lag of the calling thread since this object was created."""

    def __init__(self) -> None:
        self.reconnects = 0
        self._reads = self._unstamped = 0
        self._read_lags, self._send_lags = Counter[int](), Counter[int]()
        self._pauses: list[tuple[float, float]] = []
        self._began, self._cpu = time.monotonic(), time.thread_time()
        self._starved = _seconds_starved()

    def note_reads(self, count: int, unstamped: int, lag: float) -> None:
        """Count one pass over the ready sockets. `lag` is the longest wait of any of its reads."""
        self._reads += count
        self._unstamped += unstamped
        self._read_lags[_bucket(lag)] += count

    def note_send(self, lag: float) -> None:
        self._send_lags[_bucket(lag)] += 1

    def note_pause(self, began: float, ended: float) -> None:
        self._pauses = _longest([*self._pauses, (max(began, self._began), ended)])

    def facts(self, origin: float, started: float, ended: float, skipped_rows: int) -> ClientFacts:
        span, starved = time.monotonic() - self._began, _seconds_starved()
        stamped = self._unstamped < self._reads / 2
        return ClientFacts(
            started=started,
            ended=ended,
            pauses=tuple((round(a - origin, 3), round(b - origin, 3)) for a, b in self._pauses),
            cpu_share=min(1.0, (time.thread_time() - self._cpu) / span),
            starved_share=(starved - self._starved) / span if starved and self._starved else None,
            p99_read_lag=_p99(self._read_lags) if stamped else None,
            p99_send_lag=_p99(self._send_lags),
            kernel_timestamps=stamped,
            reconnects=self.reconnects,
            skipped_rows=skipped_rows,
        )


def combine_facts(parts: Sequence[ClientFacts]) -> ClientFacts:
    """The worst of each figure over several workers or nodes. Their times must share an origin."""

    def worst(name: str) -> float | None:
        known = [value for part in parts if (value := getattr(part, name)) is not None]
        return max(known, default=None)

    return ClientFacts(
        started=min(part.started for part in parts),
        ended=max(part.ended for part in parts),
        window=_shared([part.window for part in parts if part.window]),
        pauses=tuple(_longest([pause for part in parts for pause in part.pauses])),
        cpu_share=worst("cpu_share"),
        starved_share=worst("starved_share"),
        p99_read_lag=worst("p99_read_lag"),
        p99_send_lag=worst("p99_send_lag"),
        kernel_timestamps=all(part.kernel_timestamps for part in parts),
        reconnects=sum(part.reconnects for part in parts),
        skipped_rows=sum(part.skipped_rows for part in parts),
        workers=sum(part.workers for part in parts),
    )


def _shared(windows: Sequence[Window]) -> Window | None:
    """The time in which every node was measuring."""
    if not windows:
        return None
    start, end = max(window.start for window in windows), min(window.end for window in windows)
    stopped = next((one for one in windows if one.missed or one.overloaded), windows[0])
    return replace(stopped, start=start, end=end) if start < end else stopped


def _longest(pauses: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return sorted(pauses, key=lambda pause: pause[0] - pause[1])[:_MOST_PAUSES]


def _seconds_starved() -> float | None:
    """How long this thread has waited for a CPU core. Only Linux reports that."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return None


def _bucket(seconds: float) -> int:
    """Microseconds, to six significant bits, so that any run has few distinct values."""
    microseconds = max(0, int(seconds * 1e6))
    dropped = max(0, microseconds.bit_length() - 6)
    return microseconds >> dropped << dropped


def _p99(lags: Counter[int]) -> float | None:
    above = lags.total() / 100
    for lag in sorted(lags, reverse=True):
        if (above := above - lags[lag]) < 0:
            return lag / 1e6
    return None
