"""`serve`: keeps one of a study's deployments up, or writes it as a Compose file."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from pertoken import engines
from pertoken.deploy import compose, mounts
from pertoken.deploy.plan import ServicePlan
from pertoken.errors import HostError, InputError, ServerError
from pertoken.progress import ProgressListener
from pertoken.records.node import container_env
from pertoken.spec.study import Study
from pertoken.study import host_checks, rental, schedule
from pertoken.study.export import write_files
from pertoken.study.host_pool import HostPool
from pertoken.study.host_session import HostSession
from pertoken.study.runner import default_results
from pertoken.study.schedule import Assignment
from pertoken.study.servers import Servers, users_api_key


def choose(pool: HostPool, number: int | None) -> tuple[HostSession, Assignment]:
    """One of the study's deployments, by the number that a dry run shows."""
    choices = [(host, assignment) for host in pool.hosts for assignment in host.assignments]
    if not choices:
        raise HostError("no host of the study could be reached")
    listing = "".join(
        f"\n  {at}: {one.label} on {host.name}" for at, (host, one) in enumerate(choices, 1)
    )
    if number is None and len(choices) > 1:
        pool.listener.note(f"Taking the first of these; --deployment N takes another:{listing}")
    if (number or 1) > len(choices):
        raise InputError(f"the study has no deployment {number}; choose from:{listing}")
    return choices[(number or 1) - 1]


def serve(
    study: Study,
    listener: ProgressListener,
    show_url: Callable[[str], None],
    *,
    number: int | None,
    port: int | None,
) -> NoReturn:
    """Keep one deployment up. It ends only with Ctrl-C, or the error of a server that died."""

    def announce(host: HostSession, up: Assignment, started: ServicePlan) -> None:
        listener.note(f"{up.label} is up as the model {up.deployment.model}. Ctrl-C stops it.")
        if not host.backend.shares_disk:
            listener.note(f"The address is that of {host.name}; ssh -L forwards its port.")
        for url in started.prefill_urls:
            listener.note(f"Prompts go first to {url}")
        show_url("\n".join(started.urls))

    study = _without_quality(study)
    rental.check_commands(study)
    # An earlier study may have left a finished run on a host that this one releases.
    with HostPool(study, listener, results=default_results(study)) as pool:
        pool.preview()
        chosen, assignment = choose(pool, number)
        if chosen.backend.multi_user and not users_api_key(assignment):
            variable = engines.of(assignment.deployment).key_variable
            raise InputError(f"on a cluster, servers need a key; set {variable} to one of your own")

        def keep_up(host: HostSession) -> None:
            if host is not chosen:
                return host.close()
            actual = _on_actual_gpus(host, assignment)
            servers = Servers(host, actual)
            with host.progress.about(actual.label):
                try:
                    announce(host, actual, servers.start(port))
                    host.progress.phase("serving")
                    while not pool.stop.wait(1):
                        servers.check()
                finally:
                    servers.stop()

        pool.each(keep_up)
    if pool.interrupted:
        raise KeyboardInterrupt
    raise ServerError(f"{assignment.label} is not being served")


def write_compose(
    study: Study, listener: ProgressListener, folder: Path, *, number: int | None, port: int
) -> list[Path]:
    """Write the files with which Compose brings one deployment up. Nothing is started."""
    with HostPool(_without_quality(study), listener) as pool:
        pool.preview()
    host, assignment = choose(pool, number)
    assignment = schedule.for_serving(assignment)
    for note in filter(None, (assignment.problem, *assignment.notes)):
        listener.note(note)
    node, env = host.nodes[0], container_env(assignment.host)
    deployment = replace(assignment.deployment, env=env | assignment.deployment.env)
    if not host.backend.remote:
        node = mounts.with_mounts(node, engines.of(deployment), study.folder)
    elif any("/" in word for word in deployment.args):
        listener.note(f"If args name files on {host.name}, add them to the volumes.")
    if not node.machine.driver and not deployment.image:
        listener.note(f"The driver of {host.name} is not known, so the image is the default one.")
    texts = compose.files(deployment, node, assignment.devices, assignment.peak_load, port)
    written = write_files(folder, texts)
    variables = ", ".join(compose.secret_variables(texts[compose.FILE]))
    listener.note(f"The file holds no secret. Set those that you need in the shell: {variables}")
    return written


def _without_quality(study: Study) -> Study:
    """Serving checks no answers, so it needs neither lm-eval nor the file of questions."""
    return replace(study, quality=None)


def _on_actual_gpus(host: HostSession, previewed: Assignment) -> Assignment:
    """The previewed assignment, settled again for what the host really has."""
    at = host.assignments.index(previewed)
    if host.spec.acquire and (problem := schedule.for_serving(previewed).problem):
        raise InputError(problem)
    host.rent()
    if host.backend.remote:
        count = len(host.assignments)
        host.open()
        if len(host.assignments) != count:
            raise HostError("its GPUs are not those that the study declares")
    actual = schedule.for_serving(host.assignments[at])
    if problem := actual.problem or host_checks.problem_of(host, actual):
        raise InputError(problem)
    return actual
