"""One machine of a host, as its agent found it. Of this, a run stores only `machine`."""

import re
from typing import NamedTuple, Self

from msgspec import Struct

from pertoken.records.machine import Machine
from pertoken.spec.host import Host

LOOPBACK = "127.0.0.1"
# These describe the host itself or its container runtime. The hub's cache is mounted instead.
_HOST_ONLY = re.compile(
    r"PATH|HOME|TMPDIR|LD_\w+|PYTHON(PATH|HOME)|CUDA_(HOME|VISIBLE_DEVICES)"
    r"|(DOCKER|CONTAINERS?)_\w+|HF_(HOME|HUB_CACHE)"
)


class Mount(NamedTuple):
    """A host path, mounted at the same path in the container."""

    path: str
    writable: bool = False


class Runtime(Struct, frozen=True):
    """Docker or podman, with the host's settings for it."""

    name: str
    args: tuple[str, ...] = ()
    nginx_image: str | None = None
    # The names in the host's `env` that containers inherit.
    variables: tuple[str, ...] = ()

    @classmethod
    def of(cls, host: Host) -> Self | None:
        if host.runtime == "process":
            return None
        return cls(host.runtime, host.container_args, host.nginx_image, (*container_env(host),))


def container_env(host: Host) -> dict[str, str]:
    return {name: value for name, value in host.env.items() if not _HOST_ONLY.fullmatch(name)}


class Node(Struct, frozen=True, kw_only=True):
    machine: Machine
    # Where its servers listen, and the network interface that has that address.
    address: str = LOOPBACK
    interface: str | None = None
    runtime: Runtime | None = None
    hub_cache: str = "HUB-CACHE"
    compile_cache: str = "COMPILE-CACHE"
    python: str = "python3"
    root: bool = False
    # The paths of the programs that are installed, by name.
    programs: dict[str, str] = {}
    # None until an agent has looked.
    has_lm_eval: bool | None = None
    # CUDA_VISIBLE_DEVICES, which names the GPUs where they cannot be detected.
    visible_devices: tuple[str, ...] = ()
    # Set once it is prepared for a deployment: the model's files, a private folder, free ports.
    model_path: str | None = None
    # A link to `model_path`, which the engine is given in its place.
    model_link: str | None = None
    folder: str = "WORK"
    ports: tuple[int, ...] = ()
    # For containers: the real place of each path in `args`, and what else to mount.
    named_paths: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
