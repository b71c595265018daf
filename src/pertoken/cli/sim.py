import os
from typing import Annotated

import typer

from pertoken.cli import flags
from pertoken.spec.limits import MOST_REPLICAS

# Unknown flags are accepted, so that a command line written for vLLM works unchanged.
SETTINGS = {"context_settings": {"allow_extra_args": True, "ignore_unknown_options": True}}


def command(
    context: typer.Context,
    model: flags.Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 8000,
    gpu: Annotated[str, typer.Option(help="The GPU to imitate.")] = "h100",
    gpu_file: flags.GpuFile = None,
    tensor_parallel: Annotated[
        int,
        typer.Option(
            "--tensor-parallel",
            "--tensor-parallel-size",
            min=1,
            max=MOST_REPLICAS,
            help="The tensor parallel size.",
        ),
    ] = 1,
    pipeline_parallel: Annotated[
        int,
        typer.Option(
            "--pipeline-parallel",
            "--pipeline-parallel-size",
            min=1,
            max=MOST_REPLICAS,
            help="The pipeline parallel size.",
        ),
    ] = 1,
    data_parallel: Annotated[
        int,
        typer.Option(
            "--data-parallel",
            "--data-parallel-size",
            min=1,
            max=MOST_REPLICAS,
            help="The data parallel size.",
        ),
    ] = 1,
    expert_parallel: Annotated[
        bool,
        typer.Option("--expert-parallel", "--enable-expert-parallel", help="Use expert parallel."),
    ] = False,
    replicas_per_gpu: Annotated[
        int, typer.Option(min=1, max=MOST_REPLICAS, help="How many replicas take turns on its GPU.")
    ] = 1,
    speed_up: Annotated[float, typer.Option(help="Run this many times faster than the GPU.")] = 1.0,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    max_model_len: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=flags.LARGEST,
            help="The most tokens in a request. Default: the model's own limit.",
        ),
    ] = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    gpu_memory_utilization: flags.MemoryUtilization = None,
    enforce_eager: Annotated[
        bool, typer.Option("--enforce-eager", help="Use no CUDA graphs.")
    ] = False,
    enable_prefix_caching: Annotated[bool, typer.Option(help="Reuse shared prefixes.")] = True,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the API. Default: MODEL.")
    ] = None,
) -> None:
    """Serve a simulated model, to rehearse a study without its GPUs.

    The server imitates vLLM at the speed that `pertoken plan` predicts. If VLLM_API_KEY is set,
    requests must carry that key.
    """
    import asyncio

    from pertoken import catalog
    from pertoken.cli.output import note
    from pertoken.engines.simulator import Simulator
    from pertoken.planner.replica import Replica
    from pertoken.planner.shape import load_shape
    from pertoken.sim.server import SimulatorServer

    Simulator.check_speed_up(speed_up)
    gpu_model = catalog.require(gpu, catalog.read_gpus(gpu_file) if gpu_file else ())
    if ignored := [word.partition("=")[0] for word in context.args if word.startswith("-")]:
        note(f"The simulator ignores {' '.join(ignored)}")
    shape, options = load_shape(model, quantization), flags.engine_options(context)
    server = SimulatorServer(
        replica=Replica(
            shape,
            gpu_model,
            tensor_parallel,
            pipeline_parallel,
            options,
            sharing=replicas_per_gpu,
            data_parallel=data_parallel,
            expert_parallel=expert_parallel,
        ),
        served_name=served_model_name or model,
        speed_up=speed_up,
        prefix_caching=enable_prefix_caching,
        api_key=os.environ.get(Simulator.key_variable),
        note=note,
    )
    asyncio.run(server.serve(host, port))
