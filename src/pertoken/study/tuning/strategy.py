"""Chooses the candidates that are worth a start, as a pure function of the tries so far.

The planner predicts every candidate's speed. A Gaussian process over the options learns from the
tries where it is wrong, and the next candidate has the highest expected improvement on the best.
All speeds are logarithms here, so 0.1 is about 10%.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# For each axis, the position of the option that is taken. Position 0 leaves it at its default.
Candidate = tuple[int, ...]
# An axis, and the position of an option on it.
Change = tuple[int, int]

# A start is spent only on a candidate whose expected improvement is at least this.
_WORTH_A_START = 0.004
# The deviation of a measured speed, and of what options do together beyond their own effects.
_NOISE, _INTERACTION = 0.025, 0.015
# The planner may be wrong by this share of any difference that it predicts.
_PLANNER_DOUBT = 0.3
# An option that would mend a finding is expected to gain this much, give or take as much.
_REMEDY = 0.15
# Each change is expected to lose this much, so that the winner has no setting that does nothing.
_PER_CHANGE = 0.015
# While no candidate has met the SLO, one must be this likely to work.
_LEAST_CHANCE = 0.25


class Option(NamedTuple):
    # The deviation of its effect from what the planner predicts.
    doubt: float = 0.0
    # How likely it is to be the cause of a failure, in relation to other options.
    risk: float = 1.0
    # The codes of the findings that it would mend.
    mends: frozenset[str] = frozenset()
    # The user listed it, so it gets a try, unless the planner can tell what it does.
    listed: bool = False


class Tried(NamedTuple):
    candidate: Candidate
    # None if it crashed or met the SLO at no load. For one that was given up, it is an estimate.
    speed: float | None
    may_win: bool = False
    # Its answers were worse than the baseline's.
    worse: bool = False
    findings: frozenset[str] = frozenset()


def changes(candidate: Candidate) -> list[Change]:
    return [(axis, option) for axis, option in enumerate(candidate) if option]


def with_option(candidate: Candidate, axis: int, option: int) -> Candidate:
    return *candidate[:axis], option, *candidate[axis + 1 :]


class Strategy:
    def __init__(
        self,
        axes: Sequence[Sequence[Option]],
        predict: Callable[[Candidate], float | None],
        tries: Sequence[Tried],
    ) -> None:
        """`predict` gives the planner's speed, or None for a candidate that cannot start."""
        self._axes, self._predict, self._tries = axes, predict, tries
        self._defaults = (0,) * len(axes)
        self._findings = {code for one in tries for code in one.findings}
        self._known = [one for one in tries if one.speed]
        kernel = [self._with_tries(one.candidate) for one in self._known]
        size = len(self._known)
        self._inverse = np.linalg.inv(np.reshape(kernel, (size, size)) + _NOISE**2 * np.eye(size))
        errors = [math.log(one.speed or 1) - self._prior(one.candidate) for one in self._known]
        self._level = errors[0] if errors else 0.0
        self._weights = self._inverse @ (np.array(errors) - self._level)
        self._suspects = [suspects for one in tries if (suspects := self._blamed(one))]
        # The best is judged by its expected speed, since the best of many tries was also lucky.
        sound = (one.candidate for one in tries if one.may_win)
        self._best = max(sound, key=self._expected, default=None)

    def next_candidate(self) -> Candidate | None:
        """The most promising one, found by changing one option at a time from each try."""
        if not self._tries:
            return self._defaults
        tried, worth = {one.candidate for one in self._tries}, dict[Candidate, float]()
        frontier = sorted(tried)
        while frontier:
            around = [one for one in self._neighbours(frontier.pop()) if one not in tried]
            fresh = {one: self._worth(one) for one in around if one not in worth}
            highest = max(worth.values(), default=-1.0)
            worth |= fresh
            frontier += [one for one in fresh if fresh[one] == max(fresh.values()) > highest]
        chosen = max(worth, key=worth.__getitem__, default=None)
        return chosen if chosen and worth[chosen] >= _WORTH_A_START else None

    def assuming(self, candidate: Candidate) -> "Strategy":
        """The strategy if a candidate were as fast as expected, to choose one to try beside it."""
        assumed = Tried(candidate, math.exp(self._expected(candidate)), may_win=True)
        return Strategy(self._axes, self._predict, [*self._tries, assumed])

    def gain(self, candidate: Candidate, other: Candidate) -> float:
        """The factor by which a candidate is expected to be faster than another."""
        penalty = _PER_CHANGE * (len(changes(candidate)) - len(changes(other)))
        return math.exp(self._expected(candidate) - self._expected(other) + penalty)

    def _neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        for axis, options in enumerate(self._axes):
            for option in range(len(options)):
                if self._predict(other := with_option(candidate, axis, option)):
                    yield other

    def _worth(self, candidate: Candidate) -> float:
        mean, chance = self._expected(candidate), self._chance(candidate)
        if self._best is None:
            return chance * math.exp(mean) / self._planned_defaults * (chance >= _LEAST_CHANCE)
        deviation = self._deviation(candidate, self._best)
        lead, normal = (mean - self._expected(self._best)) / deviation, NormalDist()
        improvement = chance * deviation * (lead * normal.cdf(lead) + normal.pdf(lead))
        return improvement + _WORTH_A_START * (chance > 0 and self._is_owed_a_try(candidate))

    def _is_owed_a_try(self, candidate: Candidate) -> bool:
        untried = set(changes(candidate)).difference(*(changes(t.candidate) for t in self._tries))
        return any(
            self._predict(candidate) == self._predict(with_option(candidate, axis, 0))
            for axis, option in untried
            if self._axes[axis][option].listed
        )

    def _expected(self, candidate: Candidate) -> float:
        shift = self._level + self._with_tries(candidate) @ self._weights
        return self._prior(candidate) + float(shift)

    def _deviation(self, one: Candidate, other: Candidate) -> float:
        """The standard deviation of the difference between their speeds, given the tries."""
        covariance, shared = self._covariance, self._with_tries(one) - self._with_tries(other)
        variance = covariance(one, one) + covariance(other, other) - 2 * covariance(one, other)
        return math.sqrt(max(variance - float(shared @ self._inverse @ shared), 1e-9))

    def _with_tries(self, candidate: Candidate) -> NDArray[np.float64]:
        return np.array([self._covariance(candidate, one.candidate) for one in self._known])

    def _prior(self, candidate: Candidate) -> float:
        shifts = (_REMEDY * self._is_remedy(one) - _PER_CHANGE for one in changes(candidate))
        return math.log(self._planned_defaults) + self._planned(candidate) + sum(shifts)

    def _covariance(self, one: Candidate, other: Candidate) -> float:
        doubts = (
            max(self._option(change).doubt, _REMEDY * self._is_remedy(change))
            for change in set(changes(one)) & set(changes(other))
        )
        planned = _PLANNER_DOUBT**2 * self._planned(one) * self._planned(other)
        # The first term lets the planner be wrong by any one factor for all candidates.
        return 1 + planned + sum(doubt**2 for doubt in doubts) + _INTERACTION**2 * (one == other)

    @property
    def _planned_defaults(self) -> float:
        return self._predict(self._defaults) or 1.0

    def _planned(self, candidate: Candidate) -> float:
        return math.log(
            (self._predict(candidate) or self._planned_defaults) / self._planned_defaults
        )

    def _option(self, change: Change) -> Option:
        return self._axes[change[0]][change[1]]

    def _is_remedy(self, change: Change) -> bool:
        return not self._findings.isdisjoint(self._option(change).mends)

    def _blamed(self, failed: Tried) -> set[Change]:
        """The changes that may be why it failed. If each has worked elsewhere, all of them are."""
        if failed.speed and not failed.worse:
            return set()
        # Only a try that may win had its answers checked.
        sound = (one for one in self._known if one.may_win or not failed.worse)
        own = set(changes(failed.candidate))
        return own.difference(*(changes(one.candidate) for one in sound)) or own

    def _chance(self, candidate: Candidate) -> float:
        """The probability that it has no cause of the failures so far, if each had one cause."""

        def risk(found: set[Change]) -> float:
            return sum(self._option(change).risk for change in sorted(found))

        own = set(changes(candidate))
        return math.prod(1 - risk(own & suspects) / risk(suspects) for suspects in self._suspects)
