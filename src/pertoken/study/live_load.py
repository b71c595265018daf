"""A running load's recent throughput and latency, for the display.

They are read from the run's records as those arrive, so the load generator does no work for it.
"""

from collections import deque
from contextlib import suppress
from itertools import islice
from statistics import median

import msgspec

from pertoken import store
from pertoken.records.request import Request
from pertoken.store import RunFolder
from pertoken.units import number_text, time_text

# The figures cover at least this long, and this many lifetimes, since requests end in waves.
_SECONDS, _LIFETIMES = 10.0, 4
_MOST_IN_MEDIAN = 200


class _Ended(msgspec.Struct, gc=False):
    """Part of a Request. The gaps between its tokens are most of a line, and are not decoded."""

    sent: float
    ended: float
    ttft: float | None = None
    e2el: float | None = None
    output_tokens: int | None = None
    failure: str | None = None
    cancelled: bool = False


class LiveLoad:
    def __init__(self, folder: RunFolder, speed_up: float) -> None:
        self._file, self._speed_up = folder.path / store.LINE_FILES[Request], speed_up
        self._decode = msgspec.json.Decoder(_Ended).decode
        self._recent = deque[_Ended]()
        self._offset = self._tokens = self._failed = 0
        # The recent requests are those that ended after this time.
        self._since: float | None = None

    def figures(self) -> list[str]:
        self._read()
        parts = self._speeds() if self._recent else []
        return [*parts, f"{self._failed:,} failed"] if self._failed else parts

    def _speeds(self) -> list[str]:
        seconds = (self._recent[-1].ended - (self._since or 0)) * self._speed_up
        parts = [f"{number_text(self._tokens / seconds)} output tok/s"] if seconds > 0 else []
        last = list(islice(reversed(self._recent), _MOST_IN_MEDIAN))
        ttfts = [one.ttft for one in last if one.ttft]
        tpots = [
            (one.e2el - one.ttft) / (one.output_tokens - 1)
            for one in last
            if one.e2el and one.ttft and one.output_tokens and one.output_tokens > 1
        ]
        medians = {"TTFT": ttfts, "TPOT": tpots}.items()
        return parts + [
            f"{name} {time_text(median(each) * self._speed_up)}" for name, each in medians if each
        ]

    def _read(self) -> None:
        with suppress(OSError), self._file.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with suppress(msgspec.DecodeError):
                    self._add(self._decode(line))

    def _add(self, request: _Ended) -> None:
        self._failed += request.failure is not None
        if request.failure or request.cancelled:
            return
        self._since = request.sent if self._since is None else self._since
        self._recent.append(request)
        self._tokens += request.output_tokens or 0
        span = max(_SECONDS, _LIFETIMES * (request.ended - request.sent))
        while self._recent[0].ended < request.ended - span:
            old = self._recent.popleft()
            self._since, self._tokens = old.ended, self._tokens - (old.output_tokens or 0)
