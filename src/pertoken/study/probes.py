"""How long a search measures a probe, and what it reads from the result."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from pertoken.load.window import SteadyPlan
from pertoken.measure.jobs import samples_needed, steady_plan
from pertoken.results import slo
from pertoken.results.row import Row
from pertoken.results.trials import TrialResult
from pertoken.spec.load import Load
from pertoken.spec.report_settings import latency_limits
from pertoken.study.bracket_search import Probe

# A probe with one of these findings shows the load generator or an accident, and not the server.
_UNTRUSTED = ("client-bound", "server-stall")
# Prompts vary widely if the deviation of their lengths is this share of their mean.
_WIDE_VARIATION = 0.4
# A Poisson probe wants this many times the samples of a steady run, or else needs this margin.
_MORE_SAMPLES, _FEW_SAMPLES_MARGIN = 1.5, 1.04


def probe_plan(load: Load, limits: Mapping[str, float]) -> SteadyPlan:
    """A steady run that stops as soon as it has clearly missed the SLO."""
    return replace(steady_plan(load, limits), limits=latency_limits(limits))


def closed_plan(limits: Mapping[str, float]) -> SteadyPlan:
    """The plan of a rate search's closed-loop probe: short, since it is never the answer."""
    return replace(probe_plan(Load(), limits), lifetimes=1, samples=100, max_seconds=20)


def poisson_plan(limits: Mapping[str, float], users: int, variation: float) -> SteadyPlan:
    """A Poisson probe's plan. Varied lengths make a P99 noisier, so it gets more samples."""
    samples = round(_MORE_SAMPLES * samples_needed(limits) * min(1 + 2 * variation**2, 2))
    plan = probe_plan(Load(), limits)
    return replace(plan, lifetimes=8, samples=samples, max_seconds=600, users=users)


def probe_of(level: float, trial: TrialResult, limits: slo.Slo) -> Probe:
    row, check = trial.row, trial.judge(limits)
    users = level * (row.mean_e2el_ms or math.inf) / 1000 if row.request_rate == level else level
    usable = row.valid and trial.rough_throughput and not untrusted(row)
    ratios = {name: _cautious_ratio(trial, name, limit) for name, limit in limits.items()}
    return Probe(
        level=level,
        throughput=trial.rough_throughput,
        slo_ratio=max([check.worst_ratio, *ratios.values()]) if usable else math.inf,
        certain=not (usable and check.within_noise),
        alone=users <= 1,
        ratios=ratios,
        requests=row.completed or 1,
        output_tokens=row.mean_output_tokens or 1,
        variation=(row.std_e2el_ms or 0) / (row.mean_e2el_ms or 1),
        cut_short=not row.sustained,
    )


def _cautious_ratio(trial: TrialResult, name: str, limit: float) -> float:
    """At a steady rate of prompts that vary widely, a latency must keep its limit with a margin.

    Its tail then comes from the few longest prompts, and a short run may have met too few of them.
    They decide TTFT directly, so that is judged by the top of its interval.
    """
    row, ratio = trial.row, trial.judge({name: limit}).worst_ratio
    varied = trial.runs[0].details.prompt_variation > _WIDE_VARIATION
    if not (varied and row.basis == "steady" and row.request_rate):
        return ratio
    if not name.endswith("ttft"):
        few = (row.completed or 0) < _MORE_SAMPLES * samples_needed({name: limit})
        return ratio * _FEW_SAMPLES_MARGIN if few else ratio
    span = trial.interval(slo.row_key(name))
    return ratio * span.highest / span.value if span and span.value else ratio


def untrusted(row: Row) -> str | None:
    return next(filter(row.has, _UNTRUSTED), None)
