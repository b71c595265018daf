"""Finds the load that a set-up is judged at: the given one, the knee, or the most within an SLO."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from decimal import ROUND_DOWN, Context
from typing import NamedTuple

from msgspec.structs import replace

from pertoken.planner.predict import Prediction, Setup
from pertoken.planner.simulation import Demand
from pertoken.results import slo
from pertoken.spec.report_settings import latency_limits

# The knee is the lowest concurrency that gives this share of the best throughput.
_KNEE = 0.95
# A search ends when the rate or the latency is within this factor of its limit, or after so many
# simulations.
_NARROW, _MOST_PROBES = 1.05, 10
_AIM = 1 / math.sqrt(_NARROW)
# The closed form's least latencies may be too high by this factor.
_SLACK = 1.1
# How far above the mean each percentile lies, in standard deviations.
_DEVIATIONS = {"p90": 1.28, "p95": 1.64, "p99": 2.33}


class _RateTried(NamedTuple):
    rate: float
    # How far the worst latency has risen from a lone request's, where 1 is its limit.
    ratio: float
    row: Prediction


def estimated(setup: Setup) -> tuple[Demand, bool]:
    """The load by the closed form alone, and whether that may keep the SLO."""
    query = setup.query
    if query.has_load:
        demand = query.demand(query.concurrency, query.rate)
        return demand, could_hold(setup, demand)
    if query.seeks_rate:
        levels = list(_levels(setup.closed_form.best_users, 8))
        passing = bisect_left(levels, True, key=lambda users: not _seems_fast_enough(setup, users))
        rate = setup.capacity(setup.replicas * levels[max(0, passing - 1)])
        return query.demand(None, _rounded(min(rate, setup.highest_rate()))), passing > 0
    return query.demand(_up_to_knee(setup)[-1]), True


def could_hold(setup: Setup, demand: Demand) -> bool:
    """False only where no simulation is needed to see that this load misses the SLO."""
    if setup.is_overloaded(demand):
        return False
    closed_form, users = setup.closed_form, 1
    if not demand.rate:
        users = min(demand.concurrency or 1, demand.count) // setup.replicas
    elif demand.steady:
        users = closed_form.users_at(demand.rate / setup.replicas) - 1
    return all(
        closed_form.least_latency(key.partition("_")[2], max(1, users)) <= _SLACK * limit
        for key, limit in latency_limits(setup.query.report_settings.slo).items()
    )


def at_rate(setup: Setup, rate: float) -> Prediction:
    return _for_rate(setup, rate).simulated(setup.query.demand(None, rate))


def simulated(setup: Setup, estimate: Demand) -> Prediction:
    query = setup.query
    if query.rate:
        return setup.with_preemption.simulated(estimate)
    if query.has_load or not (query.report_settings.slo or query.seeks_rate):
        return setup.simulated(estimate)
    alone = setup.simulated(Demand(query.input_tokens, query.output_tokens, 1, query.requests))
    if alone.meets_slo is False:
        return alone
    if estimate.rate:
        return _highest_rate(setup, estimate.rate, alone)
    levels = _up_to_knee(setup)
    too_slow = bisect_left(
        levels, True, key=lambda users: setup.simulated(query.demand(users)).meets_slo is False
    )
    return setup.simulated(query.demand(levels[max(1, too_slow) - 1]))


def _highest_rate(setup: Setup, rate: float, alone: Prediction) -> Prediction:
    """As in a measured search: the Poisson rate that keeps the SLO without a growing backlog."""
    limits, low, high = setup.query.report_settings.slo, None, None
    least = min(slo.judge(alone, limits).worst_ratio, 0.99)
    for tried in range(_MOST_PROBES):
        ceiling = _for_rate(setup, rate).highest_rate()
        row = at_rate(setup, rate := _rounded(min(rate, ceiling)))
        risen = (slo.judge(row, limits).worst_ratio - least) / (1 - least)
        probe = _RateTried(rate, max(risen, 1e-6), row)
        low, high = (low, probe) if row.meets_slo is False else (probe, high)
        if low and min(1 / low.ratio, (high.rate if high else ceiling) / low.rate) <= _NARROW:
            break
        rate = _next_rate(low, high, tried)
    return replace((low or probe).row, search="answer")


def _for_rate(setup: Setup, rate: float) -> Setup:
    """The set-up with preemption simulated, if the rate is high enough for that to matter.

    Preemption costs at most about the share by which a request's mean length is below its last.
    """
    inputs, outputs = setup.query.input_tokens, setup.query.output_tokens
    safe = setup.highest_rate() * (inputs + outputs / 2) / (inputs + outputs) / _NARROW
    return setup.with_preemption if rate > safe else setup


def _next_rate(low: _RateTried | None, high: _RateTried | None, tried: int) -> float:
    """Aim just under the limit, from the highest rate that held and the lowest that did not."""
    if low and high:
        share = math.log(_AIM / low.ratio) / math.log(high.ratio / low.ratio)
        return low.rate * math.pow(high.rate / low.rate, min(max(share, 0.25), 0.75))
    last = low or high
    assert last
    # Its rise is taken to be proportional to the rate. Each further step the same way is longer.
    step = math.pow(min(max(_AIM / last.ratio, 0.75), 1.3), 1.5**tried)
    return last.rate * max(step, 0.25)


def _rounded(rate: float) -> float:
    """Round down to three digits, so that the rate shown is one that was tried."""
    return float(Context(prec=3, rounding=ROUND_DOWN).create_decimal(repr(rate)))


def _seems_fast_enough(setup: Setup, users: float) -> bool:
    for key, limit in latency_limits(setup.query.report_settings.slo).items():
        statistic, _, name = key.partition("_")
        if setup.closed_form.latency(name, users, _DEVIATIONS.get(statistic, 0)) > limit:
            return False
    return True


def _up_to_knee(setup: Setup) -> list[int]:
    """The concurrencies to try, from one user to the knee."""
    query, replica = setup.query, setup.replica
    # Equal requests that start together are also longest together.
    longest = replica.sequence_bytes(query.input_tokens + query.output_tokens)
    held = int(replica.kv_bytes / longest) * replica.data_parallel
    each = _levels(max(1, min(held, setup.closed_form.best_users)), 4)
    levels = sorted({1} | {min(users * setup.replicas, query.requests or 10**9) for users in each})
    enough = _KNEE * setup.capacity(levels[-1])
    return levels[: bisect_left(levels, enough, key=setup.capacity) + 1]


def _levels(most: int, per_doubling: int) -> Iterator[int]:
    steps = range(int(per_doubling * math.log2(most)) + 1)
    yield from sorted({round(2 ** (step / per_doubling)) for step in steps} | {most})
