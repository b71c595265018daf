"""One try: start a candidate, find its highest load, and check its answers."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from pertoken.errors import StoreError
from pertoken.load.window import SteadyPlan
from pertoken.records.run import SearchFacts
from pertoken.results.loader import load_results
from pertoken.results.trials import TrialResult
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder, deployment_key
from pertoken.study.host_session import HostSession
from pertoken.study.probes import untrusted
from pertoken.study.schedule import Assignment
from pertoken.study.search import Search
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.trial_runner import TrialRunner

# A search's first rate is an estimate, and its answer is seldom more than this factor above it.
_FIRST_RATE_DOUBT = 1.2
# A load that misses the SLO is taken to be this factor above the highest that would not.
_MISS = 1.06

Ending = Literal["answered", "given up", "crashed", "no answer", "unfinished"]


class Try(NamedTuple):
    assignment: Assignment
    ending: Ending
    # All its runs, and those that stand for it in a table.
    folders: list[RunFolder]
    shown: list[RunFolder]
    # Its output tokens a second within the SLO. For a try that was given up, an estimate.
    throughput: float | None = None
    # The runs at the load that its search answered with.
    answer: TrialResult | None = None
    # The lowest load above that which missed the SLO, as a multiple of it.
    next_miss: float | None = None
    # Why it crashed, was given up or has no answer.
    reason: str = ""
    findings: frozenset[str] = frozenset()

    @property
    def may_win(self) -> bool:
        row = self.answer and self.answer.row
        return bool(row and row.valid and row.sustained and row.meets_slo is not False)


class Effort(NamedTuple):
    """What some stored runs took. It leaves out stops and quality checks."""

    starts: int
    runs: int
    start_seconds: float
    load_seconds: float

    @property
    def seconds(self) -> float:
        return self.start_seconds + self.load_seconds

    @classmethod
    def of(cls, folders: Iterable[RunFolder]) -> "Effort":
        runs = [folder.read() for folder in set(folders)]
        starts = {
            (deployment_key(run.trial.deployment), run.trial.gpus, run.trial.start): run.phases
            for run in runs
        }
        starting = sum(own.get("download", 0) + own.get("start", 0) for own in starts.values())
        loading = sum(run.client.ended for run in runs if run.client)
        return cls(len(starts), len(runs), starting, loading)


class TryRunner:
    def __init__(
        self,
        host: HostSession,
        assignment: Assignment,
        runs: StudyRuns,
        *,
        to_beat: float = 0.0,
        stored_only: bool = False,
        retry_crash: bool = False,
    ) -> None:
        """It is given up once it cannot reach `to_beat` output tokens a second."""
        self._host, self._runs, self._assignment = host, runs, runs.matched(assignment)
        self._settings = host.study.report_settings
        self._runner = TrialRunner(host, assignment, runs)
        self._to_beat, self._stored_only, self._retry_crash = to_beat, stored_only, retry_crash
        self._probes: dict[str, TrialResult] = {}
        self._folders: dict[str, RunFolder] = {}
        self._estimate: float | None = None
        self._why_given_up = ""
        self._crash: str | None = None
        self._unfinished = False

    def run(self, *, starts: int = 1, may_be_ranked: bool = True) -> Try:
        """A try that may not be ranked is stored as probes, which name no winner."""
        scenario, note = self._assignment.scenarios[0], self._host.progress.note
        search = Search(self._assignment, scenario, self._settings, self._measure)
        conclusion, self._to_beat = search.run(None), 0.0
        if search.concluded:
            self._runner.forget_answer(scenario)
        for start in range(starts):
            if may_be_ranked:
                search.confirm_answer(start, note)
            if start == 0 and search.concluded and not self._crash:
                self._check_quality()
            self._runner.stop_servers()
        return self._try(search, conclusion)

    def _check_quality(self) -> None:
        if not (self._stored_only and self._runs.needs_check(self._assignment)):
            self._runner.check_quality()
        self._unfinished |= self._runs.needs_check(self._assignment)

    def _measure(
        self, trial: Trial, plan: SteadyPlan, search: SearchFacts, *, again: bool = False
    ) -> RunFolder | None:
        place = self._runs.folder(trial)
        if self._crash or self._gives_up(trial, search):
            return None
        stored = not again and self._runs.usable_probe(trial, search)
        known_crash = not (stored or self._retry_crash or self._runs.force) and _crash_in(place)
        folder = None
        if known_crash:
            self._runs.add(trial)
        elif stored or not self._stored_only:
            folder = self._runner.ensure(trial, plan, search, again=again)
        if folder:
            self._folders[place.path.name] = folder
            self._probes[place.path.name] = pooled([folder], self._settings, quality=False)
        elif crash := not self._host.stop.is_set() and _crash_in(place):
            self._crash, self._folders[place.path.name] = crash, place
        else:
            self._unfinished = True
        return folder

    def _gives_up(self, upcoming: Trial, search: SearchFacts) -> bool:
        """Whether it cannot win any more. Giving up saves the long probes at a rate."""
        probes = [one for one in self._probes.values() if one.row.valid and not untrusted(one.row)]
        if not probes or self._estimate:
            return bool(self._estimate)
        own = [one for one in probes if bool(one.row.request_rate) == (search.goal == "rate")]
        tokens = probes[-1].row.mean_output_tokens or 0

        def speed(one: TrialResult) -> float:
            return (one.row.request_rate or 0) * tokens or one.rough_throughput

        # Past its limit a server may slow down, so a load that held can be faster than a miss.
        held = max((speed(one) for one in own if not _missed(one)), default=0)
        lowest = min(filter(speed, filter(_missed, own)), key=speed, default=None)
        first = (upcoming.load.rate or 0) * tokens
        if lowest and max(speed(lowest), held) <= self._to_beat:
            self._estimate = max(speed(lowest) / _MISS, held)
            self._why_given_up = (
                f"since it did not hold {lowest.load_label}, and was already behind"
            )
        elif first and not own and first * _FIRST_RATE_DOUBT < self._to_beat:
            self._estimate = first
            self._why_given_up = f"since it would reach only about {first:,.0f} output tok/s"
        return bool(self._estimate)

    def _try(self, search: Search, conclusion: str) -> Try:
        folders, probes = list(self._folders.values()), list(self._probes.values())
        runs = [folder.read() for folder in folders]
        found = Try(
            self._assignment,
            "unfinished",
            folders,
            shown=folders[-1:],
            findings=frozenset(each.code for one in probes for each in one.row.findings),
        )
        if self._crash:
            return found._replace(ending="crashed", reason=self._crash)
        if self._estimate:
            return found._replace(
                ending="given up", throughput=self._estimate, reason=self._why_given_up
            )
        if not (load := search.answer):
            if self._unfinished:
                return found
            return found._replace(ending="no answer", reason=conclusion)
        shown = [
            folder for folder, run in zip(folders, runs, strict=True) if run.trial.load == load
        ]
        if not shown:
            return found
        answer = pooled(shown, self._settings)
        missed = (one.row.request_rate or 0 for one in probes if _missed(one))
        above = (rate / load.rate for rate in missed if load.rate)
        return found._replace(
            ending="unfinished" if self._unfinished else "answered",
            shown=shown,
            throughput=answer.row.output_throughput,
            answer=answer,
            next_miss=min((share for share in above if share > 1), default=None),
        )


def pooled(
    folders: list[RunFolder], settings: ReportSettings, *, quality: bool = True
) -> TrialResult:
    """The runs as one trial. If some are invalid, those alone are returned."""
    trials = load_results(folders, settings, quality=quality).trials
    return min(trials, key=lambda one: one.row.valid)


def _missed(probe: TrialResult) -> bool:
    return probe.row.meets_slo is False or not probe.row.sustained


def _crash_in(folder: RunFolder) -> str | None:
    """Why its servers did not start, or died. A lost connection leaves no facts of the client."""
    with suppress(StoreError):
        run = folder.read()
        return run.error if run.status == "failed" or run.client else None
    return None
