"""Arrival times, and the queue of requests that wait to be sent."""

import heapq
import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from pertoken.errors import InputError
from pertoken.load.job import Job
from pertoken.load.request import PreparedRequest, prepare
from pertoken.load.window import SteadyPlan, opening_output
from pertoken.spec.load import Load, Ramp
from pertoken.workloads.base import NO_TIMES
from pertoken.workloads.prompt import Prompt

# No socket is read while a prompt is built, so prompts slower than this are built before the start.
_SLOW_PROMPT = 0.001
_AHEAD_BYTES = 32 << 20
_AHEAD_SECONDS = 5.0
# Gaps are rescaled this many at a time, so that a long run's are not all drawn before it starts.
_BLOCK = 10_000
# This many requests show the workload's true mean lengths, from which a window's may differ.
_LENGTH_SAMPLE = 4000


class RequestQueue:
    """The requests to send, by due time. It keeps `ahead` of them encoded in advance.

    A conversation's later turns join the queue when the reply before them ends.
    """

    def __init__(
        self, job: Job, requests: Iterator[PreparedRequest], count: int | None, ahead: int
    ) -> None:
        self._job = job
        self._requests = requests
        self._left = count
        self._ahead = ahead
        self._built: deque[PreparedRequest] = deque()
        self._exhausted = False
        self._later_turns: list[tuple[float, int, PreparedRequest]] = []
        self._tie_breaker = itertools.count()
        self._indexes = itertools.count(*job.shard)

    def __len__(self) -> int:
        """How many requests are encoded and waiting, not counting later turns."""
        return len(self._built)

    def build_ahead(self, stop: threading.Event) -> None:
        while self.build_one() and not stop.is_set():
            pass
        size, quick, deadline = 0, 0, time.monotonic() + _AHEAD_SECONDS
        while quick < 8 and size < _AHEAD_BYTES and not stop.is_set():
            began = time.monotonic()
            if began > deadline or not self._build():
                break
            quick = quick + 1 if time.monotonic() - began < _SLOW_PROMPT else 0
            size += len(self._built[-1].body)

    def build_one(self) -> bool:
        """Encode one more request in advance. Return False if none was needed."""
        return len(self._built) < self._ahead and self._build()

    def peek(self) -> PreparedRequest | None:
        """The request that is due first. After None, only a new turn can add another."""
        if self._left == 0:
            return None
        first = self._built[0] if self._built or self._build() else None
        if self._later_turns and (first is None or self._later_turns[0][0] < first.due):
            return self._later_turns[0][2]
        return first

    def take(self, request: PreparedRequest) -> None:
        """Remove and number the request that `peek` returned."""
        if self._built and self._built[0] is request:
            self._built.popleft()
        else:
            heapq.heappop(self._later_turns)
        self.number(request)
        if self._left:
            self._left -= 1

    def number(self, request: PreparedRequest) -> None:
        request.index = next(self._indexes)
        if (prefix := self._job.target.request_id_prefix) is not None:
            request.id = f"{prefix}{request.index}"

    def add_turn(self, prompt: Prompt, reply_ended: float) -> None:
        request = prepare(self._job, prompt, reply_ended + prompt.pause)
        heapq.heappush(self._later_turns, (request.due, next(self._tie_breaker), request))

    def _build(self) -> bool:
        if self._exhausted or (self._left is not None and len(self._built) >= self._left):
            return False
        if request := next(self._requests, None):
            self._built.append(request)
        self._exhausted = request is None
        return not self._exhausted


def scheduled_requests(
    job: Job, prompts: Iterator[Prompt], total: int | None, lengths: Iterator[tuple[int, int]]
) -> Iterator[PreparedRequest]:
    """This shard's requests, each with the time at which it is due."""
    load, (shard, shards) = job.load, job.shard
    if load.arrivals == "trace":
        return (prepare(job, prompt, _trace_time(prompt) * load.time_scale) for prompt in prompts)
    times = arrival_times(load, total, job.workload.seed, job.steady, lengths)
    own_times = itertools.islice(times, shard, None, shards)
    return (prepare(job, prompt, due) for due, prompt in zip(own_times, prompts, strict=False))


