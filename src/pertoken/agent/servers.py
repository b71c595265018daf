"""One deployment's services on this node: started, watched, measured and stopped."""

import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pertoken import children, engines
from pertoken.agent import messages as m
from pertoken.agent.channel import Channel
from pertoken.deploy.kv_store import BlockStore
from pertoken.deploy.ports import reserve_ports
from pertoken.deploy.processes import Processes
from pertoken.deploy.service import Service
from pertoken.engines import logs
from pertoken.errors import PertokenError, ServerError
from pertoken.measure.server import NotReady, check_ready
from pertoken.measure.trial import Observed, measure
from pertoken.observe.timeouts import in_thread
from pertoken.quality.check import run_check
from pertoken.records.machine import Gpu
from pertoken.records.quality import Replies
from pertoken.records.run import Run
from pertoken.spec.workload import Random
from pertoken.store import RunFolder

NODE_DROPPED_OUT = "another node dropped out"

_RETRY_SECONDS = 0.1
_PHASE_SECONDS = 1.0
_RECHECK_SECONDS = 30.0


class _Readiness:
    """Polls one service from a thread of its own, since a first completion can take minutes."""

    def __init__(self, service: Service, start: m.Start, cancelled: threading.Event) -> None:
        self.service, self.limit = service, start.limit
        self.deadline = time.monotonic() + start.limit
        # None once the service is ready.
        self.problem: NotReady | None = NotReady("it has not answered yet")
        # What its log last said that it is doing, and when to read that again.
        self.phase, self.phase_due = "", 0.0
        self._target = replace(start.target, urls=(service.url or "",))
        self._workload = Random(endpoint=start.endpoint, ignore_eos=False)
        threading.Thread(target=self._poll, args=[cancelled], daemon=True).start()

    def check(self, timeout: float) -> NotReady | None:
        return check_ready(self._target, self._workload, timeout, self.service.health_path)

    def _poll(self, cancelled: threading.Event) -> None:
        while self.problem and not (self.problem.refused or cancelled.wait(_RETRY_SECONDS)):
            self.problem = self.check(self.limit)


class NodeServers:
    def __init__(
        self,
        command: m.Prepare,
        address: str,
        kv_store: BlockStore | None,
        kv_bytes_per_token: float | None,
    ) -> None:
        self._kv_store = kv_store
        self._log_phases = engines.of(command.deployment).log_phases
        self._kv_bytes_per_token = kv_bytes_per_token
        self._readiness: list[_Readiness] = []
        self._closed = threading.Event()
        with ExitStack() as cleanup:
            if self._kv_store:
                cleanup.enter_context(closing(self._kv_store)).open()
            self.ports = reserve_ports(command.ports, address, cleanup)
            self.processes = cleanup.enter_context(closing(Processes()))
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._closed.set()
        self._cleanup.close()

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        given = (gpu for service in self.processes.services for gpu in service.gpus)
        return tuple({gpu.id: gpu for gpu in given}.values())

    def logs(self) -> dict[str, str]:
        return {service.name: self.processes.log(service) for service in self.processes.services}

    def start(self, command: m.Start) -> None:
        for service in command.services:
            self.processes.start(service)
            if service.url:
                self._readiness.append(_Readiness(service, command, self._closed))

    def starting(self) -> dict[str, str]:
        """The phase of each service that is not ready yet. Raises ServerError once one fails."""
        for reason in self.processes.exited().values():
            raise ServerError(reason)
        waiting = [(each, problem) for each in self._readiness if (problem := each.problem)]
        for each, problem in waiting:
            name = each.service.name
            if problem.refused:
                cause = logs.cause(self.processes.log(each.service)) or problem.reason
                raise ServerError(f"{name} fails its first request: {logs.with_advice(cause)}")
            if time.monotonic() > each.deadline:
                raise ServerError(
                    f"{name} was not ready after {each.limit:g} s (start_limit). "
                    + logs.explain_hang(self.processes.log(each.service))
                )
            if time.monotonic() > each.phase_due:
                each.phase = self.processes.phase(each.service, self._log_phases) or ""
                each.phase_due = time.monotonic() + _PHASE_SECONDS
        return {each.service.name: each.phase for each, _ in waiting}

    def measure(self, command: m.Measure, channel: Channel) -> Run:
        assert command.folder, "FileTransfer or the controller names the folder"
        # Each node samples its own GPUs. The first also samples the engines and checks the store.
        node, load_nodes = command.job.shard
        kv_store = self._kv_store if node == 0 else None
        if kv_store:
            kv_store.check(command.stored_tokens * (self._kv_bytes_per_token or 0))
        observed = Observed(
            replicas=command.replicas if node == 0 else {},
            gpus=() if command.run.source == "simulated" else self.gpus,
            groups=self.processes.groups,
        )
        folder = RunFolder(Path(command.folder))
        try:
            return measure(
                command.run,
                command.job,
                folder,
                observed,
                channel.stop,
                channel.progress,
                barrier=lambda: _barrier(channel) if command.in_group else None,
                sends_load=node < load_nodes,
                conclude=partial(self._concluded, kv_store, channel.stop),
            )
        except PertokenError:
            if (stored := folder.read()).status != "failed":
                raise  # The failure could not be stored here, so the controller must store it.
            return stored
        finally:
            if kv_store:
                kv_store.empty()

    def check_quality(self, command: m.CheckQuality, channel: Channel) -> Replies:
        replies = run_check(
            command.servers,
            command.suite,
            channel.is_cancelled,
            channel.progress,
        )
        # A dying server sends errors, which would pass for wrong answers.
        dead = self.processes.exited() or ({} if channel.lost else self._unresponsive(channel.stop))
        return Replies(error=next(iter(dead.values()))) if dead else replies

    def _concluded(
        self, kv_store: BlockStore | None, stop: threading.Event, run: Run, any_failed: bool
    ) -> Run:
        """Record any service that died during the run, and the state of the KV store."""
        dead = self._unresponsive(stop) if any_failed and run.status == "finished" else {}
        dead |= self.processes.exited()
        caches = {service.name for service in self.processes.services if service.role == "cache"}
        if kv_store:
            facts = kv_store.measure()
            alive = facts.alive and caches.isdisjoint(dead)
            facts = replace(facts, alive=alive, kv_bytes_per_token=self._kv_bytes_per_token)
            run = replace(run, kv_store=facts)
        status = "interrupted" if set(dead) - caches else run.status
        return replace(run, status=status, error=next(iter(dead.values()), None))

    def _unresponsive(self, stop: threading.Event) -> dict[str, str]:
        """The replicas that no longer serve. vLLM's API server outlives its engine for a while."""
        replicas = (each for each in self._readiness if each.service.role == "replica")
        checks = [(each.service, in_thread(each.check, _RECHECK_SECONDS)) for each in replicas]
        children.wait_until(
            lambda: stop.is_set() or all(check.done() for _, check in checks), 2 * _RECHECK_SECONDS
        )
        silent = [service for service, check in checks if check.done() and check.result()]
        return {
            one.name: f"{one.name} stopped serving: {logs.explain(self.processes.log(one))}"
            for one in silent
        }


def _barrier(channel: Channel) -> float | None:
    if channel.stop.is_set():
        return None
    channel.send(m.Reply(None))
    if (start := channel.wait_at_barrier()) is None and not channel.stop.is_set():
        raise ServerError(NODE_DROPPED_OUT)
    return start
