"""The predicted row of one set-up under one load."""

import dataclasses
import math
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from pertoken import workloads
from pertoken.engines.vllm import Vllm
from pertoken.files import GIB
from pertoken.planner.closed_form import ClosedForm
from pertoken.planner.constants import Constants, fitted
from pertoken.planner.figures import figures, totals
from pertoken.planner.query import PlanQuery
from pertoken.planner.replica import Replica
from pertoken.planner.simulation import LONGEST_RUN, Demand, simulate
from pertoken.planner.step import StepModel
from pertoken.records.finding import Finding
from pertoken.results import cost, slo
from pertoken.results.metrics import with_throughputs
from pertoken.results.row import Row
from pertoken.spec.deployment import Layout
from pertoken.spec.load import HIGHEST_SHARE
from pertoken.spec.workload import Random
from pertoken.units import number_text

# With this many users for each one that can run, a queue is always waiting.
_QUEUE = 1.3


class Sizes(NamedTuple):
    """The three sizes of a layout that programs may unpack."""

    tensor_parallel: int
    pipeline_parallel: int
    replicas: int

    def __str__(self) -> str:
        return str(Layout(*self))


class Prediction(Row, frozen=True, kw_only=True):
    """A predicted row. Its output_throughput_low and _high are an 80% prediction interval."""

    fits: bool
    """Whether the model can run in this layout."""
    obstacle: str | None = None
    """Why it does not fit."""
    missing_gib: float | None = None
    """The memory that each GPU lacks."""
    method: Literal["simulation", "closed form"] | None = None
    """How it was predicted. A candidate that is far from the best may get only the closed form,
    which has no latencies."""
    calibrated: bool = False
    """Whether the prediction was adjusted to your own measured runs."""
    saturation_rate: float | None = None
    """The rate that saturates the set-up, whatever the latency."""
    limited_by: str | None = None
    """What limits a replica's throughput at this load."""
    kv_cache_tokens: int
    """The tokens that one replica's KV cache holds."""
    kv_bytes_per_token: int
    """The bytes that a KV store outside the GPUs needs for one token."""
    kv_storage_gib: float | None = None
    """What such a store needs for all users' conversations."""
    kv_break_even_gb_per_s: float | None = None
    """Below this read rate, computing a prompt again is faster than fetching its KV cache."""

    @property
    def layout(self) -> Sizes:
        return Sizes(self.tensor_parallel or 1, self.pipeline_parallel or 1, self.replicas or 1)

    @property
    def rate_margins(self) -> tuple[float, float]:
        """The ends of its interval, as multiples of its throughput."""
        low, high = self.output_throughput_low, self.output_throughput_high
        usual = self.output_throughput
        return (low / usual, high / usual) if low and high and usual else (1, 1)

    @property
    def other_engine(self) -> str | None:
        """Its engine, unless that is vLLM. Only a calibration gives rows for another."""
        return None if self.engine == Vllm.name else self.engine

    @property
    def full_layout(self) -> Layout:
        return Layout(*self.layout, self.data_parallel or 1, bool(self.expert_parallel))


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """One layout on one kind of GPU, under the query's workload, prices and SLO."""

    query: PlanQuery
    replica: Replica
    replicas: int
    gpu_count: int
    engine: str = Vllm.name
    calibration: Constants | None = None
    # The requests a second that a simulation served with a queue waiting, if one was run.
    backlogged_rate: float = math.inf

    @cached_property
    def model(self) -> StepModel:
        return StepModel(self.replica, self.calibration)

    @cached_property
    def closed_form(self) -> ClosedForm:
        return ClosedForm(self.model, self.query.input_tokens, self.query.output_tokens)

    def capacity(self, concurrency: int | None = None) -> float:
        """The requests a second that it can serve with this many in flight, or at best."""
        if not concurrency:
            return min(self.replicas * self.closed_form.highest_rate, self.backlogged_rate)
        busy = min(self.replicas, concurrency)
        return min(busy * self.closed_form.at(concurrency / busy).rate, self.backlogged_rate)

    def highest_rate(self, concurrency: int | None = None) -> float:
        """The highest rate of arrivals at which a backlog would still clear."""
        return HIGHEST_SHARE * self.capacity(concurrency)

    def is_overloaded(self, demand: Demand) -> bool:
        return (demand.rate or 0) > self.highest_rate(demand.concurrency)

    @cached_property
    def with_preemption(self) -> "Setup":
        """The set-up with its capacity simulated, if a full KV cache makes it preempt requests."""
        if not self.closed_form.fills_kv_cache:
            return self
        users = math.ceil(_QUEUE * self.closed_form.most_users) * self.replicas
        queue = Demand(self.query.input_tokens, self.query.output_tokens, users, steady=True)
        found = figures(simulate(self.model, self.replicas, queue), self.replicas, queue)
        return dataclasses.replace(self, backlogged_rate=found["request_throughput"])

    def unloaded(self) -> Prediction:
        """The row of a set-up that would not start. It says why, and has no figures."""
        demand = self.query.demand(self.query.concurrency, self.query.rate)
        return replace(self._row, **self._load_keys(demand))

    def simulated(self, demand: Demand) -> Prediction:
        endless = demand.steady or demand.count > LONGEST_RUN * self.replicas
        if endless and self.is_overloaded(demand):
            return self.estimated(demand)  # Its latencies would grow for as long as it ran.
        found = figures(simulate(self.model, self.replicas, demand), self.replicas, demand)
        users = found["request_throughput"] * found["mean_e2el_ms"] / 1000
        return self._with_figures(demand, users, found | {"method": "simulation"})

    def estimated(self, demand: Demand) -> Prediction:
        rate = min(demand.rate or math.inf, self.capacity(demand.concurrency))
        closed_form, users = self.closed_form, demand.concurrency or math.inf
        # A rate that is too high fills the engine, unless that is not where it is fastest.
        peaks_early = closed_form.best_users < closed_form.most_users
        if demand.rate and (peaks_early or not self.is_overloaded(demand)):
            users = self.replicas * closed_form.users_at(rate / self.replicas)
        found = with_throughputs(totals(demand.count, demand.count / rate, demand))
        running = demand.concurrency or min(users, closed_form.most_users * self.replicas)
        found |= {"method": "closed form", "max_concurrent_requests": running}
        return self._with_figures(demand, users, found)

    def _with_figures(self, demand: Demand, users: float, found: dict[str, Any]) -> Prediction:
        row, closed_form = self._row, self.closed_form
        tokens, state = demand.input_tokens + demand.output_tokens, self.replica.shape.attention
        held = found["max_concurrent_requests"]
        prompt_bytes = row.kv_bytes_per_token * demand.input_tokens
        row = replace(
            row,
            **found | self._load_keys(demand) | self._interval(demand, found["output_throughput"]),
            saturation_rate=self.capacity(),
            limited_by=closed_form.bottleneck(users / self.replicas),
            kv_storage_gib=held * (row.kv_bytes_per_token * tokens + state.state_bytes) / GIB,
            kv_break_even_gb_per_s=prompt_bytes / closed_form.prefill_seconds / 1e9,
            findings=(self._overloaded(demand),) if self.is_overloaded(demand) else (),
        )
        if demand.rate and self.query.seeks_rate:
            # Programs read a searched load from this key, so it has the users at that rate.
            row = replace(row, max_concurrency=max(1, row.users_at_rate or round(held)))
        return replace(row, meets_slo=self._meets_slo(row))

    def priced(self, row: Prediction) -> Prediction:
        """The row with its cost and fleet, even if its load is not yet known to keep the SLO."""
        bill, sizing = cost.bill_of(row, self.query.report_settings), self.query.sizing
        priced = cost.priced(row, self.query.report_settings, bill)
        assert isinstance(priced, Prediction)
        return sizing.sized(priced, bill) if sizing else priced

    def _meets_slo(self, row: Prediction) -> bool | None:
        limits = self.query.report_settings.slo
        return slo.judge(row, limits).met if limits else None

    def _overloaded(self, demand: Demand) -> Finding:
        most = number_text(self.highest_rate(demand.concurrency))
        message = f"{demand.rate:g} requests a second is too high: it sustains about {most}."
        return Finding("overloaded", "warning", message, "Lower the rate, or add replicas.")

    def _interval(self, demand: Demand, throughput: float) -> dict[str, float]:
        """At a given rate, the doubt is only whether the set-up keeps up."""
        shares = fitted().calibrated_interval if self.calibration else fitted().interval
        low, high = (throughput * share for share in shares)
        if self.query.rate:
            offered = self.query.rate * demand.output_tokens
            most = self.highest_rate(demand.concurrency) * demand.output_tokens
            low, high = (min(offered, most * share) for share in shares)
        return {
            "output_throughput_low": min(low, throughput),
            "output_throughput_high": max(high, throughput),
        }

    def _load_keys(self, demand: Demand) -> dict[str, Any]:
        users, rate = demand.concurrency, demand.rate
        return {
            "id": self._row.id + (f"-rate{rate:g}" if rate else f"-c{users or 1}"),
            "max_concurrency": users,
            "request_rate": rate,
            "basis": "steady" if demand.steady else "whole-run",
        }

    @cached_property
    def _row(self) -> Prediction:
        """All that does not depend on the load."""
        query, replica, shape = self.query, self.replica, self.replica.shape
        sizes = replica.tensor_parallel, replica.pipeline_parallel, self.replicas
        layout = Layout(*sizes, replica.data_parallel, replica.expert_parallel)
        workload = Random(
            input_tokens=round(query.input_tokens), output_tokens=round(query.output_tokens)
        )
        used = math.ceil(layout.gpus / replica.sharing)
        words = [
            f"predicted-{used}x{replica.gpu.id}-tp{sizes[0]}-pp{sizes[1]}",
            layout.data_parallel > 1 and f"dp{layout.data_parallel}",
            layout.expert_parallel and "ep",
            self.engine != Vllm.name and self.engine,
            f"r{self.replicas}",
        ]
        return Prediction(
            id="-".join(word for word in words if word),
            source="predicted",
            engine=self.engine,
            workload=query.workload_label or workloads.kind(workload).label,
            model=shape.name,
            quantization=shape.quantization.name,
            weights_gib=shape.weight_bytes / GIB,
            max_model_len=replica.max_model_len,
            gpu=replica.gpu.id,
            gpu_count=self.gpu_count,
            gpus_used=used,
            **layout._asdict(),
            fits=replica.obstacle is None,
            obstacle=replica.obstacle,
            missing_gib=replica.missing_bytes / GIB or None,
            calibrated=self.calibration is not None,
            kv_cache_tokens=replica.kv_cache_tokens,
            kv_bytes_per_token=shape.kv_bytes_per_token(replica.options.kv_cache_dtype),
        )
