"""`run`: measures whatever a study still lacks."""

from pathlib import Path
from typing import NamedTuple

from pertoken import files, store
from pertoken.errors import HostError, InputError, StoreError
from pertoken.progress import ProgressListener
from pertoken.spec.study import Study
from pertoken.store import RunFolder
from pertoken.study import host_checks, rental
from pertoken.study.budget import Budget, Limits
from pertoken.study.host_pool import HostPool
from pertoken.study.host_session import HostSession
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.trial_runner import TrialRunner


class Outcome(NamedTuple):
    folders: list[RunFolder]
    # Why trials are missing, where no stored run says so: a host was lost, or a limit was reached.
    errors: list[str]
    interrupted: bool
    # A message for each host whose release failed.
    still_billing: list[str]


class Task:
    """What is done on each host once it is ready: `run` measures every trial of the study."""

    def is_done(self, host: HostSession, runs: StudyRuns) -> bool:
        """Whether stored runs make it needless to rent the host."""
        return not any(runs.pending(host.assignments))

    def measure(self, host: HostSession, runs: StudyRuns, budget: Budget) -> None:
        for assignment in host.assignments:
            TrialRunner(host, assignment, runs).run()

    def account(self, machine_time: str, listener: ProgressListener) -> None:
        """Say how long the hosts were used, and what that cost."""
        listener.note(machine_time)

    def replay(self, host: HostSession, runs: StudyRuns) -> None:
        """For a host that `is_done`: each deployment has all its runs, or could not start."""
        problems = []
        for assignment in host.assignments:
            if runs.is_complete(assignment):
                TrialRunner(host, assignment, runs).run()
            else:
                problems.append(f"{assignment.label} cannot start: {assignment.problem}")
        if problems:
            raise HostError("\n".join(problems))


def default_results(study: Study) -> Path:
    here = study.folder == Path.cwd()
    parent = (Path() if here else study.folder) / Path(study.results).expanduser()
    return parent / (files.file_name(study.name) or "study")


def run_study(
    study: Study,
    results: Path,
    listener: ProgressListener,
    limits: Limits,
    *,
    force: bool = False,
    task: Task | None = None,
) -> Outcome:
    task = task or Task()
    runs, budget = StudyRuns(results, force, study.report_settings), Budget(limits, study)
    rental.check_commands(study)
    if results.is_dir():
        # The study that has the lock is measuring, so its hosts must not be touched or released.
        with store.locked(results):
            pass

    def prepare(host: HostSession) -> None:
        if host.spec.acquire:
            budget.look_up_price(host)
            host.rent()
        host.connect().collect(results, host.name, runs.collect)
        if not host.opened:
            pool.open_late(host)
            host_checks.run(host, runs)
        budget.look_up_price(host)

    def work(host: HostSession) -> None:
        if host.spec.acquire and host.nodes and task.is_done(host, runs):
            host.rental.skip()
            task.replay(host, runs)
        else:
            prepare(host)
            task.measure(host, runs, budget)

    def tick() -> None:
        budget.enforce(pool)
        budget.show(pool.hosts)

    pool = HostPool(study, listener, tick, results)
    with pool:
        budget.note_late_checks(pool.hosts)
        pool.open()
        if began := _passes_checks(pool, runs, budget):
            with store.locked(results):
                store.write_report_settings(results, study.report_settings)
                pool.finish(work)
    billing = [text for host in pool.hosts if (text := host.rental.still_billing)]
    if not began:
        return Outcome([], [budget.reached] if budget.reached else [], pool.interrupted, billing)
    task.account(budget.summary(pool.hosts), listener)
    lost = pool.failures
    errors = [f"{host.name}: {lost[host.name]}" for host in pool.hosts if host.name in lost]
    errors += runs.errors
    earlier = [folder for folder in store.find(results) if lost and _host_of(folder) in lost]
    if budget.reached and (runs.incomplete or lost):
        errors.append(budget.reached)
    folders = list(dict.fromkeys([*runs.folders.values(), *earlier]))
    return Outcome(folders, errors, pool.interrupted, billing)


def _passes_checks(pool: HostPool, runs: StudyRuns, budget: Budget) -> bool:
    """False if the study was stopped. Mistakes in the study show before any image is pulled."""
    if not pool.stop.is_set():
        _refuse_what_starts_nowhere(pool, runs)
        budget.check_prices(pool.hosts)
        pool.each(lambda host: host_checks.run(host, runs) if host.opened else None)
    if not pool.stop.is_set():
        _refuse_what_starts_nowhere(pool, runs)
    return not pool.stop.is_set()


def _refuse_what_starts_nowhere(pool: HostPool, runs: StudyRuns) -> None:
    """A deployment that fails its preflight on every host is a mistake in the study."""
    for at, experiment in enumerate(pool.study.experiments):
        fits = [host.fits.get(at) for host in pool.hosts if host.name in experiment.hosts]
        assignments = [assignment for fit in fits if isinstance(fit, list) for assignment in fit]
        if assignments and None not in fits and all(_is_blocked(one, runs) for one in assignments):
            where = f" on {assignments[0].host_name}," if len(pool.hosts) > 1 else ""
            raise InputError(f"{experiment.place}:{where} {assignments[0].problem}")


def _is_blocked(assignment: Assignment, runs: StudyRuns) -> bool:
    return bool(runs.matched(assignment).problem) and not runs.is_complete(assignment)


def _host_of(folder: RunFolder) -> str | None:
    try:
        return folder.read().trial.host
    except StoreError:
        return None
