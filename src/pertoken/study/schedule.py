"""Assigns a study's deployments to a host, and settles their layouts for its GPUs."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from pertoken import engines, hub, workloads
from pertoken.agent.messages import PreflightResult
from pertoken.deploy import placement
from pertoken.deploy.nginx import PeakLoad
from pertoken.deploy.placement import Devices
from pertoken.deploy.plan import plan
from pertoken.errors import InputError
from pertoken.planner.predict import Prediction
from pertoken.records.node import Node
from pertoken.results import grouped
from pertoken.spec.deployment import Deployment, with_details
from pertoken.spec.host import Host
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Experiment, Scenario, Study
from pertoken.spec.trial import Trial
from pertoken.study import fit, lengths, prediction, setup
from pertoken.study.quality_plan import QualityPlan, plan_for

# NGINX allocates every connection when it starts, and a replica has too few ports for more.
_MOST_STREAMS = 1 << 18


class Assignment(NamedTuple):
    """A deployment on one host, with its layout settled, and the scenarios to measure on it."""

    host_name: str
    host: Host
    # As it is started, with the settings that `fit` chose.
    deployment: Deployment
    scenarios: tuple[Scenario, ...]
    devices: Devices
    # The model's config.json, and why the deployment cannot start on this host.
    config: dict[str, Any] | None = None
    problem: str | None = None
    # What its set-up is now, and that set-up's number in the results folder.
    setup_facts: Mapping[str, str] = {}
    setup: int = 1
    # What the user should know before it starts.
    notes: tuple[str, ...] = ()
    # The deployment as `fit` got it, and why it should not fit.
    before_fit: Deployment | None = None
    refusal: str | None = None
    variant: str = ""
    # None leaves its answers unchecked.
    quality: QualityPlan | None = None

    @property
    def label(self) -> str:
        """Like "Qwen3-32B 2×TP4, max-num-seqs 256"."""
        return with_details(str(self.deployment), self.deployment.name or self.variant)

    @property
    def misfit(self) -> bool:
        """Whether its only problem is the planner's prediction that it will not fit."""
        return self.refusal is not None and self.problem == self.refusal

    @property
    def stated(self) -> Deployment:
        """The deployment without the chosen settings, so that these never make a new trial."""
        return self.before_fit or self.deployment

    def trial(self, scenario: Scenario, repeat: int = 0, start: int = 0) -> Trial:
        gpus = [gpu for node in self.devices for gpu in node]
        return Trial(
            host=self.host_name,
            gpus=placement.tally(gpus, len(self.devices)),
            runtime=self.host.runtime,
            deployment=self.stated,
            workload=scenario.workload,
            workload_digest=workloads.kind(scenario.workload).file_hash,
            load=scenario.load,
            repeat=repeat,
            start=start,
            setup=self.setup,
        )

    def predict(self, scenario: Scenario, settings: ReportSettings) -> Prediction:
        """Raises InputError where the planner has no model of it."""
        return prediction.predict(self.deployment, scenario, self.devices, self.config, settings)

    def predict_if_possible(
        self, scenario: Scenario, settings: ReportSettings
    ) -> Prediction | None:
        with suppress(InputError):
            return self.predict(scenario, settings)
        return None

    @property
    def trials(self) -> list[Trial]:
        """Repeats are interleaved, so that a drift of the machine affects every scenario alike."""
        given = [scenario for scenario in self.scenarios if not scenario.search]
        return [
            self.trial(scenario, repeat, start)
            for start in range(self.deployment.starts)
            for repeat in range(max((scenario.load.repeats for scenario in given), default=0))
            for scenario in given
            if repeat < scenario.load.repeats
        ]

    @property
    def peak_load(self) -> PeakLoad:
        unlimited = PeakLoad().streams
        loads = [(one.at(unlimited) if one.search else one).load for one in self.scenarios]
        streams = max(
            load.concurrency or max(0 if load.steady else load.requests or 0, unlimited)
            for load in loads
        )
        return PeakLoad(
            streams=min(streams, _MOST_STREAMS),
            stall_limit=max(load.stall_limit for load in loads),
        )


def assign(
    study: Study,
    experiment: Experiment,
    name: str,
    nodes: list[Node],
    preflight: PreflightResult,
    has_started: Callable[[Assignment], bool] = lambda misfit: False,
) -> list[Assignment]:
    """Raises DoesNotFit where this host is too small, and InputError where no host would do.

    `has_started` says whether stored runs prove that a misfit does fit.
    """
    asked, host = experiment.deployment, study.hosts[name]
    devices = placement.devices(host, nodes, simulated=engines.of(asked).simulated)
    facts = setup.host_facts(host) | preflight.setup
    scenarios, config, problem = experiment.scenarios, preflight.config, preflight.problem
    assignment = Assignment(
        name, host, asked, scenarios, devices, config, problem, facts, variant=experiment.variant
    )
    if experiment.search_layout and not (problem and config is None):
        found = _searched(assignment, nodes, study.report_settings, has_started)
    elif experiment.grow_to_fit:
        found = [_grown(assignment, nodes)]
    else:
        found = [settled(assignment, nodes)]
    quality = plan_for(study, experiment, found[0].stated, nodes[0], has_gpus=any(devices))
    return [one._replace(quality=quality) for one in found]


