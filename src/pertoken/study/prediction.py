"""What the planner expects of a study's deployments."""

from collections.abc import Sequence

from msgspec.structs import replace

from pertoken import catalog, engines, workloads
from pertoken.deploy.placement import UNKNOWN_GPU, Devices, DoesNotFit
from pertoken.errors import InputError
from pertoken.files import GIB, MIB
from pertoken.planner.candidates import plan
from pertoken.planner.predict import Prediction
from pertoken.planner.query import PlanQuery
from pertoken.spec.deployment import Deployment
from pertoken.spec.limits import MOST_REPLICAS
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Scenario
from pertoken.study import fit
from pertoken.study.fit import Config

# Whether sharing a GPU pays depends on the host's CPU, so it is tried for any model this small.
_SMALL_SHARE = 0.15


def layouts(
    asked: Deployment,
    scenarios: Sequence[Scenario],
    devices: Devices,
    config: Config,
    settings: ReportSettings,
) -> list[tuple[Deployment, str | None]]:
    """The layouts of `tensor_parallel: auto`, best first, and the memory that each lacks."""
    if not any(devices):
        return [(asked, None)]
    try:
        query = replace(
            query_of(asked, scenarios[0], devices, config, settings),
            tensor_parallel=None,
            pipeline_parallel=asked.pipeline_parallel if asked.pipeline_parallel > 1 else None,
        )
    except InputError as error:
        raise InputError(f"tensor_parallel: auto needs a prediction, but {error}") from None
    rows = plan(query)
    if not any(row.fits or row.missing_gib for row in rows):
        raise DoesNotFit(f"the nearest layout, {rows[0].full_layout}, {rows[0].obstacle}")
    gpu_gib = query.gpus[0].memory_mib * MIB / GIB
    free = not (asked.replicas or query.pipeline_parallel) and asked.data_parallel == 1
    divisible = free and not query.options.gpu_memory_utilization
    if divisible and (rows[0].weights_gib or gpu_gib) < _SMALL_SHARE * gpu_gib:
        twice = 2 * (query.gpu_count or 1)
        rows += plan(replace(query, tensor_parallel=1, pipeline_parallel=1, replicas=twice))
    obstacles = {row.layout: row.obstacle for row in rows if row.fits or row.missing_gib}
    return [
        (replace(asked, tensor_parallel=tensor, pipeline_parallel=pipeline, replicas=count), why)
        for (tensor, pipeline, count), why in obstacles.items()
        if count <= MOST_REPLICAS
    ]


def predict(
    deployment: Deployment,
    scenario: Scenario,
    devices: Devices,
    config: Config,
    settings: ReportSettings,
) -> Prediction:
    """The row that the planner expects of this load. An InputError says why it has none."""
    return replace(plan(query_of(deployment, scenario, devices, config, settings))[0], verdict=None)


def request_count(
    deployment: Deployment, scenario: Scenario, devices: Devices, config: Config
) -> int | None:
    """How many requests a trial sends. A working set is sized by the predicted KV capacity."""
    try:
        return workloads.request_count(scenario.workload, scenario.load)
    except InputError:
        each = fit.replicas(deployment, devices, config)[0].kv_cache_tokens
        capacity = each * (deployment.replicas or 1)
        return workloads.request_count(scenario.workload, scenario.load, capacity)


def query_of(
    deployment: Deployment,
    scenario: Scenario,
    devices: Devices,
    config: Config,
    settings: ReportSettings,
) -> PlanQuery:
    gpus = [gpu for node in devices for gpu in node if not gpu.fault]
    if not gpus:
        raise InputError("the planner models only GPUs, and none is known there")
    if gpus[0].name == UNKNOWN_GPU:
        raise InputError("the host does not say which GPU it has; give it the key gpu")
    if not catalog.find(gpus[0].kind):
        raise InputError(f'the catalogue has no GPU "{gpus[0].name}"')
    engine, kinds = engines.of(deployment), [gpu.kind for gpu in gpus]
    load, workload = scenario.load, workloads.kind(scenario.workload)
    if workload.not_modelled:
        raise InputError(f"the planner has no model of {workload.not_modelled}")
    lengths = workload.typical_lengths()
    closed = not (scenario.search or load.paced)
    options = engine.planner_options()
    if not engine.reserves_length:
        options = replace(options, max_model_len=None)
    requests = request_count(deployment, scenario, devices, config) if closed else load.requests
    return PlanQuery(
        shape=fit.shape_of(engine, config),
        gpus=[catalog.require(kinds[0])],
        gpu_count=kinds.count(kinds[0]),
        tensor_parallel=deployment.tensor_parallel,
        pipeline_parallel=deployment.pipeline_parallel,
        data_parallel=deployment.data_parallel,
        expert_parallel=deployment.expert_parallel,
        replicas=deployment.replicas,
        rate=None if scenario.search else load.rate,
        concurrency=(load.concurrency or requests) if closed else None,
        steady=load.steady,
        seeks_concurrency=scenario.search != "rate",
        input_tokens=lengths[0],
        output_tokens=lengths[1],
        requests=requests,
        options=options,
        report_settings=settings,
        workload_label=workload.label,
    )
