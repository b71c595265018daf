"""Ranks the trials of each model and workload, to find the cheapest that meets the SLO."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from pertoken.results import cost, fleet_text, grouped, names, searches, slo
from pertoken.results.fleet import Copy, Sizing, fleet_rank
from pertoken.results.intervals import differ
from pertoken.results.rivals import Rivals
from pertoken.results.row import EXAMPLE_PRICE, Row, contest, source_group
from pertoken.results.trials import TrialResult
from pertoken.spec.report_settings import ReportSettings
from pertoken.units import time_text, usd_text

_SOURCE_ORDER = ("measured", "simulated", "predicted")


class Ranking(Struct, frozen=True):
    """The trials of one model and workload. Measured and simulated trials are ranked apart."""

    # Those that may win come first, cheapest first. The other valid ones follow, then the invalid.
    trials: list[TrialResult]
    # The verdict in a sentence, and what to bear in mind with it.
    answer: str
    caveats: list[str]
    # With this, the trials that may win have a fleet, and are ranked by its monthly bill.
    sizing: Sizing | None = None

    @property
    def rows(self) -> list[Row]:
        return [trial.row for trial in self.trials]

    @property
    def title(self) -> str:
        first = self.trials[0].row
        several = any(trial.row.model != first.model for trial in self.trials)
        return (first.family if several else first.model) or "Unknown model"

    @property
    def workload(self) -> str | None:
        return self.trials[0].row.workload

    @property
    def winner(self) -> TrialResult | None:
        return self.trials[0] if self.trials[0].row.verdict else None

    @property
    def frontier(self) -> list[TrialResult]:
        """The usable trials that no other beats in both cost and speed per user, slowest first."""
        found, cheapest = [], math.inf
        candidates = [t for t in self.trials if t.usable and t.row.tokens_per_s_per_user]
        for trial in sorted(
            candidates, key=lambda t: (-(t.row.tokens_per_s_per_user or 0), _usd(t))
        ):
            if _usd(trial) < cheapest:
                found.append(trial)
                cheapest = _usd(trial)
        return found[::-1]


def rankings(trials: Sequence[TrialResult], limits: slo.Slo) -> list[Ranking]:
    rivals = grouped(trials, lambda trial: contest(trial.row))
    keys = sorted(rivals, key=lambda key: _SOURCE_ORDER.index(key[0]))
    # Like the SLO, the traffic is shared by all runs, so that their bills can be compared.
    settings = ReportSettings()
    for trial in trials:
        settings = trial.runs[0].report_settings.over(settings)
    return [_ranking(rivals[key], limits, Sizing.of(settings)) for key in keys]


def may_win(trial: TrialResult, limits: slo.Slo) -> bool:
    row = trial.row
    return trial.usable and bool(row.ranked_throughput) and (not limits or row.meets_slo is True)


def nearest_miss(
    trials: Sequence[TrialResult], limits: slo.Slo
) -> tuple[TrialResult, slo.SloCheck] | None:
    """Of the valid trials that miss a limit or lack its figure, the one that comes nearest."""
    misses = [(t, check) for t in trials if (check := t.judge(limits)).missed or check.unknown]
    return min(misses, key=lambda pair: pair[1].worst_ratio, default=None)


def own_caveats(
    trial: TrialResult, rivals: Rivals, limits: slo.Slo, sizing: Sizing | None = None
) -> Iterator[str]:
    """The caveats that a trial has as the winner, whatever the prices are."""
    row = trial.row
    if sizing:
        yield from fleet_text.caveats(row, sizing, limits)
    elif row.users_at_rate > 1:
        yield f"That rate is about {row.users_at_rate:,} concurrent users."
    if trial.searched and row.search != "answer":
        yield "It is a probe: its search answered with a higher load, which misses this SLO."
    if row.utilization and row.utilization < 1 and not sizing:
        yield f"Costs assume that the hardware serves {row.utilization * 100:g}% of the time."
    elif rivals.has_api and not (row.hosted or sizing):
        yield "Its cost assumes that it is never idle, but an API is paid only for what is used."
    if trial.judge(limits).within_noise:
        yield "It meets the SLO only within noise; more requests would settle that."
    if not limits and row.median_ttft_ms and row.median_ttft_ms > 10_000:
        yield f"No SLO was set, and its median TTFT is {time_text(row.median_ttft_ms / 1000)}."
    if warnings := sorted({f.code for f in row.findings if f.severity == "warning"}):
        yield f"Read its findings first: {', '.join(warnings)}."
    if trial.quality_note:
        yield trial.quality_note
    yield from rivals.caveats(trial)


def is_overloaded(trial: TrialResult) -> bool:
    """A search's probes are meant to find the overload, so theirs needs no explanation."""
    return trial.row.valid and trial.row.has("overloaded") and not trial.searched


