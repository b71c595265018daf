"""Decides which trial of one set of results is compared with which of another."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from pertoken import engines
from pertoken.results import grouped, searches
from pertoken.results.analysis import Results
from pertoken.results.ranking import may_win
from pertoken.results.row import source_group
from pertoken.results.settings import without
from pertoken.results.trials import TrialResult

Trials = list[TrialResult]
# A search measures at least this many loads.
_FEWEST_PROBES = 3


class Pairing(NamedTuple):
    pairs: list[tuple[TrialResult, TrialResult]]
    only_base: Trials
    only_new: Trials
    # The base's best load of each set-up that was taken for a search, though it has no mark.
    presumed_answers: Trials


def pair(base: Results, new: Results) -> Pairing:
    before, after = _trials(base), _trials(new)
    best_pairs, probes = [], set()
    for ours, theirs in _unmarked_searches(before, after):
        best = next((t for t in ours if may_win(t, base.report_settings.slo)), None)
        rival = next((t for t in theirs if may_win(t, new.report_settings.slo)), None)
        if best and rival:
            best_pairs.append((best, rival))
            # It may have been a sweep, so the loads that both sides have are still compared.
            shared = set(map(_load, ours)) & set(map(_load, theirs))
            probes |= {id(trial) for trial in (*ours, *theirs) if _load(trial) not in shared}
    before, after = ([t for t in side if id(t) not in probes] for side in (before, after))
    partner = _partners(before, after)
    taken = set(partner.values())
    return Pairing(
        pairs=[
            *(both for both in best_pairs if _load(both[0]) != _load(both[1])),
            *((before[one], after[partner[one]]) for one in sorted(partner)),
        ],
        only_base=[
            t for n, t in enumerate(before) if n not in partner and not _replaced(t, before)
        ],
        only_new=[trial for number, trial in enumerate(after) if number not in taken],
        presumed_answers=[best for best, _ in best_pairs],
    )


def _replaced(old: TrialResult, trials: Trials) -> bool:
    """Whether a resumed study measured this run of version 0.1 again, in steady state."""
    run = old.runs[0].run
    if run.seed is not None or run.reported or not run.trial.load.needs_steady_state:
        return False

    def setup(trial: TrialResult) -> Hashable:
        # The upgrade may have changed the engine and the driver too.
        varied = ("load", "probe", "engine", "image", "driver")
        return trial.folder.parent, without(trial.settings, *varied)

    steady = (t for t in trials if t.row.basis == "steady" and setup(t) == setup(old))
    return any(t.searched or t.load_label == old.load_label for t in steady)


def _unmarked_searches(before: Trials, after: Trials) -> Iterator[tuple[Trials, Trials]]:
    """Version 0.1 did not mark a search's runs. They show by loads that differ from run to run."""

    def setup(trial: TrialResult) -> Hashable:
        return source_group(trial.row), trial.row.model, _workload(trial), trial.name

    def unmarked(trials: Trials) -> bool:
        # Every later version stores the seed.
        runs = (trial.runs[0].run for trial in trials)
        old = all(run.seed is None and not (run.reported or run.search) for run in runs)
        return old and len(trials) >= _FEWEST_PROBES

    others = grouped(after, setup)
    for key, ours in grouped(before, setup).items():
        theirs = others.get(key, [])
        loads, other_loads = set(map(_load, ours)), set(map(_load, theirs))
        # A sweep that only lacks some of its loads must still be reported as incomplete.
        moved = unmarked(theirs) and loads - other_loads and other_loads - loads
        if unmarked(ours) and (moved or any(trial.row.search for trial in theirs)):
            yield ours, theirs


def _load(trial: TrialResult) -> str:
    """Searches are paired by what they looked for, whatever load they answered with."""
    return f"auto {searches.goal(trial)}" if trial.row.search else trial.load_label


def _workload(trial: TrialResult) -> str | None:
    """The label without what was added to tell it from other workloads of the same side."""
    return trial.runs[0].figures.workload


def _trials(results: Results) -> list[TrialResult]:
    """A search's answer stands for it. An invalid repeat counts only where none is valid."""
    trials = (trial for trial in results.trials if trial.row.search != "probe")
    groups = grouped(trials, lambda t: (t.folder.parent, without(t.settings))).values()
    return [trial for same in groups for trial in [t for t in same if t.row.valid] or same[:1]]


def _partners(before: Sequence[TrialResult], after: Sequence[TrialResult]) -> dict[int, int]:
    """Pair trials of the same workload and load, by the fewest other differences."""
    other_models = {t.row.model for t in before}.isdisjoint(t.row.model for t in after)

    def work(trial: TrialResult) -> Hashable:
        if len(before) == len(after) == 1:
            return source_group(trial.row)
        return source_group(trial.row), _workload(trial), _load(trial)

    # Trials with equal settings are paired first, which avoids comparing each with every other.
    likenesses: list[Callable[[TrialResult], Hashable]] = [
        lambda trial: (work(trial), without(trial.settings)),
        lambda trial: (work(trial), trial.row.model),
        lambda trial: (work(trial), trial.deployment.family_key),
    ]
    partner: dict[int, int] = {}
    for likeness in likenesses + [work] * other_models:
        alike = defaultdict(list)
        for one in set(range(len(before))) - set(partner):
            alike[likeness(before[one])].append(one)
        left = set(range(len(after))) - set(partner.values())
        pairs = [(one, other) for other in left for one in alike[likeness(after[other])]]
        partner |= _nearest(pairs, lambda pair: _distance(before[pair[0]], after[pair[1]]))
    return partner


def _nearest(
    pairs: Sequence[tuple[int, int]], distance: Callable[[tuple[int, int]], tuple[int, ...]]
) -> dict[int, int]:
    """A trial with two equally near partners gets neither: a guess could hide a regression."""
    partner: dict[int, int] = {}
    settled_before, settled_after = set[int](), set[int]()
    for _, level in sorted(grouped(pairs, distance).items()):
        free = [(a, b) for a, b in level if a not in settled_before and b not in settled_after]
        ones, others = Counter(a for a, _ in free), Counter(b for _, b in free)
        partner |= {a: b for a, b in free if ones[a] == others[b] == 1}
        settled_before.update(ones)
        settled_after.update(others)
    return partner


def _distance(base: TrialResult, new: TrialResult) -> tuple[int, ...]:
    keys = {key for key, _ in base.settings.items() ^ new.settings.items()}
    other_folder = base.folder.parent.name != new.folder.parent.name
    ours, theirs = (engines.of(trial.deployment).stated_flags.items() for trial in (base, new))
    flags, renamed = len(dict(ours ^ theirs)), base.deployment.name != new.deployment.name
    return "gpus" in keys, len(keys), flags, renamed, base.row.id != new.row.id, other_folder
