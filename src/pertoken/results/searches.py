"""Which runs of a steady search may win a ranking."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from msgspec.structs import replace

from pertoken.results import grouped
from pertoken.results.settings import without
from pertoken.results.trials import TrialResult


def with_competing(
    trials: Sequence[TrialResult], may_win: Callable[[TrialResult], bool]
) -> Iterator[TrialResult]:
    """A search competes with its answer.

    If that cannot win, as under a stricter SLO, its probes at lower loads of the same kind compete.
    The closed-loop probes of a search for a rate never do: they have no bursts of arrivals.
    """
    answers = grouped((t for t in trials if t.row.search == "answer"), search_of)
    for trial in trials:
        if trial.searched and trial.row.search != "answer":
            lost = (level(each) for each in answers.get(search_of(trial), ()) if not may_win(each))
            trial = replace(trial, competes=0 < level(trial) < max(lost, default=0))
        yield trial


def goal(trial: TrialResult) -> str | None:
    return next((run.run.search.goal for run in trial.runs if run.run.search), None)


def search_of(trial: TrialResult) -> Hashable:
    # The size of a probe's window is the search's choice.
    varied = (f"load.{goal(trial)}", "load.requests", "load.duration")
    return trial.folder.parent, goal(trial), without(trial.settings, *varied)


def level(trial: TrialResult) -> float:
    row = trial.row
    return (row.request_rate if goal(trial) == "rate" else row.max_concurrency) or 0
