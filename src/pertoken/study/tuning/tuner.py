"""Tunes one deployment on one host: tries candidates while that pays, then confirms the best."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from pertoken.results.loader import is_valid
from pertoken.store import RunFolder
from pertoken.study.host_session import HostSession
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.tuning import lanes
from pertoken.study.tuning.space import Space
from pertoken.study.tuning.strategy import Candidate, Strategy, Tried
from pertoken.study.tuning.tries import Effort, Try, TryRunner, pooled

# If the best falls behind another once it is confirmed, that one is confirmed too, up to so many.
_MOST_CONFIRMED = 3


class Tuning(NamedTuple):
    host: HostSession
    space: Space
    # The results folder, and the valid runs that it held before this command.
    results: Path
    earlier: frozenset[RunFolder]
    strategy: Strategy
    # In the order in which they were made, from the defaults on.
    tries: dict[Candidate, Try]
    # The same candidates, measured again on fresh starts and on the whole host.
    confirmed: dict[Candidate, Try]
    # Why it tried no more.
    ending: Literal["converged", "limit", "defaults crashed"]

    @property
    def latest(self) -> dict[Candidate, Try]:
        return self.tries | self.confirmed

    @property
    def finished(self) -> bool:
        tries = self.latest.values()
        return self.ending == "converged" and all(one.ending != "unfinished" for one in tries)

    def speed(self, candidate: Candidate, one: Try) -> float | None:
        return one.throughput and self.space.speed(one.throughput, one.assignment, candidate)

    def best_of(self, tries: dict[Candidate, Try]) -> Candidate | None:
        sound = (candidate for candidate, one in tries.items() if one.may_win)
        return max(sound, key=lambda each: self.speed(each, tries[each]) or 0, default=None)

    @property
    def winner(self) -> Candidate | None:
        """The best that was confirmed, unless a limit came before that."""
        confirmed = {key: one for key, one in self.confirmed.items() if one.ending == "answered"}
        return self.best_of(confirmed if self.space.defaults in confirmed else self.latest)


class Tuner:
    def __init__(
        self, host: HostSession, runs: StudyRuns, space: Space, seconds_left: Callable[[], float]
    ) -> None:
        """With no time left, it only retraces the tries that are stored."""
        self._host, self._runs, self._space, self._seconds_left = host, runs, space, seconds_left
        self._lanes = lanes.count(host, space)
        stored = () if runs.force else map(RunFolder, runs.results.glob("*"))
        earlier = frozenset(filter(is_valid, stored))
        strategy = Strategy(space.axes, space.predict, [])
        self._state = Tuning(host, space, runs.results, earlier, strategy, {}, {}, "limit")

    def run(self) -> Tuning:
        while chosen := self._next_round():
            stored_only = not self._has_time_for_a_try()
            jobs = [partial(self._try, *each, stored_only=stored_only) for each in chosen.items()]
            tries = dict(zip(chosen, lanes.side_by_side(self._host, self._runs, jobs), strict=True))
            self._learn({key: one for key, one in tries.items() if one.folders})
            if any(one.ending == "unfinished" for one in tries.values()):
                break
            if self._state.tries[self._space.defaults].ending == "crashed":
                return self._state._replace(ending="defaults crashed")
        else:
            self._state = self._state._replace(ending="converged")
        self._confirm_the_best()
        return self._state

    def _next_round(self) -> dict[Candidate, Assignment]:
        """As many of the most promising candidates as the host can run at once."""
        self._host.progress.phase("choosing what to try")
        space, strategy, chosen = self._space, self._state.strategy, dict[Candidate, Assignment]()
        free = lanes.healthy_gpus(space)
        while len(chosen) < self._lanes and (candidate := strategy.next_candidate()) is not None:
            whole = space.assignment(candidate)
            assert whole
            if self._lanes == 1:
                return {candidate: whole}
            gpus = lanes.take(free, lanes.healthy_gpus(space), whole.deployment.gpus_per_replica)
            if not (part := gpus and space.alone_on(candidate, [gpus])):
                return chosen or {candidate: whole}
            chosen[candidate], strategy = part, strategy.assuming(candidate)
        return chosen

    def _try(
        self, candidate: Candidate, assignment: Assignment, host: HostSession, *, stored_only: bool
    ) -> Try:
        state, to_beat = self._state, 0.0
        if (best := state.best_of(state.tries)) is not None:
            speed = state.speed(best, state.tries[best]) or 0
            to_beat = speed / self._space.speed(1, assignment, candidate)
        runner = TryRunner(
            host,
            assignment,
            self._runs,
            to_beat=to_beat,
            stored_only=stored_only,
            # If the defaults crash, the cause is the host's or the study's, and may be mended.
            retry_crash=candidate == self._space.defaults,
        )
        with host.progress.about(assignment.label):
            return runner.run(may_be_ranked=self._is_whole(assignment))

    def _learn(self, tries: dict[Candidate, Try]) -> None:
        state, space = self._state, self._space
        # A try that ran beside the baseline may have ended before it had a verdict on quality.
        settings = self._host.study.report_settings
        for candidate, one in tries.items():
            state.tries[candidate] = one._replace(answer=one.answer and pooled(one.shown, settings))
        tried = [
            Tried(
                candidate,
                state.speed(candidate, one),
                one.may_win,
                worse=bool(one.answer and one.answer.row.quality == "worse"),
                findings=one.findings,
            )
            for candidate, one in state.tries.items()
            if one.ending != "unfinished"
        ]
        self._state = state._replace(strategy=Strategy(space.axes, space.predict, tried))

    def _has_time_for_a_try(self) -> bool:
        """Time is kept back to confirm the defaults and one other."""
        tries = self._state.tries.values()
        if not (whole := [one for one in tries if one.answer] or list(tries)):
            return self._seconds_left() > 0
        effort = Effort.of(folder for one in whole for folder in one.folders)
        start, loads = effort.start_seconds / len(whole), effort.load_seconds / len(whole)
        probe = effort.load_seconds / effort.runs
        fresh = self._starts(self._state.tries[self._space.defaults]) - (self._lanes == 1)
        confirming = fresh * (start + 2 * probe) + loads * (self._lanes > 1)
        return self._seconds_left() > start + loads + 2 * confirming

    def _confirm_the_best(self) -> None:
        state = self._state
        for _ in range(_MOST_CONFIRMED):
            if (best := state.best_of(state.latest)) is None or best in state.confirmed:
                break
            self._confirm(best)
            self._confirm(self._space.defaults)

    def _confirm(self, candidate: Candidate) -> None:
        state, host, whole = self._state, self._host, self._space.assignment(candidate)
        if candidate in state.confirmed or not (whole and state.tries[candidate].answer):
            return
        runner = TryRunner(host, whole, self._runs, stored_only=self._seconds_left() <= 0)
        with host.progress.about(f"confirming {whole.label}"):
            confirmed = runner.run(starts=self._starts(state.tries[candidate]))
        # A try on the whole host loses its answer only if a fresh start has disproved it.
        partial_try = not self._is_whole(state.tries[candidate].assignment)
        if confirmed.ending == "unfinished" and not confirmed.answer and partial_try:
            confirmed = state.tries[candidate]._replace(ending="unfinished")
        state.confirmed[candidate] = confirmed

    def _starts(self, tried: Try) -> int:
        """How many starts on the whole host confirm it. At least one of them is a fresh one."""
        return max(tried.assignment.deployment.starts, 2 if self._is_whole(tried.assignment) else 1)

    def _is_whole(self, assignment: Assignment) -> bool:
        return list(assignment.devices) == list(self._space.devices)
