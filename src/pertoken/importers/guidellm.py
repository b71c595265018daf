"""GuideLLM's report: one run per benchmark."""

from functools import partial
from typing import Any

from pertoken.importers import metadata
from pertoken.importers.result import (
    Facts,
    iso_date,
    latency_figures,
    lookup,
    mapping,
    number,
)

TOOL = "guidellm"
# Its "time per output token" includes the first token, so its inter-token latency is our TPOT.
# It keeps no gaps between chunks, so ITL stays unknown.
_LATENCIES = {
    "ttft": ("time_to_first_token_ms", 1),
    "tpot": ("inter_token_latency_ms", 1),
    "e2el": ("request_latency", 1000),
}
_CUT_OFF = "GuideLLM cut requests off at its limit; their tokens count, and their latencies do not"


def facts(report: dict[str, Any], benchmark: Any) -> Facts:
    # Where two paths are given, versions of the report differ.
    first, metrics = partial(lookup, benchmark), mapping(benchmark, "metrics")
    totals = mapping(benchmark, "metrics.request_totals", "request_totals")
    figures = _throughputs(metrics, number(benchmark, "duration")) | {
        "duration": first("duration"),
        "completed": totals.get("successful"),
        # "Incomplete" requests were cut off by GuideLLM's own time limit, and did not fail.
        "failed": totals.get("errored"),
        "total_input_tokens": lookup(metrics, "prompt_token_count.successful.total_sum"),
        "total_output_tokens": lookup(metrics, "output_token_count.successful.total_sum"),
    }
    for latency, (metric, to_ms) in _LATENCIES.items():
        statistics = mapping(metrics, f"{metric}.successful")
        figures |= latency_figures(latency, statistics | mapping(statistics, "percentiles"), to_ms)
    strategy = mapping(benchmark, "config.strategy", "args.strategy")
    implied = {"synchronous": 1, "throughput": strategy.get("max_concurrency")}
    return metadata.facts(mapping(report, "config.metadata.labels")) | {
        "tool": TOOL,
        "figures": figures,
        "date": iso_date(first("start_time")),
        "model": first("config.backend.model", "worker.backend_model"),
        "endpoint": str(first("config.backend.request_format") or ""),
        "concurrency": implied.get(str(strategy.get("type_")), strategy.get("streams")),
        "rate": strategy.get("rate"),
        "notes": [_CUT_OFF] if number(totals, "incomplete") else [],
    }


def _throughputs(metrics: dict[str, Any], duration: float | None) -> dict[str, float | None]:
    """Its own rates, since the successful requests' totals over the duration are not the rates.

    Those totals lack the requests that were cut off, and include tokens from the warm-up.
    """

    def tokens(side: str, status: str) -> float:
        return number(metrics, f"{side}_token_count.{status}.total_sum") or 0

    def rate(name: str) -> float | None:
        cut_off = number(metrics, f"{name}.incomplete.mean") or tokens("output", "incomplete")
        statuses = ("total",) if cut_off else ("total", "successful")
        return number(metrics, *(f"{name}.{status}.mean" for status in statuses))

    output, total = rate("output_tokens_per_second"), rate("tokens_per_second")
    if output is None and duration and tokens("output", "incomplete"):
        output = (tokens("output", "successful") + tokens("output", "incomplete")) / duration
    if total is None and output and tokens("prompt", "successful"):
        counted = [status for status in ("successful", "incomplete") if tokens("prompt", status)]
        inputs, outputs = (sum(tokens(s, each) for each in counted) for s in ("prompt", "output"))
        total = output * (1 + inputs / outputs) if outputs else None
    return {
        "request_throughput": number(metrics, "requests_per_second.successful.mean"),
        "output_throughput": output,
        "total_token_throughput": total,
    }
