"""What a study would do, and about how long that would take. It starts nothing."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pertoken import engines, hub, workloads
from pertoken.deploy.plan import ServicePlan, plan
from pertoken.errors import InputError
from pertoken.files import GIB, MIB
from pertoken.planner.predict import Prediction
from pertoken.progress import ProgressListener
from pertoken.spec.deployment import Deployment
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Scenario, Study
from pertoken.study import durations, host_checks
from pertoken.study.budget import NO_LIMITS, Budget, Limits, usd_per_hour
from pertoken.study.host_pool import HostPool
from pertoken.study.host_session import HostSession
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns

START_SECONDS = 120
_CHECK_SECONDS = 30
DOWNLOAD_MIB_PER_S = 200


class ScenarioPreview(NamedTuple):
    """A scenario, with all its repeats or probes."""

    scenario: Scenario
    finished: int
    prediction: Prediction | None
    seconds: float
    # Why its time cannot be predicted. `seconds` is then only the least that it takes.
    unknown: str | None = None


class AssignmentPreview(NamedTuple):
    assignment: Assignment
    plan: ServicePlan
    previews: list[ScenarioPreview]
    # What the results folder holds that will be measured again, and why.
    resume_notes: list[str]


class HostPreview(NamedTuple):
    name: str
    assignments: list[AssignmentPreview]
    failure: str | None
    seconds: float
    # None where the host has no price.
    usd: float | None
    contacted: list[str]
    # A command rents it, which takes time that the estimate leaves out.
    acquired: bool

    @property
    def unknown(self) -> list[str]:
        """Why some of its trials take longer than `seconds` says."""
        started = (one for one in self.assignments if not one.assignment.misfit)
        reasons = (preview.unknown for one in started for preview in one.previews)
        return list(dict.fromkeys(filter(None, reasons)))


def preview(
    study: Study, results: Path, listener: ProgressListener, force: bool, limits: Limits = NO_LIMITS
) -> list[HostPreview]:
    runs, budget = StudyRuns(results, force, study.report_settings), Budget(limits, study)
    previews = []
    with HostPool(study, listener, results=results) as pool:
        budget.note_late_checks(pool.hosts)
        pool.preview()
        for host in (host for host in pool.hosts if not host.backend.remote):
            host_checks.check_disk(host, runs)
    budget.check_prices([host for host in pool.hosts if not host.backend.queued])
    for host in pool.hosts:
        assignments = [
            AssignmentPreview(
                assignment,
                plan(assignment.deployment, host.nodes, assignment.devices, assignment.peak_load),
                [
                    _scenario(assignment, scenario, runs, study.report_settings)
                    for scenario in assignment.scenarios
                ],
                [*runs.notes(assignment), *_check_note(assignment, runs)],
            )
            for assignment in map(runs.matched, host.assignments)
        ]
        seconds = _host_seconds(assignments, runs)
        rate = usd_per_hour(host) if assignments else None
        usd, failure = None if rate is None else rate * seconds / 3600, pool.failures.get(host.name)
        contacted, acquired = list(_contacted(host)), bool(host.spec.acquire)
        previews.append(
            HostPreview(host.name, assignments, failure, seconds, usd, contacted, acquired)
        )
    return previews


def _scenario(
    assignment: Assignment, scenario: Scenario, runs: StudyRuns, settings: ReportSettings
) -> ScenarioPreview:
    repeats, starts = range(scenario.load.repeats), range(assignment.deployment.starts)
    trials = [assignment.trial(scenario, repeat, start) for repeat in repeats for start in starts]
    if scenario.search:
        finished = len(trials) * runs.is_searched(assignment, scenario)
    else:
        finished = sum(bool(runs.usable(trial)) for trial in trials)
    left, row = len(trials) - finished, None
    try:
        row = assignment.predict(scenario, settings)
        speed = durations.Speed.of(row)
        seconds = left and durations.seconds(assignment, scenario, left, speed, settings.slo)
    except InputError as error:
        least = left * _least_seconds(scenario)
        return ScenarioPreview(scenario, finished, row, least, str(error) if left else None)
    return ScenarioPreview(scenario, finished, row, seconds)


def _least_seconds(scenario: Scenario) -> float:
    try:
        requests = workloads.request_count(scenario.workload, scenario.load)
        return durations.sending_seconds(scenario, requests or scenario.load.requests) or 0
    except InputError:
        return 0


def _check_note(assignment: Assignment, runs: StudyRuns) -> Iterator[str]:
    if (plan := assignment.quality) and runs.needs_check(assignment):
        is_baseline = plan.is_baseline(assignment.stated)
        role = "are its family's baseline" if is_baseline else "are compared with the baseline's"
        more = " The estimate leaves out lm-eval." if plan.settings.lm_eval else ""
        yield f"Its answers {role}, in a quality check of about {_CHECK_SECONDS} s on a GPU.{more}"


def _host_seconds(assignments: list[AssignmentPreview], runs: StudyRuns) -> float:
    total, downloads = 0.0, {}
    for assignment, planned, previews, _ in assignments:
        measures = any(one.seconds or one.unknown for one in previews)
        checks = runs.needs_check(assignment)
        if not assignment.misfit and (measures or checks):
            waves = {service.wave for service in planned.services if service.role == "replica"}
            total += sum(preview.seconds for preview in previews) + _CHECK_SECONDS * checks
            total += START_SECONDS * len(waves) * (assignment.deployment.starts if measures else 1)
            row, model = previews[0].prediction, assignment.deployment.model
            if row and row.weights_gib and _fetches_weights(assignment.deployment):
                downloads[model] = row.weights_gib * GIB / MIB / DOWNLOAD_MIB_PER_S
    return total + sum(downloads.values())


def _fetches_weights(deployment: Deployment) -> bool:
    return hub.is_hub_name(deployment.model) and engines.of(deployment).needs_weights


def _contacted(host: HostSession) -> Iterator[str]:
    """The other machines that previewing this host has sent something to."""
    remote, study = host.backend.remote, host.study
    if remote and host.backend.contacted:
        yield f"{host.name}, over SSH, to list its GPUs"
    env = os.environ | ({} if remote else host.spec.env)
    offline = env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    for deployment in (study.experiments[at].deployment for at in host.fits):
        name = engines.of(deployment).repository or ""
        on_disk = ((Path() if remote else study.folder) / name).exists
        if hub.is_hub_name(name) and not (offline or on_disk()):
            yield "the model hub, for the models' descriptions and no weights"
        if deployment.kv_tier == "redis" and not remote:
            yield "the Redis of kv_cache"
