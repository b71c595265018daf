"""The one judge of whether a row meets an SLO. Rows, rankings, plans and searches all ask it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pertoken.results.columns import COLUMNS
from pertoken.results.intervals import Interval
from pertoken.results.row import Row
from pertoken.spec.report_settings import SPEED_LIMIT
from pertoken.units import time_text

# Limits in seconds, keyed like "p99_ttft". SPEED_LIMIT is a minimum, in tokens a second.
Slo = Mapping[str, float]
# A load that was not sustained is at least this far over its limits, whatever its latencies were.
_UNSUSTAINED_RATIO = 1.1


class SloCheck(NamedTuple):
    # None if there are no limits, or if no limit is missed but a limited figure is unknown.
    # Only True may win. An invalid run gets False, and so does a load that was not sustained.
    met: bool | None
    # The highest ratio of a latency to its limit: 0 without any, infinite for an invalid run.
    worst_ratio: float
    # Whether noise could put the row on the other side of a limit. More repeats can settle that.
    within_noise: bool = False
    # The figures that miss their limits, like "P99 TTFT 2.4 s", and those that are unknown, like
    # "P99 TPOT". Each text is empty if there are none.
    missed: str = ""
    unknown: str = ""


def judge(row: Row, slo: Slo, estimate: Callable[[str], Interval | None] | None = None) -> SloCheck:
    """Check a row against the limits. `estimate` gives a key's interval, to judge noise by."""
    if not row.valid:
        return SloCheck(False if slo else None, math.inf)
    values = {name: value for name in slo if (value := getattr(row, row_key(name))) is not None}
    ratios = {name: _ratio(name, value, slo) for name, value in values.items()}
    missed = [name for name, ratio in ratios.items() if ratio > 1]
    unknown = [name for name in slo if name not in values]
    ends = [
        (_ratio(name, span.lowest, slo), _ratio(name, span.highest, slo))
        for name in values
        if estimate and (span := estimate(row_key(name)))
    ]
    surely_met = all(max(pair) <= 1 for pair in ends)
    surely_missed = any(min(pair) > 1 for pair in ends)
    words = [f"{label(name)} {_amount(name, values[name] / scale(name))}" for name in missed]
    if not row.sustained:
        why = "a growing backlog" if row.has("overloaded") else "a run that was stopped early"
        ratio = max([_UNSUSTAINED_RATIO, *ratios.values()])
        return SloCheck(False, ratio, missed=" and ".join(words) or why)
    failures = " (failed requests count)" if words and row.failed else ""
    return SloCheck(
        met=False if missed else None if unknown or not slo else True,
        worst_ratio=max(ratios.values(), default=0),
        within_noise=not (surely_met or surely_missed),
        missed=" and ".join(words) + failures,
        unknown=" and ".join(map(label, unknown)),
    )


def row_key(name: str) -> str:
    """The key of the figure that a limit applies to."""
    return name if name == SPEED_LIMIT else f"{name}_ms"


def describe(slo: Slo) -> str:
    """Like "P99 TTFT ≤ 2 s and median TPOT ≤ 50 ms"."""
    return " and ".join(
        f"{label(name)} {'≥' if name == SPEED_LIMIT else '≤'} {_amount(name, limit)}"
        for name, limit in slo.items()
    )


def within(slo: Slo) -> str:
    """The words that qualify "cheapest" in a sentence. They are empty without an SLO."""
    return f" within {describe(slo)}" if slo else ""


def _ratio(name: str, value: float, slo: Slo) -> float:
    """Above 1 if a row's value misses this limit."""
    ratio = value / (slo[name] * scale(name))
    if name == SPEED_LIMIT:
        ratio = 1 / ratio if ratio > 0 else math.inf
    return round(ratio, 9)


def scale(name: str) -> int:
    """What a limit is multiplied by to be in a row's unit. Its latencies are in milliseconds."""
    return 1 if name == SPEED_LIMIT else 1000


def label(name: str) -> str:
    return "speed per user" if name == SPEED_LIMIT else COLUMNS[row_key(name)].label


def _amount(name: str, value: float) -> str:
    return f"{float(f'{value:.3g}'):g} tokens/s" if name == SPEED_LIMIT else time_text(value)
