"""The flags that several verbs share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pertoken.engines.options import EngineOptions

LARGEST = 10**8


def engine_options(context: typer.Context) -> "EngineOptions":
    """The command's flags that are named like the fields of EngineOptions."""
    from pertoken.engines.options import EngineOptions

    names = context.params.keys() & EngineOptions.__struct_fields__
    return EngineOptions(**{name: context.params[name] for name in names})


def is_given(context: typer.Context, name: str) -> bool:
    """Whether the user typed this flag, even with its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _share(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter("give a share above 0 and up to 1, like 0.9")
    return value


def _kv_cache_dtype(value: str) -> str:
    from pertoken.engines.options import KV_CACHE_DTYPES

    if value.lower() not in KV_CACHE_DTYPES:
        raise typer.BadParameter("choose auto or fp8")
    return value.lower()


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a config.json.")
]
GpuFile = Annotated[Path | None, typer.Option(help="A CSV file of your own GPUs.")]
Quantization = Annotated[
    str | None,
    typer.Option(
        help="The weights' format: none, fp8, awq-int4, gptq-int4, mxfp4 or nvfp4. "
        "Default: the checkpoint's."
    ),
]
KvCacheDtype = Annotated[
    str, typer.Option(callback=_kv_cache_dtype, help="The KV cache's format: auto or fp8.")
]
MaxNumSeqs = Annotated[
    int | None,
    typer.Option(min=1, max=LARGEST, help="The most requests in a batch. Default: vLLM's."),
]
MaxNumBatchedTokens = Annotated[
    int | None, typer.Option(min=1, max=LARGEST, help="The most tokens in a step. Default: vLLM's.")
]
MemoryUtilization = Annotated[
    float | None,
    typer.Option(callback=_share, help="A replica's share of a GPU's memory. Default: 0.92."),
]

Price = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GPU=USD", help="A price, like h100=1.91 for a GPU-hour, or pro2000=99/month."
    ),
]
Prices = Annotated[Path | None, typer.Option(metavar="FILE", help="A price sheet, in YAML or CSV.")]
Slo = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LIMIT", help="A limit to meet, like p99_ttft=2s or tokens_per_s_per_user=25."
    ),
]
Utilization = Annotated[
    str | None, typer.Option(metavar="SHARE", help="The share of paid hours spent serving.")
]
Bill = Annotated[
    str | None,
    typer.Option(metavar="host|used", help="Pay for all of a host's GPUs, or those used."),
]
InputPriceRatio = Annotated[
    str | None, typer.Option(metavar="SHARE", help="An input token's price over an output token's.")
]
Traffic = Annotated[
    str | None,
    typer.Option(
        metavar="RATE|FILE",
        help="Size a fleet for these requests a second: 40, peak=40,mean=18, peak=40,night=8, "
        "or a request log, like log.csv or log.csv,time=COLUMN,model=NAME.",
    ),
]
Headroom = Annotated[
    str | None, typer.Option(metavar="SHARE", help="Capacity above the peak. Default: 20%.")
]
ApiPrice = Annotated[
    str | None,
    typer.Option(
        metavar="IN/OUT",
        help="An API's dollars per million tokens, like 0.15/0.60, or PROVIDER/MODEL to look up.",
    ),
]
JsonRows = Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")]

StudyFile = Annotated[Path, typer.Argument(metavar="[STUDY]", help="The study file.")]
Out = Annotated[
    Path | None,
    typer.Option("--out", "-o", help="The results folder. Default: results/NAME beside the study."),
]
Force = Annotated[bool, typer.Option("--force", help="Measure finished trials again.")]
MaxCost = Annotated[
    str | None, typer.Option(metavar="USD", help="Stop once machine time has cost this.")
]
MaxTime = Annotated[
    str | None, typer.Option(metavar="TIME", help="Stop after this long, like 45m or 1h30m.")
]
Simulate = Annotated[
    bool, typer.Option("--simulate", help="Rehearse on the simulator, on this machine.")
]
SpeedUp = Annotated[
    float, typer.Option(min=0.001, max=1e6, help="How much faster a rehearsal runs.")
]
