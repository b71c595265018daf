"""The figures, hardware and software that the page lists for each run."""

from collections.abc import Iterator

from pertoken.records.machine import Machine
from pertoken.report import notes, tables, text
from pertoken.results import grouped
from pertoken.results.columns import column_for
from pertoken.results.row import Row
from pertoken.results.trials import RunResult
from pertoken.units import counted, number_text, time_text

QUALITY: dict[str | None, str] = {
    "baseline": "Its answers are the baseline that the others are checked against.",
    "same": "Its answers are as good as the baseline's.",
    "worse": "Its answers are worse than the baseline's.",
    "inconclusive": "The check of its answers was inconclusive.",
}
_RUN_KEYS = (
    *("basis", "completed", "failed", "duration", "request_throughput", "request_goodput"),
    *("output_throughput", "total_token_throughput", "tokens_per_s_per_user"),
    *(*tables.LATENCY_KEYS, "median_e2el_ms", "p99_e2el_ms", "acceptance_length"),
    *("mean_watts", "joules_per_output_token"),
)


def figures(result: RunResult, row: Row) -> Iterator[tuple[str, str]]:
    for key in (key for key in _RUN_KEYS if getattr(row, key) is not None):
        shown, span = text.figure(row, key), result.details.intervals.get(key)
        if span and key in ("p99_ttft_ms", "p99_tpot_ms", "p99_e2el_ms"):
            shown += _range_text(*span.bounds)
        # The page can judge another SLO, but it cannot count goodput again.
        yield column_for(key, [row]).title.replace("the SLO", "the report's SLO"), shown
    # An imported file may have percentiles for which a row has no key.
    for key, ms in result.run.reported.figures.items() if result.run.reported else ():
        if key.startswith("p") and key.endswith("_ms") and key not in _RUN_KEYS:
            yield key.removesuffix("_ms").replace("_", " ").upper(), time_text(ms / 1000)


def _range_text(low_ms: float | None, high_ms: float | None) -> str:
    low, high = (ms is not None and time_text(ms / 1000) for ms in (low_ms, high_ms))
    if not high:
        return f" (at least {low}; too few requests for an upper bound)" if low else ""
    return f" ({low} to {high})" if low and low != high else ""


def setup(result: RunResult, row: Row) -> Iterator[tuple[str, object]]:
    """The run's hardware and software. The template leaves out what is unknown."""
    run, tokens = result.run, result.run.engine.kv_cache_tokens
    yield from [("Run", row.id), ("Date", row.date)]
    yield "Imported from", run.reported and f"{run.reported.file} ({run.reported.tool})"
    yield "Host", row.host
    yield "API price", run.api_price and notes.api_price_text(run.api_price)
    for machine in run.machines:
        yield from _machine(machine)
    yield from [("Model", row.model), ("Revision", run.model.revision)]
    yield "Engine", " ".join(filter(None, (row.engine, row.engine_version)))
    yield "Engine flags", row.engine_args
    yield "Image", run.engine.image_digest or run.trial.deployment.image
    yield "Layout", run.trial.deployment.layout
    yield "Balancer", _balancer(result, row)
    yield "Quantization", row.quantization
    yield "Quality", QUALITY.get(row.quality)
    yield "Weights", row.weights_gib and f"{number_text(row.weights_gib)} GiB"
    yield "KV cache", tokens and f"{tokens:,} tokens per replica"
    yield "Phases", ", ".join(f"{name} {time_text(time)}" for name, time in run.phases.items())


def _balancer(result: RunResult, row: Row) -> str | None:
    """The servers of an import or of `bench` were not ours, so their balancer is unknown."""
    if row.source == "imported" or not result.run.commands:
        return None
    deployment = result.run.trial.deployment
    routing = row.routing and row.routing.replace("_", " ")
    if any("nginx" in service for service in result.run.commands):
        return ", ".join(filter(None, ("NGINX", routing)))
    return (
        f"none; the client routes by {routing}" if routing and deployment.replicas != 1 else "none"
    )


def _machine(machine: Machine) -> Iterator[tuple[str, object]]:
    gpus = grouped(machine.gpus, lambda gpu: " ".join(filter(None, (gpu.name, gpu.mig_profile))))
    cores = machine.cores and counted(machine.cores, "core")
    memory = machine.memory_gib and f"{machine.memory_gib:,.0f} GiB"
    yield "GPUs", ", ".join(f"{len(same)} × {name}" for name, same in gpus.items())
    yield "Driver", machine.driver
    yield "CPU", ", ".join(str(part) for part in (machine.cpu, cores, memory) if part)
    yield "System", machine.os
