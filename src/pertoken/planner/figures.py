"""The figures of a simulated run, under the keys of a measured row."""

import math
from typing import Any

import numpy as np

from pertoken.planner.simulation import Demand, Simulation
from pertoken.results.metrics import PERCENTILES, with_throughputs
from pertoken.results.request_table import Floats

_SHARES = np.array([*PERCENTILES.values()]) / 100


def figures(run: Simulation, replicas: int, demand: Demand) -> dict[str, Any]:
    """The figures of all replicas together. The simulated one stands for each of them."""
    count, duration = demand.count, run.duration
    if demand.steady:
        count = len(run.sent) * replicas
        # By Little's law, which holds however the users divide among the replicas.
        lifetime = float(np.mean(run.ended - run.sent))
        duration = count / (demand.rate or (demand.concurrency or 1) / lifetime)
    found = totals(count, duration, demand)
    in_flight = np.arange(1, len(run.sent) + 1)
    in_flight -= np.searchsorted(np.sort(run.ended), run.sent, "right")
    most = int(in_flight.max()) * replicas if demand.rate else math.inf
    found["max_concurrent_requests"] = min(most, demand.concurrency or count, count)
    found |= _statistics("ttft", run.first_token - run.sent)
    found |= _statistics("e2el", run.ended - run.sent)
    if (gaps := round(demand.output_tokens) - 1) > 0:
        found |= _statistics("tpot", (run.ended - run.first_token) / gaps)
        tokens = run.measured_repeats * run.decodes
        found |= _statistics("itl", run.seconds, tokens + 1e-9)
    return with_throughputs(found)


def totals(count: int, duration: float, demand: Demand) -> dict[str, Any]:
    return {
        "completed": count,
        "duration": duration,
        "mean_input_tokens": demand.input_tokens,
        "mean_output_tokens": demand.output_tokens,
        "total_input_tokens": round(count * demand.input_tokens),
        "total_output_tokens": round(count * demand.output_tokens),
    }


def _statistics(name: str, seconds: Floats, weights: Floats | None = None) -> dict[str, float]:
    order = np.argsort(seconds)
    ordered = seconds[order] * 1000
    weights = np.ones(len(order)) if weights is None else weights[order]
    shares = weights / weights.sum()
    mean = ordered @ shares
    found = {"mean": mean, "std": np.sqrt(np.square(ordered - mean) @ shares)}
    found |= zip(PERCENTILES, ordered[np.searchsorted(np.cumsum(shares), _SHARES)], strict=True)
    return {f"{statistic}_{name}_ms": float(value) for statistic, value in found.items()}
