"""Writes a study file that measures the planner's best candidates."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import asdict

from pertoken import hub
from pertoken.engines.options import EngineOptions
from pertoken.errors import InputError
from pertoken.planner.predict import Prediction
from pertoken.planner.query import PlanQuery
from pertoken.planner.replica import Replica
from pertoken.planner.shape import Quantization
from pertoken.results import cost, grouped
from pertoken.spec.report_settings import SPEED_LIMIT
from pertoken.workloads.context import with_room

_MOST_GPUS, _MOST_LAYOUTS = 3, 2
_HEAD = """\
# Candidates that `pertoken plan` predicts to be best. Put in the addresses of your own hosts.
# `pertoken run --simulate` runs it on the simulator, without any host.
"""


def write(path: Path, query: PlanQuery, rows: Sequence[Prediction]) -> str:
    """Write the study, and return a message for the user."""
    # A limit whose figure is not predicted is a reason to measure, so those rows stay.
    # The study's args are vLLM's, so another engine's rows are left out.
    usable = (row for row in rows if row.fits and row.sustained and not row.other_engine)
    good = [row for row in usable if row.meets_slo is not False]
    if not good:
        raise InputError(f"{path} was not written: no layout fits, keeps up and meets the SLO")
    by_gpu = list(grouped(good, lambda row: row.gpu).values())[:_MOST_GPUS]
    chosen = [row for same in by_gpu for row in same[:_MOST_LAYOUTS]]
    text = yaml.safe_dump(_study(query, chosen), sort_keys=False, default_flow_style=None)
    needed = _needed_checkpoint(query.shape.quantization)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_HEAD + (f"# {needed}\n" if needed else "") + text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return f"Wrote {path}, with {len(chosen)} of the candidates. {needed}".strip()


def _on_load(quantization: Quantization) -> bool:
    """Whether vLLM can make the planned format from the checkpoint while it loads it."""
    return (quantization.stored, quantization.name) == ("none", "fp8")


def _needed_checkpoint(quantization: Quantization) -> str:
    if quantization.name == quantization.stored or _on_load(quantization):
        return ""
    planned, stored = (
        "16 bits" if name == "none" else name for name in (quantization.name, quantization.stored)
    )
    return (
        f"Before you run it, change each model to a checkpoint in {planned}; this is in {stored}."
    )


def _study(query: PlanQuery, rows: Sequence[Prediction]) -> dict[str, Any]:
    hosts = {_host(row): row for row in rows}
    study = {
        "hosts": {
            name: {"ssh": f"user@{name}.example.com", "gpu": row.gpu, "gpu_count": row.gpu_count}
            for name, row in hosts.items()
        },
        "prices": {
            charge.item: f"{charge.price.usd_per_hour:.6g}/{charge.price.per}-hour"
            for row in rows
            for charge in cost.bill_of(row, query.report_settings).charges
            if charge.price
        },
        "slo": {
            name: limit
            if name == SPEED_LIMIT
            else f"{limit * 1000:f}".rstrip("0").rstrip(".") + "ms"
            for name, limit in query.report_settings.slo.items()
        },
        **_fleet_keys(query),
        "workload": {"input_tokens": query.input_tokens, "output_tokens": query.output_tokens},
        "load": _load(query),
        "deployments": [_deployment(query, row) for row in rows],
    }
    return _present(study)


def _fleet_keys(query: PlanQuery) -> dict[str, Any]:
    settings = query.report_settings
    api = settings.api_price(query.shape.name)
    return {
        "traffic": settings.traffic and settings.traffic.text,
        "headroom": None if settings.headroom is None else f"{settings.headroom * 100:g}%",
        "api_prices": api and {"input": api.input, "output": api.output},
    }


def _load(query: PlanQuery) -> dict[str, Any] | str:
    rate = query.rate
    given = _present({"rate": rate, "concurrency": query.concurrency, "requests": query.requests})
    if query.seeks_rate:
        return "auto"
    return given if rate else {"concurrency": "auto"} | given


def _deployment(query: PlanQuery, row: Prediction) -> dict[str, Any]:
    model, layout = query.shape.name, row.full_layout._asdict()
    if path := hub.local_path(model):
        model = str((path.parent if path.name == "config.json" else path).absolute())
    if row.full_layout.data_parallel == 1:
        del layout["data_parallel"]
    needed = with_room(math.ceil(query.input_tokens + query.output_tokens))
    length = query.options.max_model_len or min(needed, query.shape.max_model_len)
    keys = {"model": model, "hosts": [_host(row)], **layout, "max_model_len": length}
    return _present(keys | {"args": shlex.join(_args(query, row))})


def _args(query: PlanQuery, row: Prediction) -> list[str]:
    usual = asdict(EngineOptions()) | {"max_model_len": query.options.max_model_len}
    given = {name: value for name, value in asdict(query.options).items() if value != usual[name]}
    if most := _replica(query, row).lowered_max_num_seqs:
        given["max_num_seqs"] = most
    if _on_load(query.shape.quantization):
        given["quantization"] = query.shape.quantization.name
    return [
        word
        for name, value in given.items()
        for word in (f"--{name.replace('_', '-')}", *([] if value is True else [str(value)]))
    ]


def _replica(query: PlanQuery, row: Prediction) -> Replica:
    gpu = next(gpu for gpu in query.gpus if gpu.id == row.gpu)
    return Replica.of(query.shape, gpu, row.full_layout, query.options, row.gpu_count or 1)


def _host(row: Prediction) -> str:
    return f"{'-'.join(str(row.gpu).split())}-x{row.gpu_count}"


def _present(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}
