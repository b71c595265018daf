"""Takes a Slurm allocation and runs job steps in it, from a machine with Slurm's commands."""

import math
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from ipaddress import ip_address
from select import select
from typing import IO, NamedTuple

from pertoken import children, deadlines
from pertoken.children import last_lines
from pertoken.engines.args import value_of
from pertoken.errors import HostError
from pertoken.records.node import LOOPBACK
from pertoken.spec.host import Slurm

# salloc releases the nodes when this command ends, which it does when its input is closed.
_HOLD = ("sh", "-c", 'echo "pertoken $SLURM_JOB_ID $SLURM_JOB_NODELIST"; exec cat')
# Inside a job, srun would apply these to each step. They divide the job among its own tasks, and an
# agent is one task that needs all of its node.
_TASK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_CORE"),
    *("SLURM_NTASKS_PER_SOCKET", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES"),
    *("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_TRES_PER_TASK"),
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_EXACT"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_MEM_BIND"),
)
_JOB = re.compile(r"job allocation (\d+)")
_LONGEST_POLL_SECONDS = 30.0
# Slurm's commands retry for about a minute when its controller does not answer.
_COMMAND_SECONDS = 120.0


class Allocation(NamedTuple):
    job: str
    nodes: list[str]
    queue_seconds: float = 0.0


def request(slurm: Slurm) -> list[str]:
    flags = {
        "--job-name": "pertoken",
        "--nodes": slurm.node_count,
        "--partition": slurm.partition,
        "--gpus-per-node": slurm.gpus_per_node,
        "--time": slurm.time and math.ceil(slurm.time / 60),
    }
    words = [f"{flag}={value}" for flag, value in flags.items() if value]
    # Slurm's own default is one core, and a neighbour on the node would spoil the timing.
    if value_of(slurm.args, "-c", "--cpus-per-task", "--cpus-per-gpu") is None:
        words.append("--exclusive")
    if value_of(slurm.args, "--mem", "--mem-per-cpu", "--mem-per-gpu") is None:
        words.append("--mem=0")
    return [*words, *slurm.args]


def test_request(slurm: Slurm, cancelled: Callable[[], bool]) -> None:
    """Ask Slurm whether it would ever grant this allocation. Nothing is queued."""
    if "SLURM_JOB_ID" not in os.environ:
        _run("srun", "--test-only", *request(slurm), "true", cancelled=cancelled)


