"""The controller's side of one deployment on one host: start it, measure trials, stop it."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from pertoken import engines, redact
from pertoken.agent import messages as m
from pertoken.deploy import placement
from pertoken.deploy.plan import ServicePlan, plan, ports_needed
from pertoken.errors import ServerError
from pertoken.load.address import access
from pertoken.load.job import Target
from pertoken.load.window import SteadyPlan
from pertoken.measure import jobs
from pertoken.measure.trial import new_run
from pertoken.quality.asking import ServerAccess
from pertoken.quality.check import Suite
from pertoken.records.quality import Replies
from pertoken.records.run import EngineFacts, ModelFacts, Run
from pertoken.spec.deployment import Deployment
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder, deployment_key
from pertoken.study.host_session import HostSession
from pertoken.study.schedule import Assignment

_POLL_SECONDS = 0.1
# The questions in flight during a quality check. NGINX has room for more than the fewest.
_FEWEST_ASKED, _MOST_ASKED = 32, 128


def users_api_key(assignment: Assignment) -> str | None:
    """The API key that the user has set for the servers, if any."""
    env = {**os.environ, **assignment.host.env, **assignment.deployment.env}
    return env.get(engines.of(assignment.deployment).key_variable)


class Servers:
    def __init__(self, host: HostSession, assignment: Assignment) -> None:
        self._host, self._connection, self._assignment = host, host.connect(), assignment
        self._deployment, self._engine = assignment.deployment, engines.of(assignment.deployment)
        self._namespace = f"pertoken-{secrets.token_hex(6)}"
        self._api_key = users_api_key(assignment)
        if host.backend.multi_user and not self._api_key:
            self._api_key = secrets.token_hex(32)
        redact.remember({"api_key": self._api_key})
        self._phases: dict[str, float] = {}
        self._plan: ServicePlan | None = None
        self._prepared: list[m.Prepared] = []
        self._facts = EngineFacts(name=self._engine.display_name)

    def start(self, port: int | None = None, upcoming: Deployment | None = None) -> ServicePlan:
        """Requests go to `port`, or else to a free one. `upcoming`'s model downloads meanwhile."""
        if self._assignment.problem:
            raise ServerError(self._assignment.problem)
        for note in self._assignment.notes:
            self._host.progress.note(note)
        with self._phase("download", "fetching the model"):
            command = m.Prepare(self._deployment, self._namespace, ports_needed(self._deployment))
            self._prepared = self._connection.ask_all(command, m.Prepared)
        self._plan = self._planned(port)
        for note in self._plan.notes:
            self._host.progress.note(note)
        # A key that cannot be sent is refused here, and not after the whole start_limit.
        describe = m.Describe(next(iter(self._plan.replicas.values())), access(self._target()))
        if upcoming:
            self._connection.ask_all(m.Prefetch(upcoming), object)
        with self._phase("start", "starting"):
            for wave in sorted({service.wave for service in self._plan.services}):
                self._start_wave(self._plan, wave)
        facts = self._connection.ask_each({0: describe}, EngineFacts)[0]
        if facts.ignores_key:
            self._host.progress.note(
                f"warning: {self._engine.display_name} answers requests without the API key, so "
                "anyone who can reach its port can use it"
            )
        name = facts.name or self._engine.display_name
        digest, length = self._prepared[0].image_digest, self._engine.context_length()
        self._facts = replace(facts, name=name, image_digest=digest, max_model_len=length)
        return self._plan

    def check(self) -> None:
        """Raise ServerError if a service has ended."""
        self._connection.ask_all(m.Poll(), dict[str, str])

    def measure(
        self, trial: Trial, run: Run, folder: RunFolder, plan: SteadyPlan, capacity: int | None
    ) -> Run:
        """`capacity` overrides the KV tokens that one replica reports."""
        assert self._plan, "start comes first"
        capacity = capacity or self._facts.kv_cache_tokens
        job = jobs.new_job(
            replace(trial, deployment=self._deployment),
            self._target(),
            tokenizer=self._prepared[0].tokenizer,
            kv_cache_tokens=capacity and capacity * len(self._plan.replicas),
            plan=plan,
            speed_up=self._facts.speed_up,
            namespace=self._namespace,
        )
        stored = jobs.stored_tokens(trial.workload, trial.load, job.kv_cache_tokens)
        command = m.Measure(run, job, self._plan.replicas, stored)
        return self._connection.measure(command, folder)

    def check_quality(self, suite: Suite) -> Replies:
        """The questions go through the balancer, about as many at once as the highest load."""
        target = self._target()
        streams = min(max(self._assignment.peak_load.streams, _FEWEST_ASKED), _MOST_ASKED)
        servers = ServerAccess(
            urls=target.urls, model=target.model, access=access(target), concurrency=streams
        )
        return self._connection.ask_each({0: m.CheckQuality(servers, suite)}, Replies)[0]

    def new_run(self, trial: Trial) -> Run:
        """A run of this trial, with all that is known before it is measured."""
        nodes = [prepared.node for prepared in self._prepared] or self._connection.nodes
        started = self._plan or ServicePlan(services=(), urls=(), used_gpus=())
        return new_run(
            trial,
            self._facts,
            machines=tuple(node.machine for node in nodes),
            declared_gpus=placement.declared(self._assignment.host, len(nodes)),
            used_gpus=started.used_gpus,
            model=self._prepared[0].model if self._prepared else ModelFacts(),
            setup={**self._assignment.setup_facts, "deployment": deployment_key(trial.deployment)},
            replicas=tuple(started.replicas),
            commands=started.commands,
            phases=self._phases,
        )

    def stop(self) -> None:
        self._host.progress.phase("stopping")
        for notes in self._connection.ask_all(m.Stop(), list[str]):
            for note in notes:
                self._host.progress.note(note)

    def _target(self) -> Target:
        assert self._plan
        deployment, started = self._deployment, self._plan
        return Target(
            urls=started.urls,
            prefill_urls=started.prefill_urls,
            handoff=deployment.roles.handoff if deployment.roles else 0,
            model=deployment.model,
            api_key=self._api_key,
            routing=deployment.routing,
            replicas=len(started.replicas),
        )

    def _planned(self, port: int | None) -> ServicePlan:
        assignment, nodes = self._assignment, [prepared.node for prepared in self._prepared]
        devices = placement.devices(assignment.host, nodes, simulated=self._engine.simulated)
        # With fewer GPUs than planned, replicas would share GPUs under the same layout's name.
        healthy = {gpu.id for node in devices for gpu in node if not gpu.fault}
        for gpu in (gpu for node in assignment.devices for gpu in node):
            if not gpu.fault and gpu.id not in healthy:
                raise ServerError(f"GPU {gpu.id} failed during the study; run pertoken doctor")
        # Tuning may give it only some of the host's GPUs.
        given = [{gpu.id for gpu in node} for node in assignment.devices]
        devices = [
            tuple(gpu for gpu in found if gpu.id in own)
            for found, own in zip(devices, given, strict=True)
        ]
        key = {self._engine.key_variable: self._api_key} if self._api_key else {}
        deployment = replace(self._deployment, env=self._deployment.env | key)
        return plan(deployment, nodes, devices, assignment.peak_load, self._namespace, port)

    def _start_wave(self, planned: ServicePlan, wave: int) -> None:
        services = [service for service in planned.services if service.wave == wave]
        commands = {
            node: m.Start(
                services=tuple(service for service in services if service.node == node),
                target=self._target(),
                endpoint=self._assignment.scenarios[0].workload.endpoint,
                limit=self._deployment.start_limit,
            )
            for node in sorted({service.node for service in services})
        }
        begun = sum(service.wave <= wave for service in planned.services)
        replies = self._connection.ask_each(commands, dict[str, str])
        while waiting := [phase for reply in replies for phase in reply.values()]:
            text = f"starting: {waiting[0]}" if waiting[0] else "starting"
            self._host.progress.phase(text, begun - len(waiting), len(planned.services))
            if self._host.stop.wait(_POLL_SECONDS):
                raise ServerError("interrupted while the servers were starting")
            replies = self._connection.ask_all(m.Poll(), dict[str, str])

    @contextmanager
    def _phase(self, name: str, text: str) -> Iterator[None]:
        self._host.progress.phase(text)
        started = time.monotonic()
        yield
        self._phases[name] = time.monotonic() - started
