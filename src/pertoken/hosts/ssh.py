"""The system's OpenSSH, so that aliases, keys, agents and jump hosts work as they do by hand."""

import re
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from pertoken import children, deadlines
from pertoken.errors import HostError
from pertoken.records.machine import Gpu
from pertoken.spec.host import Host

# Exit statuses: ssh's own, and a shell's for a program that is not there.
FAILED = 255
NOT_FOUND = 127
_UNVERIFIED = "Host key verification failed"
_RETRY_SECONDS = 1.0
_OPTIONS = (
    # Nobody can answer a prompt under the live display.
    "BatchMode=yes",
    "ConnectTimeout=30",
    "Compression=yes",
    # An alias may be set up for working by hand.
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)
_LISTED_GPU = re.compile(
    r"(?:GPU (?P<index>\d+): (?P<name>.+?)|MIG (?P<profile>\S+) +Device +\d+:) "
    r"\(UUID: (?P<id>[\w/-]+)\)"
)


def command(host: Host, words: Sequence[str]) -> list[str]:
    """The ssh command that runs these words. The host's shell expands only a leading ~/."""
    if not shutil.which("ssh"):
        raise HostError("ssh is not on PATH; install OpenSSH's client")
    quoted = (f"~/{shlex.quote(w[2:])}" if w.startswith("~/") else shlex.quote(w) for w in words)
    options = (word for option in _OPTIONS for word in ("-o", option))
    return ["ssh", *options, *_destination(host), " ".join(quoted)]


def run(
    host: Host, words: Sequence[str], input: str, stop: threading.Event, limit: float
) -> subprocess.CompletedProcess[str]:
    # Without an agent's heartbeats, only this detects a connection that has gone silent.
    argv = ["ssh", "-o", "ServerAliveInterval=20", *command(host, words)[1:]]
    try:
        return children.run(argv, input=input, limit=limit, cancelled=stop.is_set)
    except InterruptedError:
        raise HostError("interrupted") from None
    except TimeoutError as error:
        raise HostError(f"{words[0]} over ssh {error}") from None


def wait_until_up(host: Host, stop: threading.Event, limit: float) -> None:
    """A machine that is starting refuses connections, and then keys, for a while."""
    deadline = time.monotonic() + limit
    while True:
        done = run(host, ["true"], "", stop, deadlines.START_OR_STOP_SECONDS)
        if done.returncode != FAILED:
            return
        if _UNVERIFIED in done.stderr or time.monotonic() > deadline:
            raise HostError(explain(host, done.stderr))
        if stop.wait(_RETRY_SECONDS):
            raise HostError("interrupted")


def list_gpus(host: Host, stop: threading.Event) -> tuple[tuple[Gpu, ...], str | None]:
    """The host's GPUs, and the version of their driver."""
    script = "nvidia-smi -L && nvidia-smi --query-gpu=driver_version --format=csv"
    done = run(host, ["sh", "-c", script], "", stop, deadlines.START_OR_STOP_SECONDS)
    if done.returncode == FAILED:
        raise HostError(explain(host, done.stderr))
    driver = re.search(r"^driver_version\s+(\d[\d.]+)", done.stdout, re.MULTILINE)
    return parse_gpu_list(done.stdout), driver[1] if driver else None


def parse_gpu_list(text: str) -> tuple[Gpu, ...]:
    """Read the output of `nvidia-smi -L`. A GPU's MIG slices take its place."""
    gpus: list[Gpu] = []
    for line in _LISTED_GPU.finditer(text):
        if line["name"]:
            gpus.append(Gpu(id=line["id"], name=line["name"], index=int(line["index"])))
        elif gpus:
            card = gpus[-1] if gpus[-1].mig_profile else gpus.pop()
            gpus.append(replace(card, id=line["id"], mig_profile=line["profile"], parent=card.card))
    return tuple(gpus)


def explain(host: Host, errors: str) -> str:
    """Why ssh itself failed, and what to do."""
    by_hand = shlex.join(["ssh", *(word for word in _destination(host) if word != "--")])
    if "IDENTIFICATION HAS CHANGED" in errors:
        return (
            "its host key has changed, so nothing was sent to it. If the machine was rented anew, "
            f"run `{by_hand}`, which says how to forget the old key"
        )
    if _UNVERIFIED in errors:
        return f"its host key is not known yet; run `{by_hand}` once, and check the fingerprint"
    if refusal := re.search(r"Permission denied \(.*\)", errors):
        return f"{refusal[0]}; `{by_hand}` must work without a prompt, through ssh_key or ssh-add"
    return f"the SSH connection failed: {children.last_lines(errors, 1) or 'it was closed'}"


def _destination(host: Host) -> list[str]:
    assert host.ssh
    flags = {"-F": host.ssh_config, "-i": host.ssh_key, "-p": host.ssh_port}
    given = (word for flag, value in flags.items() if value for word in (flag, str(value)))
    return [*given, "--", host.ssh]