def merged(found: Sequence[Assignment]) -> list[Assignment]:
    """Entries of a study that settle to the same deployment share one start of its servers."""
    shared = []
    for alike in grouped(found, lambda one: repr(one.stated)).values():
        distinct = {repr(scenario): scenario for one in alike for scenario in one.scenarios}
        longest = max(alike, key=lambda one: one.deployment.max_model_len or math.inf)
        shared.append(longest._replace(scenarios=(*distinct.values(),), quality=alike[0].quality))
    return shared


def for_serving(assignment: Assignment) -> Assignment:
    """Give it the longest max_model_len that fits, since real requests may have any length."""
    return _fitted(assignment, serve=True)


def _searched(
    assignment: Assignment,
    nodes: list[Node],
    settings: ReportSettings,
    has_started: Callable[[Assignment], bool],
) -> list[Assignment]:
    """The layouts of `tensor_parallel: auto` that are worth a start."""
    asked, errors, found = assignment.deployment, [], []
    shortest = replace(asked, max_model_len=_in_use(assignment) or _lengths(assignment)[-1])
    for layout, lack in prediction.layouts(
        shortest, assignment.scenarios, assignment.devices, assignment.config, settings
    ):
        deployment = replace(layout, max_model_len=asked.max_model_len)
        try:
            found.append((settled(assignment._replace(deployment=deployment), nodes), lack))
        except InputError as error:
            # The engine may lack only this layout.
            errors.append(error)
    if not found:
        raise errors[0]
    wanted = [
        one
        for one, lack in found
        if not (lack and asked.check_fit) or has_started(one._replace(problem=lack, refusal=lack))
    ]
    if wanted := wanted or [one for one, _ in found if not one.refusal]:
        return wanted
    nearest, lack = found[0]
    raise placement.DoesNotFit(f"the nearest layout, {nearest.deployment.layout}, {lack}")


def _grown(assignment: Assignment, nodes: list[Node]) -> Assignment:
    """Settle it at the least tensor parallel size that fits, if there is one."""
    smallest = settled(assignment, nodes)
    for size in fit.TENSOR_SIZES if smallest.misfit else ():
        deployment = replace(assignment.deployment, tensor_parallel=size)
        with suppress(InputError):
            if not (larger := settled(assignment._replace(deployment=deployment), nodes)).misfit:
                return larger
    return smallest


def settled(assignment: Assignment, nodes: list[Node]) -> Assignment:
    """Count its replicas and check its fit. Raises InputError if it cannot be planned."""
    asked, devices = assignment.deployment, assignment.devices
    counted = replace(asked, replicas=len(placement.place(asked, devices)))
    one = _fitted(assignment._replace(deployment=counted))
    _check_against_model(one.deployment, one.scenarios, one.config or {})
    # The plan is made only so that it refuses what the engine cannot do.
    plan(one.deployment, nodes, devices, one.peak_load)
    return one


def _fitted(assignment: Assignment, *, serve: bool = False) -> Assignment:
    stated, problem = assignment.stated, None if assignment.misfit else assignment.problem
    engine, config = engines.of(stated), assignment.config
    own_image = assignment.host.runtime != "process" and not stated.image
    deployment, refusal, notes = fit.settle(
        stated,
        _lengths(assignment, serve=serve),
        assignment.devices,
        config,
        pinned=own_image or engine.simulated,
        in_use=_in_use(assignment),
    )
    if excess := lengths.excess(engine, config, {*os.environ, *assignment.host.env}):
        refusal, notes = (excess, notes) if stated.check_fit else (None, (*notes, excess))
    return assignment._replace(
        deployment=deployment,
        before_fit=stated,
        problem=problem or refusal,
        refusal=refusal,
        notes=notes,
    )


def _lengths(assignment: Assignment, *, serve: bool = False) -> list[int | None]:
    engine = engines.of(assignment.stated)
    limit = fit.model_limit(engine, assignment.config)
    return lengths.choices(engine, assignment.scenarios, limit, serve=serve)


def _in_use(assignment: Assignment) -> int | None:
    engine = engines.of(assignment.stated)
    return lengths.in_use(engine, assignment.scenarios, fit.model_limit(engine, assignment.config))


def _check_against_model(
    deployment: Deployment, scenarios: Sequence[Scenario], config: dict[str, Any]
) -> None:
    engine, text = engines.of(deployment), hub.text_config(config)
    heads, parallel = text.get("num_attention_heads"), deployment.tensor_parallel
    if isinstance(heads, int) and heads % parallel and engine.splits_heads:
        choices = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise InputError(
            f"tensor_parallel {parallel} does not divide the model's {heads} attention heads; "
            f"use one of {choices}, or pipeline_parallel"
        )
    for scenario in scenarios:
        workloads.kind(scenario.workload).check(engine.context_length(config))
