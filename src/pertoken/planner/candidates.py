"""Searches GPUs and layouts, and names the winner."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from pertoken.catalog import GpuModel
from pertoken.engines.vllm import Vllm
from pertoken.errors import InputError
from pertoken.planner.layouts import layouts
from pertoken.planner.predict import Prediction, Setup
from pertoken.planner.query import PlanQuery
from pertoken.planner.replica import Replica
from pertoken.planner.shortlist import ranked_rows
from pertoken.results import cost, fleet
from pertoken.spec.deployment import Layout

# A second replica on a GPU is offered only if it multiplies throughput by this much.
_SHARING_GAIN = 1.1


def plan(query: PlanQuery) -> list[Prediction]:
    """Layouts that fit and meet the SLO come first, ordered by cost or by throughput per GPU."""
    query = _with_length(query)
    setups = [setup for gpu in query.gpus for setup in _setups(query, gpu)]
    if not setups:
        raise InputError(
            f"no layout with those settings uses {query.gpu_count or 'up to 8'} GPUs; "
            "tensor parallel × pipeline parallel × data parallel × replicas must equal --gpu-count"
        )
    rows = ranked_rows(setup for setup in setups if not setup.replica.obstacle)
    rows = _with_verdicts(query, [row if query.holds(row) else fleet.unsized(row) for row in rows])
    too_large = [setup.unloaded() for setup in setups if setup.replica.obstacle]
    return rows + sorted(too_large, key=lambda row: row.missing_gib or math.inf)


def _with_length(query: PlanQuery) -> PlanQuery:
    needed, given = math.ceil(query.input_tokens + query.output_tokens), query.options.max_model_len
    if not given:
        query.shape.check_length(needed)
    elif given < needed:
        raise InputError(
            f"a request has {needed:,} tokens of input and output, above the max-model-len of "
            f"{given:,}; raise that, or shorten the request"
        )
    return replace(query, options=replace(query.options, max_model_len=given or needed))


def _setups(query: PlanQuery, gpu: GpuModel) -> list[Setup]:
    found = []
    for layout, count in layouts(query):
        for setup in _on_each_engine(query, gpu, layout, count):
            found += [setup, *_shared(setup)]
    # A user who gives a tensor-parallel size is offered pipelines only if nothing else fits.
    unpipelined = [setup for setup in found if setup.replica.pipeline_parallel == 1]
    some_fit = any(not setup.replica.obstacle for setup in unpipelined)
    return unpipelined if query.tensor_parallel and some_fit else found


def _on_each_engine(query: PlanQuery, gpu: GpuModel, layout: Layout, count: int) -> Iterator[Setup]:
    replica = Replica.of(query.shape, gpu, layout, query.options, count)
    for engine, constants in ({Vllm.name: None} | dict(query.calibrations.get(gpu.id, {}))).items():
        yield Setup(query, replica, layout.replicas, count, engine, constants)


def _shared(setup: Setup) -> Iterator[Setup]:
    """Two replicas on a GPU may help if the host's CPU limits one, and the user left that open."""
    query, replica, count = setup.query, setup.replica, setup.gpu_count
    fixed = query.replicas or query.tensor_parallel or query.options.gpu_memory_utilization
    if fixed or replica.obstacle or replica.gpus > 1 or setup.replicas != count:
        return
    halved = Replica(query.shape, replica.gpu, options=query.options, sharing=2)
    shared = Setup(query, halved, 2 * count, count, setup.engine, setup.calibration)
    users = query.concurrency
    if not halved.obstacle and shared.capacity(users) > _SHARING_GAIN * setup.capacity(users):
        yield shared


def _with_verdicts(query: PlanQuery, rows: list[Prediction]) -> list[Prediction]:
    """The first wins. Another ties with it if their intervals of cost overlap."""

    def may_win(row: Prediction) -> bool:
        return query.holds(row) and bool(row.usd_per_million_output)

    if not (rows and may_win(first := rows[0])):
        return rows
    highest = cost_range(query, first)[1] * (1 + 1e-9)
    tied = (may_win(row) and cost_range(query, row)[0] <= highest for row in rows[1:])
    others = (replace(r, verdict="tie") if t else r for r, t in zip(rows[1:], tied, strict=True))
    return [replace(first, verdict="winner"), *others]


def cost_range(query: PlanQuery, row: Prediction) -> tuple[float, float]:
    """The ends of a priced row's interval of cost: per month for a fleet, or else per million."""
    low, high = row.rate_margins
    if query.sizing and (copy := fleet.Copy.of(row, cost.bill_of(row, query.report_settings))):
        return query.sizing.bill_range(copy, low, high)
    usd = row.usd_per_million_output or 0
    return usd / high, usd / low