@contextmanager
def allocated(
    slurm: Slurm, progress: Callable[[str], None], cancelled: Callable[[], bool]
) -> Iterator[Allocation]:
    """The allocation that this process runs in, or else a new one, which is released at the end."""
    if job := os.environ.get("SLURM_JOB_ID"):
        yield _part_of(job, slurm)
        return
    began = time.monotonic()
    with tempfile.TemporaryFile() as errors, ExitStack() as pipe:
        watched, held = os.pipe()
        for end in (watched, held):
            pipe.callback(os.close, end)
        salloc = subprocess.Popen(
            [_installed("salloc"), *request(slurm), *_HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
            start_new_session=True,
            pass_fds=[watched],
        )
        # In the queue it reads no input, and would stay there if this process were killed.
        children.signal_on_close(watched, salloc.pid, signal.SIGTERM)
        try:
            try:
                job, nodes = _wait(salloc, errors, progress, cancelled)
            except BaseException:
                salloc.terminate()  # That takes it out of the queue.
                raise
            yield Allocation(job, _names(nodes), time.monotonic() - began)
        finally:
            _release(salloc, errors)


def step(slurm: Slurm, job: str, node: str, words: Sequence[str]) -> list[str]:
    """The srun command that runs these words on one node, with all the job's resources there."""
    count = slurm.gpus_per_node or _divided_gpus(job).get(node)
    gpus = [f"--gpus-per-node={count}"] if count else []
    return [
        *["env", *(word for name in _TASK_VARIABLES for word in ("-u", name))],
        *["srun", f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", *gpus],
        *["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", *words],
    ]


def end_step(job: str, number: str) -> None:
    """A signal to srun would kill the step outright, with the reaper that removes containers."""
    for name in ("TERM", "CONT"):
        with suppress(HostError):  # Slurm 22.05 reports a failure even when the signal arrives.
            _run("scancel", f"--signal={name}", f"{job}.{number}")


def addresses(nodes: Sequence[str]) -> list[str]:
    """Where each node's servers listen, so that the other nodes reach them."""
    if len(nodes) == 1:
        return [LOOPBACK]
    found = [_address(node) for node in nodes]
    outer = next((address for address in found if not ip_address(address).is_loopback), None)
    # Debian resolves a machine's own name to 127.0.1.1, and this machine may be one of the nodes.
    return [_route_to(outer) if outer and ip_address(one).is_loopback else one for one in found]


@cache
def _divided_gpus(job: str) -> dict[str, int]:
    """Each node's GPUs, in a job that asked for them by task or socket.

    A step inherits that request from Slurm itself, and would get one task's GPUs or none.
    """
    details = _run("scontrol", "--details", "show", "job", job)
    if not re.search(r"TresPer(Task|Socket)=\S*gpu|NtasksPerTRES=[1-9]", details):
        return {}
    return {
        node: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?![^(,])", gres)))
        for nodes, gres in re.findall(r"^ +Nodes=(\S+) .*GRES=(\S*)", details, re.MULTILINE)
        for node in _names(nodes)
    }


def _release(salloc: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    assert salloc.stdin and salloc.stdout  # noqa: PT018
    with salloc.stdout:
        salloc.stdin.close()
        children.ends_within(salloc, deadlines.GRACE_SECONDS)
        children.terminate(salloc)
    # A salloc that was killed leaves its job behind.
    if salloc.returncode != 0 and (job := _JOB.search(_text(errors))):
        try:
            _run("scancel", "--quiet", job[1])
        except HostError as error:
            raise HostError(f"job {job[1]} may still hold its nodes; cancel it. {error}") from None


def _text(errors: IO[bytes]) -> str:
    return os.pread(errors.fileno(), 1 << 16, 0).decode(errors="replace")


def _part_of(job: str, slurm: Slurm) -> Allocation:
    nodes = _names(os.environ.get("SLURM_JOB_NODELIST") or _run("squeue", "-hj", job, "-o", "%N"))
    if len(nodes) < (wanted := slurm.node_count):
        raise HostError(
            f"the study asks for {wanted} nodes, and runs in job {job}, which has {len(nodes)}"
        )
    return Allocation(job, nodes[: slurm.nodes])


def _wait(
    salloc: subprocess.Popen[bytes],
    errors: IO[bytes],
    progress: Callable[[str], None],
    cancelled: Callable[[], bool],
) -> tuple[str, str]:
    assert salloc.stdout
    began = next_poll = time.monotonic()
    watchdog = children.Watchdog(salloc)
    while not cancelled():
        try:
            watchdog.check()
        except TimeoutError as error:
            raise HostError(f"salloc {error}") from None
        ready = select([salloc.stdout], [], [], 0.2)[0]
        stderr = _text(errors)
        if ready:
            if not (line := salloc.stdout.readline().decode(errors="replace")):
                raise HostError(f"Slurm granted no allocation: {last_lines(stderr, 2)}")
            if granted := re.search(r"pertoken (\d+) (\S+)", line):
                return granted[1], granted[2]
        elif time.monotonic() >= next_poll and (job := _JOB.search(stderr)):
            progress(f"waiting in Slurm's queue as job {job[1]}{_queue_status(job[1], cancelled)}")
            # Each query loads the scheduler, so the interval grows.
            waited = time.monotonic() - began
            next_poll = time.monotonic() + min(1 + waited / 4, _LONGEST_POLL_SECONDS)
    raise HostError("interrupted while waiting in Slurm's queue")


def _queue_status(job: str, cancelled: Callable[[], bool]) -> str:
    with suppress(HostError):
        status = _run("squeue", "-hj", job, "-o", "%S %r", cancelled=cancelled)
        start, _, reason = status.partition(" ")
        expected = f", expected to start at {start}" if start[:1].isdecimal() else ""
        return (f" ({reason})" if reason not in ("", "None") else "") + expected
    return ""


def _names(node_list: str) -> list[str]:
    return _run("scontrol", "show", "hostnames", node_list).split()


def _address(node: str) -> str:
    listed = re.search(r"NodeAddr=(\S+)", _run("scontrol", "show", "node", node))
    name = listed[1] if listed else node
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise HostError(f"cannot find the IPv4 address of node {node} ({name}): {error}") from None


def _route_to(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Nothing is sent.
        return str(probe.getsockname()[0])


def _run(program: str, *words: str, cancelled: Callable[[], bool] = lambda: False) -> str:
    command = [_installed(program), *words]
    try:
        done = children.run(command, limit=_COMMAND_SECONDS, cancelled=cancelled)
    except (TimeoutError, InterruptedError) as error:
        raise HostError(f"{program} {error}") from None
    if done.returncode:
        raise HostError(f"Slurm refuses: {last_lines(done.stderr or done.stdout, 2)}")
    return done.stdout.strip()


def _installed(program: str) -> str:
    if not shutil.which(program):
        raise HostError(f"{program} is not on PATH; name the cluster's login node with ssh:")
    return program
