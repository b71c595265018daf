"""Decides when a steady run has ramped up, which window is measured, and when the load can stop.

It has no clock and no socket: it is told of each finished request, and of those in flight.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from pertoken.records.request import Request, Window
from pertoken.spec.load import Load
from pertoken.spec.report_settings import allowed_share

# A generation is the requests in flight at one moment. It is over when this share has ended.
_GENERATION_SHARE = 0.95
_MOST_GENERATIONS = 4
# At a rate whose usual users were started first, the ramp is this many arrivals for each of them.
_RAMP_ARRIVALS = 1.5
_LARGEST_BLOCK = 8192
# A probe has clearly failed when this many requests are over a limit by this factor, and they are
# this much more of all requests than the limit allows.
_FEWEST_MISSES, _CLEAR_FACTOR, _CLEAR_EXCESS = 10, 1.1, 0.25
# A rate is abandoned when this many requests are in flight, they are this share of all that were
# sent, and one has waited for a first token for this many times `min_seconds`.
_BACKLOG, _BACKLOG_SHARE, _BACKLOG_WAIT = 64, 0.25, 6


class SteadyPlan(Struct, frozen=True, kw_only=True):
    """How long a window must be, unless the load gives `requests` or `duration`."""

    # In mean request lifetimes.
    lifetimes: float
    min_seconds: float
    # It is extended to hold this many requests, but for that reason not beyond `max_seconds`.
    samples: int
    max_seconds: float
    # For a rate: the requests that are usually in flight, if known. They are started first.
    users: int = 0
    # Its arrivals are then chosen to be typical of a run of this length.
    typical_of_seconds: float = 600.0
    # The run stops early once it clearly misses one of these latency limits, in seconds.
    limits: dict[str, float] = {}

    def opening_users(self, load: Load) -> int:
        """How many requests are started, a few at a time, before the load proper."""
        return self.users if load.rate else load.concurrency or 0

    def blocks(self, rate: float) -> Iterator[int]:
        """The sizes of successive blocks of arrivals. Each block has exactly the mean rate.

        A window is a whole number of blocks, so chance changes its bursts but not its throughput.
        """
        if self.users:
            ramp = math.ceil(max(_RAMP_ARRIVALS * self.users, rate * self.min_seconds / 5))
            samples = min(self.samples, rate * self.max_seconds)
            window = math.ceil(max(self.lifetimes * self.users, rate * self.min_seconds, samples))
            return itertools.chain([ramp], itertools.repeat(window))
        doubling = (2**power for power in range(_LARGEST_BLOCK.bit_length()))
        return itertools.chain([1], doubling, itertools.repeat(_LARGEST_BLOCK))


def opening_output(tokens: int, user: int, users: int) -> int:
    """The length of a user's first reply.

    First replies are shortened by different amounts, so that they end evenly over one lifetime.
    Otherwise requests of equal length would come in waves for as long as the run lasts.
    """
    return math.ceil(tokens * (user + 1) / users)


class InFlight(NamedTuple):
    number: int
    sent: float
    ttft: float | None


class Snapshot(Struct, frozen=True):
    """The requests that have no record yet, at one moment. Times are those of the records."""

    time: float
    requests: list[InFlight]
    # When the last of the opening users got its first token. A rate's arrivals begin then.
    opened: float | None


def merged(snapshots: Sequence[Snapshot]) -> Snapshot:
    """One snapshot of several workers."""
    opened = [each.opened for each in snapshots if each.opened is not None]
    return Snapshot(
        time=min(each.time for each in snapshots),
        requests=[request for each in snapshots for request in each.requests],
        opened=max(opened) if len(opened) == len(snapshots) else None,
    )


class WindowTracker:
    """`nodes` is how many machines share the load. Each has a tracker, and sees its own part."""

    def __init__(self, load: Load, plan: SteadyPlan, nodes: int = 1) -> None:
        self._load, self._plan, self._nodes = load, plan, nodes
        self._now = 0.0
        self._opened: float | None = None
        self._start: float | None = None
        self._end: float | None = None
        self._finished = 0
        self._generation: set[int] | None = None
        self._generations = self._population = 0
        # When each request was sent, by number, from the window's start.
        self._sent: dict[int, float] = {}
        self._misses = _Misses(plan.limits)
        self._missed: str | None = None
        self._overloaded = False

    @property
    def phase(self) -> str:
        if self._start is None or self._now < self._start:
            return "ramping up"
        return "measuring" if self._end is None or self._now < self._end else "finishing"

    @property
    def window(self) -> Window | None:
        """If the load was stopped in its ramp, the later half of the ramp stands in."""
        start, end = self._start, min(self._end or self._now, self._now)
        if (start is None or start >= end) and (self._missed or self._overloaded):
            start = ((self._opened or 0) + end) / 2
        if start is None or start >= end:
            return None
        missed = {self._missed: self._plan.limits[self._missed]} if self._missed else {}
        return Window(start=start, end=end, missed=missed, overloaded=self._overloaded)

    def add(self, request: Request) -> None:
        self._finished += 1
        self._note_sent(request.index, request.sent)
        if self._opened is not None and request.sent >= self._opened and not request.cancelled:
            self._misses.add(request, self._in_window(request.sent))

    def update(self, snapshot: Snapshot) -> bool:
        """Returns whether the load can stop."""
        self._now, self._opened = snapshot.time, snapshot.opened
        if snapshot.opened is None:
            return False
        if self._start is None and self._has_ramped_up(snapshot, snapshot.opened):
            self._start = self._next_boundary(snapshot.opened if self._plan.users else self._now)
        for request in snapshot.requests:
            self._note_sent(request.number, request.sent)
        if self._start is not None and self._end is None:
            self._end = self._window_end(self._start)
        end = math.inf if self._end is None else self._end
        if self._now >= end and all(request.sent >= end for request in snapshot.requests):
            return True
        self._missed = self._clearly_missed(snapshot, snapshot.opened)
        self._overloaded = self._is_swamped(snapshot)
        return bool(self._missed or self._overloaded)

    def _has_ramped_up(self, snapshot: Snapshot, opened: float) -> bool:
        """The ramp lasts until a generation of requests leaves no more in flight than it found."""
        numbers = {request.number for request in snapshot.requests}
        if self._plan.users:
            return True  # Its first block of arrivals is the ramp.
        if self._generation is not None:
            if len(self._generation & numbers) > (1 - _GENERATION_SHARE) * len(self._generation):
                return False
            self._generations += bool(self._generation)
            level = len(numbers) <= self._population + math.sqrt(self._population) + 1
            if (level or self._generations >= _MOST_GENERATIONS) and self._finished:
                self._population = len(numbers)
                if snapshot.time - opened >= self._plan.min_seconds / 5:
                    return True
        self._generation, self._population = numbers, len(numbers)
        return False

    def _window_end(self, start: float) -> float | None:
        load, plan, seconds = self._load, self._plan, self._now - start
        ends = [start + load.duration] if load.duration else []
        if load.requests and len(self._sent) > (own := math.ceil(load.requests / self._nodes)):
            # A worker's latest sends may not be known yet, so only those before now are certain.
            ends += [
                time for time in sorted(self._sent.values())[own : own + 1] if time < self._now
            ]
        if load.duration or load.requests:
            return min(ends) if ends and min(ends) <= self._now else None
        fewest = plan.lifetimes * max(1, self._population) * self._nodes
        if load.rate and plan.users:
            return self._next_boundary(start)
        if load.rate:
            end = self._next_boundary(start + max(fewest / load.rate, plan.min_seconds))
            while (end - start) * load.rate < plan.samples:
                if (later := self._next_boundary(end)) - start > plan.max_seconds:
                    break
                end = later
            return end
        sent = len(self._sent) * self._nodes
        sampled = sent >= plan.samples or seconds >= plan.max_seconds
        return self._now if sampled and sent >= fewest and seconds >= plan.min_seconds else None

    def _next_boundary(self, time: float) -> float:
        """The end of the first block of arrivals after this time. A closed loop has no blocks."""
        if not (rate := self._load.rate):
            return time
        counts = itertools.accumulate(self._plan.blocks(rate))
        ends = ((self._opened or 0) + count / rate for count in counts)
        return next(end for end in ends if end > time)

    def _note_sent(self, number: int, sent: float) -> None:
        if self._in_window(sent):
            self._sent[number] = sent

    def _in_window(self, sent: float) -> bool:
        return self._start is not None and self._start <= sent < (self._end or math.inf)

    def _clearly_missed(self, snapshot: Snapshot, opened: float) -> str | None:
        if not self._plan.limits:
            return None
        waits = [
            (snapshot.time - sent if ttft is None else ttft, self._in_window(sent))
            for _, sent, ttft in snapshot.requests
            if sent >= opened
        ]
        size = None
        if self._start is not None and self._end is not None:
            arrivals = (self._load.rate or 0) * (self._end - self._start) / self._nodes
            size = max(arrivals, len(self._sent))
        return self._misses.clearly_missed(waits, size)

    def _is_swamped(self, snapshot: Snapshot) -> bool:
        """Whether requests pile up so quickly that the window would take very long to end."""
        backlog = len(snapshot.requests)
        if not self._load.rate or backlog < max(
            _BACKLOG, _BACKLOG_SHARE * (backlog + self._finished)
        ):
            return False
        waiting = (sent for _, sent, ttft in snapshot.requests if ttft is None)
        longest = snapshot.time - min(waiting, default=snapshot.time)
        return longest > _BACKLOG_WAIT * self._plan.min_seconds


class _Misses:
    """Counts the requests that are over each limit on TTFT, TPOT or E2EL."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        self._limits = limits
        self._seen = 0
        self._far_over, self._over_in_window = Counter[str](), Counter[str]()

    def add(self, request: Request, in_window: bool) -> None:
        self._seen += 1
        for name, limit in self._limits.items():
            seconds = math.inf if request.failure else _latency(request, name.partition("_")[2])
            self._far_over[name] += seconds > _CLEAR_FACTOR * limit
            self._over_in_window[name] += in_window and seconds > limit

    def clearly_missed(self, waits: Sequence[tuple[float, bool]], size: float | None) -> str | None:
        """`waits` has each unfinished request's TTFT so far, and whether it is in the window."""
        for name, limit in self._limits.items():
            own = waits if name.partition("_")[2] == "ttft" else ()
            far_over = self._far_over[name] + sum(wait > _CLEAR_FACTOR * limit for wait, _ in own)
            over = self._over_in_window[name] + sum(wait > limit for wait, counts in own if counts)
            share = allowed_share(name)
            # Once the window's size is known, enough misses decide a percentile for certain.
            if size and not name.startswith("mean") and over > share * size + 1:
                return name
            if far_over >= max(_FEWEST_MISSES, (share + _CLEAR_EXCESS) * (self._seen + len(own))):
                return name
        return None


def _latency(request: Request, name: str) -> float:
    """0 for a latency that the request does not have, or that is not judged request by request."""
    return {"ttft": request.ttft, "tpot": request.tpot, "e2el": request.e2el}.get(name) or 0
