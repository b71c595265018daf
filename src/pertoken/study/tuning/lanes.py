"""Tries candidates side by side, each on its own GPUs of one host and under its own agent."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TypeVar

from pertoken.records.machine import Gpu
from pertoken.study.host_session import HostSession
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.tuning.space import Space

T = TypeVar("T")
# An API server, an engine and a load generator each fill a core, and must not wait for one.
CORES_PER_LANE = 4


def count(host: HostSession, space: Space) -> int:
    """How many candidates may run at once. A second agent on a cluster would wait in its queue."""
    gpus = healthy_gpus(space)
    kinds = {(gpu.kind, gpu.mig_profile) for gpu in gpus}
    if host.backend.queued or not space.divisible or len(kinds) != 1:
        return 1
    return max(1, min(len(gpus), (host.nodes[0].machine.cores or 0) // CORES_PER_LANE))


def healthy_gpus(space: Space) -> list[Gpu]:
    return [gpu for gpu in space.devices[0] if not gpu.fault]


def take(free: list[Gpu], everyone: Sequence[Gpu], size: int) -> tuple[Gpu, ...]:
    """Remove and return a group that a replica would also get on the whole host, or else none."""
    groups = (tuple(everyone[at : at + size]) for at in range(0, len(everyone) - size + 1, size))
    group = next((group for group in groups if all(gpu in free for gpu in group)), ())
    free[:] = (gpu for gpu in free if gpu not in group)
    return group


def side_by_side(
    host: HostSession, runs: StudyRuns, jobs: Sequence[Callable[[HostSession], T]]
) -> list[T]:
    with ExitStack() as cleanup, ThreadPoolExecutor(len(jobs)) as threads:
        lanes = [host]
        for number in range(2, len(jobs) + 1):
            lane = cleanup.enter_context(closing(host.second_agent(label := f"lane {number}")))
            cleanup.callback(lane.progress.phase, "done")
            lane.connect().collect(runs.results, f"{host.name}, {label}", runs.collect)
            lanes.append(lane)
        started = [threads.submit(job, lane) for job, lane in zip(jobs, lanes, strict=True)]
        return [one.result() for one in started]
