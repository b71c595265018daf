"""A run's throughput, queue and GPU use over time, in a few dozen steps."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from pertoken.records.samples import EngineSample, GpuSample
from pertoken.results import grouped
from pertoken.results.metrics import OutputCurve, in_flight
from pertoken.results.request_table import Floats, RequestTable, Span

STEPS = 60
Values = tuple[float | None, ...]


class Timeline(Struct, frozen=True, kw_only=True):
    """Each field has a value for every step, or is empty if it was not sampled."""

    # The start and end of a steady run's window, and the middle of each step. Both are counted
    # from the first request.
    window: tuple[float, float] | None = None
    seconds: Values = ()
    output_tokens_per_s: Values = ()
    # Only requests without output have this.
    input_tokens_per_s: Values = ()
    in_flight: Values = ()
    # These are sums over the replicas or GPUs.
    running: Values = ()
    waiting: Values = ()
    watts: Values = ()
    # These are shares from 0 to 1, averaged over the replicas or GPUs.
    kv_usage: Values = ()
    gpu_utilization: Values = ()


def timeline(
    table: RequestTable,
    span: Span,
    window: Span | None,
    curve: OutputCurve,
    engine: Sequence[EngineSample],
    gpu: Sequence[GpuSample],
    speed_up: float,
) -> Timeline:
    stride = math.ceil((len(curve.times) - 1) / STEPS)
    edges = np.unique(np.append(curve.times[:-1:stride], span.end))
    # A very short last step would turn its few tokens into an extreme rate.
    if len(edges) > 2 and edges[-1] - edges[-2] < (edges[1] - edges[0]) / 2:
        edges = np.delete(edges, -2)
    arrived = np.append(np.interp(edges[:-1], curve.times, curve.arrived), curve.arrived[-1])
    middles = (edges[:-1] + edges[1:]) / 2
    wall, speeds = edges / speed_up, _rounded(np.diff(arrived) / np.diff(edges))
    return Timeline(
        window=(window.start - span.start, window.end - span.start) if window else None,
        seconds=_rounded(middles - span.start),
        output_tokens_per_s=speeds if table.generates else (),
        input_tokens_per_s=() if table.generates else speeds,
        in_flight=_rounded(in_flight(table, middles)),
        running=_combined(((s.replica, s.time, s.running) for s in engine), wall),
        waiting=_combined(((s.replica, s.time, s.waiting) for s in engine), wall),
        watts=_combined(((s.gpu, s.time, s.watts) for s in gpu), wall),
        kv_usage=_combined(((s.replica, s.time, s.kv_usage) for s in engine), wall, mean=True),
        gpu_utilization=_combined(((s.gpu, s.time, s.utilization) for s in gpu), wall, mean=True),
    )


def _combined(
    readings: Iterable[tuple[str, float, float | None]], edges: Floats, mean: bool = False
) -> Values:
    by_device = grouped((each for each in readings if each[2] is not None), lambda each: each[0])
    if not by_device:
        return ()
    # Interpolating at many times in each step weights the readings by time, however uneven.
    grid = np.linspace(edges[:-1], edges[1:], 16)
    total = np.zeros(len(edges) - 1)
    for own in by_device.values():
        times, values = np.array(sorted(reading[1:] for reading in own)).T
        sampled = (edges[1:] >= times[0]) & (edges[:-1] <= times[-1])
        total += np.where(sampled, np.interp(grid, times, values).mean(axis=0), np.nan)
    return _rounded(total / len(by_device) if mean else total)


def _rounded(values: Floats) -> Values:
    return tuple(None if math.isnan(value) else round(value, 3) for value in values.tolist())
