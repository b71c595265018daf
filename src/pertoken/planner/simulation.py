"""Runs a load against the scheduler in virtual time."""

import math
import random
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from pertoken.planner.closed_form import ClosedForm
from pertoken.planner.scheduler import Generation, Scheduler
from pertoken.planner.step import StepModel, Work
from pertoken.results.request_table import Floats
from pertoken.spec.load import closed_loop_requests

# A steady window holds this many requests, and at least this many lifetimes.
_WINDOW_REQUESTS, _WINDOW_LIFETIMES = 400, 2
# Every candidate meets the same arrivals, so luck favours none. Of 50 draws, this one's bursts give
# the rates nearest to those that hold for ten minutes. benchmarks/planner.py checks that.
_SEED = 38
# A whole run is followed for this many requests, or this many for each user, and then extrapolated.
# Its opening burst is then too small a part to move a P99.
LONGEST_RUN, _MOST_WAVES = 10_000, 200


class Demand(Struct, frozen=True):
    """Requests of equal lengths, spread over all replicas: a closed loop, or Poisson arrivals."""

    input_tokens: float = 1024
    output_tokens: float = 128
    concurrency: int | None = None
    requests: int | None = None
    rate: float | None = None
    # Only a window after the ramp is measured, and not a whole run of `requests`.
    steady: bool = False

    @property
    def count(self) -> int:
        return self.requests or closed_loop_requests(self.concurrency or 1)


class Simulation(NamedTuple):
    """What one replica did. The times are those of the measured requests."""

    sent: Floats
    queued: Floats
    first_token: Floats
    ended: Floats
    # The whole run, or the window in which those requests were sent.
    span: tuple[float, float]
    # Each batch, when it began, the seconds of one of its steps, and how many steps it ran for.
    work: list[Work]
    began: Floats
    seconds: Floats
    repeats: Floats

    @property
    def duration(self) -> float:
        return self.span[1] - self.span[0]

    @property
    def decodes(self) -> Floats:
        return np.array([work.decodes for work in self.work])

    @property
    def measured_repeats(self) -> Floats:
        return self.repeats * ((self.began >= self.span[0]) & (self.began <= self.span[1]))


def simulate(model: StepModel, replicas: int, demand: Demand) -> Simulation:
    """Follow the busiest replica, with its part of the load."""
    if demand.steady:
        return _steady_window(model, replicas, demand)
    return _whole_run(model, replicas, demand)


def effort(model: StepModel, replicas: int, demand: Demand) -> float:
    """About how many requests and steps `simulate` would go through."""
    users = _users(model, replicas, demand)
    if demand.steady:
        count = _window_requests(users) + 3 * users
    else:
        count = _followed(demand.count / replicas, users)
    return count * (2 + demand.input_tokens / model.largest_chunk)


def _users(model: StepModel, replicas: int, demand: Demand) -> int:
    """The requests in flight on the busiest replica."""
    if not demand.rate:
        return math.ceil((demand.concurrency or 1) / replicas)
    closed_form = ClosedForm(model, demand.input_tokens, demand.output_tokens)
    return closed_form.users_at(demand.rate / replicas)


def _followed(requests: float, users: int) -> int:
    return min(math.ceil(requests), max(LONGEST_RUN, _MOST_WAVES * users))


def _window_requests(users: int) -> int:
    return max(_WINDOW_REQUESTS, _WINDOW_LIFETIMES * users)


def _whole_run(model: StepModel, replicas: int, demand: Demand) -> Simulation:
    """One replica's part of a run that starts empty and ends when its last request does."""
    users = min(demand.concurrency or demand.count, demand.count)
    own_users = math.ceil(users / replicas)
    own_requests = math.ceil(demand.count * own_users / users)
    count = _followed(own_requests, _users(model, replicas, demand))
    due = _arrivals(count, replicas, demand.rate)
    run = _run(model, _requests(demand, count), due, own_users, slice(count))
    return run._replace(span=(0, run.duration * own_requests / count))


def _steady_window(model: StepModel, replicas: int, demand: Demand) -> Simulation:
    """One replica in steady state. It starts with its usual users, spread over their replies."""
    users = _users(model, replicas, demand)
    tokens, replies = round(demand.input_tokens), round(demand.output_tokens)
    ages = (replies * user // users for user in range(users))
    opening = [Generation(tokens + age, replies - age, (), tokens + age - 1) for age in ages]
    # After those users, as many again are the ramp, and as many keep the load on at the end.
    window = _window_requests(users)
    count = window + 2 * users
    due = [0.0] * users + _arrivals(count, replicas, demand.rate)
    cap = math.ceil(demand.concurrency / replicas) if demand.concurrency else len(due)
    measured = slice(2 * users, 2 * users + window)
    run = _run(model, opening + _requests(demand, count), due, cap, measured)
    return run._replace(span=(run.sent[0], run.sent[-1]))


def _requests(demand: Demand, count: int) -> list[Generation]:
    lengths = max(1, round(demand.input_tokens)), max(1, round(demand.output_tokens))
    return [Generation(*lengths) for _ in range(count)]


def _arrivals(count: int, replicas: int, rate: float | None) -> list[float]:
    """The balancer gives a replica about every n-th request, so its gaps vary less than Poisson's.

    As in a measured run, the arrivals have exactly the mean rate.
    """
    if not rate:
        return [0.0] * count
    times = _unit_arrivals(replicas, 1 << count.bit_length())[:count]
    scale = count * replicas / rate / times[-1]
    return [time * scale for time in times]


@cache
def _unit_arrivals(replicas: int, count: int) -> list[float]:
    draw = random.Random(_SEED).gammavariate
    return list(accumulate(draw(replicas, 1) for _ in range(count)))


def _run(
    model: StepModel, requests: list[Generation], due: Sequence[float], cap: int, measured: slice
) -> Simulation:
    """Send each request when it is due, or as soon after that as fewer than `cap` are in flight."""
    scheduler, now, unsent = Scheduler(model), 0.0, zip(requests, due, strict=True)
    for _, (request, time) in zip(range(cap), unsent, strict=False):
        scheduler.submit(request, time)
    ended: dict[Generation, float] = {}
    steps = []
    while len(ended) < len(requests):
        if not (scheduler.running or scheduler.waiting):
            now = max(now, scheduler.incoming[0].queued)
        work, _, seconds, repeats = batch = scheduler.next_batch(now)
        steps.append((work, now, seconds, repeats))
        now += seconds * repeats
        for request in scheduler.finish(batch, repeats, now):
            ended[request] = now
            if following := next(unsent, None):
                scheduler.submit(following[0], max(now, following[1]))
    sent, queued, made, last = np.array(
        [(one.sent, one.queued, one.first_token, ended[one]) for one in requests]
    ).T
    # The API server sends a token only when it has read the requests that came before it.
    first = np.minimum(np.maximum(made, queued[np.searchsorted(sent, made) - 1]), last)
    works, *columns = zip(*steps, strict=True)
    began, lengths, counts = map(np.array, columns)
    times = sent[measured], queued[measured], first[measured], last[measured]
    return Simulation(*times, (0, now), list(works), began, lengths, counts)
