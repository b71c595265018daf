"""The figures that `vllm bench serve` reports on request, and that a row does not hold."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pertoken.records.request import Request
from pertoken.results import metrics
from pertoken.results.columns import COLUMNS
from pertoken.results.request_table import collect, in_simulated_time, measured, start_of, window_of
from pertoken.results.row import Row
from pertoken.results.trials import RunResult
from pertoken.store import RunFolder

_OF_OUTPUT = ("output_lens", "ttfts", "itls", "generated_texts")


class VllmFigures(NamedTuple):
    row: Row
    # For each latency of --percentile-metrics, its statistics, keyed like "p99.9_ttft_ms".
    latencies: dict[str, dict[str, float | None]]
    # The lists of --save-detailed, which have an item for each request.
    per_request: dict[str, list[Any]]
    # The texts in each request for embeddings or scores. None if requests generate tokens.
    inputs_per_request: int | None = None


def read_figures(
    result: RunResult, row: Row, names: Collection[str], percents: Sequence[float], detailed: bool
) -> VllmFigures:
    """The run's requests are read again only for what the row lacks."""
    folder, table, latencies = RunFolder(result.folder), None, {}
    for name in names:
        keys = metrics.statistic_keys(name, percents)
        if COLUMNS.keys() >= set(keys):
            latencies[name] = {key: getattr(row, key) for key in keys}
        else:
            table = table or measured(result.run, collect(result.run, folder.lines(Request)))
            latencies[name] = metrics.latency_statistics(table, name, percents)
    lists, workload = _per_request(result) if detailed else {}, result.run.trial.workload
    if workload.generates:
        return VllmFigures(row, latencies, lists)
    # Without a reranker, the query is one of the batch, and is not counted.
    inputs = getattr(workload, "batch_size", 1) - (not getattr(workload, "reranker", True))
    lists = {key: values for key, values in lists.items() if key not in _OF_OUTPUT}
    return VllmFigures(row, latencies, lists, inputs)


def _per_request(result: RunResult) -> dict[str, list[Any]]:
    """Requests are in the order of sending. As in vLLM, a failed one has zeros, so sums work."""
    requests = in_simulated_time(result.run, RunFolder(result.folder).lines(Request))
    window, start = window_of(result.run), start_of(result.run)
    ended = (each for each in requests if not each.cancelled)
    kept = (each for each in ended if not window or window.start <= each.sent < window.end)
    sent = sorted(kept, key=lambda request: request.index)
    return {
        "input_lens": [each.input_tokens or each.asked_input_tokens or 0 for each in sent],
        "output_lens": [0 if each.failure else each.output_tokens or 0 for each in sent],
        "ttfts": [each.ttft or 0.0 for each in sent],
        "itls": [[gap / 1e6 for gap in each.gaps_us] for each in sent],
        "latencies": [each.e2el or 0.0 for each in sent],
        "start_times": [each.sent for each in sent],
        "queue_times": [round(each.sent - (each.planned or start), 6) for each in sent],
        "generated_texts": [each.text or "" for each in sent],
        "errors": [each.error or each.failure or "" for each in sent],
    }
