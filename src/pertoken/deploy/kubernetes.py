"""A deployment as Kubernetes manifests. A pod holds one replica, or all that share its GPUs."""

import hashlib
import math
import re
from collections import Counter
from posixpath import basename
from typing import Any, NamedTuple

from msgspec.structs import replace

from pertoken.deploy import placement, portable
from pertoken.deploy.nginx import PeakLoad
from pertoken.deploy.placement import Devices
from pertoken.deploy.portable import Contained, SecretVariables
from pertoken.errors import InputError
from pertoken.records.machine import Gpu
from pertoken.records.node import LOOPBACK, Mount, Node
from pertoken.spec.deployment import EXTERNAL_TIERS, Deployment

FILE, PORT = "kubernetes.yaml", 8000
NODE_CACHE = "/var/lib/pertoken"
# Every object has this label, so that one selector finds them all.
NAME_LABEL = "app.kubernetes.io/name"
_ANY_ADDRESS = "0.0.0.0"
_PROBE_SECONDS = 10
# For each replica, beside any KV cache in the host's memory.
_MEMORY_GIB, _SHARED_MEMORY_GIB = 4, 8
_SCRIPT = "/opt/pertoken/start.sh"
_SCRIPT_TEXT = """\
# Kubernetes gives a GPU to one container, so all that share it start here. They start in turn,
# because each sizes its cache by the free memory. If one ends, the container starts afresh.
servers=()
trap 'kill "${servers[@]}" 2>/dev/null; wait' EXIT
trap 'exit 0' TERM
check() { sleep 0.5; for pid in "${servers[@]}"; do kill -0 "$pid" || exit 1; done; }
start() { "${@:2}" & servers+=($!); until curl -fso /dev/null --noproxy '*' "$1"; do check; done; }

STARTS
while true; do check; done
"""

Manifest = dict[str, Any]


class Manifests(NamedTuple):
    text: str
    # The name of the Service, and of the Secret that the user creates.
    name: str
    pods: int
    # The keys that the Secret must have.
    secrets: list[str]


def manifests(
    deployment: Deployment, node: Node, devices: Devices, copies: int, claim: str | None = None
) -> Manifests:
    """`claim` is a PersistentVolumeClaim for the caches. Without one, each node keeps its own."""
    placed = placement.place(deployment, devices)
    spans = any(len(one.group) > 1 for one in placed)
    spanning = spans and "a replica spans several nodes, which a Deployment cannot describe"
    if obstacle := spanning or portable.obstacle(deployment, node):
        raise InputError(f"cannot write Kubernetes manifests: {obstacle}")
    if claim is not None and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", claim):
        raise InputError(f'"{claim}" is not the name of a PersistentVolumeClaim')
    name, documents, secrets = _name(deployment), list[Manifest](), set[str]()
    # Three replicas on two GPUs make two kinds of pod.
    kinds = Counter(one.sharers for one in placed if one.turn == 0)
    for sharers, count in kinds.items():
        gpus = next(iter(placed[0].group.values()))
        pod = _Pod(name, replace(deployment, replicas=sharers), node, gpus, claim)
        documents += pod.documents(f"{name}-x{sharers}" if len(kinds) > 1 else name, count * copies)
        secrets.update(pod.secrets)
    pods, labels = kinds.total() * copies, {NAME_LABEL: name}
    ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
    documents.append(_object("v1", "Service", name, spec={"selector": labels, "ports": ports}))
    if pods > 1:
        budget = {"maxUnavailable": 1, "selector": {"matchLabels": labels}}
        documents.append(_object("policy/v1", "PodDisruptionBudget", name, spec=budget))
    for document in documents:
        document["metadata"]["labels"] = labels
    return Manifests(portable.yaml_text(*documents), name, pods, sorted(secrets))


