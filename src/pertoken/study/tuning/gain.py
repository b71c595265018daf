"""How many times cheaper than the defaults a candidate is, and how sure that is."""

import math
from bisect import bisect_left
from typing import NamedTuple

from pertoken.results.intervals import Interval, differ
from pertoken.results.trials import THROUGHPUT_NOISE, TrialResult
from pertoken.study.rate_search import RATE_STEP
from pertoken.study.tuning.strategy import Candidate
from pertoken.study.tuning.tries import Try
from pertoken.study.tuning.tuner import Tuning

# The logarithm of how far below its answer the true limit may lie, however well its starts agree.
_FLOOR = -math.log(1 - THROUGHPUT_NOISE)
# The logarithms of the factors by which an end of the interval may lie from the gain.
_MARGINS = [step / 1000 for step in range(2000)]


class Gain(NamedTuple):
    factor: float
    low: float
    high: float
    # Whether several starts of each measured the noise. Otherwise it is assumed.
    across_starts: bool


def gain(tuning: Tuning, candidate: Candidate) -> Gain | None:
    """The gain, with an interval that covers the runs' noise and the searches' step size."""
    one, defaults = tuning.latest[candidate], tuning.latest[tuning.space.defaults]
    if not (one.answer and defaults.answer and one.may_win and defaults.may_win):
        return None
    own, other = tuning.speed(candidate, one), tuning.speed(tuning.space.defaults, defaults)
    factor = (own or 0) / (other or 1)
    measured = _throughput(one.answer), _throughput(defaults.answer)
    down = max(_noise(*measured), math.hypot(_FLOOR, _ceiling(defaults)))
    up = max(_noise(*measured[::-1]), math.hypot(_ceiling(one), _FLOOR))
    across_starts = all(each.based_on == "starts" for each in measured)
    return Gain(factor, factor / math.exp(down), factor * math.exp(up), across_starts)


def _throughput(answer: TrialResult) -> Interval:
    estimate = answer.estimate("output_throughput")
    assert estimate
    return estimate


def _noise(faster: Interval, slower: Interval) -> float:
    """The logarithm of the least lead that a ranking would not call a tie."""

    def is_clear(margin: float) -> bool:
        return differ(faster, slower.scaled_to(faster.value / math.exp(margin)))

    return _MARGINS[bisect_left(_MARGINS, True, hi=len(_MARGINS) - 1, key=is_clear)]


def _ceiling(one: Try) -> float:
    """The logarithm of how far above its answer the true limit may lie."""
    by_rate = one.answer and one.answer.row.request_rate
    step = min(one.next_miss or RATE_STEP, 2 * RATE_STEP) if by_rate else 1
    return math.log(max(1 + THROUGHPUT_NOISE, step))
