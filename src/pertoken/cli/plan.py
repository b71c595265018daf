from pathlib import Path
from typing import Annotated, Any

import typer

from pertoken.cli import flags
from pertoken.spec.limits import LEAST_RATE, MOST_RATE, MOST_REPLICAS


def _searched(what: str) -> Any:
    return typer.Option(min=1, max=MOST_REPLICAS, help=f"{what}. Default: searched.")


def _length(what: str) -> Any:
    text = f"The tokens in each {what}. A --traffic log's mean replaces the default."
    return typer.Option(min=1, max=flags.LARGEST, help=text)


def _rate(value: float | None) -> float | None:
    if value is not None and not LEAST_RATE <= value <= MOST_RATE:
        raise typer.BadParameter(f"give {LEAST_RATE:g} to {MOST_RATE:,} requests a second")
    return value


def command(
    context: typer.Context,
    model: flags.Model,
    gpu: Annotated[
        list[str] | None,
        typer.Option(help="A GPU to consider, like h100. Default: the whole catalogue."),
    ] = None,
    gpu_file: flags.GpuFile = None,
    gpu_count: Annotated[int | None, _searched("How many GPUs to use")] = None,
    tensor_parallel: Annotated[int | None, _searched("The tensor parallel size")] = None,
    pipeline_parallel: Annotated[int | None, _searched("The pipeline parallel size")] = None,
    data_parallel: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MOST_REPLICAS,
            help="The data parallel size. Default: searched for a mixture of experts.",
        ),
    ] = None,
    expert_parallel: Annotated[
        bool | None,
        typer.Option(
            help="Keep whole experts on each GPU. Default: on if the search adds data parallel."
        ),
    ] = None,
    replicas: Annotated[int | None, _searched("The number of servers")] = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    max_model_len: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=flags.LARGEST,
            help="The most tokens in a request. Default: input plus output.",
        ),
    ] = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    gpu_memory_utilization: flags.MemoryUtilization = None,
    input_tokens: Annotated[int, _length("prompt")] = 1024,
    output_tokens: Annotated[int, _length("reply")] = 128,
    rate: Annotated[
        float | None,
        typer.Option(
            callback=_rate,
            help="Poisson arrivals a second. With --slo and no load, the highest rate is found.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=flags.LARGEST,
            help="Users in a closed loop. Default: where throughput levels off, if there is no "
            "load or SLO.",
        ),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=flags.LARGEST,
            help="The requests in the run. Default: four for each user, or steady state at a rate.",
        ),
    ] = None,
    price: flags.Price = None,
    prices: flags.Prices = None,
    slo: flags.Slo = None,
    traffic: flags.Traffic = None,
    headroom: flags.Headroom = None,
    api_price: flags.ApiPrice = None,
    calibrate: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Adjust to your own measured runs.")
    ] = None,
    write_study: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the best candidates as a study.")
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="Show every layout, not only each GPU's best.")
    ] = False,
    as_json: flags.JsonRows = False,
) -> None:
    """Predict fit, speed and cost before anything is rented. No weights are fetched."""
    from pertoken import catalog
    from pertoken.cli.output import note, out, print_json
    from pertoken.cli.results import note_prices, read_folders
    from pertoken.planner.candidates import plan
    from pertoken.planner.query import PlanQuery
    from pertoken.planner.shape import load_shape
    from pertoken.report.predictions import render
    from pertoken.results.fleet import Sizing
    from pertoken.spec.report_settings import from_flags
    from pertoken.spec.traffic import request_lengths
    from pertoken.spec.values import Unstated

    settings = from_flags(
        price or (), prices, slo or (), api_price=api_price, traffic=traffic, headroom=headroom
    )
    lengths = (
        value if flags.is_given(context, name) else Unstated(value)
        for name, value in (("input_tokens", input_tokens), ("output_tokens", output_tokens))
    )
    input_tokens, output_tokens = map(int, request_lengths(settings.traffic, *lengths))
    own = catalog.read_gpus(gpu_file) if gpu_file else []
    shape, calibrations = load_shape(model, quantization), {}
    shape.check_length(input_tokens + output_tokens)
    shape.check_length(max_model_len or 1, "a max-model-len")
    if calibrate:
        from pertoken.planner.calibration import calibrated

        calibrations = calibrated(read_folders(calibrate, settings).trials, shape, own, note)
    query = PlanQuery(
        shape=shape,
        gpus=catalog.chosen(gpu or (), own),
        gpu_count=gpu_count,
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
        data_parallel=data_parallel,
        expert_parallel=expert_parallel,
        replicas=replicas,
        rate=rate,
        concurrency=concurrency,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests=requests,
        options=flags.engine_options(context),
        report_settings=settings,
        sizing=Sizing.of(settings),
        calibrations=calibrations,
    )
    rows = plan(query)
    note_prices(settings, [(None, row.gpu) for row in rows])
    if write_study:
        from pertoken.planner import proposal

        note(proposal.write(write_study, query, rows))
    if as_json:
        print_json(rows)
    else:
        out.print(render(query, rows, every_layout=show_all))