class _Pod:
    def __init__(
        self,
        name: str,
        deployment: Deployment,
        node: Node,
        gpus: tuple[Gpu, ...],
        claim: str | None,
    ) -> None:
        self._name, self._deployment, self._gpus, self._claim = name, deployment, gpus, claim
        self._cores = node.machine.cores
        parts = _parts(deployment, node, gpus)
        self._servers = [part for part in parts if part[0].role != "balancer"]
        self._front = parts[-1] if len(parts) > 1 else None
        self._variables, self._volumes = SecretVariables("$({})"), dict[str, Manifest]()
        self._files: dict[str, str] = {}
        self.secrets: list[str] = []

    def documents(self, title: str, count: int) -> list[Manifest]:
        """Its Deployment, after its ConfigMap if it has one."""
        found, containers = [], [self._engine(), *self._nginx()]
        if self._files:
            # Other files give it another name, and so roll the pods.
            name = f"{title}-{hashlib.sha256(repr(self._files).encode()).hexdigest()[:8]}"
            found.append(_object("v1", "ConfigMap", name, data=self._files))
            self._volumes["files"] = {"configMap": {"name": name}}
        pod = {
            # A Service named "vllm" would set VLLM_PORT, which vLLM reads as its own setting.
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": portable.DRAIN_TIME + 30,
            **_scheduling(self._gpus),
            "containers": containers,
            "volumes": [{"name": name, **source} for name, source in self._volumes.items()],
        }
        labels = {NAME_LABEL: self._name, "app.kubernetes.io/instance": title}
        spec = {
            "replicas": count,
            "selector": {"matchLabels": labels},
            # There may be no spare GPU for an extra pod.
            "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
            "progressDeadlineSeconds": self._start_limit + 600,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        return [*found, _object("apps/v1", "Deployment", title, spec=spec)]

    @property
    def _start_limit(self) -> int:
        return math.ceil(self._deployment.start_limit * len(self._servers))

    def _engine(self) -> Manifest:
        first = self._servers[-1][1]
        probe: Manifest = {"httpGet": {"path": "/health", "port": "http"}}
        if self._front:
            starts = (
                f"start {portable.health_url(service)} {self._variables.shell_line(one.command)}"
                for service, one in self._servers
            )
            self._files["start.sh"] = _SCRIPT_TEXT.replace("STARTS", "\n".join(starts))
            command = ["bash", _SCRIPT]
            probe = {"exec": {"command": portable.health_check(*(s for s, _ in self._servers))}}
        else:
            command = self._variables.put_in(first.command)
        probe |= {"periodSeconds": _PROBE_SECONDS, "timeoutSeconds": _PROBE_SECONDS}
        mounts = [*map(self._mount, first.mounts), {"name": "shm", "mountPath": "/dev/shm"}]
        shared = {"medium": "Memory", "sizeLimit": self._gib(_SHARED_MEMORY_GIB)}
        self._volumes["shm"] = {"emptyDir": shared}
        return {
            "name": "engine",
            "image": first.image,
            "command": command[:1],
            "args": command[1:],
            "env": self._env(),
            **({} if self._front else _ports()),
            "resources": self._resources(),
            "volumeMounts": [*mounts, *([_file_mount(_SCRIPT)] if self._front else [])],
            "startupProbe": probe | {"failureThreshold": -(-self._start_limit // _PROBE_SECONDS)},
            "readinessProbe": probe | {"failureThreshold": 2},
            "livenessProbe": probe | {"failureThreshold": 6},
            **_draining(),
        }

    def _nginx(self) -> list[Manifest]:
        if self._front is None:
            return []
        service, container = self._front
        ((path, self._files["nginx.conf"]),) = service.files.items()
        nginx = {
            "name": "nginx",
            "image": container.image,
            "command": list(container.command),
            **_ports(),
            "resources": {"requests": {"cpu": "250m", "memory": "128Mi"}},
            "volumeMounts": [_file_mount(path)],
            "readinessProbe": {"tcpSocket": {"port": "http"}},
        }
        return [nginx | _draining()]

    def _env(self) -> list[Manifest]:
        envs = [
            portable.environment(service, container, self._deployment, self._variables)
            for service, container in self._servers
        ]
        values = {name: text for env in envs for name, text in env.values.items()}
        self.secrets = [name for env in envs for name in env.required] + self._variables.names
        optional = [name for env in envs for name in env.optional]
        # A value can refer only to the variables that stand before it.
        return [
            *(self._secret(name) for name in dict.fromkeys([*self.secrets, *optional])),
            *({"name": name, "value": text} for name, text in values.items()),
        ]

    def _secret(self, key: str) -> Manifest:
        optional = {} if key in self.secrets else {"optional": True}
        reference = {"name": self._name, "key": key, **optional}
        return {"name": key, "valueFrom": {"secretKeyRef": reference}}

    def _mount(self, mount: Mount) -> Manifest:
        if mount.path in (portable.HUB_CACHE, portable.COMPILE_CACHE):
            self._volumes["cache"] = (
                {"persistentVolumeClaim": {"claimName": self._claim}}
                if self._claim
                else {"hostPath": {"path": NODE_CACHE, "type": "DirectoryOrCreate"}}
            )
            return {"name": "cache", "mountPath": mount.path, "subPath": basename(mount.path)}
        name = f"path-{len(self._volumes) + 1}"
        self._volumes[name] = {"hostPath": {"path": mount.path}}
        return {"name": name, "mountPath": mount.path, "readOnly": not mount.writable}

    def _resources(self) -> Manifest:
        """Only GPUs are limited. A CPU limit would throttle the engine's busy loop."""
        cores = (2 + len(self._gpus)) * (self._deployment.replicas or 1)
        cores = min(cores, max(1, self._cores * 3 // 4)) if self._cores else cores
        requests = {"cpu": cores, "memory": self._gib(_MEMORY_GIB)}
        if not self._gpus:
            return {"requests": requests}
        gpus = {_resource(self._gpus[0]): len(self._gpus)}
        return {"requests": requests | gpus, "limits": gpus}

    def _gib(self, each: float) -> str:
        deployment = self._deployment
        each += deployment.kv_memory_gib if deployment.kv_tier in EXTERNAL_TIERS else 0
        return f"{math.ceil(each * (deployment.replicas or 1))}Gi"


def _parts(deployment: Deployment, node: Node, gpus: tuple[Gpu, ...]) -> Contained:
    """A lone server listens on the pod's address itself. Otherwise NGINX does."""
    reachable = replace(node, address=_ANY_ADDRESS, interface="lo")
    (service, container), *others = portable.contained(
        deployment, reachable, [gpus], PeakLoad(), PORT
    )
    if others or _ANY_ADDRESS not in " ".join(container.command):
        return portable.contained(
            deployment, node, [gpus], PeakLoad(), PORT, production_host=_ANY_ADDRESS
        )
    # Its workers still meet on loopback.
    own = {name: LOOPBACK for name, text in container.env.items() if text == _ANY_ADDRESS}
    return [(service, container._replace(env=container.env | own | deployment.env))]


def _scheduling(gpus: tuple[Gpu, ...]) -> Manifest:
    """Keeps the pod off nodes that NVIDIA's GPU Feature Discovery has labelled with another GPU."""
    if not gpus:
        return {}
    found: Manifest = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
    # A GPU that was only declared has no memory, and not the driver's name.
    if gpus[0].memory_mib and not gpus[0].mig_profile:
        product = "-".join(re.sub(r"[^\w .-]", "", gpus[0].name, flags=re.ASCII).split())
        rules = {"operator": "In", "values": [product]}, {"operator": "DoesNotExist"}
        terms = [{"matchExpressions": [{"key": "nvidia.com/gpu.product", **one}]} for one in rules]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        found["affinity"] = {"nodeAffinity": required}
    return found


def _resource(gpu: Gpu) -> str:
    profile = gpu.mig_profile or gpu.kind.partition("-mig-")[2]
    return f"nvidia.com/mig-{profile.replace('+', '.')}" if profile else "nvidia.com/gpu"


def _ports() -> Manifest:
    return {"ports": [{"name": "http", "containerPort": PORT}]}


def _draining() -> Manifest:
    """An engine drops its requests on SIGTERM, so that waits until they have ended."""
    return {"lifecycle": {"preStop": {"exec": {"command": ["sleep", str(portable.DRAIN_TIME)]}}}}


def _file_mount(path: str) -> Manifest:
    return {"name": "files", "mountPath": path, "subPath": basename(path), "readOnly": True}


def _object(version: str, kind: str, name: str, **body: Any) -> Manifest:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def _name(deployment: Deployment) -> str:
    """A DNS label that begins with a letter, with room for a suffix."""
    name = "-".join(re.findall(r"[a-z0-9]+", deployment.model_name.lower()))
    return (name if name[:1].isalpha() else f"model-{name}")[:48].rstrip("-")
