"""Decides which imported runs did the same work, where their files state no fixed lengths."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pertoken.records.run import UNKNOWN_DATASET
from pertoken.results import grouped
from pertoken.results.settings import lengths_label

if TYPE_CHECKING:
    from pertoken.results.trials import RunResult

# The setting that holds the label which all runs of one workload share.
LENGTHS = "workload.lengths"
# Runs of one workload may differ by this share in their mean lengths.
_TOLERANCE = 0.08
# A small sample of prompts of varied length differs by more, up to this share.
_WIDEST_TOLERANCE = 0.25


def with_shared_lengths(runs: Sequence["RunResult"]) -> list["RunResult"]:
    """Give each such run the label of the largest run of its family that had similar lengths."""
    unstated = (run for run in runs if _dataset(run) and run.figures.mean_input_tokens)
    labels = {}
    for of_family in grouped(unstated, lambda run: run.run.trial.deployment.family_key).values():
        leaders: dict[str, RunResult] = {}
        for run in sorted(of_family, key=_precedence):
            label = next((text for text, leader in leaders.items() if _alike(leader, run)), None)
            if label is None:
                label = _new_label(run, leaders)
                leaders[label] = run
            labels[run.folder] = {LENGTHS: label}
    return [replace(run, settings={**run.settings, **labels.get(run.folder, {})}) for run in runs]


def _dataset(run: "RunResult") -> str | None:
    return run.settings.get("workload.path") if run.run.reported else None


def _lengths(run: "RunResult") -> tuple[float, float]:
    return run.figures.mean_input_tokens or 0, run.figures.mean_output_tokens or 0


def _precedence(run: "RunResult") -> tuple[object, ...]:
    """Runs that name their data set lead, so that two data sets never meet under a third run."""
    row = run.figures
    return not row.valid, _dataset(run) == UNKNOWN_DATASET, -(row.completed or 0), _lengths(run)


def _alike(leader: "RunResult", run: "RunResult") -> bool:
    if _dataset(run) not in (_dataset(leader), UNKNOWN_DATASET):
        return False
    inputs, outputs = zip(_lengths(leader), _lengths(run), strict=True)
    by_chance = min(2 / math.sqrt(run.figures.completed or math.inf), _WIDEST_TOLERANCE)

    def near(means: Sequence[float], varied: bool) -> bool:
        return max(means) <= min(means) * (1 + max(_TOLERANCE, by_chance if varied else 0))

    # A mean that is a whole number shows that the requests all had one length.
    varied = all(mean % 1 for mean in inputs)
    return (
        leader.figures.input_only == run.figures.input_only
        and near(inputs, varied)
        and near(outputs, varied and any(mean % 1 for mean in outputs))
    )


def _new_label(run: "RunResult", leaders: dict[str, "RunResult"]) -> str:
    rounded, precise = (lengths_label(run.figures, digits) for digits in (2, 4))
    if rounded not in leaders:
        return rounded
    named = f"{precise}, {_dataset(run)}"
    return named if precise in leaders or _dataset(run) != _dataset(leaders[rounded]) else precise
