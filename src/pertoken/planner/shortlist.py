"""Ranks candidates by a closed form, and simulates those that matter."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pertoken.planner import best_load
from pertoken.planner.predict import Prediction, Setup
from pertoken.planner.simulation import Demand, effort
from pertoken.results import grouped
from pertoken.results.fleet import Sizing, fleet_rank

# The best few candidates are simulated, and whatever may beat the first of them.
_LEADERS = 4
# The effort that a plan may reach for those, for each GPU's best, and for all others.
_MOST_EFFORT, _GPUS_EFFORT, _SPARE_EFFORT = 2_000_000, 300_000, 80_000
# A search simulates about this many loads.
_PROBES = 3
# A search finds a rate only this nearly, so a rival is tried at that much more than would tie.
_MARGIN = 1.03


@dataclass(eq=False)
class _Candidate:
    setup: Setup
    demand: Demand
    row: Prediction
    # Until it is simulated: whether the closed form expects it to keep the SLO.
    promising: bool
    settled: bool = False
    # The lowest rate at which it has been tried against a better one.
    tried_at: float = math.inf

    @property
    def rank(self) -> tuple[float, ...]:
        return _rank(self.row, self.row.meets_slo is not False if self.settled else self.promising)

    @property
    def final_rank(self) -> tuple[float, ...]:
        unknown = self.row.meets_slo is None and not self.promising and not self.settled
        return not self.row.meets_slo, not self.row.sustained, unknown, *self.rank


def ranked_rows(setups: Iterable[Setup]) -> list[Prediction]:
    candidates = [_estimated(setup) for setup in setups]
    _Simulations(candidates).run()
    return [one.row for one in sorted(candidates, key=lambda one: one.final_rank)]


def _estimated(setup: Setup) -> _Candidate:
    demand, promising = best_load.estimated(setup)
    return _Candidate(setup, demand, setup.priced(setup.estimated(demand)), promising)


class _Simulations:
    """Spends a limited effort on the candidates that matter most."""

    def __init__(self, candidates: list[_Candidate]) -> None:
        self._candidates, self._spent = candidates, 0.0

    def run(self) -> None:
        """A simulation moves its candidate in the ranking, so each is chosen afresh."""
        while chosen := next((one for one in self._wanted() if not one.settled), None):
            setup, chosen.settled = chosen.setup, True
            searched = setup.query.report_settings.slo and not setup.query.has_load
            if self._afford(setup, chosen.demand, _PROBES if searched else 1):
                chosen.row = setup.priced(best_load.simulated(setup, chosen.demand))

    def _wanted(self) -> Iterator[_Candidate]:
        ranked = sorted(self._candidates, key=lambda one: one.rank)
        yield from ranked[:_LEADERS]
        yield from self._rivals(ranked)
        if ranked and not ranked[0].row.sustained:
            yield max(ranked, key=lambda one: one.row.saturation_rate or 0)
        for same in grouped(ranked, lambda one: (one.row.gpu, one.row.engine)).values():
            if self._spent < _GPUS_EFFORT:
                yield same[0]
            if self._spent < _SPARE_EFFORT:
                yield from self._rivals(same)
        if self._spent < _SPARE_EFFORT:
            yield from ranked

    def _rivals(self, ranked: list[_Candidate]) -> Iterator[_Candidate]:
        """Those that keep the SLO at a rate at which they would beat the first.

        The closed form's rate can be several times too low, so it cannot rule them out.
        """
        for one in ranked:
            if one.settled or not one.setup.query.seeks_rate:
                continue
            rate = _rate_to_beat(one.row, ranked[0].row, one.setup.query.sizing)
            demand, setup = one.setup.query.demand(None, rate), one.setup
            if rate >= one.tried_at:
                continue
            one.tried_at = rate
            if not (best_load.could_hold(setup, demand) and self._afford(setup, demand)):
                continue
            if best_load.at_rate(setup, rate).meets_slo is not False:
                one.demand = demand
                yield one

    def _afford(self, setup: Setup, demand: Demand, times: int = 1) -> bool:
        spent = self._spent + times * effort(setup.model, setup.replicas, demand)
        if spent <= _MOST_EFFORT:
            self._spent = spent
        return spent <= _MOST_EFFORT


def _rate_to_beat(row: Prediction, best: Prediction, sizing: Sizing | None) -> float:
    """The rate at which a row's set-up would rank above the best. Cost falls as the rate rises."""
    if best.meets_slo is False:
        return (row.request_rate or 0) / 100
    if sizing:
        key = "gpus_needed" if best.usd_per_month is None else "usd_per_month"
        each = getattr(row, key) and getattr(row, key) / (row.copies_needed or 1)
        copies = math.ceil(round(getattr(best, key) / each, 9)) - 1 if each else 0
        return sizing.capacity / copies * _MARGIN if copies > 0 else math.inf
    if best.usd_per_million_output:
        ratio = (row.usd_per_million_output or math.inf) / best.usd_per_million_output
    else:
        ratio = _per_gpu(best) / _per_gpu(row)
    return (row.request_rate or 0) * ratio * _MARGIN


def _per_gpu(row: Prediction) -> float:
    return (row.output_throughput or 0) / (row.gpu_count or 1)


def _rank(row: Prediction, fast_enough: bool) -> tuple[float, ...]:
    usd = math.inf if row.usd_per_million_output is None else row.usd_per_million_output
    # At a given rate, layouts of equal price cost the same. The one with more room comes first.
    speeds = (float(f"{figure:.9g}") for figure in (usd, -_per_gpu(row)))
    return (
        not row.sustained,
        not fast_enough,
        *fleet_rank(row),
        *speeds,
        -(row.saturation_rate or 0),
    )
