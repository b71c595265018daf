"""Settles the memory settings that a study leaves out, and checks that its replicas fit."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from pertoken import catalog, engines
from pertoken.catalog import GpuModel, quantization
from pertoken.deploy import placement
from pertoken.deploy.placement import Devices
from pertoken.engines.base import Engine
from pertoken.engines.vllm import Vllm
from pertoken.errors import InputError
from pertoken.files import GIB, MIB
from pertoken.planner.replica import Replica
from pertoken.planner.shape import Shape, read_shape
from pertoken.records.machine import Gpu
from pertoken.spec.deployment import Deployment

Config = dict[str, Any] | None
# The error that is allowed for: some bytes, and a share of the weights.
_MARGIN_BYTES, _MARGIN_SHARE, _QUANTIZED_MARGIN_SHARE = 0.4 * GIB, 0.01, 0.05
_USUAL_SHARE = 0.9
_USEFUL_LENGTH = 512
TENSOR_SIZES = (2, 4, 8)


class Fit(NamedTuple):
    # As it is started.
    deployment: Deployment
    # Why it cannot start, if that is clear.
    refusal: str | None = None
    notes: tuple[str, ...] = ()


def settle(
    asked: Deployment,
    lengths: Sequence[int | None],
    devices: Devices,
    config: Config,
    *,
    pinned: bool,
    in_use: int | None = None,
) -> Fit:
    """Take the first length that fits with a margin, or else the last.

    `pinned` says that the engine's release is known. `in_use` is the length that the cache must
    hold, if that is not max_model_len.
    """
    options = [replace(asked, max_model_len=length) for length in lengths]
    if not any(devices):
        return Fit(options[0])
    try:
        deployment = next(
            (one for one in options[:-1] if all(map(_has_room, replicas(one, devices, config)))),
            options[-1],
        )
        deployment, notes = _with_mamba_limit(deployment, replicas(deployment, devices, config))
        checked = replace(deployment, max_model_len=in_use or deployment.max_model_len)
        found = replicas(checked, devices, config)
    except InputError as error:
        return Fit(options[0], notes=(f"its fit was not checked: {error}",))
    tightest = min(found, key=lambda one: (not one.obstacle, -one.missing_bytes, one.kv_bytes))
    refusal, warning = _verdict(engines.of(deployment), tightest, pinned)
    if deployment.max_model_len != lengths[0] and not refusal:
        notes += (f"max_model_len is {deployment.max_model_len:,}, since more might not fit",)
    return Fit(deployment, refusal, (*notes, warning) if warning else notes)


def replicas(deployment: Deployment, devices: Devices, config: Config) -> list[Replica]:
    """The planner's model of each different replica. Raises InputError where it has none."""
    engine = engines.of(deployment)
    options, shape = engine.planner_options(), shape_of(engine, config)
    if not engine.sequences_flag:
        # It starts with any number of Mamba blocks.
        options = replace(options, max_num_seqs=1)
    layout = deployment.tensor_parallel, deployment.pipeline_parallel
    spread = deployment.data_parallel, deployment.expert_parallel
    places = {
        (gpu.kind, gpu.memory_mib, placed.sharers): gpu
        for placed in placement.place(deployment, devices)
        for gpus in placed.group.values()
        for gpu in gpus
    }
    found = [
        Replica(shape, _with_real_memory(gpu), *layout, options, sharers, *spread)
        for (*_, sharers), gpu in places.items()
    ]
    if engine.uses_float32 and shape.quantization.name == "none":
        # The planner counts two bytes for a value, so its weights and its cache are taken again.
        doubled = (one.weight_bytes + one.sequence_bytes(one.max_model_len) for one in found)
        return [_with_more_memory(one, -size) for one, size in zip(found, doubled, strict=True)]
    return found


def model_limit(engine: Engine, config: Config) -> int | None:
    """The longest request that the model takes, if that is known."""
    try:
        return shape_of(engine, config).max_model_len
    except InputError:
        return None if engine.context_length() else engine.unscaled_length(config)


def shape_of(engine: Engine, config: Config) -> Shape:
    if config is None:
        raise InputError("the model's config.json is not known here")
    return read_shape(config, engine.deployment.model, quantization.if_known(engine.quantization))


def _with_real_memory(gpu: Gpu) -> GpuModel:
    """The GPU with its detected memory. A fit needs no more, so the catalogue may lack it."""
    if not gpu.memory_mib:
        if listed := catalog.find(gpu.kind):
            return listed
        raise InputError(f'the memory of the GPU "{gpu.name}" is not known')
    unlisted = GpuModel(id=gpu.kind, name=gpu.name, memory_mib=0, bandwidth_gb_s=0, bf16_tflops=0)
    return replace(catalog.find(gpu.kind) or unlisted, memory_mib=gpu.memory_mib)


