"""A machine, or an allocation of several, and how to reach it."""

import re
import shlex
from itertools import takewhile
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from pertoken.errors import InputError
from pertoken.spec.limits import MOST_GPUS_PER_NODE, MOST_NODES, MOST_REPLICAS
from pertoken.spec.values import (
    Count,
    FilePath,
    Seconds,
    Spec,
    check_variable_names,
    without_tokens,
)

NodeCount = Annotated[int, Meta(ge=1, le=MOST_NODES)]
_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
# An operator, a redirection, a variable or a substitution. Text with spaces was in quotes.
_SHELL_SYNTAX = re.compile(r"^(\d?[|&;<>]+|`)|^(?=\S*$)\S*?(&&|\|\|?|;$)|(\$)[A-Z_{(]|^(\$)\w+$")


class Slurm(Spec, frozen=True, kw_only=True):
    """An allocation of nodes in a Slurm cluster."""

    partition: str | None = None
    """The partition to ask for. Default: the cluster's."""
    nodes: NodeCount | None = None
    """How many whole nodes to ask for. Default: all those of the allocation that pertoken runs in,
    or else `load_nodes`."""
    gpus_per_node: Annotated[Count, Meta(extra={"range": (1, MOST_GPUS_PER_NODE)})] | None = None
    """How many GPUs to ask for on each node."""
    time: Seconds | None = None
    """The allocation's time limit. Default: the cluster's."""
    args: tuple[str, ...] = ()
    """More arguments for `salloc`."""
    load_nodes: NodeCount = 1
    """How many of the nodes run a load generator."""

    def __post_init__(self) -> None:
        if self.nodes and self.load_nodes > self.nodes:
            raise InputError(f"load_nodes ({self.load_nodes}) cannot exceed nodes ({self.nodes})")
        if self.time == 0:
            raise InputError("Slurm takes a time of 0 for no limit; leave it out instead")

    @property
    def node_count(self) -> int:
        return self.nodes or self.load_nodes


class Host(Spec, frozen=True, kw_only=True):
    """A machine, and how to reach it."""

    ssh: str | None = None
    """An SSH alias, or `USER@HOST`. Default: this machine."""
    ssh_config: FilePath | None = None
    """A configuration file for SSH, as in `ssh -F`."""
    ssh_key: FilePath | None = None
    """A private key, as in `ssh -i`."""
    ssh_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The port, as in `ssh -p`."""
    python: str | None = None
    """An interpreter on the host that has this version of pertoken. Default: pertoken installs
    itself there."""
    env: dict[str, str] = {}
    """Environment variables for pertoken's agent on the host, and for every server that it
    starts."""
    slurm: Slurm | None = None
    """Runs the trials in a Slurm allocation."""
    runtime: Literal["process", "docker", "podman"] = "process"
    """Whether servers run as plain processes or in containers."""
    container_args: tuple[str, ...] = ()
    """More arguments for `docker run` or `podman run`."""
    nginx_image: str | None = None
    """The image of NGINX, on a host that runs containers. Default: a pinned image."""
    gpu: str | None = None
    """The kind of GPU, like `h100`. Give it where it cannot be detected, or to simulate the host.
    Default: detected."""
    gpu_count: Annotated[int, Meta(ge=1, le=MOST_GPUS_PER_NODE)] | None = None
    """The number of GPUs on each node. A count below the real one limits the study to that many.
    Default: detected."""
    acquire: tuple[str, ...] = ()
    """A command that rents the machine. It runs where pertoken does, before it connects."""
    release: tuple[str, ...] = ()
    """A command that gives the machine back. It runs when the host's work ends, however it ends."""

    def __post_init__(self) -> None:
        _check_command("acquire", self.acquire)
        _check_command("release", self.release)
        if self.ssh is None and (self.ssh_config or self.ssh_key or self.ssh_port):
            raise InputError('this host has SSH settings, but no "ssh: USER@HOST"')
        if self.ssh is not None:
            _check_destination(self.ssh)
        if self.runtime == "process" and (self.container_args or self.nginx_image):
            raise InputError("container_args and nginx_image need runtime: docker or podman")
        check_variable_names(self.env)
        if self.slurm:
            gpus = self.slurm.node_count * (self.gpu_count or self.slurm.gpus_per_node or 1)
            if gpus > MOST_REPLICAS:
                raise InputError(f"this host has {gpus:,} GPUs; the limit is {MOST_REPLICAS:,}")

    @property
    def kind(self) -> str:
        """local, ssh, slurm or ssh+slurm."""
        return "+".join(key for key in ("ssh", "slurm") if getattr(self, key)) or "local"

    @property
    def measured_settings(self) -> dict[str, object]:
        """The settings that can change a result, beside those that a trial states."""
        return {
            "address": (self.ssh, self.ssh_port or 22),
            "env": without_tokens(self.env),
            "container_args": self.container_args,
            "nginx_image": self.nginx_image,
            "slurm": self.slurm and replace(self.slurm, time=None),
        }


def check_one_command(key: str, text: str) -> None:
    """Once a command is split into words, its second line looks like arguments of the first."""
    joined = text.strip().replace("\\\n", " ")
    if len(shlex.split(joined.replace("\n", " ; "))) > len(shlex.split(joined)):
        raise InputError(
            f"{key} is one command, and this has several lines; end a line with \\ to continue "
            "it, or put the commands in a script"
        )


def _check_command(key: str, words: tuple[str, ...]) -> None:
    """A program would take shell syntax for its arguments, and might then release nothing."""
    if words and re.match(r"\w+=", words[0]):
        raise InputError(
            f"{key} runs without a shell; to set a variable, begin with env NAME=VALUE"
        )
    for word in takewhile(lambda word: not _SHELL.fullmatch(word), words):
        if syntax := _SHELL_SYNTAX.search(word):
            raise InputError(
                f'{key} runs without a shell, so it cannot hold "{syntax[syntax.lastindex or 0]}"; '
                "put the command in a script, or write it as sh -c '...'"
            )


def _check_destination(text: str) -> None:
    # OpenSSH hands a host's name to a shell wherever a ProxyCommand holds %h.
    if not re.fullmatch(r"\w[\w.@:%+/\[\]-]*", text):
        raise InputError(
            f'ssh takes an alias or USER@HOST, not "{text}"; '
            "a port goes in ssh_port, and a key in ssh_key"
        )
    if port := re.fullmatch(r"([^:]+):(\d+)", text):
        raise InputError(f'write "ssh: {port[1]}" and "ssh_port: {port[2]}"')
