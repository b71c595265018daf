"""The candidates of a tuning: the study's own variants, layouts, and what the engine can tune."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from pertoken import engines
from pertoken.deploy import placement
from pertoken.deploy.placement import Devices
from pertoken.engines import variants
from pertoken.engines.base import Tunable
from pertoken.engines.simulator import Simulator
from pertoken.errors import InputError
from pertoken.planner.shape import Shape
from pertoken.records.node import Node
from pertoken.spec.deployment import Deployment
from pertoken.spec.report_settings import ReportSettings
from pertoken.study import fit, schedule
from pertoken.study.schedule import Assignment
from pertoken.study.tuning.strategy import Candidate, Option

_HOST_BOUND, _KV_EXHAUSTED = frozenset({"host-bound", "gpu-idle"}), frozenset({"kv-exhausted"})
_LISTED = Option(doubt=0.15, listed=True)
_LAYOUT, _SHARING = Option(doubt=0.1), Option(doubt=0.1, mends=_HOST_BOUND)
_TUNABLES: dict[Tunable, Option] = {
    "weights": Option(doubt=0.08),
    "kv_cache": Option(doubt=0.05, mends=_KV_EXHAUSTED),
    "sequences": Option(doubt=0.015, risk=0.2),
    "chunk": Option(doubt=0.03, risk=0.2),
    "api_servers": Option(doubt=0.06, risk=0.5, mends=_HOST_BOUND),
}
_LOSSY = ("weights", "kv_cache")
_REPLICAS_PER_GPU = (2, 3)
_REPLICA_SIZES = (1, *fit.TENSOR_SIZES)

Edit = Callable[[Deployment], Deployment]


class Listed(NamedTuple):
    """One of the study's deployments: as it was written, and as it was settled for the host."""

    asked: Deployment
    assignment: Assignment


class Space:
    """The first axes choose one of the listed deployments, and each of the others edits it."""

    def __init__(
        self,
        listed: Sequence[Listed],
        nodes: list[Node],
        settings: ReportSettings,
        *,
        lossless: bool = False,
    ) -> None:
        self._nodes, self._settings = nodes, settings
        self.devices = listed[0].assignment.devices
        self._listed = dict(zip(_positions([one.asked for one in listed]), listed, strict=True))
        sizes = [1 + max(column) for column in zip(*self._listed, strict=True)]
        edits = [*self._layout_axes(listed), *_engine_axes(listed, lossless)]
        self._edits = [[edit for edit, _ in axis] for axis in edits if axis]
        self.axes = [[Option()] + [_LISTED] * (size - 1) for size in sizes]
        self.axes += [[Option(), *(option for _, option in axis)] for axis in edits if axis]
        self.defaults: Candidate = (0,) * len(self.axes)
        # Whether every candidate fills the host with replicas, so that one stands for them all.
        self.divisible = all(_fills_host(one.asked) for one in listed)
        self.assignment, self.predict = cache(self._assignment), cache(self._predict)

    def alone_on(self, candidate: Candidate, devices: Devices) -> Assignment | None:
        """The candidate on only these GPUs of the host."""
        part = self._assignment(candidate, devices)
        if part and part.quality and candidate == self.defaults:
            return part._replace(quality=part.quality._replace(settled_baseline=part.stated))
        return part

    def label(self, candidate: Candidate, other: Candidate | None = None) -> str:
        """How a candidate differs from another, or else from the defaults."""
        pair = self.assignment(other or self.defaults), self.assignment(candidate)
        return variants.difference(*(one.stated for one in pair if one)) or "the defaults"

    def share(self, assignment: Assignment) -> float:
        """The share of the host's GPUs that a try was given."""
        return _count(assignment.devices) / _count(self.devices)

    def speed(self, throughput: float, assignment: Assignment, candidate: Candidate) -> float:
        """What tuning maximizes: output tokens a second for each GPU that the whole host bills."""
        whole = self.assignment(candidate) or assignment
        billed = _gpus_used(whole) if self._settings.bill == "used" else _count(self.devices)
        return throughput * _gpus_used(whole) / _gpus_used(assignment) / billed

    def _assignment(
        self, candidate: Candidate, devices: Devices | None = None
    ) -> Assignment | None:
        """None if it cannot start, or if one of its options would change nothing."""
        first = len(candidate) - len(self._edits)
        asked, listed = self._listed[candidate[:first]]
        # The defaults may have been given more GPUs for each replica than the study asked for.
        deployment = replace(listed.stated, replicas=asked.replicas)
        for edits, option in zip(self._edits, candidate[first:], strict=True):
            edited = edits[option - 1](deployment) if option else deployment
            if option and edited == deployment:
                return None
            deployment = edited
        if any(candidate[first:]):
            deployment = replace(deployment, name=None)
        if deployment.replicas and devices:
            replicas = deployment.replicas * _count(devices) // _count(self.devices)
            deployment = replace(deployment, replicas=replicas)
        plainest = self._listed[self.defaults[:first]].assignment.stated
        variant = listed._replace(
            deployment=deployment,
            before_fit=None,
            devices=devices or self.devices,
            variant=variants.flag_differences([plainest, deployment])[1],
        )
        with suppress(InputError):
            settled = schedule.settled(variant, self._nodes)
            return None if settled.problem and candidate != self.defaults else settled
        return None

    def _predict(self, candidate: Candidate) -> float | None:
        """Where the planner has no model of a candidate, it expects the speed of the defaults."""
        if not (one := self.assignment(candidate)):
            return None
        row = one.predict_if_possible(one.scenarios[0], self._settings)
        if row and row.output_throughput:
            return self.speed(row.output_throughput, one, candidate)
        return 1.0 if candidate == self.defaults else self.predict(self.defaults)

    def _layout_axes(self, listed: Sequence[Listed]) -> Iterator[list[tuple[Edit, Option]]]:
        asked, first = [one.asked for one in listed], listed[0].assignment
        if not any(self.devices) or not all(map(_fills_host, asked)):
            return
        gpus, size = _count(self.devices), first.deployment.gpus_per_replica
        if all(one.gpus_per_replica == 1 for one in asked):
            yield [
                (
                    partial(_with_layout, *sizes),
                    _LAYOUT._replace(mends=_KV_EXHAUSTED) if math.prod(sizes) > size else _LAYOUT,
                )
                for sizes in _layouts(gpus, _has_experts(first))
                if sizes != (size, 1, 1)
            ]
        yield [(partial(_shared, count * gpus), _SHARING) for count in _REPLICAS_PER_GPU]


