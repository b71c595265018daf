"""Finds the highest rate of Poisson arrivals that keeps the SLO without a growing backlog.

A short run at a rate hides overload, because the batch absorbs the excess for many lifetimes. A
closed loop cannot overload, and is steady after one. So closed-loop probes find how many users the
SLO allows, a queueing model turns that into a rate, and Poisson probes confirm or correct the rate.

Each probe is a function of the earlier ones, so a resumed search retraces its stored steps.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pertoken.results.request_table import Floats
from pertoken.spec.load import HIGHEST_SHARE
from pertoken.spec.report_settings import allowed_share, latency_limits
from pertoken.study.bracket_search import Probe, rounded_rate

MOST_CLOSED_PROBES, MOST_POISSON_PROBES = 8, 6
# The closed-loop probes end when more users could not raise the rate by more than this factor.
_CLOSE_ENOUGH = 1.12
# The Poisson probes end when the highest rate that holds is known to this factor.
RATE_STEP = 1.065
# A probe aims this far below the rate at which latency is expected to reach its limit.
_MARGIN = 0.96
# TTFT is mostly queueing. Until two probes show more, it grows with this power of the rate.
_TTFT_POWER = 2.5


class RateSearch(NamedTuple):
    """The probes in order of their level, and the Poisson probe that is the answer, if any."""

    closed: list[Probe]
    poisson: list[Probe]
    answer: Probe | None


def search_rate(
    at_users: Callable[[int], Probe | None],
    at_rate: Callable[[float, int, float], Probe | None],
    start: int,
    ceiling: int,
    slo: Mapping[str, float],
) -> RateSearch:
    """`at_rate` also gets the users expected in flight, and how much their lifetimes vary.

    A probe of None ends the search.
    """
    # The share of the time for which Poisson arrivals may bring more users than the SLO allows.
    tail = min(map(allowed_share, latency_limits(slo)), default=0.5)
    closed: list[Probe] = []
    users: int | None = min(start, ceiling)
    while users and len(closed) < MOST_CLOSED_PROBES:
        if (probe := at_users(users)) is None:
            return RateSearch(closed, [], None)
        closed = sorted([*closed, probe])
        users = _next_users(closed, ceiling, tail)
    if (best := _bracket(closed)[0]) is None:
        return RateSearch(closed, [], None)

    curve, poisson, saturation = ThroughputCurve(closed), list[Probe](), _saturation(closed)
    rate: float | None = curve.highest_rate(curve.most_users, tail)
    while rate and len(poisson) < MOST_POISSON_PROBES:
        rate = rounded_rate(rate)
        if (probe := at_rate(rate, curve.users_at(rate), best.variation)) is None:
            return RateSearch(closed, poisson, None)
        poisson = sorted([*poisson, probe])
        rate = _next_rate(poisson, saturation, curve.lifetime_power)
    return RateSearch(closed, poisson, _bracket(poisson)[0])


class ThroughputCurve:
    """Requests a second against users in flight, from the closed-loop probes that kept the SLO."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        low, high = _bracket(probes)
        assert low, "the curve needs a probe that passed"
        known = [probe for probe in probes if probe.level <= low.level]
        # Tokens are counted more exactly than requests, so all probes share one mean reply length.
        tokens = sum(p.requests * p.output_tokens for p in known) / sum(p.requests for p in known)
        self._users, self._tokens = [probe.level for probe in known], tokens
        # By Little's law. Lifetime is nearly linear in the users, and throughput is not.
        self._lifetimes = [probe.level * tokens / probe.throughput for probe in known]
        self.most_users = (high and _users_at_limit(low, high)) or low.level

    @property
    def lifetime_power(self) -> float:
        """The power of the rate with which lifetime, and so TPOT, grows near the limit."""
        rates = self._rates(max(self.most_users, 2))
        most, fewer = len(rates), math.ceil(len(rates) / 2)
        gain = math.log(rates[most - 1] / rates[fewer - 1])
        return min(max(math.log(most / fewer) / max(gain, 0.01) - 1, 0.2), 1.5)

    def throughput(self, users: float) -> float:
        """The output tokens a second with this many users."""
        return float(self._rates(users)[-1]) * self._tokens

    def users_at(self, rate: float) -> int:
        return max(1, int(np.count_nonzero(self._rates(self.most_users) <= rate)))

    def highest_rate(self, most_users: float, tail: float) -> float:
        """The rate at which more than `most_users` are in flight for only `tail` of the time.

        The users in flight are a birth-death process: they arrive at the rate, and leave at the
        closed loop's throughput for that many users.
        """
        leaving = self._rates(most_users)
        low, high = 0.0, HIGHEST_SHARE * float(leaving[-1])
        for _ in range(30):
            rate = (low + high) / 2
            logs = np.concatenate([[0], np.cumsum(np.log(rate / leaving))])
            weights, ratio = np.exp(logs - logs.max()), rate / leaving[-1]
            beyond = weights[-1] * ratio / (1 - ratio)
            low, high = (rate, high) if beyond / (weights.sum() + beyond) < tail else (low, rate)
        return low

    def _rates(self, most_users: float) -> Floats:
        """The rate for 1, 2, 3 and so on users. Beyond the probes, it is extrapolated."""
        users = np.arange(1, math.floor(most_users) + 1)
        levels, seconds = [0.0, *self._users], [self._lifetimes[0] / 2, *self._lifetimes]
        if len(levels) > 2:
            slope = (seconds[2] - seconds[1]) / (levels[2] - levels[1])
            seconds[0] = min(max(seconds[1] - slope * levels[1], 0.0), seconds[1])
        slope = max((seconds[-1] - seconds[-2]) / (levels[-1] - levels[-2]), 0)
        lifetimes = np.interp(users, levels, seconds) + slope * np.maximum(users - levels[-1], 0)
        return np.maximum.accumulate(users / lifetimes)