def _usd(trial: TrialResult) -> float:
    """The cost by which trials are ordered. One without a price comes last."""
    return math.inf if (usd := trial.row.ranked_cost) is None else usd


def _ranking(rivals: Sequence[TrialResult], limits: slo.Slo, sizing: Sizing | None) -> Ranking:
    def rank(trial: TrialResult) -> tuple[float, ...]:
        row, speed = trial.row, trial.row.ranked_throughput or 0
        return not row.valid, not may_win(trial, limits), *fleet_rank(row), _usd(trial), -speed

    def sized(trial: TrialResult) -> TrialResult:
        if not (sizing and may_win(trial, limits)):
            return trial
        return replace(trial, row=sizing.sized(trial.row, trial.bill))

    competing = searches.with_competing(rivals, lambda t: may_win(t, limits))
    ordered = sorted(map(sized, competing), key=rank)
    named = zip(ordered, names.setup_names(ordered), strict=True)
    trials = [replace(trial, name=name) for trial, name in named]
    if sizing and trials[0].row.sized:
        trials = list(_with_fleet_verdicts(trials, sizing))
        return Ranking(
            trials, fleet_text.answer(trials[0].row), [*_of_fleet(trials, limits, sizing)], sizing
        )
    trials = [replace(trial, row=_with_verdict(trial, trials[0], limits)) for trial in trials]
    caveats = list(_caveats(trials, limits)) if trials[0].row.verdict else []
    if sizing and may_win(trials[0], limits):
        caveats.append("Its requests a second are unknown, so it sizes no fleet.")
    return Ranking(trials, _answer(trials, limits), caveats, sizing)


def _with_fleet_verdicts(trials: Sequence[TrialResult], sizing: Sizing) -> Iterator[TrialResult]:
    """Another set-up ties if noise in the two rates could make its bill as low as the first's."""
    first, seen = trials[0], set[str]()
    for trial in trials:
        copy, best = Copy.of(trial.row, trial.bill), first.row.usd_per_month
        if best is None or not (copy and trial.row.sized):
            yield trial
            continue
        # A small fleet has the same bill at several loads. Only the best stands for its set-up.
        tied = trial.name not in seen and _bills(trial, sizing)[0] <= _bills(first, sizing)[1]
        seen.add(trial.name)
        row = replace(
            trial.row,
            verdict="winner" if trial is first else "tie" if tied else None,
            tie_usd_per_gpu_hour=sizing.tie_price(copy, trial.bill, best),
        )
        yield replace(trial, row=row)


def _bills(trial: TrialResult, sizing: Sizing) -> tuple[float, float]:
    copy = Copy.of(trial.row, trial.bill)
    assert copy
    return sizing.bill_range(copy, *rate_margins(trial))


def rate_margins(trial: TrialResult) -> tuple[float, float]:
    """The least and the most that its rate may be, as multiples of the measured one."""
    rate = trial.estimate("request_throughput")
    return (rate.lowest / rate.value, rate.highest / rate.value) if rate and rate.value else (1, 1)


def _of_fleet(trials: Sequence[TrialResult], limits: slo.Slo, sizing: Sizing) -> Iterator[str]:
    first = trials[0]
    yield fleet_text.derivation(first.row, first.name, sizing, limits)
    yield from fleet_text.against_api(first.row)
    yield from fleet_text.ties([(t.name, t.row) for t in trials if t.row.verdict == "tie"])
    yield from _caveats(trials, limits, sizing)


