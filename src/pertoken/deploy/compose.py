"""A deployment as a Compose file: as a study would run it, or for production."""

import re
from pathlib import PurePosixPath
from typing import Any

from pertoken.deploy import portable
from pertoken.deploy.containers import Container
from pertoken.deploy.nginx import PeakLoad
from pertoken.deploy.placement import Devices
from pertoken.deploy.portable import SecretVariables, literal
from pertoken.deploy.service import Service
from pertoken.errors import InputError
from pertoken.records.node import Mount, Node
from pertoken.spec.deployment import Deployment

FILE = "compose.yaml"
# The host's folders that are mounted as the caches.
_ON_HOST = {
    portable.HUB_CACHE: "${HF_HUB_CACHE:-${HF_HOME:-${HOME}/.cache/huggingface}/hub}",
    portable.COMPILE_CACHE: "${HOME}/.cache/pertoken/compiled",
}
# Docker's default is to keep every line, until the disk is full.
_LOGGING = {"driver": "json-file", "options": {"max-size": "100m", "max-file": "3"}}


def files(
    deployment: Deployment,
    node: Node,
    devices: Devices,
    peak: PeakLoad,
    port: int,
    production_host: str | None = None,
) -> dict[str, str]:
    """The text of each file, by name. Requests go to `port`, on `production_host` or loopback."""
    several = len(devices) > 1 and "Compose runs on one machine, and this host has several nodes"
    if obstacle := several or portable.obstacle(deployment, node):
        raise InputError(f"cannot write a Compose file: {obstacle}")
    parts = portable.contained(
        deployment, node, devices, peak, port, production_host=production_host
    )
    # With ":?", Compose does not start until the variable is set.
    entries, variables = {}, SecretVariables("${{{}:?}}")
    for service, container in parts:
        earlier = (other.name for other, _ in parts if other.wave < service.wave)
        entry = _entry(service, container, deployment, variables, bool(production_host))
        entry["depends_on"] = {name: {"condition": "service_healthy"} for name in earlier}
        entries[service.name] = {key: value for key, value in entry.items() if value}
    written = (item for service, _ in parts for item in service.files.items())
    document = portable.yaml_text({"services": entries})
    return {FILE: document} | {PurePosixPath(path).name: text for path, text in written}


def secret_variables(document: str, *, required: bool = False) -> list[str]:
    """The variables from which a Compose file takes its secrets, or those that must be set."""
    optional = [] if required else re.findall(r"(?m)^ +(\w+): null$", document)
    return sorted({*optional, *re.findall(r"\$\{(\w+):\?", document.replace("$$", ""))})


def _entry(
    service: Service,
    container: Container,
    deployment: Deployment,
    variables: SecretVariables,
    production: bool,
) -> dict[str, Any]:
    env = portable.environment(service, container, deployment, variables)
    # A name without a value is taken from the shell that runs Compose, or from its .env file.
    secrets = {name: f"${{{name}:?}}" if production else None for name in env.required}
    is_front = service.role == "balancer"
    return {
        "image": literal(container.image),
        "entrypoint": [literal(container.command[0])],
        "command": variables.put_in(container.command[1:]),
        "environment": dict.fromkeys(env.optional) | secrets | env.values,
        "volumes": [_volume(mount, service) for mount in container.mounts],
        "network_mode": "host",
        "ipc": "host",
        "restart": "unless-stopped",
        "logging": production and _LOGGING,
        # NGINX is stopped first, and finishes its requests.
        "stop_signal": production and is_front and "SIGQUIT",
        "stop_grace_period": production and is_front and f"{portable.DRAIN_TIME}s",
        "deploy": container.gpus and _reservation(container),
        "healthcheck": not is_front and _health_check(service, deployment),
    }


def _volume(mount: Mount, service: Service) -> dict[str, Any]:
    source = _ON_HOST.get(mount.path) or literal(mount.path)
    if mount.path in service.files:
        source = f"./{PurePosixPath(mount.path).name}"
    volume = {"type": "bind", "source": source, "target": literal(mount.path)}
    access = {"bind": {"create_host_path": True}} if mount.writable else {"read_only": True}
    return volume | access


def _reservation(container: Container) -> dict[str, Any]:
    ids = [gpu.portable_id for gpu in container.gpus]
    device = {"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}
    return {"resources": {"reservations": {"devices": [device]}}}


def _health_check(service: Service, deployment: Deployment) -> dict[str, Any]:
    return {
        "test": ["CMD", *portable.health_check(service)],
        "interval": "10s",
        "start_period": f"{deployment.start_limit:.0f}s",
    }
