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
    """The run's id, which is the name of its folder."""
    source: Source
    """Where the figures come from."""
    date: str | None = None
    """When the run was made."""
    host: str | None = None
    """The host's name in the study, or the label that `bench` was given."""
    name: str | None = None
    """The deployment's label. An import has its file's label, metadata and swept settings."""
    engine: str | None = None
    """The engine that served."""
    engine_version: str | None = None
    """The engine's version."""
    engine_args: str | None = None
    """The flags that the study gave the engine, as on a command line."""
    workload: str | None = None
    """A label for the workload, like `1,024 in, 128 out`."""
    model: str | None = None
    """The model that was served."""
    family: str | None = None
    """The model's family. Checkpoints of one family are ranked together."""
    quantization: str | None = None
    """The format of the weights, if they are quantized."""
    weights_gib: float | None = None
    """The size of the model's weights."""
    random_weights: bool | None = None
    """Whether the model ran with random weights."""
    max_model_len: int | None = None
    """The most tokens that one request could have, input and output together."""
    hosted: bool = False
    """Whether it is a hosted API, which is priced per token and has no GPUs or fleet."""
    gpu: str | None = None
    """The kind of GPU. Several kinds are joined by `+`."""
    gpu_count: int | None = None
    """The GPUs that are billed, including any that were not used."""
    gpus_used: int | None = None
    """The GPUs that served."""
    tensor_parallel: int | None = None
    """The tensor parallel size of a replica."""
    pipeline_parallel: int | None = None
    """The pipeline parallel size of a replica."""
    data_parallel: int | None = None
    """The data parallel size of a replica."""
    expert_parallel: bool | None = None
    """Whether each GPU held whole experts."""
    replicas: int | None = None
    """The number of servers."""
    routing: str | None = None
    """How the balancer picked a replica, if there were several."""
    kv_cache: str | None = None
    """The cache tier under study: `none`, `gpu`, `cpu`, `folder` or `redis`."""
    max_concurrency: int | None = None
    """The limit on requests in flight."""
    request_rate: float | None = None
    """The rate that the load asked for."""
    burst: int | None = None
    """How many requests were sent at once, if neither a concurrency nor a rate was set."""
    repeat: int | None = None
    """Which repeat of its trial it is, from 0."""
    start: int | None = None
    """Which start of the servers it was measured on, from 0."""
    search: Literal["probe", "answer"] | None = None
    """Its part in a search for the highest load."""
    basis: Literal["steady", "whole-run"] | None = None
    """Whether its figures describe only a window in steady state, or the whole run."""
    stopped_early: bool = False
    """Whether the load was stopped early, so that the latencies are lower bounds. A search's probe
    then has no throughput or cost."""

    completed: int | None = None
    """The requests that succeeded."""
    failed: int | None = None
    """The requests that failed. The latencies leave them out."""
    rate_limited: int | None = None
    """The failed requests that got HTTP 429."""
    reconnects: int | None = None
    """How often a request was sent again because the server had closed an idle connection."""
    duration: float | None = None
    """The length of the steady window, or of the whole run."""
    total_input_tokens: int | None = None
    """The prompt tokens that were processed."""
    total_output_tokens: int | None = None
    """The tokens that were generated."""
    mean_input_tokens: float | None = None
    """The mean length of a completed request's prompt, as the server counted it."""
    mean_output_tokens: float | None = None
    """The mean length of a completed request's reply, as the server counted it."""
    max_concurrent_requests: int | None = None
    """The most requests that were in flight at one instant."""
    planned_request_rate: float | None = None
    """The rate at which the schedule wanted requests sent."""
    achieved_request_rate: float | None = None
    """The rate at which they were sent."""
    request_throughput: float | None = None
    """The rate at which requests completed."""
    request_goodput: float | None = None
    """The rate of the requests that kept every limit on TTFT, TPOT and E2EL."""
    input_throughput: float | None = None
    """The rate at which prompt tokens were processed."""
    output_throughput: float | None = None
    """The rate at which tokens were generated, for all users together."""
    total_token_throughput: float | None = None
    """Input and output throughput together."""
    steady_output_throughput: float | None = None
    """Output throughput without ramp-up and drain. In a whole run, it is taken from the first
    reply's end to the last request sent."""
    max_output_tokens_per_s: float | None = None
    """The most output tokens in any one second."""
    tokens_per_s_per_user: float | None = None
    """The speed that one user sees: 1 / median TPOT."""
    acceptance_length: float | None = None
    """The mean number of tokens that one step of speculative decoding yields."""

    # LATENCY_MEANINGS in spec/report_settings.py describes each of these.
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
    median_visible_ttft_ms: float | None = None
    p99_visible_ttft_ms: float | None = None
    median_planned_ttft_ms: float | None = None
    p99_planned_ttft_ms: float | None = None
    median_planned_e2el_ms: float | None = None
    p99_planned_e2el_ms: float | None = None
    median_first_ttft_ms: float | None = None
    p99_first_ttft_ms: float | None = None
    median_return_ttft_ms: float | None = None
    p99_return_ttft_ms: float | None = None

    output_throughput_low: float | None = None
    """The lower end of the 95% interval of the trial's output throughput, if it has several runs. A
    prediction has an 80% interval."""
    output_throughput_high: float | None = None
    """The upper end of the interval of output throughput."""
    input_throughput_low: float | None = None
    """The lower end of the interval of input throughput, for requests without output."""
    input_throughput_high: float | None = None
    """The upper end of the interval of input throughput."""
    interval_basis: Literal["across starts", "within one start"] | None = None
    """Whether the interval of throughput includes the variation between starts."""
    p99_ttft_low_ms: float | None = None
    """The lower end of the 95% interval of P99 TTFT, within this run."""
    p99_ttft_high_ms: float | None = None
    """The upper end for P99 TTFT. It is `null` if the run has too few requests for one."""
    p99_tpot_low_ms: float | None = None
    """The lower end of the 95% interval of P99 TPOT, within this run."""
    p99_tpot_high_ms: float | None = None
    """The upper end for P99 TPOT. It is `null` if the run has too few requests for one."""

    local_cache_hit_rate: float | None = None
    """The share of all prompt tokens that came from the engine's own prefix cache."""
    external_cache_hit_rate: float | None = None
    """The share of all prompt tokens that came from a cache outside the GPUs."""

    mean_watts: float | None = None
    """The mean power of all the GPUs that were used. The rest of the host is left out."""
    joules_per_output_token: float | None = None
    """Their energy for each output token."""
    kwh_per_million_output: float | None = None
    """Their energy for a million output tokens."""
    kwh_per_million_total: float | None = None
    """Their energy for a million input and output tokens."""

    usd_per_hour: float | None = None
    """The hourly price of all that is billed."""
    utilization: float | None = None
    """The share of the paid hours that is taken to be spent serving."""
    usd_per_million_output: float | None = None
    """The full price divided by the output tokens, per million."""
    usd_per_million_total: float | None = None
    """The full price divided by the input and output tokens, per million."""
    split_usd_per_million_input: float | None = None
    """The price of a million input tokens, if the bill is split as an API's is."""
    split_usd_per_million_output: float | None = None
    """The price of a million output tokens in that split. The two add up to the bill."""
    split_method: Literal["fitted", "ratio"] | None = None
    """Whether the split was fitted to several workloads, or follows `input_price_ratio`."""
    price_source: str | None = None
    """Where the price came from, and how it was chosen."""
    price_date: str | None = None
    """The date of the price."""
    api_usd_per_million_total: float | None = None
    """What the API would charge per million tokens, at this run's mix of input and output."""
    break_even_million_tokens_per_month: float | None = None
    """The monthly volume above which one copy of the hardware is cheaper than the API."""
    copies_needed: int | None = None
    """The copies of this set-up that the peak traffic needs, with headroom. Only a run that may win
    has a fleet."""
    gpus_needed: int | None = None
    """The billed GPUs of those copies."""
    usd_per_month: float | None = None
    """The monthly bill for running that fleet at all hours."""
    scaled_usd_per_month: float | None = None
    """The monthly bill if each hour paid only for the copies that it needs."""
    fleet_utilization: float | None = None
    """The mean traffic as a share of what the whole fleet sustains."""
    served_usd_per_million_output: float | None = None
    """The monthly bill divided by the output tokens that the traffic brings, per million."""
    served_usd_per_million_total: float | None = None
    """The same for input and output tokens together."""
    api_usd_per_month: float | None = None
    """What the API would charge in a month for the same requests."""
    break_even_peak_rate: float | None = None
    """The fleet is cheaper than the API at every peak above this. It is `null` if it never is."""
    tie_usd_per_gpu_hour: float | None = None
    """The price of a GPU-hour at which this set-up would cost what the winner does."""
    meets_slo: bool | None = None
    """Whether its trial meets the SLO. It is `null` without an SLO, or if a limited figure is
    unknown."""
    quality: Literal["baseline", "same", "worse", "inconclusive"] | None = None
    """How its answers compare with those of its family's baseline, if they were checked."""
    verdict: Literal["winner", "tie"] | None = None
    """Whether its trial is the cheapest within the SLO, or ties with that one within noise."""
    findings: tuple[Finding, ...] = ()
    """The reasons to doubt the run or to act on it. Each has a `code`, a `severity`, a `message`
    and a `remedy`."""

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

    @property
    def marks_text(self) -> str:
        """What follows its cost in a sentence, like " (simulated, 3 failed)". It may be empty."""
        marks = [*self.marks, f"{self.failed:,} failed"] if self.failed else self.marks
        return f" ({', '.join(marks)})" if marks else ""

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
