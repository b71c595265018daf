"""A run in the formats of `vllm bench serve`: its console block and its result file."""

from collections.abc import Iterator
from typing import Any

import msgspec

from pertoken.results.columns import COLUMNS
from pertoken.results.row import Row
from pertoken.results.vllm_figures import VllmFigures

_WIDTH = 50
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "input_sequence_throughput": "Input throughput (inputs/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_ONLY_IF_ASKED = ("max_concurrency", "request_rate", "request_goodput")
# For embeddings and reranking, vLLM leaves these out.
_OF_OUTPUT = (
    *("total_output_tokens", "output_throughput"),
    *("max_output_tokens_per_s", "max_concurrent_requests"),
)
_LATENCIES = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": (
        "E2EL incl. Client Queue",
        "Queue-inclusive End-to-end Latency",
    ),
}
# These labels differ from the columns' on purpose. None contains one of vLLM's, so a script that
# searches for a label of vLLM's finds one line.
_ADDITIONS = {
    "planned_request_rate": "Planned arrivals (req/s)",
    "achieved_request_rate": "Achieved arrivals (req/s)",
    "input_throughput": "Input throughput (tok/s)",
    "steady_output_throughput": "Steady-window output (tok/s)",
    "tokens_per_s_per_user": "Speed per user (tok/s)",
    "median_visible_ttft_ms": "First visible text, median (ms)",
    "median_planned_ttft_ms": "TTFT from planned send, median (ms)",
    "p99_planned_ttft_ms": "TTFT from planned send, P99 (ms)",
    "p99_planned_e2el_ms": "E2EL from planned send, P99 (ms)",
    "median_first_ttft_ms": "TTFT of first visits, median (ms)",
    "median_return_ttft_ms": "TTFT of return visits, median (ms)",
    "local_cache_hit_rate": "Local cache hits (% of input)",
    "external_cache_hit_rate": "External cache hits (% of input)",
    "rate_limited": "Rate-limited requests (HTTP 429)",
    "reconnects": "Reconnects",
    "usd_per_hour": "USD per hour",
    "usd_per_million_output": "USD per million output tokens",
    "usd_per_million_total": "USD per million tokens, in and out",
    "api_usd_per_million_total": "The API, USD per million tokens",
    "break_even_million_tokens_per_month": "Beats it above (million tokens/month)",
    "meets_slo": "Meets the SLO",
}


def block(figures: VllmFigures) -> str:
    """vLLM's lines, followed by pertoken's own. An unknown figure is printed as nan."""
    return "\n".join([*_vllm_lines(figures), *_own_lines(figures.row)])


def result(figures: VllmFigures) -> dict[str, Any]:
    """The figures of vLLM's result file, followed by pertoken's own."""
    row = msgspec.to_builtins(figures.row)
    found = {key: value for key, value in _totals(figures).items() if key != "request_rate"}
    for name in _LATENCIES:
        found |= figures.latencies.get(name, {})
    own = {key: row[key] for key in (*_ADDITIONS, "hosted", "source", "basis", "findings")}
    return found | figures.per_request | own


def _totals(figures: VllmFigures) -> dict[str, Any]:
    row, inputs = figures.row, figures.inputs_per_request
    found = {key: getattr(row, key) for key in _TOTALS if key in COLUMNS}
    if inputs is None:
        return found | {"rtfx": 0.0}
    return {key: value for key, value in found.items() if key not in _OF_OUTPUT} | {
        "total_input_sequences": row.completed and row.completed * inputs,
        "input_sequence_throughput": row.request_throughput and row.request_throughput * inputs,
    }


def _vllm_lines(figures: VllmFigures) -> Iterator[str]:
    yield " Serving Benchmark Result ".center(_WIDTH, "=")
    totals = _totals(figures)
    for key, label in _TOTALS.items():
        if key in totals and ((value := totals[key]) is not None or key not in _ONLY_IF_ASKED):
            # vLLM prints this count with decimals.
            as_float = key == "max_concurrent_requests" and value is not None
            yield _line(label, float(value) if as_float else value)
    for name, (short, heading) in _LATENCIES.items():
        if name in figures.latencies:
            yield f"{heading:-^{_WIDTH}}"
            for key, value in figures.latencies[name].items():
                if (statistic := key.partition("_")[0]) != "std":
                    yield _line(f"{statistic.capitalize()} {short} (ms)", value)
    yield "=" * _WIDTH


def _own_lines(row: Row) -> Iterator[str]:
    uninformative = {"median_visible_ttft_ms": row.median_ttft_ms}
    uninformative |= {"rate_limited": 0, "reconnects": 0}
    if row.basis == "steady":
        uninformative["steady_output_throughput"] = row.steady_output_throughput
    labels = _ADDITIONS
    if row.input_only:
        labels = labels | {"usd_per_million_total": "USD per million input tokens"}
        uninformative["input_throughput"] = row.total_token_throughput
    for key, label in labels.items():
        if (value := getattr(row, key)) is None or value == uninformative.get(key):
            continue
        if isinstance(value, bool):
            value = "yes" if value else "no"
        elif "usd_per_million" in key:
            value = f"{value:.4f}"
        yield _line(label, value * 100 if COLUMNS[key].unit == "share" else value)
    if row.basis == "steady":
        yield "These figures describe a window in steady state, without the ramp-up and the drain."
    if row.hosted:
        yield "This is a hosted API, priced per token. Each cost divides its whole bill."
    if row.source != "measured":
        yield f"These figures are {row.source}."


def _line(label: str, value: object) -> str:
    text = "nan" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"{label + ':':<40} {text:<10}"
