"""`tune`: searches a deployment's settings for the lowest cost per token within the SLO."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pertoken import workloads
from pertoken.errors import HostError, InputError
from pertoken.progress import ProgressListener
from pertoken.spec.load import Load
from pertoken.spec.quality import Quality
from pertoken.spec.study import Experiment, Scenario, Study
from pertoken.study.budget import Budget, Limits
from pertoken.study.host_session import HostSession
from pertoken.study.runner import Outcome, Task, run_study
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.tuning.space import Listed, Space
from pertoken.study.tuning.tuner import Tuner, Tuning


class Tuned(NamedTuple):
    outcome: Outcome
    # One for each host that was tuned on.
    tunings: list[Tuning]
    # How long this command used the hosts, and what that cost.
    machine_time: str


def tune_study(
    study: Study,
    results: Path,
    listener: ProgressListener,
    limits: Limits,
    *,
    force: bool = False,
    lossless: bool = False,
) -> Tuned:
    task, study = _Tune(lossless), prepared(study, listener)
    outcome = run_study(study, results, listener, limits, force=force, task=task)
    tunings = [task.tunings[name] for name in study.used_hosts if name in task.tunings]
    return Tuned(outcome, tunings, task.machine_time)


class _Tune(Task):
    def __init__(self, lossless: bool) -> None:
        self.tunings: dict[str, Tuning] = {}
        self.machine_time = ""
        self._lossless = lossless

    def is_done(self, host: HostSession, runs: StudyRuns) -> bool:
        return bool(host.assignments) and self._tuned(host, runs, None).finished

    def measure(self, host: HostSession, runs: StudyRuns, budget: Budget | None) -> None:
        if host.assignments:
            tuning = self.tunings[host.name] = self._tuned(host, runs, budget)
            if tuning.ending == "defaults crashed":
                reason = tuning.tries[tuning.space.defaults].reason
                raise HostError(f"nothing was tuned, because the defaults crashed: {reason}")

    def account(self, machine_time: str, listener: ProgressListener) -> None:
        self.machine_time = machine_time

    def replay(self, host: HostSession, runs: StudyRuns) -> None:
        self.measure(host, runs, None)

    def _tuned(self, host: HostSession, runs: StudyRuns, budget: Budget | None) -> Tuning:
        """Without a budget, nothing is measured."""
        space = space_of(host, self._lossless)
        return Tuner(host, runs, space, budget.seconds_left if budget else lambda: 0).run()


def space_of(host: HostSession, lossless: bool) -> Space:
    fits = ((host.study.experiments[at].deployment, fit) for at, fit in host.fits.items())
    listed = {repr(asked): Listed(asked, fit[0]) for asked, fit in fits if isinstance(fit, list)}
    return Space([*listed.values()], host.nodes, host.study.report_settings, lossless=lossless)


def prepared(study: Study, listener: ProgressListener) -> Study:
    """Every deployment gets the one search, and has its answers checked."""
    first = study.experiments[0]
    scenarios = {repr(one): one for each in study.experiments for one in each.scenarios}.values()
    for other in study.experiments:
        _check_alike(first, other)
    workload = first.scenarios[0].workload
    searches = [one for one in scenarios if one.search]
    if len(searches) > 1:
        raise InputError(f"{first.place}: tune takes one search for a load; write load: auto")
    if any(not one.search and one.load != Load() for one in scenarios):
        listener.note("tune searches for the highest load, so the study's fixed loads are not sent")
    search = searches or [Scenario.searching(workload, endless=workloads.kind(workload).endless)]
    experiments = (
        replace(
            one, scenarios=(search[0],), search_layout=False, grow_to_fit=_leaves_layout_open(one)
        )
        for one in study.experiments
    )
    return replace(study, experiments=tuple(experiments), quality=study.quality or Quality())


def _check_alike(first: Experiment, other: Experiment) -> None:
    one, two = first.deployment, other.deployment
    if one.family_key != two.family_key:
        raise InputError(
            f"{other.place}: tune takes one model, but the study has {one.model_name} and "
            f"{two.model_name}; if they are checkpoints of one model, give them the same family"
        )
    if any(each.workload != first.scenarios[0].workload for each in other.scenarios):
        raise InputError(
            f"{other.place}: tune takes one workload, since the best settings differ between "
            "workloads; give each a study of its own"
        )


def _leaves_layout_open(experiment: Experiment) -> bool:
    return experiment.deployment.gpus_per_replica == 1 and not experiment.deployment.replicas
