"""What this machine has, and whether a deployment could start on it."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from pertoken import engines, hub
from pertoken.agent import versions
from pertoken.agent.messages import Open, Preflight, PreflightResult
from pertoken.deploy import drivers, images, models
from pertoken.deploy.kv_store import store_of
from pertoken.engines.base import Engine
from pertoken.errors import InputError
from pertoken.observe import machine
from pertoken.planner.shape import read_shape
from pertoken.quality import harness
from pertoken.records.node import LOOPBACK, Node, Runtime

_ENGINES = engines.ENGINES.values()
_PROGRAMS = ("lmcache", "nginx", *(name for engine in _ENGINES for name in engine.programs))
_LIBRARIES = [name for engine in _ENGINES for name in engine.libraries]


def set_environment(env: Mapping[str, str]) -> None:
    """Set these variables in this process. A path may begin with ~, and PATH may hold $PATH."""
    for name, value in env.items():
        parts = value.replace("$PATH", os.environ.get("PATH", "")).split(os.pathsep)
        paths = [str(Path(part).expanduser()) if part.startswith("~/") else part for part in parts]
        os.environ[name] = os.pathsep.join(paths) if name == "PATH" or value[:2] == "~/" else value


def inspect(command: Open) -> Node:
    set_environment(command.env)
    if command.host.python:
        # As if its environment had been activated, since the engine is often installed beside it.
        set_environment({"PATH": f"{Path(sys.executable).parent}{os.pathsep}$PATH"})
    cache = hub.cache_folder()
    programs = {name: path for name in _PROGRAMS if (path := machine.find_program(name))}
    programs |= {name: sys.executable for name in _LIBRARIES if importlib.util.find_spec(name)}
    if command.host.runtime != "process":
        programs = {}  # The images have what is needed.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    found, runtime = machine.inspect(cache), Runtime.of(command.host)
    if runtime and (kept := {*command.host.env} - {*runtime.variables, "HF_HOME", "HF_HUB_CACHE"}):
        note = f"containers do not inherit {', '.join(sorted(kept))} from env"
        found = replace(found, notes=(*found.notes, note))
    return Node(
        machine=found,
        address=command.address,
        interface=_interface(command.address),
        runtime=runtime,
        hub_cache=str(cache),
        compile_cache=str(Path.home() / ".cache/pertoken/compiled"),
        python=sys.executable,
        root=os.geteuid() == 0,
        programs=programs,
        has_lm_eval=bool(harness.program()),
        visible_devices=tuple(id for id in visible.split(",") if id.isdecimal() or "-" in id[1:]),
    )


def preflight(command: Preflight, node: Node) -> PreflightResult:
    deployment, engine, config = command.deployment, engines.of(command.deployment), None
    try:
        config = models.config_of(engine)
        if node.runtime:
            images.check_runtime(node.runtime.name)
            drivers.check(engine, node.machine)
            engine = engines.of(drivers.with_image(deployment, node))
        else:
            _check_programs(engine, node)
        models.missing_files(engine)  # Without the hub, a model must be cached whole.
        if store := store_of(deployment, "check"):
            needed = command.stored_tokens * (kv_bytes_per_token(engine, config) or 0)
            store.check(needed)
    except InputError as error:
        return PreflightResult(config, str(error))
    return PreflightResult(config, None, versions.facts(engine, node))


def kv_bytes_per_token(engine: Engine, config: dict[str, Any] | None) -> float | None:
    try:
        shape = read_shape(config or {}, engine.deployment.model)
    except InputError:
        return None
    stored = engine.kv_cache_dtype
    wide = stored == "auto" and engine.uses_float32
    return shape.kv_bytes_per_token(stored) * (2 if wide else 1)


def _interface(address: str) -> str | None:
    own = LOOPBACK if address.startswith("127.") else address
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, has in interfaces if own in (one.address for one in has)), None)


def _check_programs(engine: Engine, node: Node) -> None:
    engine.check_installed(node)
    if engine.deployment.uses_lmcache and "lmcache" not in node.programs:
        raise InputError(
            f"kv_cache: {engine.deployment.kv_tier} needs LMCache, and lmcache is not on PATH; "
            "install it beside vLLM, or set kv_connector: vllm"
        )
