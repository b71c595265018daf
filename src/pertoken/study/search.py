"""Runs the search of `load: auto` on real trials, and says what it found and what it cost."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from pertoken import workloads
from pertoken.deploy.nginx import PeakLoad
from pertoken.load.window import SteadyPlan
from pertoken.records.run import Run, SearchFacts
from pertoken.results import slo
from pertoken.results.loader import load_results
from pertoken.results.names import load_label
from pertoken.results.trials import TrialResult
from pertoken.spec.load import Load
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Scenario, Searched
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder
from pertoken.study import bracket_search
from pertoken.study.bracket_search import Levels, Probe, rounded_rate
from pertoken.study.probes import closed_plan, poisson_plan, probe_of, probe_plan, untrusted
from pertoken.study.rate_search import search_rate
from pertoken.study.schedule import Assignment
from pertoken.units import duration_text, usd_text

# Where the planner knows neither the model nor the hardware.
_BLIND_START = {"concurrency": 4.0, "rate": 1.0}
# The search gives up when this many loads in a row could not be trusted.
_MOST_UNTRUSTED = 3
# An answer that its repeats do not bear out is lowered by this factor, so many times on one start.
_STEP_DOWN, _MOST_STEPS_DOWN = 0.94, 3


class Measurer(Protocol):
    def __call__(
        self, trial: Trial, plan: SteadyPlan, search: SearchFacts, *, again: bool = False
    ) -> RunFolder | None:
        """The finished run of a trial, which is measured unless it is stored or `again` is set."""


class Search:
    """One scenario's search on one deployment."""

    def __init__(
        self,
        assignment: Assignment,
        scenario: Scenario,
        settings: ReportSettings,
        measure: Measurer,
    ) -> None:
        assert scenario.search
        self._assignment, self._scenario, self._measure = assignment, scenario, measure
        self._settings, self._limits = settings, settings.slo
        self._facts = SearchFacts(goal=scenario.search)
        # Every load that was probed, with its plan and its pooled runs.
        self._probed: dict[Load, tuple[SteadyPlan, TrialResult]] = {}
        self._answer: Load | None = None
        self._answer_runs: list[RunFolder] = []
        self._stopped = ""

    def run(self, usd_per_hour: float | None) -> str:
        """Search, and return the conclusion."""
        steady_rate = self._scenario.load.steady and self._facts.goal == "rate"
        conclusion = self._find_rate() if steady_rate else self._find_by_bracket()
        if self._stopped:
            self._answer = None
            return self._stopped
        return f"{conclusion}{self._distrust()}. {self._cost(usd_per_hour)}"

    @property
    def concluded(self) -> bool:
        """Whether it came to its end on servers that worked, with an answer or without one."""
        return not self._stopped and any(trial.row.valid for _, trial in self._probed.values())

    @property
    def answer(self) -> Load | None:
        return self._answer

    def confirm_answer(self, start: int, note: Callable[[str], None] = lambda _: None) -> None:
        """Measure the answer's repeats on this start of the servers, and mark them as such.

        An answer is close to the limit, so all its runs together may miss it. It is then lowered.
        """
        missed = self._measure_answer(start)
        for _ in range(_MOST_STEPS_DOWN):
            if not (missed and (old := self._answer) and (new := self._lower(old))):
                return
            note(
                f"over all its runs, {load_label(old)} does not hold after all, with {missed}, "
                f"so the search goes down to {load_label(new)}"
            )
            self._replace_answer(old, new)
            missed = self._measure_answer(start)

    def _measure_answer(self, start: int) -> str:
        """Returns the limits that its runs so far miss, when pooled."""
        if (load := self._answer) is None:
            return ""
        plan, probed = self._probed[load]
        # A repeat that would fail is measured to its end, so that it counts with the others.
        plan, facts = replace(plan, limits={}), replace(self._facts, answer=True)
        for repeat in range(max(load.repeats, len(probed.runs) if start == 0 else 1)):
            if not (folder := self._measure(self._trial(load, repeat, start), plan, facts)):
                return ""
            self._answer_runs.append(folder)
        pooled = self._pooled(self._answer_runs)
        return next(filter(None, (each.judge(self._limits).missed for each in pooled)), "")

    def _lower(self, load: Load) -> Load | None:
        """The next load down. A search of whole runs needs none, as all its probes are ranked."""
        if not load.steady:
            return None
        if self._facts.goal == "rate" and load.rate:
            return self._at(rounded_rate(load.rate * _STEP_DOWN))
        users = math.floor((load.concurrency or 0) * _STEP_DOWN)
        return self._at(users) if users else None

    def _replace_answer(self, old: Load, new: Load) -> None:
        for folder in self._answer_runs:
            folder.write(replace(folder.read(), search=self._facts))
        self._probed.setdefault(new, self._probed[old])
        self._answer, self._answer_runs = new, []

    def _find_rate(self) -> str:
        load, limits = self._scenario.load, self._limits

        def closed(users: float) -> Load:
            unpaced = replace(
                load, rate=None, arrivals="poisson", burstiness=1, concurrency=int(users)
            )
            return replace(unpaced, requests=None, duration=None)

        found = search_rate(
            lambda users: self._probe(users, closed(users), closed_plan(limits)),
            lambda rate, *expected: self._probe(
                rate, self._at(rate), poisson_plan(limits, *expected)
            ),
            start=round(self._start("concurrency")),
            ceiling=load.concurrency or PeakLoad().streams,
            slo=limits,
        )
        if self._stopped or not found.poisson:
            return self._stopped or self._no_answer(found.closed, closed(found.closed[0].level))
        if found.answer:
            above = next((each for each in found.poisson if each.level > found.answer.level), None)
            text = self._answer_with_rate(found.answer)
            if above is None:
                return text
            verdict = "is too close to the limit" if self._held(above) else "does not hold"
            return f"{text}; {load_label(self._at(above.level))} {verdict}"
        if self._held(lowest := found.poisson[0]):
            return (
                f"{self._answer_with_rate(lowest)}; but the longest prompts come close to "
                "the limit, so another run at this rate may miss it"
            )
        return self._no_answer(found.poisson, self._at(lowest.level))

    def _answer_with_rate(self, probe: Probe) -> str:
        self._answer = load = self._at(probe.level)
        users = self._probed[load][1].row.users_at_rate
        within = f"{slo.within(self._limits)} and" if self._limits else ""
        at_once = f"{users:,} users at once" if users > 1 else "one user"
        return (
            f"it sustains {load_label(load)}{within} without a growing backlog, which is "
            f"about {at_once} and {probe.throughput:,.0f} output tok/s"
        )

    def _held(self, probe: Probe) -> bool:
        """Whether a trusted probe met the SLO as measured, though perhaps without a margin."""
        row = self._probed[self._at(probe.level)][1].row
        return bool(row.meets_slo) and math.isfinite(probe.slo_ratio)

    def _find_by_bracket(self) -> str:
        scenario, limits = self._scenario, self._limits
        plan = probe_plan(scenario.load, limits)
        levels = Levels(whole=False, ceiling=math.inf)
        if self._facts.goal == "concurrency":
            users = workloads.kind(scenario.workload).max_concurrency()
            ceiling = min(filter(None, [PeakLoad().streams, scenario.load.requests, users]))
            levels = Levels(whole=True, ceiling=ceiling)
        probes = bracket_search.search(
            lambda level, runs: self._probe(level, self._at(level), plan, runs),
            self._start(self._facts.goal),
            levels,
        )
        if self._stopped or (best := bracket_search.answer(probes)) is None:
            return self._stopped or self._no_answer(probes, self._at(probes[0].level))
        self._answer, wanted = self._at(best.level), slo.describe(limits)
        text = f"{load_label(self._answer)} at {best.throughput:,.0f} output tok/s"
        above = next((probe for probe in probes if probe.level > best.level), None)
        if above is None:
            return f"no limit was found up to {text}"
        if above.passes or not limits:
            return f"the knee is {text}" + (f", and meets {wanted}" if limits else "")
        doubt = "" if best.certain else "; it is within noise of the limit"
        missed = load_label(self._at(above.level))
        return f"the most that meets {wanted} is {text}, and {missed} does not{doubt}"

    def _probe(self, level: float, load: Load, plan: SteadyPlan, runs: int = 1) -> Probe | None:
        folders = [self._trusted_run(self._trial(load, repeat), plan) for repeat in range(runs)]
        pooled = self._pooled([folder for folder in folders if folder])
        if None in folders or not pooled:
            self._stopped = "the search was cut short; run again to go on with it"
            return None
        # An invalid repeat stands apart from the others, and fails the probe.
        trial = min(pooled, key=lambda trial: trial.row.valid)
        if (check := trial.judge(self._limits)).unknown and check.met is None:
            # A lower load would not make the figure known, so no probe could pass.
            self._stopped = (
                f"the search stopped, because these runs have no {check.unknown} and so cannot "
                "meet the SLO; remove that limit, or use a workload and load that have the figure"
            )
            return None
        self._probed[load] = plan, trial
        latest = [untrusted(each.row) for _, each in self._probed.values()][-_MOST_UNTRUSTED:]
        if len(latest) == _MOST_UNTRUSTED and all(latest):
            self._stopped = (
                f"the search stopped, because its last {_MOST_UNTRUSTED} probes were {latest[-1]} "
                "and cannot be trusted; see their findings, and run it again with --force"
            )
            return None
        return probe_of(level, trial, self._limits)._replace(runs=runs)

    def _trusted_run(self, trial: Trial, plan: SteadyPlan) -> RunFolder | None:
        """A run that cannot be trusted gets one more try, as does one that another SLO stopped."""
        if (folder := self._measure(trial, plan, self._facts)) is None:
            return None
        earlier = RunFolder(folder.attempt(folder.attempts))
        retry = self._is_untrusted(folder) and not self._is_untrusted(earlier)
        if retry or _stopped_by_another_slo(folder.read(), plan):
            return self._measure(trial, plan, self._facts, again=True)
        return folder

    def _pooled(self, folders: list[RunFolder]) -> list[TrialResult]:
        """Worse answers fail no probe, or a resumed search would go down to the lowest load."""
        return load_results(folders, self._settings, quality=False).trials

    def _is_untrusted(self, folder: RunFolder) -> bool:
        return folder.finished and any(map(untrusted, load_results([folder], self._settings).rows))

    def _at(self, level: float) -> Load:
        return self._scenario.at(level).load

    def _trial(self, load: Load, repeat: int, start: int = 0) -> Trial:
        trial = self._assignment.trial(Scenario(self._scenario.workload, load), repeat, start)
        return replace(trial, probe=load.steady)

    def _start(self, key: Searched) -> float:
        scenario = replace(self._scenario, search=key)
        row = self._assignment.predict_if_possible(scenario, self._settings)
        level = row and (row.request_throughput if key == "rate" else row.max_concurrency)
        return level or _BLIND_START[key]

    def _no_answer(self, probes: Sequence[Probe], lowest: Load) -> str:
        if math.isinf(probes[0].slo_ratio):
            return f"no probe was valid and trusted, down to {load_label(lowest)}"
        who = "even one user" if probes[0].alone else f"every load down to {load_label(lowest)}"
        return (
            f"{who} misses {slo.describe(self._limits)}" if self._limits else f"{who} overloads it"
        )

    def _distrust(self) -> str:
        found = [
            f"{load_label(load)} was {code}"
            for load, (_, trial) in self._probed.items()
            if (code := untrusted(trial.row))
        ]
        text = f". Twice in a row, {', and '.join(found)}, so the server may well sustain more"
        return text if found else ""

    def _cost(self, usd_per_hour: float | None) -> str:
        runs = [result.run for _, trial in self._probed.values() for result in trial.runs]
        seconds = sum(run.client.ended * run.engine.speed_up for run in runs if run.client)
        simulated = "simulated " if runs[0].source == "simulated" else ""
        text = f"The search took {len(runs)} runs and {duration_text(seconds)} of {simulated}load"
        if self._answer and (lifetime := self._probed[self._answer][1].row.mean_e2el_ms):
            text += f" ({seconds * 1000 / lifetime:,.0f} request lifetimes)"
        if usd_per_hour and not simulated:
            text += f", which cost {usd_text(usd_per_hour * seconds / 3600)}"
        return f"{text}."


def _stopped_by_another_slo(run: Run, plan: SteadyPlan) -> bool:
    """Whether the run was stopped early for a limit that is now wider or gone."""
    missed = run.client.window.missed if run.client and run.client.window else {}
    wall_limits = {name: limit / run.engine.speed_up for name, limit in plan.limits.items()}
    return any(wall_limits.get(name, math.inf) > limit * 1.0001 for name, limit in missed.items())
