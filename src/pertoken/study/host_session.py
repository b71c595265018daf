"""One host for the length of a study: its connection, its deployments and its billed time."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pertoken import deadlines
from pertoken.agent.messages import PreflightResult
from pertoken.deploy.placement import CPU, DoesNotFit
from pertoken.errors import InputError
from pertoken.hosts.backends import BACKENDS
from pertoken.hosts.connection import HostConnection
from pertoken.progress import HostProgress, ProgressListener
from pertoken.records.node import Node
from pertoken.spec.study import Experiment, Study
from pertoken.study import preflight, schedule
from pertoken.study.live_load import LiveLoad
from pertoken.study.rental import Rental
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns

# A machine that was just acquired may be unreachable for this many limits of silence.
_BOOT_LIMITS = 5


class HostSession:
    """`open` or `preview` assigns the study's deployments to the host. `close` releases it."""

    def __init__(
        self,
        study: Study,
        name: str,
        listener: ProgressListener,
        stop: threading.Event,
        results: Path | None = None,
    ) -> None:
        """Runs that are left on a rented host go to `results` before it is released."""
        self.study, self.name, self.stop, self._results = study, name, stop, results
        self.spec, self._listener = study.hosts[name], listener
        self.backend = BACKENDS[self.spec.kind](self.spec, stop)
        self.progress = HostProgress(listener, name)
        self.rental = Rental(study, name, self.progress, stop)
        self.nodes: list[Node] = []
        # Whether `open` has assigned the deployments, which a preview may have done before.
        self.opened = False
        # The load that is being measured.
        self.live: LiveLoad | None = None
        # By an experiment's position in the study: its assignments here, or why it has none.
        self.fits: dict[int, list[Assignment] | DoesNotFit] = {}
        self._connection: HostConnection | None = None
        self._created = time.monotonic()
        self._closed: float | None = None
        # After an interruption, two threads may close it, or one while another acquires it.
        self._lock = threading.Lock()

    @property
    def assignments(self) -> list[Assignment]:
        found = [fit for fit in self.fits.values() if isinstance(fit, list)]
        return schedule.merged([assignment for fit in found for assignment in fit])

    @property
    def billed_seconds(self) -> float:
        if self.spec.acquire:
            began = self.rental.began
        elif self.backend.queued:
            began = self._connection.allocated_at if self._connection else None
        else:
            began = self._created
        return (self._closed or time.monotonic()) - began if began else 0.0

    def rent(self) -> None:
        """Acquire the host, and have it released at the end. Without commands it does nothing."""
        with self._lock:
            if self.rental.began or self._closed or not (self.spec.acquire or self.spec.release):
                return
            self.rental.begin()
        if self.spec.acquire:
            self.progress.phase("waiting for the machine to answer")
            self.backend.wait_until_up(_BOOT_LIMITS * deadlines.silence_limit(over_network=True))

    def connect(self) -> HostConnection:
        if self._connection is None:
            self.progress.phase("checking the host")
            self._connection = self.backend.connect(self.study.folder, self.progress)
            if self._connection.may_hold_runs:
                self.rental.collect_before_release(self._results)
        return self._connection

    def open(self) -> None:
        """Rent the host, wait for its nodes, and run the preflight of every deployment."""
        self.rent()
        self._inspect()
        self.opened = True

    def preview(self) -> None:
        """Like `open`, but nothing is rented, and nothing is installed or allocated elsewhere."""
        if self.backend.remote:
            nodes = self.backend.preview(self.name)
            self._assign(nodes, lambda experiment: self._without_agent(experiment, nodes[0]))
        else:
            self._inspect()

    def check_before_renting(self) -> None:
        """Find the mistakes that show without the machine. Its layouts need its GPUs declared."""
        if self.spec.gpu == CPU or (self.spec.gpu and self.spec.gpu_count):
            self.preview()
        elif self.backend.remote:
            for experiment in (one for one in self.study.experiments if self.name in one.hosts):
                if problem := self._from_hub(experiment).problem:
                    raise InputError(f"{experiment.place}: {problem}")

    def second_agent(self, label: str) -> "HostSession":
        """Another session on this open host, for servers that run beside those of this one."""
        spec = replace(self.spec, acquire=(), release=())
        study = replace(self.study, hosts={self.name: spec})
        other = HostSession(study, self.name, self._listener, self.stop)
        other.progress = HostProgress(self._listener, f"{self.name}, {label}")
        other.nodes, other.fits = self.nodes, self.fits
        return other

    def close(self) -> None:
        with self._lock:
            if self._closed is None:
                try:
                    self._disconnect()
                finally:
                    self.rental.end()
                    self._closed = time.monotonic()

    def _disconnect(self) -> None:
        if self._connection:
            if not self._connection.may_hold_runs:
                self.rental.collect_before_release(None)
            self._connection.close()

    def _without_agent(self, experiment: Experiment, node: Node) -> PreflightResult:
        result = self._from_hub(experiment)
        return replace(result, problem=result.problem or preflight.driver_problem(experiment, node))

    def _from_hub(self, experiment: Experiment) -> PreflightResult:
        result = preflight.from_hub(experiment)
        # With a token or a mirror of its own, the host may reach a model that this machine cannot.
        if self.spec.acquire and any(name.startswith("HF_") for name in self.spec.env):
            return replace(result, problem=None)
        return result

    def _inspect(self) -> None:
        connection = self.connect()
        connection.allocate()
        for note in (note for node in connection.nodes for note in node.machine.notes):
            self.progress.note(note)
        self._assign(connection.nodes, lambda experiment: preflight.on_host(connection, experiment))

    def _has_started(self, misfit: Assignment) -> bool:
        return bool(self._results and not StudyRuns(self._results, False).matched(misfit).problem)

    def _assign(self, nodes: list[Node], check: Callable[[Experiment], PreflightResult]) -> None:
        self.nodes = nodes
        for at, experiment in enumerate(self.study.experiments):
            if self.name not in experiment.hosts or self.stop.is_set():
                continue
            for note in experiment.notes:
                self.progress.note(f"{experiment.place}: {note}")
            try:
                result = check(experiment)
                self.fits[at] = schedule.assign(
                    self.study, experiment, self.name, nodes, result, self._has_started
                )
            except DoesNotFit as error:
                self.fits[at] = error
            except InputError as error:
                raise InputError(f"{experiment.place}: {error}") from None