def _bracket(probes: Sequence[Probe]) -> tuple[Probe | None, Probe | None]:
    """The lowest probe that failed, and the highest one below it."""
    high = next((probe for probe in probes if not probe.passes), None)
    below = [probe for probe in probes if not high or probe.level < high.level]
    return (below[-1] if below else None), high


def _saturation(closed: Sequence[Probe]) -> float:
    """The most output tokens a second that the closed loop gives reason to expect."""
    low, high = _bracket(closed)
    assert low
    # A probe that failed may have had more throughput, but its window was too short to rely on.
    credible = _CLOSE_ENOUGH * max(probe.throughput for probe in closed if probe.passes)
    if high and _users_at_limit(low, high):
        # No queue had formed in it, so throughput went on rising along the curve.
        credible = max(credible, ThroughputCurve(closed).throughput(high.level))
    # Where lengths vary, a short probe may have met unusually heavy requests.
    doubt = 1 + 2 * low.variation / math.sqrt(low.requests)
    return doubt * min(max(probe.throughput for probe in closed), credible)


def _users_at_limit(low: Probe, high: Probe) -> float | None:
    """Where latency reaches its limit between two probes. None if it jumps, as when queues form."""
    if high.slo_ratio > 1.2 * low.slo_ratio * high.level / low.level:
        return None
    # A probe that was stopped early understates its latency, but that cannot outgrow the users.
    above = max(high.slo_ratio, low.slo_ratio * math.sqrt(high.level / low.level))
    return low.level + (high.level - low.level) * (1 - low.slo_ratio) / (above - low.slo_ratio)


def _next_users(probes: Sequence[Probe], ceiling: int, tail: float) -> int | None:
    low, high = _bracket(probes)
    if low is None:
        assert high
        factor = min(max(0.9 / high.slo_ratio, 1 / 4 if len(probes) > 1 else 1 / 2), 0.7)
        if high.level == 1:
            return None
        is_last = len(probes) == MOST_CLOSED_PROBES - 1
        return 1 if is_last else max(1, math.floor(high.level * factor))
    curve, only_one = ThroughputCurve(probes), low is probes[0]

    def gain(users: float) -> float:
        return curve.highest_rate(users, tail) / curve.highest_rate(curve.most_users, tail)

    if high is None and low.level < ceiling:
        # Latency is at most proportional to the users until they queue.
        longest = 4 if len(probes) > 1 and _scales_well(probes[-2], low) else 2.5
        factor = min(max(1.1 / low.slo_ratio, 1.3), longest) if low.slo_ratio else longest
        if len(probes) > 1 and 0 < probes[-2].slo_ratio < low.slo_ratio:
            # Where it grows more slowly, the last two probes show how far the limit is.
            slope = (low.slo_ratio - probes[-2].slo_ratio) / (low.level - probes[-2].level)
            factor = min(max(factor, 1 + (1.05 - low.slo_ratio) / slope / low.level), longest)
        users = min(math.ceil(low.level * factor), ceiling)
        if only_one or gain(min(4 * users, ceiling)) > 1.05:
            return users
    elif high and high.level - low.level > 1:
        if not _users_at_limit(low, high) and gain(high.level - 1) > _CLOSE_ENOUGH:
            return round(math.sqrt(low.level * high.level))
        if curve.most_users > 1.5 * low.level:
            return math.floor(curve.most_users)
    # One probe does not show how throughput falls with fewer users.
    return math.floor(low.level / 2) if only_one and low.level > 1 else None


def _scales_well(fewer: Probe, more: Probe) -> bool:
    return more.throughput / fewer.throughput > math.pow(more.level / fewer.level, 0.7)


def _next_rate(probes: Sequence[Probe], saturation: float, lifetime_power: float) -> float | None:
    low, high = _bracket(probes)
    if low is None:
        assert high
        if high.alone and len(probes) > 2:
            return None
        if math.isinf(high.slo_ratio):
            return high.level / 2
        # Each further miss takes a longer step. A probe that was stopped early gives no distance.
        longest = 0.92 ** (1.8 ** (len(probes) - 1))
        factor = longest if high.cut_short else _MARGIN * _to_limit(high, None, lifetime_power)
        return high.level * min(max(factor, 0.9 * longest), 0.945)
    other = probes[probes.index(low) - 1] if low is not probes[0] else None
    to_limit = _to_limit(low, other, lifetime_power)
    # Queueing can set in without warning anywhere short of a probe that failed, or of saturation.
    ceiling = high.level / low.level if high else HIGHEST_SHARE * saturation / low.throughput
    if ceiling <= RATE_STEP or to_limit <= (1 / _MARGIN if high else RATE_STEP):
        return None
    step = min(math.sqrt(ceiling), math.inf if high else _MARGIN * to_limit)
    return low.level * max(step, 1.04)


def _to_limit(probe: Probe, other: Probe | None, lifetime_power: float) -> float:
    """By what factor the rate must change for the first latency to reach its limit."""
    factors = []
    for name, ratio in probe.ratios.items():
        power = _TTFT_POWER if name.endswith("ttft") else lifetime_power
        if other and ratio and (before := other.ratios.get(name)):
            seen = math.log(ratio / before) / math.log(probe.level / other.level)
            power = min(max(seen, power / 2), power * 2)
        factors.append(math.pow(1 / ratio, 1 / power) if ratio else math.inf)
    return min(factors, default=math.inf if probe.passes else 0)
