"""The flat result that every format shows. Its keys are public, and None means unknown.

`columns.py` has the label, unit and pooling rule of each key.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pertoken.records.finding import GRAVEST_FIRST, Finding
from pertoken.records.run import Source

EXAMPLE_PRICE = "example price"


class Row(Struct, frozen=True, kw_only=True):
    id: str
    source: Source
    date: str | None = None
    host: str | None = None
    # A label for the set-up. An import has its file's label, metadata and swept settings.
    name: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    # The flags that the study gave the engine, as on a command line.
    engine_args: str | None = None
    workload: str | None = None
    model: str | None = None
    # Checkpoints of one model, such as its quantizations, share a family and are ranked together.
    family: str | None = None
    quantization: str | None = None
    weights_gib: float | None = None
    random_weights: bool | None = None
    max_model_len: int | None = None
    # A hosted API is priced per token. It has no GPUs, no hourly price and no fleet.
    hosted: bool = False
    # Several kinds of GPU are joined by "+". The count includes GPUs that are billed but unused.
    gpu: str | None = None
    gpu_count: int | None = None
    gpus_used: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    data_parallel: int | None = None
    expert_parallel: bool | None = None
    replicas: int | None = None
    routing: str | None = None
    kv_cache: str | None = None
    max_concurrency: int | None = None
    request_rate: float | None = None
    # How many requests were sent at once, if neither a concurrency nor a rate was set.
    burst: int | None = None
    repeat: int | None = None
    # Which start of the servers it was measured on, from 0.
    start: int | None = None
    # Its part in a search for the highest load.
    search: Literal["probe", "answer"] | None = None
    # In a steady run, every figure describes the window that was measured after the ramp.
    basis: Literal["steady", "whole-run"] | None = None
    # The load was stopped before the window's requests had ended, so latencies are lower bounds.
    stopped_early: bool = False

    completed: int | None = None
    failed: int | None = None
    # The failed requests that got HTTP 429.
    rate_limited: int | None = None
    reconnects: int | None = None
    duration: float | None = None
    total_input_tokens: int | None = None
    total_output_tokens: int | None = None
    # Of the completed requests, as the server counted them.
    mean_input_tokens: float | None = None
    mean_output_tokens: float | None = None
    max_concurrent_requests: int | None = None
    planned_request_rate: float | None = None
    achieved_request_rate: float | None = None
    request_throughput: float | None = None
    request_goodput: float | None = None
    input_throughput: float | None = None
    output_throughput: float | None = None
    total_token_throughput: float | None = None
    steady_output_throughput: float | None = None
    max_output_tokens_per_s: float | None = None
    tokens_per_s_per_user: float | None = None
    # The mean number of tokens that one step of speculative decoding yields.
    acceptance_length: float | None = None

    mean_ttft_ms: float | None = None
    median_ttft_ms: float | None = None
    std_ttft_ms: float | None = None
    p90_ttft_ms: float | None = None
    p95_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None
    median_tpot_ms: float | None = None
    std_tpot_ms: float | None = None
    p90_tpot_ms: float | None = None
    p95_tpot_ms: float | None = None
    p99_tpot_ms: float | None = None
    mean_itl_ms: float | None = None
    median_itl_ms: float | None = None
    std_itl_ms: float | None = None
    p90_itl_ms: float | None = None
    p95_itl_ms: float | None = None
    p99_itl_ms: float | None = None
    mean_e2el_ms: float | None = None
    median_e2el_ms: float | None = None
    std_e2el_ms: float | None = None
    p90_e2el_ms: float | None = None
    p95_e2el_ms: float | None = None
    p99_e2el_ms: float | None = None
    # Visible TTFT ends at the first text that is not reasoning.
    median_visible_ttft_ms: float | None = None
    p99_visible_ttft_ms: float | None = None
    # Planned latencies start when the request was due, and so include any wait in the client.
    median_planned_ttft_ms: float | None = None
    p99_planned_ttft_ms: float | None = None
    median_planned_e2el_ms: float | None = None
    p99_planned_e2el_ms: float | None = None
    # "First" is the first turn of a conversation, and "return" is any later turn.
    median_first_ttft_ms: float | None = None
    p99_first_ttft_ms: float | None = None
    median_return_ttft_ms: float | None = None
    p99_return_ttft_ms: float | None = None

    # These are 95% intervals. Throughput's is the trial's, and a percentile's is within this run.
    # An end that the samples cannot support is None.
    output_throughput_low: float | None = None
    output_throughput_high: float | None = None
    # Only requests without output have this one.
    input_throughput_low: float | None = None
    input_throughput_high: float | None = None
    interval_basis: Literal["across starts", "within one start"] | None = None
    p99_ttft_low_ms: float | None = None
    p99_ttft_high_ms: float | None = None
    p99_tpot_low_ms: float | None = None
    p99_tpot_high_ms: float | None = None

    # Hit rates are shares of all prompt tokens.
    local_cache_hit_rate: float | None = None
    external_cache_hit_rate: float | None = None

    # Energy covers all the GPUs that were used, and nothing else in the host.
    mean_watts: float | None = None
    joules_per_output_token: float | None = None
    kwh_per_million_output: float | None = None
    kwh_per_million_total: float | None = None

    usd_per_hour: float | None = None
    utilization: float | None = None
    # Both divide the full hourly price: one by output tokens, the other by input plus output.
    usd_per_million_output: float | None = None
    usd_per_million_total: float | None = None
    # These two split the hourly price between input and output tokens, as an API's prices do.
    split_usd_per_million_input: float | None = None
    split_usd_per_million_output: float | None = None
    split_method: Literal["fitted", "ratio"] | None = None
    price_source: str | None = None
    price_date: str | None = None
    # What the API would charge per million tokens, at this run's mix of input and output.
    api_usd_per_million_total: float | None = None
    break_even_million_tokens_per_month: float | None = None
    # The fleet that the stated traffic needs. Only a run that may win has one.
    copies_needed: int | None = None
    gpus_needed: int | None = None
    usd_per_month: float | None = None
    # The bill if each hour paid only for the copies that it needs.
    scaled_usd_per_month: float | None = None
    # The mean traffic over what the whole fleet sustains.
    fleet_utilization: float | None = None
    # The monthly bill over the tokens that the traffic brings.
    served_usd_per_million_output: float | None = None
    served_usd_per_million_total: float | None = None
    api_usd_per_month: float | None = None
    # The fleet is cheaper than the API at every peak above this. None if it never is.
    break_even_peak_rate: float | None = None
    # The price at which this set-up would cost what the winner does.
    tie_usd_per_gpu_hour: float | None = None
    meets_slo: bool | None = None
    # How its answers compare with those of its family's baseline. None if they were not checked.
    quality: Literal["baseline", "same", "worse", "inconclusive"] | None = None
    verdict: Literal["winner", "tie"] | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def valid(self) -> bool:
        return all(finding.severity != "invalid" for finding in self.findings)

    @property
    def mean_lengths(self) -> tuple[float, float] | None:
        if not self.mean_input_tokens or not self.mean_output_tokens:
            return None
        return self.mean_input_tokens, self.mean_output_tokens

    @property
    def input_only(self) -> bool:
        """Whether its requests generate no tokens, as with embeddings and reranking."""
        generates = self.output_throughput is not None or self.mean_ttft_ms or self.median_ttft_ms
        return bool(self.total_token_throughput) and not generates

    @property
    def ranked_tokens(self) -> Literal["output", "input"]:
        """The tokens by whose cost it is ranked."""
        return "input" if self.input_only else "output"

    @property
    def ranked_key(self) -> str:
        """The key of that cost. Without output, the total tokens are the input."""
        return "usd_per_million_total" if self.input_only else "usd_per_million_output"

    @property
    def ranked_cost(self) -> float | None:
        return self.usd_per_million_total if self.input_only else self.usd_per_million_output

    @property
    def ranked_throughput(self) -> float | None:
        return self.total_token_throughput if self.input_only else self.output_throughput

    @property
    def ranked_interval(self) -> tuple[float, float] | None:
        """The 95% interval of that throughput, if the trial has several runs."""
        low, high = (getattr(self, f"{self.ranked_tokens}_throughput_{e}") for e in ("low", "high"))
        return None if high is None else (low, high)

    @property
    def sized(self) -> bool:
        """Whether it has a fleet for the traffic, or as a hosted API a monthly bill."""
        return bool(self.copies_needed) or self.usd_per_month is not None

    @property
    def users_at_rate(self) -> int:
        """By Little's law, the mean number of requests that its rate keeps in flight, or 0."""
        return round((self.request_rate or 0) * (self.mean_e2el_ms or 0) / 1000)

    @property
    def sustained(self) -> bool:
        """False if the server could not keep up with this load. Such a run meets no SLO."""
        return not (self.stopped_early or self.has("overloaded"))

    @property
    def marks(self) -> tuple[str, ...]:
        """The qualifiers that must be shown with its cost, like ("simulated", "example price")."""
        source = () if self.source == "measured" else (self.source,)
        example = EXAMPLE_PRICE in (self.price_source or "").lower()
        return (*source, EXAMPLE_PRICE) if example else source

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)

    def with_findings(self, findings: Iterable[Finding]) -> "Row":
        unique = dict.fromkeys([*self.findings, *findings])
        ordered = sorted(unique, key=lambda finding: GRAVEST_FIRST.index(finding.severity))
        return replace(self, findings=tuple(ordered))


def source_group(row: Row) -> str:
    """Only rows of one group are compared with each other. An imported run was measured too."""
    return "measured" if row.source == "imported" else row.source


def contest(row: Row) -> tuple[str, str, str | None]:
    """Rows with the same value are ranked together. GGUF files are often named in lower case."""
    return source_group(row), (row.family or row.model or "").casefold(), row.workload


def is_paced(row: Row) -> bool:
    """Whether requests were sent on a schedule, and not as fast as the server answered them."""
    return bool(row.request_rate or row.planned_request_rate)


def hit_rate(row: Row) -> float:
    """The share of prompt tokens that are known to have come from any cache."""
    return (row.local_cache_hit_rate or 0) + (row.external_cache_hit_rate or 0)
