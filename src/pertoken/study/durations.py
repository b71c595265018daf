"""About how long the trials of one scenario take."""

from typing import NamedTuple

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.load.window import SteadyPlan
from pertoken.measure import jobs
from pertoken.planner.predict import Prediction
from pertoken.results.slo import Slo
from pertoken.spec.load import Load
from pertoken.spec.study import Scenario
from pertoken.study import prediction, probes
from pertoken.study.schedule import Assignment

USUAL_PROBES = 6
# Of a search for a rate's probes, this many are long ones with Poisson arrivals.
_USUAL_POISSON_PROBES = 2


class Speed(NamedTuple):
    """The requests that a server finishes in a second, and how long one takes."""

    rate: float
    lifetime: float
    # Of the whole run, if the load is a closed loop.
    duration: float

    @classmethod
    def of(cls, row: Prediction) -> "Speed":
        if not (rate := row.request_throughput):
            raise InputError(f"the planner predicts no speed: {row.obstacle}")
        # An overloaded server has no predicted latency, so Little's law gives it.
        lifetime = (row.mean_e2el_ms or 0) / 1000 or (row.max_concurrent_requests or 0) / rate
        return cls(rate, lifetime, row.duration or 0)


def seconds(assignment: Assignment, scenario: Scenario, runs: int, speed: Speed, slo: Slo) -> float:
    """The time for this many runs, and for the probes if the scenario is a search."""
    load, probed = scenario.load, USUAL_PROBES - 1 if scenario.search else 0
    if not load.steady:
        at = scenario.at(speed.rate) if scenario.search == "rate" else scenario
        return (runs + probed) * _whole_run(assignment, at, speed)
    plans = [jobs.steady_plan(load, slo)] * (runs + probed)
    if scenario.search == "rate":
        plans = [probes.poisson_plan(slo, 0, 0)] * (_USUAL_POISSON_PROBES + runs - 1)
        plans += [probes.closed_plan(slo)] * (USUAL_PROBES - _USUAL_POISSON_PROBES)
    return sum(_steady_run(load, plan, speed) for plan in plans)


def sending_seconds(scenario: Scenario, requests: int | None) -> float | None:
    """How long one run sends requests, where the load decides that, and not the server's speed."""
    load = scenario.load
    if load.arrivals == "trace":
        recorded = workloads.kind(scenario.workload).recorded_seconds(requests) or 0
        return min(recorded * load.time_scale, load.duration or recorded * load.time_scale)
    rate = (load.ramp.start + load.ramp.end) / 2 if load.ramp else load.rate
    if load.duration or not (rate and requests) or scenario.search:
        return load.duration
    return requests / rate


def _steady_run(load: Load, plan: SteadyPlan, speed: Speed) -> float:
    """The seconds of a ramp, a window, and the wait for the window's last request."""
    sampling = min(plan.samples / speed.rate, plan.max_seconds)
    window = load.duration or (load.requests or 0) / speed.rate
    window = window or max(plan.lifetimes * speed.lifetime, plan.min_seconds, sampling)
    return 2.5 * speed.lifetime + window


def _whole_run(assignment: Assignment, scenario: Scenario, speed: Speed) -> float:
    load, kind = scenario.load, workloads.kind(scenario.workload)
    requests = prediction.request_count(
        assignment.deployment, scenario, assignment.devices, assignment.config
    )
    sending = sending_seconds(scenario, requests) or 0
    if load.duration:
        return sending + speed.lifetime
    if load.paced:
        return max(sending, (requests or 0) / speed.rate) + speed.lifetime + kind.pause_seconds()
    # Users pause side by side, while the server works for the others.
    turns = (requests or 0) / (kind.max_concurrency() or requests or 1)
    return speed.duration + turns * kind.pause_seconds()
