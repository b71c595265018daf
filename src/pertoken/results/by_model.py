"""Compares several models on one kind of hardware, and says whether each is fast enough."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pertoken.results import grouped, slo
from pertoken.results.analysis import Results
from pertoken.results.ranking import nearest_miss
from pertoken.results.row import source_group
from pertoken.results.trials import TrialResult

# Where the user set no SLO, a model suits the hardware if it meets this one.
_CHAT_SLO = {"median_ttft": 2.0, "median_tpot": 0.1}


class ModelAdvice(NamedTuple):
    # The trial that stands for the model.
    trial: TrialResult
    suits: bool
    text: str


def comparisons(results: Results) -> Iterator[list[ModelAdvice]]:
    """Give advice on each model, for each hardware and workload that several models ran on."""
    limits = results.report_settings.slo or _CHAT_SLO
    groups = grouped(results.trials, lambda t: (t.hardware, t.row.workload, source_group(t.row)))
    for group in groups.values():
        models = list(grouped(group, lambda trial: trial.row.model).values())
        # The checkpoints of a single family are compared in their ranking.
        if len({trial.deployment.family_key for trial in group}) > 1:
            load = _shared_load(models)
            yield [_advice(trials, load, limits) for trials in models]


def rule(results: Results) -> str:
    """The sentences that say what "suits" means, and which load a model's figures describe."""
    limits = results.report_settings.slo
    assumed = "" if limits else ", which is enough for chat. Set an SLO to use your own limits"
    return (
        f"A model suits the hardware if it meets {slo.describe(limits or _CHAT_SLO)}{assumed}. "
        "Models that ran at a common load are shown at that load, which may not be their cheapest."
    )


def _shared_load(models: Sequence[Sequence[TrialResult]]) -> str | None:
    """The best-ranked load at which every model with a valid run has one."""
    loads = [{trial.load_label for trial in trials if trial.row.valid} for trials in models]
    shared = set.intersection(*filter(None, loads)) if any(loads) else set()
    return next((t.load_label for trials in models for t in trials if t.load_label in shared), None)


def _advice(trials: Sequence[TrialResult], load: str | None, limits: slo.Slo) -> ModelAdvice:
    shown = next((trial for trial in trials if trial.load_label == load), trials[0])
    if not (
        valid := [trial for trial in trials if trial.row.valid and trial.row.ranked_throughput]
    ):
        failed = trials[0].row.has("run-failed")
        return ModelAdvice(shown, False, "Did not run" if failed else "No valid run")
    if fast_enough := [trial for trial in valid if trial.usable and trial.judge(limits).met]:
        best = max(fast_enough, key=lambda trial: trial.row.ranked_throughput or 0)
        return ModelAdvice(shown, True, f"Suits, at {best.load_label}")
    if (nearest := nearest_miss(valid, limits)) and nearest[1].missed:
        return ModelAdvice(shown, False, f"Too slow as measured: {nearest[1].missed}")
    return ModelAdvice(shown, False, "Its latency is unknown")