def _with_verdict(trial: TrialResult, first: TrialResult, limits: slo.Slo) -> Row:
    key = first.row.ranked_key
    if not may_win(trial, limits) or not (best := first.estimate(key)):
        return trial.row
    tied = (own := trial.estimate(key)) and not differ(own, best)
    return replace(
        trial.row,
        verdict="winner" if trial is first else "tie" if tied else None,
        tie_usd_per_gpu_hour=cost.tie_price(trial.row, trial.bill, best.value),
    )


def _answer(trials: Sequence[TrialResult], limits: slo.Slo) -> str:
    first, row, within = trials[0], trials[0].row, slo.within(limits)
    mark = row.marks_text
    if not row.valid:
        return "No run is valid, so there is no answer."
    if row.sustained and not row.ranked_throughput:
        return "No valid run counted any output tokens, so there is no answer."
    if not may_win(first, limits):
        return _why_no_winner(trials, limits)
    if row.ranked_cost is None:
        speed = f"{row.ranked_throughput:,.0f} {row.ranked_tokens} tokens a second{mark}"
        if len(trials) == 1:
            return f"{first.label} gives {speed}{within}. It has no price."
        return f"{first.label} is fastest{within}, with {speed}. It has no price."
    usd = f"{usd_text(row.ranked_cost)} per million {row.ranked_tokens} tokens{mark}"
    if len(trials) == 1:
        return f"{first.label} costs {usd}{within}."
    if not (ties := [trial for trial in trials if trial.row.verdict == "tie"]):
        return f"{first.label} is cheapest{within}: {usd}."
    others = ties[0].label if len(ties) == 1 else f"{len(ties)} others"
    return f"{first.label} ties with {others} as cheapest{within}: {usd}."


def _why_no_winner(trials: Sequence[TrialResult], limits: slo.Slo) -> str:
    first = trials[0].row
    if probe_qualifies := any(may_win(replace(trial, competes=True), limits) for trial in trials):
        if not any(trial.row.search == "answer" for trial in trials):
            return "The search has no answer, and its probes alone name no winner."
        trials = [trial for trial in trials if trial.competes]
    if not limits:
        return "The server sustained none of these loads, so there is no answer."
    source = "" if source_group(first) == "measured" else f" {first.source}"
    answer = f"No valid{source} run meets {slo.describe(limits)}."
    if probe_qualifies:
        answer = (
            f"Only{source} probes meet {slo.describe(limits)}, and they show no load that holds. "
            "Put this SLO in the study, and run it again."
        )
    if not (nearest := nearest_miss(trials, limits)):
        return answer
    trial, check = nearest
    missed = check.missed and f", with {check.missed}"
    unknown = check.unknown and f" Its {check.unknown} is unknown."
    if unknown and trial.row.input_only:
        unknown = f" Its requests generate no tokens, so they have no {check.unknown}; limit E2EL."
    return f"{answer} The nearest is {trial.label}{missed}.{unknown}"


def _caveats(
    trials: Sequence[TrialResult], limits: slo.Slo, sizing: Sizing | None = None
) -> Iterator[str]:
    winner, row = trials[0], trials[0].row
    if row.price_source == EXAMPLE_PRICE:
        yield "The price is only an example. Set your own with --price, or in the study."
    elif row.price_source or row.price_date:
        yield f"Price: {', '.join(filter(None, (row.price_source, row.price_date)))}."
    if len({trial.row.utilization for trial in trials} - {None}) > 1 and not sizing:
        yield "Its rivals are priced at other utilizations; set one for all with --utilization."
    yield from own_caveats(winner, Rivals(trials), limits, sizing)
    # A reader who sees a lower cost in the table needs to know why it did not win.
    if cheaper := next((t for t in trials if not t.row.valid and 0 < _usd(t) < _usd(winner)), None):
        reason = cheaper.row.findings[0].code
        yield f"{cheaper.label} shows {usd_text(_usd(cheaper))}, but is invalid ({reason})."
    if cheaper := next((t for t in trials if is_overloaded(t) and _usd(t) < _usd(winner)), None):
        yield f"{cheaper.label} shows {usd_text(_usd(cheaper))}, but was overloaded."
    unpriced = [t.hardware for t in trials if may_win(t, limits) and _usd(t) == math.inf]
    if unpriced and row.verdict:
        yield f"This hardware has no price, and was left out: {', '.join(dict.fromkeys(unpriced))}."
