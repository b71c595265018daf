"""What each key of a row means: its label, its unit, how repeats pool it, and which way is better.

Every format reads this table, and so do pooling and `compare`.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from pertoken.spec.report_settings import LATENCIES, SPECIAL_LATENCIES

if TYPE_CHECKING:
    from pertoken.results.row import Row

Unit = Literal[
    "text", "count", "requests/s", "tokens/s", "s", "ms", "share", "USD", "W", "J", "kWh", "GiB",
    "GB/s", "tokens", "million tokens",
]  # fmt: skip
# How a trial's row gets a value from its repeats.
Pooling = Literal["first", "sum", "mean", "max", "requests", "any", "drop", "recompute", "trial"]
POOLING_RULES: dict[Pooling, str] = {
    "first": "It describes the set-up, which is the same in every repeat.",
    "sum": "The repeats' values are added. It is unknown if any repeat lacks it.",
    "mean": "The repeats' values are averaged. It is unknown if any repeat lacks it.",
    "max": "The highest value is taken. It is unknown if any repeat lacks it.",
    "requests": "It is computed again over the requests of all repeats. Imports are averaged.",
    "any": "It holds for the trial if it does for one repeat.",
    "drop": "It describes a single run, so the pooled row has none.",
    "recompute": "It follows from the pooled figures, the prices and the SLO.",
    "trial": "It describes the whole trial, and the row of each repeat shows it too.",
}


class Column(NamedTuple):
    # The label is written as it would stand inside a sentence. It includes the unit, except for
    # times, shares and money, whose values are printed with theirs.
    label: str
    unit: Unit = "text"
    pooling: Pooling = "first"
    # `compare --fail-on` accepts exactly the keys that have a better direction.
    better: Literal["higher", "lower"] | None = None
    # A shorter heading on two lines, for wide tables. Neighbours share the upper line.
    heading: tuple[str, str] | None = None
    # One word that heads a ratio of two such figures, if the label is longer than that.
    word: str | None = None

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:]

    def without_output(self) -> "Column":
        """As it reads where requests generate nothing, so that their total tokens are input."""
        heading = self.heading and (self.heading[0], self.heading[1].replace("total", "input"))
        return self._replace(label=self.label.replace("total", "input"), heading=heading)


def _latency(statistic: str, latency: str) -> Column:
    """The column of a key like "p99_return_ttft_ms", whose label is "P99 return TTFT"."""
    kind, _, metric = latency.rpartition("_")
    short, metric = statistic.upper() if statistic[0] == "p" else statistic, metric.upper()
    label = " ".join(filter(None, [short, kind, metric]))
    heading = (f"{short.capitalize()} {metric}", kind) if kind else (metric, short)
    pooling: Pooling = "mean" if statistic in ("mean", "std") else "requests"
    better: Literal["lower"] | None = None if statistic == "std" else "lower"
    return Column(label, "ms", pooling, better, heading, kind or metric)


def _throughput(label: str, heading: tuple[str, str] | None = None) -> Column:
    return Column(label, "tokens/s", "mean", "higher", heading)


def _cost(label: str, heading: tuple[str, str], better: Literal["lower"] | None = None) -> Column:
    return Column(label, "USD", "recompute", better, heading, "cost")


def _fleet(label: str, unit: Unit, heading: tuple[str, str]) -> Column:
    return Column(label, unit, "trial", heading=heading)


_SPLIT = "Split price, per million"
COLUMNS = {
    "id": Column("run"),
    "source": Column("source"),
    "date": Column("date"),
    "host": Column("host"),
    "name": Column("name"),
    "engine": Column("engine"),
    "engine_version": Column("engine version"),
    "engine_args": Column("engine flags"),
    "workload": Column("workload", pooling="trial"),
    "model": Column("model"),
    "family": Column("family", pooling="trial"),
    "quantization": Column("quantization"),
    "weights_gib": Column("weights, GiB", "GiB"),
    "random_weights": Column("random weights"),
    "max_model_len": Column("maximum length", "count"),
    "hosted": Column("hosted API"),
    "gpu": Column("GPU"),
    "gpu_count": Column("GPUs billed", "count"),
    "gpus_used": Column("GPUs used", "count"),
    "tensor_parallel": Column("tensor parallel", "count"),
    "pipeline_parallel": Column("pipeline parallel", "count"),
    "data_parallel": Column("data parallel", "count"),
    "expert_parallel": Column("expert parallel"),
    "replicas": Column("replicas", "count"),
    "routing": Column("routing"),
    "kv_cache": Column("KV cache"),
    "max_concurrency": Column("concurrency", "count"),
    "request_rate": Column("request rate", "requests/s"),
    "burst": Column("requests in the burst", "count"),
    "repeat": Column("repeat", "count", "drop"),
    "start": Column("start of the servers", "count", "drop"),
    "search": Column("part in a search", pooling="trial"),
    "basis": Column("basis"),
    "stopped_early": Column("stopped early", pooling="any"),
    "completed": Column("requests completed", "count", "sum"),
    "failed": Column("requests failed", "count", "sum", heading=("", "Failed")),
    "rate_limited": Column("requests rate-limited", "count", "sum"),
    "reconnects": Column("reconnects", "count", "sum"),
    "duration": Column("duration", "s", "sum"),
    "total_input_tokens": Column("input tokens", "count", "sum"),
    "total_output_tokens": Column("output tokens", "count", "sum"),
    "mean_input_tokens": Column("input tokens per request", "tokens", "mean"),
    "mean_output_tokens": Column("output tokens per request", "tokens", "mean"),
    "max_concurrent_requests": Column("peak concurrent requests", "count", "max"),
    "planned_request_rate": Column("planned requests/s", "requests/s", "mean"),
    "achieved_request_rate": Column("sent requests/s", "requests/s", "mean"),
    "request_throughput": Column("requests/s", "requests/s", "mean", "higher"),
    "request_goodput": Column("requests/s within the SLO", "requests/s", "mean", "higher"),
    "input_throughput": _throughput("input tokens/s"),
    "output_throughput": _throughput("output tokens/s", ("Tokens/s", "output")),
    "total_token_throughput": _throughput("total tokens/s", ("Tokens/s", "total")),
    "steady_output_throughput": _throughput("steady output tokens/s"),
    "max_output_tokens_per_s": Column("peak output tokens/s", "tokens/s", "mean"),
    "tokens_per_s_per_user": Column("output tokens/s per user", "tokens/s", "requests", "higher"),
    "acceptance_length": Column(
        "acceptance length", "tokens", "mean", "higher", ("Acceptance", "length")
    ),
    **{
        f"{statistic}_{latency}_ms": _latency(statistic, latency)
        for latency in LATENCIES
        for statistic in ("mean", "median", "std", "p90", "p95", "p99")
    },
    **{
        f"{statistic}_{latency}_ms": _latency(statistic, latency)
        for latency in SPECIAL_LATENCIES
        for statistic in ("median", "p99")
    },
    "output_throughput_low": Column("output tokens/s, lower bound", "tokens/s", "trial"),
    "output_throughput_high": Column("output tokens/s, upper bound", "tokens/s", "trial"),
    "input_throughput_low": Column("input tokens/s, lower bound", "tokens/s", "trial"),
    "input_throughput_high": Column("input tokens/s, upper bound", "tokens/s", "trial"),
    "interval_basis": Column("throughput interval", pooling="trial"),
    "p99_ttft_low_ms": Column("P99 TTFT, lower bound", "ms", "drop"),
    "p99_ttft_high_ms": Column("P99 TTFT, upper bound", "ms", "drop"),
    "p99_tpot_low_ms": Column("P99 TPOT, lower bound", "ms", "drop"),
    "p99_tpot_high_ms": Column("P99 TPOT, upper bound", "ms", "drop"),
    "local_cache_hit_rate": Column("local hits", "share", "mean", heading=("Hits", "local")),
    "external_cache_hit_rate": Column("store hits", "share", "mean", heading=("Hits", "external")),
    "mean_watts": Column("mean power, W", "W", "mean", heading=("Energy", "W")),
    "joules_per_output_token": Column(
        "joules per output token", "J", "mean", "lower", ("Energy", "J per output token")
    ),
    "kwh_per_million_output": Column("kWh per million output tokens", "kWh", "mean"),
    "kwh_per_million_total": Column("kWh per million total tokens", "kWh", "mean"),
    "usd_per_hour": Column("per hour", "USD", "recompute"),
    "utilization": Column("utilization", "share", "recompute"),
    "usd_per_million_output": _cost(
        "per million output tokens", ("Per million", "output"), "lower"
    ),
    "usd_per_million_total": _cost("per million total tokens", ("Per million", "total"), "lower"),
    "split_usd_per_million_input": _cost("split price per million input", (_SPLIT, "input")),
    "split_usd_per_million_output": _cost("split price per million output", (_SPLIT, "output")),
    "split_method": Column("split by", pooling="recompute"),
    "price_source": Column("price source", pooling="recompute"),
    "price_date": Column("price date", pooling="recompute"),
    "api_usd_per_million_total": _cost("API price per million", ("The API", "per million total")),
    "break_even_million_tokens_per_month": Column(
        "break-even, million tokens a month", "million tokens", "recompute"
    ),
    "copies_needed": _fleet("copies needed", "count", ("Fleet", "copies")),
    "gpus_needed": _fleet("GPUs needed", "count", ("Fleet", "GPUs")),
    "usd_per_month": _fleet("per month", "USD", ("Per month", "fixed")),
    "scaled_usd_per_month": _fleet("per month, scaled hourly", "USD", ("Per month", "scaled")),
    "fleet_utilization": _fleet("fleet utilization", "share", ("Fleet", "busy")),
    "served_usd_per_million_output": _fleet(
        "per million output tokens served", "USD", ("Per million served", "output")
    ),
    "served_usd_per_million_total": _fleet(
        "per million total tokens served", "USD", ("Per million served", "total")
    ),
    "api_usd_per_month": _fleet("API per month", "USD", ("Per month", "API")),
    "break_even_peak_rate": _fleet(
        "break-even peak, requests/s", "requests/s", ("Beats the API", "above, requests/s")
    ),
    "tie_usd_per_gpu_hour": Column("ties at, per GPU-hour", "USD", "trial"),
    "meets_slo": Column("meets the SLO", pooling="trial"),
    "quality": Column("quality", pooling="trial"),
    "verdict": Column("verdict", pooling="trial"),
    "findings": Column("findings", pooling="recompute"),
    # Only the planner's predictions have the keys from here on.
    "fits": Column("fits"),
    "obstacle": Column("why it does not fit"),
    "missing_gib": Column("memory lacking per GPU, GiB", "GiB"),
    "method": Column("method"),
    "calibrated": Column("calibrated"),
    "saturation_rate": Column("saturation rate", "requests/s"),
    "limited_by": Column("limited by"),
    "kv_cache_tokens": Column("KV tokens", "count"),
    "kv_bytes_per_token": Column("KV bytes per token", "count"),
    "kv_storage_gib": Column("KV storage, GiB", "GiB"),
    "kv_break_even_gb_per_s": Column("break-even bandwidth, GB/s", "GB/s"),
}


def column_for(key: str, rows: Iterable["Row"]) -> Column:
    """A key's column, in the words that suit these rows."""
    return COLUMNS[key].without_output() if are_input_only(rows) else COLUMNS[key]


def are_input_only(rows: Iterable["Row"]) -> bool:
    """A run that counted no tokens says nothing either way."""
    return {row.input_only for row in rows if row.ranked_throughput} == {True}


def pooled_by(*rules: Pooling) -> list[str]:
    """The keys that have one of these pooling rules."""
    return [key for key, column in COLUMNS.items() if column.pooling in rules]