def _trace_time(prompt: Prompt) -> float:
    if prompt.time is None:
        raise InputError(NO_TIMES)
    return prompt.time


def arrival_times(
    load: Load,
    count: int | None,
    seed: int,
    steady: SteadyPlan | None,
    lengths: Iterator[tuple[int, int]],
) -> Iterator[float]:
    """Seconds from the start, for all shards together. One seed gives each the same times.

    `lengths` has the input and output tokens of all shards' requests. Only a search reads it.
    """
    gap = _unit_gaps(load, random.Random(seed))
    if load.ramp and count:
        # As in vLLM, the rate rises with the request's number.
        rates = (_rate(load.ramp, number / max(count - 1, 1)) for number in range(count))
        return itertools.accumulate(gap() / rate for rate in rates)
    if load.ramp and load.duration:
        return _timed_ramp(load.ramp, gap, load.duration)
    if load.rate and steady:
        times = _fixed_rate(load.rate, gap, steady.blocks(load.rate), last_at_end=False)
        if not steady.users or load.arrivals == "constant":
            return times
        typical = _typical(load.rate, load.burstiness, steady, lengths, seed)
        return itertools.chain(typical, itertools.islice(times, len(typical), None))
    if load.rate:
        count = count or round(load.rate * (load.duration or 0))
        blocks = (min(_BLOCK, count - sent) for sent in range(0, count, _BLOCK))
        return _fixed_rate(load.rate, gap, blocks, last_at_end=True)
    return itertools.repeat(0.0)


def _typical(
    rate: float, burstiness: float, plan: SteadyPlan, lengths: Iterator[tuple[int, int]], seed: int
) -> list[float]:
    from pertoken.load.typical import typical_arrivals  # numpy would delay the start of `bench`.

    ramp, window = itertools.islice(plan.blocks(rate), 2)
    first = enumerate(itertools.islice(lengths, plan.users))
    opening = [(inputs, opening_output(outputs, n, plan.users)) for n, (inputs, outputs) in first]
    sample = list(itertools.islice(lengths, max(ramp + window, _LENGTH_SAMPLE)))
    long_run = round(rate * plan.typical_of_seconds)
    times = typical_arrivals(sample, opening, (ramp, window), long_run, burstiness, seed)
    return [time / rate for time in times]


def _unit_gaps(load: Load, rng: random.Random) -> Callable[[], float]:
    """A function that draws gaps between arrivals, with a mean of 1."""
    if load.arrivals == "constant":
        return lambda: 1.0
    if load.burstiness == 1:
        return lambda: rng.expovariate(1)
    # A tiny shape can give exactly 0 many times over, which could not be rescaled.
    return lambda: rng.gammavariate(load.burstiness, 1 / load.burstiness) or 1e-300


def _fixed_rate(
    rate: float, gap: Callable[[], float], blocks: Iterable[int], *, last_at_end: bool
) -> Iterator[float]:
    """A block of N requests takes N / rate, so that no seed changes the mean rate.

    As in vLLM, the last request of a whole run is due at the very end. In a steady run one more gap
    follows it, so that no request falls on the edge of the window.
    """
    sent = 0
    for size in blocks:
        times = list(itertools.accumulate(gap() for _ in range(size + (not last_at_end))))
        yield from ((sent + time / times[-1] * size) / rate for time in times[:size])
        sent += size


def _timed_ramp(ramp: Ramp, gap: Callable[[], float], duration: float) -> Iterator[float]:
    # The rate is held for a short step only, or one long gap at a slow start would skip the ramp.
    steps, remaining = 1000, gap()
    for step in range(steps):
        rate = _rate(ramp, (step + 0.5) / steps)
        expected = rate * duration / steps
        while remaining <= expected:
            yield step * duration / steps + remaining / rate
            remaining += gap()
        remaining -= expected


def _rate(ramp: Ramp, progress: float) -> float:
    if ramp.strategy == "linear":
        return ramp.start + (ramp.end - ramp.start) * progress
    return float(ramp.start * (ramp.end / ramp.start) ** progress)
