"""Reduces one run's records to a summary that needs no price or SLO, and so can be cached."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pertoken.records.request import Request
from pertoken.records.run import Reported, Run
from pertoken.records.samples import EngineSample, GpuSample, HostSample
from pertoken.results import (
    backlog,
    cache_hits,
    hardware,
    metrics,
    run_findings,
    speculation,
    stalls,
    steadiness,
)
from pertoken.results.columns import COLUMNS, pooled_by
from pertoken.results.intervals import Interval
from pertoken.results.latencies import Latencies
from pertoken.results.request_table import (
    Floats,
    RequestTable,
    Span,
    collect,
    known,
    measured,
    window_of,
)
from pertoken.results.row import Row
from pertoken.results.settings import row_of
from pertoken.results.timeline import Timeline, timeline

# A hosted API's price does not depend on these, and its user could not act on them.
_OF_OWN_SERVERS = ("not-steady", "server-stall", "replica-imbalance", "kv-exhausted")


class Samples(Struct, frozen=True):
    engine: Sequence[EngineSample] = ()
    gpu: Sequence[GpuSample] = ()
    host: Sequence[HostSample] = ()


class RunDetails(Struct, frozen=True, kw_only=True):
    """What a report shows of a run beyond its row."""

    # The interval of each latency statistic, by row key.
    intervals: dict[str, Interval] = {}
    timeline: Timeline = Timeline()
    requests_per_replica: dict[str, int] = {}
    median_ttft_ms_by_turn: tuple[float | None, ...] = ()
    prefill_tokens_per_s: float | None = None
    # The deviation of the prompts' lengths, over their mean.
    prompt_variation: float = 0.0


class RunSummary(Struct, frozen=True):
    row: Row
    details: RunDetails = RunDetails()
    latencies: Latencies = Latencies()

    def with_goodput(self, limits: Mapping[str, float]) -> Row:
        """The row, with the rate of the requests that kept every limit on TTFT, TPOT and E2EL."""
        if (share := self.latencies.share_within(limits)) is None:
            return replace(self.row, request_goodput=None) if limits else self.row
        return replace(self.row, request_goodput=share * (self.row.request_throughput or 0))


def summarize(run: Run, requests: Iterable[Request], samples: Samples) -> RunSummary:
    if run.reported:
        row = row_of(run, _imported_figures(run, run.reported))
        return RunSummary(row.with_findings(run_findings.of_import(run, row)))
    everything, speed_up = collect(run, requests), run.engine.speed_up
    of_hardware = hardware.findings(run, samples.gpu, samples.engine, samples.host)
    if not (span := metrics.span_of(everything, run.client, speed_up)):
        found = [*run_findings.unfinished(run, 0), *of_hardware]
        return RunSummary(row_of(run, {}).with_findings(found))
    table, window = measured(run, everything), window_of(run)
    curve = metrics.output_curve(everything if window else table, span, window)
    details = RunDetails(
        intervals=metrics.latency_intervals(table),
        timeline=timeline(everything, span, window, curve, samples.engine, samples.gpu, speed_up),
        requests_per_replica=_requests_per_replica(run, table),
        median_ttft_ms_by_turn=cache_hits.ttft_by_turn(table),
        prefill_tokens_per_s=cache_hits.prefill_speed(table),
        prompt_variation=_variation(known(table["input_tokens"])),
    )
    figures = metrics.figures(everything, table, window or span, curve, steady=bool(window))
    completed = table.completed()
    figures |= cache_hits.hit_rates(run, completed, samples.engine)
    figures |= _energy_figures(hardware.energy(run, samples.gpu), figures, table.generates)
    figures["acceptance_length"] = speculation.acceptance_length(run, samples.engine)
    figures["reconnects"] = run.client.reconnects if run.client else None
    for name in ("p99_ttft", "p99_tpot"):
        if interval := details.intervals.get(f"{name}_ms"):
            figures[f"{name}_low_ms"], figures[f"{name}_high_ms"] = interval.bounds
    if speed_up != 1:
        # A sped-up simulator sends many tokens in a chunk, so the times between them mean nothing.
        figures |= dict.fromkeys([*metrics.statistic_keys("itl"), "max_output_tokens_per_s"])
    row = row_of(run, figures)
    piled_up = backlog.measure(run, everything, curve)
    # The window's last requests are still in flight after it, so a pause there counts too.
    past_ramp = Span(window.start, span.end) if window else span
    found = [
        *run_findings.of_client(run, completed, past_ramp),
        *stalls.findings(run, everything, past_ramp),
        *run_findings.of_requests(run, row, everything, table, details.requests_per_replica),
        *backlog.findings(run, piled_up),
        *cache_hits.findings(run, row, completed),
        *speculation.findings(run, row),
        *of_hardware,
    ]
    row = row.with_findings(found)
    row = row.with_findings(steadiness.findings(run, row, table, curve, piled_up))
    if row.hosted:
        row = replace(row, findings=tuple(f for f in row.findings if f.code not in _OF_OWN_SERVERS))
    return RunSummary(row, details, Latencies.of(table))


def _variation(values: Floats) -> float:
    return float(values.std() / values.mean()) if values.any() else 0.0


def _requests_per_replica(run: Run, table: RequestTable) -> dict[str, int]:
    if table.per_replica:
        # A request records the replica that decoded it, and the run lists those replicas first.
        roles = run.trial.deployment.roles
        decoding = run.replicas[: roles.decode.replicas if roles else None]
        return dict.fromkeys(decoding, 0) | table.per_replica
    # Replies that name no replica leave the shares unknown, unless there is only one.
    return {run.replicas[0]: len(table) + len(table.failures)} if len(run.replicas) == 1 else {}


def _energy_figures(
    energy: hardware.Energy | None, figures: Mapping[str, Any], generates: bool
) -> dict[str, Any]:
    if not energy:
        return {}
    inputs, outputs = figures.get("total_input_tokens"), figures.get("total_output_tokens")
    per_output = energy.joules / outputs if outputs else None
    per_token = (
        energy.joules / (inputs + (outputs or 0)) if inputs and (outputs or not generates) else None
    )
    # One joule per token is a million joules, or 1 / 3.6 kWh, per million tokens.
    return {
        "mean_watts": energy.mean_watts,
        "joules_per_output_token": per_output,
        "kwh_per_million_output": per_output and per_output / 3.6,
        "kwh_per_million_total": per_token and per_token / 3.6,
    }


def _imported_figures(run: Run, reported: Reported) -> dict[str, Any]:
    figures = {
        key: round(value) if COLUMNS[key].unit == "count" else value
        for key in pooled_by("sum", "mean", "max", "requests")
        if (value := reported.figures.get(key)) is not None
    }
    if (asked := run.trial.load.requests) and figures.get("completed", asked + 1) <= asked:
        figures.setdefault("failed", asked - figures["completed"])
    return metrics.with_throughputs(figures)