def _with_mamba_limit(
    deployment: Deployment, found: Sequence[Replica]
) -> tuple[Deployment, tuple[str, ...]]:
    limit = min(filter(None, (one.lowered_max_num_seqs for one in found)), default=None)
    if not (limit and (flag := engines.of(deployment).sequences_flag)):
        return deployment, ()
    note = f"it gets {flag} {limit}, since its Mamba cache holds no more sequences"
    return replace(deployment, args=(*deployment.args, flag, str(limit))), (note,)


def _verdict(engine: Engine, replica: Replica, pinned: bool) -> tuple[str | None, str | None]:
    """A refusal, or else a warning, or neither."""
    doubt, where = _unmodelled(engine), f"on {replica.gpu.name}"
    if not replica.obstacle:
        if doubt:
            return None, f"it should fit {where}, but that leaves out {doubt}"
        if _is_safe(replica):
            return None, None
        remedy = _remedy(replica) or "lower its limit on sequences"
        return None, f"it only just fits {where}. If it does not start, {remedy}"
    text = f"{where}: {replica.obstacle}"
    if remedy := _remedy(replica):
        text += f". To make it fit, {remedy}"
    if doubt:
        return None, f"leaving out {doubt}, it would not fit {text}"
    # The default share of memory, and the planner's other obstacles, are vLLM's own.
    hopeful = _at_best(replica, pinned and isinstance(engine, Vllm))
    clear = hopeful.obstacle if isinstance(engine, Vllm) else hopeful.missing_bytes
    if clear and engine.deployment.check_fit:
        return f"it does not fit {text}. To start it as it is, set check_fit: false", None
    return None, f"it may not fit {text}"


def _unmodelled(engine: Engine) -> str:
    asked = engine.quantization
    unknown = [f"the quantization {asked}"] if asked and not quantization.is_known(asked) else []
    return " and ".join([*engine.unmodelled_flags, *unknown])


def _margin(replica: Replica) -> float:
    plain = replica.shape.quantization.name == "none"
    share = _MARGIN_SHARE if plain else _QUANTIZED_MARGIN_SHARE
    return _MARGIN_BYTES + share * replica.weight_bytes


def _has_room(replica: Replica) -> bool:
    return not _with_more_memory(replica, -_margin(replica)).missing_bytes


def _is_safe(replica: Replica) -> bool:
    return not _with_more_memory(replica, -_margin(replica)).obstacle


def _at_best(replica: Replica, pinned: bool) -> Replica:
    """The most hopeful replica: no CUDA graphs, and all the memory, as newer releases take."""
    if not (pinned or replica.options.gpu_memory_utilization or replica.sharing > 1):
        replica = _with_options(replica, gpu_memory_utilization=1)
    return _with_more_memory(replica, _margin(replica) + replica.graph_bytes)


def _with_more_memory(replica: Replica, size: float) -> Replica:
    """The replica on a GPU that leaves it about this many more bytes."""
    share = replica.options.gpu_memory_utilization or _USUAL_SHARE / replica.sharing
    gpu = replace(replica.gpu, memory_mib=replica.gpu.memory_mib + size / share / MIB)
    return dataclasses.replace(replica, gpu=gpu)


def _with_options(replica: Replica, **options: Any) -> Replica:
    return dataclasses.replace(replica, options=replace(replica.options, **options))


def _remedy(replica: Replica) -> str:
    larger = "" if _has_room(replica) else "use a quantized model, or more or larger GPUs"
    return ", or ".join(_remedies(replica)) or larger


def _remedies(replica: Replica) -> Iterator[str]:
    # The largest power of two below its length.
    length = 1 << ((replica.max_model_len - 1).bit_length() - 1)
    while length >= _USEFUL_LENGTH and not _is_safe(_with_options(replica, max_model_len=length)):
        length //= 2
    if length >= _USEFUL_LENGTH:
        yield f"set max_model_len: {length}, with a workload that suits it"
    if replica.sharing > 1:
        yield "put fewer replicas on a GPU"
        return
    if _is_safe(_with_options(replica, max_num_seqs=None)):
        yield "leave out the limit on sequences"
    if _is_safe(_with_options(replica, gpu_memory_utilization=None)):
        yield "leave out the share of GPU memory"
    larger = (size for size in TENSOR_SIZES if size > replica.tensor_parallel)
    for size in larger:
        if _is_safe(dataclasses.replace(replica, tensor_parallel=size)):
            yield f"set tensor_parallel: {size}"
            return
