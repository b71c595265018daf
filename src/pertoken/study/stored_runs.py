"""Which runs of a results folder a study resumes with, and when a new run replaces one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from pertoken import catalog, store
from pertoken.errors import StoreError
from pertoken.load.window import SteadyPlan
from pertoken.records.run import Run, SearchFacts
from pertoken.results import grouped
from pertoken.results.loader import is_valid
from pertoken.spec.deployment import Deployment
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Scenario
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder, deployment_key, trial_key
from pertoken.study import setup
from pertoken.study.quality_check import QualityCheck
from pertoken.study.schedule import Assignment
from pertoken.study.search import Search
from pertoken.units import counted


def whole_run(trial: Trial) -> Trial:
    return replace(trial, load=replace(trial.load, steady=False))


class _ReadOnlyFolder(RunFolder):
    def write(self, run: Run) -> None:
        """A search unmarks an answer that it lowers, but its replay must change nothing."""


class StudyRuns:
    """The runs in a results folder that belong to this study."""

    def __init__(self, results: Path, force: bool, settings: ReportSettings | None = None) -> None:
        """Searches are judged by the SLO of `settings`, or else by the folder's own."""
        self.results, self._settings = results, settings
        self.folders: dict[str, RunFolder] = {}
        # Whether some trial has no finished run.
        self.incomplete = False
        # One message for each attempt that did not replace an earlier run.
        self.errors: list[str] = []
        # The files of the quality checks that this command has tried.
        self.checked: set[Path] = set()
        self.force = force
        # Where the attempts of this command are kept, by run id.
        self._measured: dict[str, RunFolder] = {}
        # The id of each stored trial, by its key.
        self._ids: dict[str, str] = {}
        # By host and deployment: the finished runs by id, and the number of the present set-up.
        self._finished = defaultdict[tuple[str, str], dict[str, Run]](dict)
        self._setups: dict[tuple[str, str], int] = {}
        for path in results.glob("*"):
            self._index(RunFolder(path))

    def matched(self, assignment: Assignment) -> Assignment:
        """Give it the number of the stored set-up that is like its own, or else a new number."""
        stored = self._by_setup(assignment)
        alike = (n for n, runs in stored.items() if not setup.changes(runs, assignment.setup_facts))
        number = max(alike, default=max(stored, default=0) + 1)
        self._setups[assignment.host_name, deployment_key(assignment.stated)] = number
        if assignment.misfit and any(
            _proves_fit(run, assignment) for run in stored.get(number, [])
        ):
            # It has started here, whatever the planner says.
            assignment = assignment._replace(problem=None)
        return assignment._replace(setup=number)

    def folder(self, trial: Trial) -> RunFolder:
        """Where its run goes. It keeps the folder of an earlier id, as when its study has moved."""
        name = store.run_id(trial)
        if self._ids and not (self.results / name).exists():
            name = self._ids.get(trial_key(trial), name)
        return RunFolder(self.results / name)

    def folder_with(self, deployment: Deployment, trial: Trial) -> RunFolder:
        """The folder of the same trial with another of the study's deployments."""
        number = self._setups.get((trial.host, deployment_key(deployment)), 1)
        return self.folder(replace(trial, deployment=deployment, setup=number))

    def usable(self, trial: Trial) -> RunFolder | None:
        """What this command measured for the trial, or else a valid run from before."""
        folder = self.folder(trial)
        if measured := self._measured.get(folder.path.name):
            return measured if measured.finished else None
        return folder if is_valid(folder) and not self.force else None

    def usable_probe(self, trial: Trial, search: SearchFacts | None) -> RunFolder | None:
        """Like `usable`, but a rate search's probes are too short for a concurrency search."""
        too_short = search and search.goal == "concurrency" and self.goal(trial) == "rate"
        return None if too_short else self.usable(trial)

    def goal(self, trial: Trial) -> str | None:
        """What the search that measured this trial looked for, if one did."""
        search = (folder := self.usable(trial)) and folder.read().search
        return search.goal if search else None

    def at_any_level(self, trial: Trial) -> Iterator[tuple[RunFolder, Run]]:
        """The finished runs that differ from this trial only in concurrency, rate and repeat."""

        def key(trial: Trial) -> str:
            load = replace(trial.load, concurrency=1, rate=None)
            return trial_key(replace(trial, load=load, repeat=0, start=0, probe=False))

        wanted = key(trial)
        for run in self._finished[trial.host, deployment_key(trial.deployment)].values():
            if key(_with_present_kinds(run.trial)) == wanted:
                folder = RunFolder(self.results / run.id)
                yield folder, folder.read()

    def is_searched(self, assignment: Assignment, scenario: Scenario) -> bool:
        """Whether a search would measure nothing. It is replayed from its stored probes."""
        missing = []

        def stored(
            trial: Trial, plan: SteadyPlan, search: SearchFacts, *, again: bool = False
        ) -> RunFolder | None:
            if not again and (folder := self.usable_probe(trial, search)):
                return _ReadOnlyFolder(folder.path)
            missing.append(trial)
            return None

        if not self._by_setup(assignment):
            return False  # This saves the prediction that a search begins with.
        settings = self._settings or store.read_report_settings(self.results)
        search = Search(assignment, scenario, settings, stored)
        search.run(None)
        for start in range(assignment.deployment.starts):
            search.confirm_answer(start)
        return not missing

    def is_complete(self, assignment: Assignment) -> bool:
        """Whether nothing is left to measure, so that its servers need not start."""
        assignment = self.matched(assignment)
        searched = (self.is_searched(assignment, one) for one in assignment.scenarios if one.search)
        measured = all(map(self.usable, assignment.trials)) and all(searched)
        return measured and not self.needs_check(assignment)

    def needs_check(self, assignment: Assignment) -> bool:
        """Whether the answers of a matched assignment are still to be checked."""
        if not assignment.quality:
            return False
        check = QualityCheck(self.results, assignment)
        return check.file not in self.checked and (self.force or not check.is_finished)

    def has_finished_run(self, assignment: Assignment) -> bool:
        return assignment.setup in self._by_setup(assignment)

    def pending(self, assignments: Iterable[Assignment]) -> Iterator[Assignment]:
        """Those whose servers will be started: they have runs left, and no known problem."""
        return (a for a in assignments if not (self.matched(a).problem or self.is_complete(a)))

    def add(self, trial: Trial) -> None:
        folder = self.folder(trial)
        folder.relabel(trial.deployment)
        self.folders[folder.path.name] = folder

    def conclude(self, trial: Trial, attempt: RunFolder) -> RunFolder:
        """Returns where the attempt that has just ended is kept."""
        place = self.folder(trial)
        kept = self._measured[place.path.name] = self._keep(attempt, place)
        self.add(trial)
        if kept != place:
            self.errors.append(
                f"the earlier run of {place.path.name} is kept, because the new one failed or is "
                f"invalid; `pertoken report {kept.path}` shows why"
            )
        return kept

    def collect(self, received: RunFolder) -> bool:
        """Keep a run that a host finished after its connection was lost, unless it is here."""
        place = RunFolder(self.results / received.path.name)
        if not received.finished:
            return False
        run = received.read()
        if is_valid(place) and (place.read().date, place.read().written) == (run.date, run.written):
            return False
        received.write(run)  # This syncs it, before the host deletes its copy.
        self._keep(received, place)
        return True

    def notes(self, assignment: Assignment) -> Iterator[str]:
        """Why stored runs of a matched assignment are measured again, or might have to be."""
        stored = self._by_setup(assignment)
        own = stored.get(assignment.setup, [])
        if stored and not own:
            changed = " and ".join(setup.changes(stored[max(stored)], assignment.setup_facts))
            yield (
                f"{changed} changed since the stored runs, so these are new trials, named "
                f"setup {assignment.setup}. The old runs are kept."
            )
        if self.force or not stored:
            return
        if unchecked := sum(not run.setup for run in own):
            yield (
                f"an earlier version stored {counted(unchecked, 'run')} without the host's "
                "settings or the model's files; if those have changed, measure again with --force"
            )
        folders = map(self.folder, assignment.trials)
        if invalid := sum(folder.finished and not is_valid(folder) for folder in folders):
            yield f"it repeats {counted(invalid, 'run')} with an invalid result or damaged records"
        if whole := set(self._whole_runs(assignment)) - set(map(self.folder, assignment.trials)):
            yield (
                f"an earlier study measured {counted(len(whole), 'run')} over the whole run, and "
                "this one asks for steady state, so it measures again. The old runs are kept."
            )

    def _whole_runs(self, assignment: Assignment) -> Iterator[RunFolder]:
        for scenario in (one for one in assignment.scenarios if one.load.steady):
            trial = assignment.trial(scenario)
            whole = whole_run(trial)
            if scenario.search and not any(run.search for _, run in self.at_any_level(trial)):
                yield from (folder for folder, _ in self.at_any_level(whole))
            elif not (scenario.search or self.usable(trial)):
                repeats = (replace(whole, repeat=repeat) for repeat in range(trial.load.repeats))
                yield from (folder for one in repeats if (folder := self.folder(one)).finished)

    def _keep(self, attempt: RunFolder, place: RunFolder) -> RunFolder:
        """Only a finished run replaces a finished one, and only a valid run a valid one."""
        if attempt != place:
            if (attempt.finished, is_valid(attempt)) < (place.finished, is_valid(place)):
                return store.keep_beside(attempt, place)
            store.set_aside(place)
            attempt.move_to(place.path)
        self._index(place)
        return place

    def _index(self, folder: RunFolder) -> None:
        with suppress(StoreError):
            run = folder.read()
            if run.id == folder.path.name and not run.reported:
                self._ids[trial_key(_with_present_kinds(run.trial))] = run.id
                if run.status == "finished":
                    # Scrubbing may have changed the stored deployment, so its key is stored too.
                    key = run.setup.get("deployment") or deployment_key(run.trial.deployment)
                    self._finished[run.trial.host, key][run.id] = run

    def _by_setup(self, assignment: Assignment) -> dict[int, list[Run]]:
        runs = self._finished[assignment.host_name, deployment_key(assignment.stated)]
        return grouped(runs.values(), lambda run: run.trial.setup)


def _with_present_kinds(trial: Trial) -> Trial:
    """A GPU that was stored under its driver's name may have joined the catalogue since."""
    gpus = (replace(one, kind=one.kind and catalog.kind(one.kind)) for one in trial.gpus)
    return replace(trial, gpus=tuple(gpus))


def _proves_fit(run: Run, assignment: Assignment) -> bool:
    """A run that records no length had the study's, or else the model's whole context."""
    then, now = run.engine.max_model_len, assignment.deployment.max_model_len
    same_gpus = (
        _with_present_kinds(run.trial).gpus == assignment.trial(assignment.scenarios[0]).gpus
    )
    return same_gpus and (then or math.inf) >= (now or math.inf)