def _positions(deployments: Sequence[Deployment]) -> list[Candidate]:
    """Each deployment's position on the axes that choose among them.

    Each setting that varies is an axis if they hold every combination. Otherwise they are one axis.
    """
    settings = [_settings_of(one) for one in deployments]
    keys = dict.fromkeys(key for own in settings for key in own)
    columns = {key: [own.get(key) for own in settings] for key in keys}
    axes: dict[tuple[int, ...], None] = {}
    for values in columns.values():
        distinct = {value: at for at, value in enumerate(dict.fromkeys(values))}
        # Settings that always change together are one axis.
        axes[tuple(distinct[value] for value in values)] = None
    varied = [axis for axis in axes if any(axis)]
    positions = [tuple(axis[at] for axis in varied) for at in range(len(deployments))]
    if math.prod(1 + max(axis) for axis in varied) == len(set(positions)) == len(deployments):
        return positions
    return [(at,) for at in range(len(deployments))]


def _settings_of(deployment: Deployment) -> dict[str, str]:
    keys = asdict(replace(deployment, args=(), name=None))
    return {key: repr(value) for key, value in keys.items()} | engines.of(deployment).stated_flags


def _engine_axes(listed: Sequence[Listed], lossless: bool) -> Iterator[list[tuple[Edit, Option]]]:
    """An axis for each flag that the engine can tune, unless the study gives that flag."""
    own = [variants.flag_owner(one.asked) for one in listed]
    quantized = {one.asked.model for one in listed if _is_quantized(one.assignment)}
    for setting, option in _TUNABLES.items():
        offered = [engine.tunables[setting] for engine in own if setting in engine.tunables]
        given = any(engine.has_flag(each.name) for engine in own for each in offered)
        if offered and not given and not (lossless and setting in _LOSSY):
            skipped = quantized if setting == "weights" else set()
            count = max(len(each.values) for each in offered)
            yield [(partial(_with_value, setting, at, skipped), option) for at in range(count)]


def _with_value(setting: Tunable, at: int, skipped: set[str], deployment: Deployment) -> Deployment:
    flag = variants.flag_owner(deployment).tunables.get(setting)
    if not flag or at >= len(flag.values) or deployment.model in skipped:
        return deployment
    edited = variants.with_flag(deployment, flag.name, flag.values[at])
    engine = engines.of(deployment)
    # A try of a flag that the simulator ignores would measure only noise.
    if isinstance(engine, Simulator) and engine.modelled_args == Simulator(edited).modelled_args:
        return deployment
    return edited


def _layouts(gpus: int, experts: bool) -> Iterator[tuple[int, int, int]]:
    """The tensor, pipeline and data parallel sizes of replicas that fill the host."""
    for size in (size for size in _REPLICA_SIZES if gpus % size == 0):
        yield size, 1, 1
        if size > 1:
            yield size // 2, 2, 1
        if size > 1 and experts:
            yield 1, 1, size


def _with_layout(tensor: int, pipeline: int, data: int, deployment: Deployment) -> Deployment:
    return replace(
        deployment,
        tensor_parallel=tensor,
        pipeline_parallel=pipeline,
        data_parallel=data,
        expert_parallel=deployment.expert_parallel or data > 1,
    )


def _shared(replicas: int, deployment: Deployment) -> Deployment:
    return (
        replace(deployment, replicas=replicas) if deployment.gpus_per_replica == 1 else deployment
    )


def _fills_host(deployment: Deployment) -> bool:
    return deployment.replicas is None and deployment.roles is None


def _has_experts(assignment: Assignment) -> bool:
    shape = _shape(assignment)
    return bool(shape and shape.experts.layers)


def _is_quantized(assignment: Assignment) -> bool:
    shape = _shape(assignment)
    return bool(shape and shape.quantization.name != "none")


def _shape(assignment: Assignment) -> Shape | None:
    with suppress(InputError):
        return fit.shape_of(engines.of(assignment.deployment), assignment.config)
    return None


def _count(devices: Devices) -> int:
    """The healthy GPUs. A host without any counts as one."""
    return sum(not gpu.fault for node in devices for gpu in node) or 1


def _gpus_used(assignment: Assignment) -> int:
    used = placement.used(placement.place(assignment.deployment, assignment.devices))
    return sum(each.count or 0 for each in used)
