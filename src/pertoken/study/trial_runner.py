"""Measures an assignment's missing trials. Its servers are started only if one is missing."""

from operator import attrgetter

from msgspec.structs import replace

from pertoken import store
from pertoken.deploy import kv_cache
from pertoken.errors import ServerError
from pertoken.load.window import SteadyPlan
from pertoken.measure.jobs import steady_plan
from pertoken.measure.trial import failed
from pertoken.records.quality import Replies
from pertoken.records.run import Run, SearchFacts
from pertoken.results.names import load_label
from pertoken.spec.study import Scenario
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder
from pertoken.study import host_checks
from pertoken.study.budget import usd_per_hour
from pertoken.study.host_session import HostSession
from pertoken.study.live_load import LiveLoad
from pertoken.study.quality_check import QualityCheck
from pertoken.study.schedule import Assignment
from pertoken.study.search import Search
from pertoken.study.servers import Servers
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.worker_count import WorkerCount


def _is_for_rate(scenario: Scenario) -> bool:
    return scenario.search == "rate"


class TrialRunner:
    def __init__(self, host: HostSession, assignment: Assignment, runs: StudyRuns) -> None:
        self._host, self._assignment, self._runs = host, runs.matched(assignment), runs
        self._settings = host.study.report_settings
        self._servers: Servers | None = None
        self._start_error: str | None = None
        self._workers = WorkerCount(self._assignment)

    def run(self) -> None:
        assignment, progress = self._assignment, self._host.progress
        searches = self._searches()
        with progress.about(assignment.label):
            self._note_what_is_stored()
            for start in range(assignment.deployment.starts):
                for trial in (trial for trial in assignment.trials if trial.start == start):
                    self.ensure(trial, steady_plan(trial.load, self._settings.slo))
                for scenario, search in searches:
                    if start == 0:
                        progress.note(search.run(usd_per_hour(self._host)))
                    if start == 0 and search.concluded:
                        self.forget_answer(scenario)
                    search.confirm_answer(start, progress.note)
                # The check waits for a start that is needed anyway, if there is one.
                if self._servers or start == assignment.deployment.starts - 1:
                    self.check_quality()
                self.stop_servers()

    def check_quality(self) -> None:
        """Check its answers, unless they are stored already. It leaves the servers running."""
        if not self._assignment.quality:
            return
        check = QualityCheck(self._runs.results, self._assignment)
        check.update()
        # A variant without a run cannot win, but its rivals need a baseline's answers.
        useful = check.is_baseline or self._runs.has_finished_run(self._assignment)
        if useful and self._runs.needs_check(self._assignment):
            self._ask(check)

    def _ask(self, check: QualityCheck) -> None:
        stop, replies = self._host.stop, None
        if not stop.is_set():
            servers = self._started()
            error = self._start_error
            replies = Replies(error=error) if error else servers.check_quality(check.suite)
        if replies is None or (replies.error and stop.is_set()):
            self._runs.incomplete = True
            return
        check.keep(replies)
        self._runs.checked.add(check.file)
        if replies.error:
            subject = f"{self._host.name}: {self._assignment.label}"
            self._runs.errors.append(f"{subject}: the quality check failed: {replies.error}")
        elif verdict := check.verdict:
            self._host.progress.note(f"quality: {verdict.outcome}")

    def _searches(self) -> list[tuple[Scenario, Search]]:
        # Searches for a concurrency come first, because a search for a rate can use their probes.
        assignment = self._assignment
        searched = sorted((one for one in assignment.scenarios if one.search), key=_is_for_rate)
        return [(one, Search(assignment, one, self._settings, self.ensure)) for one in searched]

    def _note_what_is_stored(self) -> None:
        trials, note = self._assignment.trials, self._host.progress.note
        if done := sum(bool(self._runs.usable(trial)) for trial in trials):
            note(f"{done} of {len(trials)} trials are finished already")
        for text in self._runs.notes(self._assignment):
            note(text)

    def forget_answer(self, scenario: Scenario) -> None:
        """Unmark the stored answer, since an earlier search may have had another SLO."""
        # Searches that differ in the key which they do not search for each have their own answer.
        given = attrgetter("concurrency" if _is_for_rate(scenario) else "rate")
        for folder, run in self._runs.at_any_level(self._assignment.trial(scenario)):
            own = given(run.trial.load) == given(scenario.load)
            if own and run.search and run.search.answer and run.search.goal == scenario.search:
                folder.write(replace(run, search=replace(run.search, answer=False)))

    def ensure(
        self,
        trial: Trial,
        plan: SteadyPlan,
        search: SearchFacts | None = None,
        *,
        again: bool = False,
    ) -> RunFolder | None:
        """The finished run of this trial, which is measured unless it is stored already."""
        if folder := None if again else self._runs.usable_probe(trial, search):
            self._runs.add(trial)
        elif not self._host.stop.is_set():
            folder = self._measure(trial, plan, search)
        if not (folder and folder.finished):
            self._runs.incomplete = True
            return None
        own = search and self._runs.goal(trial) in (None, search.goal)
        if own and (run := folder.read()).search != search:
            folder.write(replace(run, search=search))
        return folder

    def _measure(
        self, trial: Trial, plan: SteadyPlan, search: SearchFacts | None
    ) -> RunFolder | None:
        """Returns the folder in which the attempt is kept, however it ended."""
        servers = self._started()
        if self._start_error and self._host.stop.is_set():
            return None
        run = replace(servers.new_run(trial), id=self._runs.folder(trial).path.name, search=search)
        attempt = store.begin_attempt(self._runs.results, run)
        self._host.live = LiveLoad(attempt, run.engine.speed_up)
        try:
            workers = self._workers.choose(trial, run)
            sent = replace(trial, load=replace(trial.load, workers=workers))
            run = self._attempted(sent, run, attempt, plan)
            attempt.write_logs(self._host.connect().logs())
        finally:
            self._host.live = None
            folder = self._runs.conclude(trial, attempt)
        if run.error and self._start_error is None:
            self._host.progress.note(run.error)
            self.stop_servers()  # The next trial gets new ones.
        elif not self._host.stop.is_set() and self._workers.raise_after(trial, folder, workers):
            self._host.progress.note("the load generator was the limit, so it gets more workers")
            return self._measure(trial, plan, search)
        return folder

    def _attempted(self, trial: Trial, run: Run, attempt: RunFolder, plan: SteadyPlan) -> Run:
        counts = {"start": trial.start, "repeat": trial.repeat}
        which = "".join(f", {name} {count + 1}" for name, count in counts.items() if count)
        subject = f"{self._assignment.label}, {load_label(trial.load)}{which}"
        try:
            if self._start_error:
                raise ServerError(self._start_error)
            with self._host.progress.about(subject):
                return self._started().measure(
                    trial, run, attempt, plan, self._baseline_capacity(trial)
                )
        except ServerError as error:
            attempt.write(run := failed(run, error))
            return run

    def _started(self) -> Servers:
        if self._servers is None:
            self._servers = Servers(self._host, self._assignment)
            try:
                if self._start_error is None:
                    upcoming = host_checks.next_model(self._host, self._assignment, self._runs)
                    self._servers.start(upcoming=upcoming)
            except ServerError as error:
                self._start_error = str(error)
                self._host.progress.note(self._start_error)
        return self._servers

    def stop_servers(self) -> None:
        servers, self._servers = self._servers, None
        if servers:
            servers.stop()

    def _baseline_capacity(self, trial: Trial) -> int | None:
        """Every cache tier gets as many users as the baseline, though a connector takes memory."""
        if trial.deployment.kv_tier in (None, "none"):
            return None
        folder = self._runs.folder_with(kv_cache.baseline(trial.deployment), trial)
        return folder.read().engine.kv_cache_tokens if folder.finished else None
