"""The end of the preflight: the disk and the images, for the deployments that have work left.

It follows the checks of the study itself, since a pull takes paid minutes.
"""

from collections.abc import Sequence
from itertools import dropwhile

from pertoken import engines, hub
from pertoken.agent import messages as m
from pertoken.spec.deployment import Deployment
from pertoken.study.host_session import HostSession
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns


def run(host: HostSession, runs: StudyRuns) -> None:
    """Set `problem` on the host's assignments that cannot start."""
    check_disk(host, runs)
    for assignment in runs.pending(host.assignments):
        if not host.stop.is_set():
            _block(host, assignment, _image_problem(host, assignment))


def check_disk(host: HostSession, runs: StudyRuns) -> None:
    """The part of `run` that pulls and starts nothing."""
    if pending := list(runs.pending(host.assignments)):
        for assignment, problem in zip(pending, _disk_problems(host, pending), strict=True):
            _block(host, assignment, problem)


def problem_of(host: HostSession, assignment: Assignment) -> str | None:
    """The same checks, for a deployment that is started alone."""
    return _disk_problems(host, [assignment])[0] or _image_problem(host, assignment)


def next_model(host: HostSession, current: Assignment, runs: StudyRuns) -> Deployment | None:
    """The next deployment that has work left and needs a different model from the hub."""
    later = dropwhile(lambda one: one.deployment != current.deployment, host.assignments)
    for assignment in later:
        engine = engines.of(assignment.deployment)
        name = engine.repository if engine.needs_weights else None
        other = name and hub.is_hub_name(name) and name != engines.of(current.deployment).repository
        if other and any(runs.pending([assignment])):
            return assignment.deployment
    return None


def _disk_problems(host: HostSession, assignments: Sequence[Assignment]) -> list[str | None]:
    command = m.CheckDisk(tuple(one.deployment for one in assignments))
    by_node = host.connect().ask_all(command, list[str | None])
    return [next(filter(None, problems), None) for problems in zip(*by_node, strict=True)]


def _image_problem(host: HostSession, assignment: Assignment) -> str | None:
    commands = {
        at: m.CheckImages(assignment.deployment, tuple(gpu for gpu in gpus if not gpu.fault))
        for at, gpus in enumerate(assignment.devices)
    }
    return next(filter(None, host.connect().ask_each(commands, str)), None)


def _block(host: HostSession, blocked: Assignment, problem: str | None) -> None:
    for fit in host.fits.values():
        if problem and isinstance(fit, list):
            fit[:] = (
                one._replace(problem=problem) if one.deployment == blocked.deployment else one
                for one in fit
            )
