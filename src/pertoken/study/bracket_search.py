"""Brackets the highest load that meets the SLO, or else the knee of throughput, in few runs.

The next probe is a function of the stored ones, so a search that is run again retraces its steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

MOST_RUNS = 8
_MOST_REPEATS = 3
# Throughputs this close count as the same.
_FLAT = 1.03
# A bracket is refined until its loads are this close, or `_WIDE` with no throughput to be gained.
_NARROW, _WIDE = 1.04, 1.3
# Probes aim a little under the limit, where they can become the answer.
_AIM = 0.97


class Probe(NamedTuple):
    """The runs at one concurrency or rate."""

    level: float
    throughput: float
    # The highest ratio of a latency to its limit: 0 without an SLO, infinite if it is unusable.
    slo_ratio: float
    # Whether noise could not have put it on the other side of the limit.
    certain: bool = True
    # Whether requests came one at a time, so that less load cannot help.
    alone: bool = False
    runs: int = 1
    # The ratio of each latency to its limit, by the limit's name.
    ratios: dict[str, float] = {}
    # How many requests it measured, their mean output, and the deviation over the mean of E2EL.
    requests: int = 1
    output_tokens: float = 1.0
    variation: float = 0.0
    # It was stopped early, so its figures show only that it failed.
    cut_short: bool = False

    @property
    def passes(self) -> bool:
        return self.slo_ratio <= 1


class Levels(NamedTuple):
    """The levels that a load can take."""

    whole: bool
    ceiling: float

    def nearest(self, level: float) -> float:
        level = min(level, self.ceiling)
        return max(1, round(level)) if self.whole else rounded_rate(level)


def rounded_rate(rate: float) -> float:
    """A search tries only rates of three significant digits, which a user can type again."""
    return float(f"{rate:.3g}")


def search(
    measure: Callable[[float, int], Probe | None], start: float, levels: Levels
) -> list[Probe]:
    """`measure(level, runs)` pools that many runs at a level, or returns None to stop."""
    probes: dict[float, Probe] = {}
    level: float | None = levels.nearest(start)
    for _ in range(MOST_RUNS):
        if level is None:
            break
        probe = measure(level, probes[level].runs + 1 if level in probes else 1)
        if probe is None:
            break
        probes[level] = probe
        level = _next_level(sorted(probes.values()), levels)
    return sorted(probes.values())


def answer(probes: Sequence[Probe]) -> Probe | None:
    """The highest load that meets the SLO. Where that never binds, or none is set, the knee."""
    passing, failing = _split(probes)
    if not passing:
        return None
    best = max(probe.throughput for probe in passing)
    if failing and passing[-1].slo_ratio and passing[-1].throughput * _FLAT >= best:
        return passing[-1]
    return next(probe for probe in passing if probe.throughput * _FLAT >= best)


def saturated(probes: Sequence[Probe]) -> bool:
    """Whether half as much load again, or more, has brought no more throughput."""
    top = probes[-1]
    return any(
        top.level >= 1.5 * probe.level and top.throughput <= probe.throughput * _FLAT
        for probe in probes
    )


def _split(probes: Sequence[Probe]) -> tuple[Sequence[Probe], Probe | None]:
    """The probes that pass, and the first that fails above them all."""
    passing = [probe for probe in probes if probe.passes]
    above = (probe for probe in probes if not passing or probe.level > passing[-1].level)
    return passing, next(above, None)


def _next_level(probes: Sequence[Probe], levels: Levels) -> float | None:
    passing, failing = _split(probes)
    tried = {probe.level for probe in probes}
    if not passing:
        candidates = [] if probes[0].alone else [_downward(probes, levels)]
    elif failing:
        candidates = [*_refined(passing, failing, levels), *_around_knee(probes)]
    else:
        candidates = [*_upward(probes), *_around_knee(probes)]
    if fresh := [level for level in map(levels.nearest, candidates) if level not in tried]:
        return fresh[0]
    uncertain = (
        probe.level
        for probe in (answer(probes), failing)
        if probe and not probe.certain and probe.runs < _MOST_REPEATS
    )
    return next(uncertain, None)


def _downward(probes: Sequence[Probe], levels: Levels) -> float:
    lowest = probes[0]
    if levels.whole and sum(probe.runs for probe in probes) >= MOST_RUNS - 1:
        return 1
    factor = _to_limit(lowest, probes[1] if len(probes) > 1 else None)
    level = lowest.level * min(max(factor, 1 / 4 ** min(len(probes), 2)), 0.9)
    return min(level, lowest.level - 1) if levels.whole else level


def _upward(probes: Sequence[Probe]) -> list[float]:
    top, below = probes[-1], probes[-2] if len(probes) > 1 else None
    headroom = _to_limit(top, below) if top.slo_ratio else math.inf
    if saturated(probes) and headroom > 4:
        return []
    growing = below is not None and _slope(below, top, "throughput") > 0.5
    # Just past the limit, since only a probe that fails closes the bracket.
    factor = min(max(headroom * 1.05, 1.1), 4 if growing or top.slo_ratio else 2)
    return [top.level * factor, top.level + 1]


def _refined(passing: Sequence[Probe], high: Probe, levels: Levels) -> list[float]:
    low = passing[-1]
    ratio = high.level / low.level
    if ratio <= _NARROW or (ratio <= _WIDE and high.throughput <= low.throughput * _FLAT):
        return []
    share = 0.5
    if low.slo_ratio and math.isfinite(high.slo_ratio):
        slope = _slope(low, high, "slo_ratio")
        # Where latency leaps, as it does once requests queue, only halving finds the place.
        smooth = len(passing) < 2 or _slope(passing[-2], low, "slo_ratio") > slope / 2
        if smooth and slope < 2:
            share = math.log(_AIM / low.slo_ratio) / math.log(high.slo_ratio / low.slo_ratio)
    # A probe beside either end would hardly shrink the bracket.
    level = low.level * ratio ** min(max(share, 0.25), 0.85)
    return [min(max(level, low.level + 1), high.level - 1) if levels.whole else level]


def _around_knee(probes: Sequence[Probe]) -> list[float]:
    """Where the answer is a knee: levels that may hide a peak, and then one that pins it down."""
    knee = answer(probes)
    passing, failing = _split(probes)
    if knee is None or (knee is passing[-1] and (failing is None or knee.slo_ratio)):
        return []
    best = max(probe.throughput for probe in passing)
    peaks = sorted((_possible_peak(passing, at) for at in range(len(passing) - 1)), reverse=True)
    candidates = [level for throughput, level in peaks if throughput > best * _FLAT]
    at = passing.index(knee)
    if at == 0:
        return candidates if knee.alone else [knee.level / 4, *candidates]
    _, below = _possible_peak(passing, at - 1)
    return [*candidates, below] if knee.level > _WIDE * below else candidates


def _possible_peak(probes: Sequence[Probe], at: int) -> tuple[float, float]:
    """The most throughput that could lie between this probe and the next, and at what level.

    Each further user adds less, so the curve stays under the lines that its neighbours draw.
    """
    left, right = probes[at], probes[at + 1]
    chord = _slope(left, right, "throughput")
    rise = _slope(probes[at - 1], left, "throughput") if at else 1
    fall = _slope(right, probes[at + 2], "throughput") if at + 2 < len(probes) else -0.15
    rise, fall = max(min(rise, 1), chord), min(max(fall, -0.3), chord)
    share = (chord - fall) / (rise - fall) if rise > fall else 0
    ratio = right.level / left.level
    level = left.level * ratio ** min(max(share, 0.15), 0.85)
    return left.throughput * ratio ** (rise * share), level


def _to_limit(probe: Probe, other: Probe | None) -> float:
    """By what factor the load would have to change, if latency grew as a power of it."""
    if math.isinf(probe.slo_ratio):
        return 1 / 4
    known = other is not None and 0 < other.slo_ratio < math.inf
    slope = _slope(probe, other, "slo_ratio") if other and known else 0.7
    return math.pow(_AIM / probe.slo_ratio, 1 / max(slope, 0.05))


def _slope(one: Probe, other: Probe, figure: str) -> float:
    ends = [max(getattr(probe, figure), 1e-12) for probe in (one, other)]
    return math.log(ends[1] / ends[0]) / math.log(other.level / one.level)
