"""Whether a run shows sustained cost and latency, or mostly how its load began and ended."""

from collections.abc import Iterator

import numpy as np

from pertoken import workloads
from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.results.backlog import Backlog
from pertoken.results.metrics import OutputCurve
from pertoken.results.request_table import RequestTable, Span, window_of
from pertoken.results.row import Row
from pertoken.results.slo import describe
from pertoken.units import time_text

# A run with fewer users and shorter requests than these is a quick check, and is left alone.
_MANY_USERS, _LONG_REQUEST = 16, 5.0
# The ramp-up and drain of a whole run may lower its throughput by this share.
_MOST_LOST = 0.2
# Prompts have waited for each other if TTFT is this many times an unqueued one, and this much more.
_CROWDED_FACTOR, _CROWDED_SECONDS = 3, 0.1
_SERVED_SHARE = 0.75
# A window drifts if its backlog grows by this many standard deviations while output falls short
# by this share, or if a closed loop's throughput changes by this share between its halves.
_DRIFTING_GROWTH, _DRIFTING_SHORTFALL, _DRIFTING_THROUGHPUT = 2.5, 0.04, 0.25
_STEADY_REMEDY = (
    "Measure in steady state: leave `requests` and `duration` out of the study's load, or use "
    "`bench --steady`."
)


def findings(
    run: Run, row: Row, table: RequestTable, curve: OutputCurve, backlog: Backlog | None
) -> Iterator[Finding]:
    """`table` has the measured requests, and `row` the findings so far."""
    load, window = run.trial.load, run.client and run.client.window
    kind = workloads.kind(run.trial.workload)
    if not row.valid or row.has("overloaded"):
        return
    if window and window.missed:
        limits = {name: limit * run.engine.speed_up for name, limit in window.missed.items()}
        message = (
            f"The run was stopped early, because it had clearly missed {describe(limits)}. "
            "Its latencies are lower bounds, and it meets no SLO."
        )
        yield Finding(
            "not-steady", "warning", message, "To see its full figures, run this load alone."
        )
    elif span := window_of(run):
        # A search for a rate only steers by its closed-loop probes, so their windows are short.
        steers = run.search and run.search.goal == "rate" and not load.rate
        if not steers and (message := _too_short(row, span) or _drift(row, curve, span, backlog)):
            remedy = "Measure a longer window: give `duration` beside `steady: true`."
            yield Finding("not-steady", "warning", message, remedy)
    elif load.can_be_steady and kind.steady_by_default and len(table):
        signs = [_ramp_and_drain(row, table), None if load.rate else _crowded_prompts(row, table)]
        if message := " ".join(filter(None, signs)):
            also = "" if kind.endless else " The data set needs `oversample` for that."
            yield Finding("not-steady", "warning", message, _STEADY_REMEDY + also)


def _too_short(row: Row, window: Span) -> str:
    if window.seconds >= (lifetime := (row.mean_e2el_ms or 0) / 1000):
        return ""
    return (
        f"The window of {time_text(window.seconds)} is shorter than a request, which took "
        f"{time_text(lifetime)}."
    )


def _drift(row: Row, curve: OutputCurve, window: Span, backlog: Backlog | None) -> str:
    if row.request_rate:
        if (
            backlog
            and backlog.growth > _DRIFTING_GROWTH
            and backlog.shortfall > _DRIFTING_SHORTFALL
        ):
            return f"The window had not settled: {backlog}. The rate may be too high to hold."
        return ""
    arrived = np.interp(np.linspace(*window, 3), curve.times, curve.arrived)
    first, second = np.diff(arrived) / (window.seconds / 2)
    if abs(second - first) <= _DRIFTING_THROUGHPUT * max(first, second):
        return ""
    return (
        f"The window had not settled: its first half gave {first:,.0f} {row.ranked_tokens} "
        f"tokens/s, and its second {second:,.0f}."
    )


def _ramp_and_drain(row: Row, table: RequestTable) -> str:
    lifetime, sending = float((table["ended"] - table["sent"]).mean()), float(np.ptp(table["sent"]))
    if (row.max_concurrent_requests or 0) < _MANY_USERS and lifetime < _LONG_REQUEST:
        return ""
    if row.request_rate:
        lost, reference = 1 - sending / (row.duration or 1), "what the rate asks for"
    elif row.steady_output_throughput and row.output_throughput:
        lost = 1 - row.output_throughput / row.steady_output_throughput
        reference = "that of the time when all users were active"
    else:
        return ""
    if lost <= _MOST_LOST:
        return ""
    return (
        f"Requests were sent for {time_text(sending)} and took {time_text(lifetime)} each, so the "
        f"ramp-up and drain put throughput {lost:.0%} below {reference}."
    )


def _crowded_prompts(row: Row, table: RequestTable) -> str:
    """Users that start together wait for each other's prompts, and may stay in step after that."""
    users, order = row.max_concurrent_requests or 0, np.argsort(table["sent"])
    ttft, sent = table["ttft"][order], table["sent"][order]
    if users < _MANY_USERS or not table.generates or np.isnan(ttft).any():
        return ""
    # Users that the server has no room for would wait in steady state too.
    first, ended = np.sort(sent + ttft), np.sort(table["ended"])
    if (np.arange(1, len(first) + 1) - np.searchsorted(ended, first)).max() < _SERVED_SHARE * users:
        return ""

    def crowded(seconds: float, usual: float, factor: float) -> bool:
        return seconds > max(factor * usual, usual + _CROWDED_SECONDS)

    fastest, median, p99 = np.percentile(ttft, [0, 50, 99])
    if len(ttft) <= users:
        if crowded(p99, fastest, _CROWDED_FACTOR):
            return f"All {users:,} requests were sent at once, so its TTFT is that of a burst."
        return ""
    gaps, lifetime = np.diff(sent), float(np.median(table["ended"] - table["sent"]))
    in_waves = gaps[gaps > lifetime / 4].sum() > gaps.sum() / 3
    if in_waves and crowded(median, fastest, _CROWDED_FACTOR):
        return (
            f"Its {users:,} users sent their prompts in waves and waited for each other: median "
            f"TTFT is {time_text(median)}, and the fastest {time_text(fastest)}."
        )
    if crowded(p99, later := float(np.percentile(ttft[users:], 99)), 1.5):
        return (
            f"Its {users:,} users started at once, and that burst sets the P99 TTFT of "
            f"{time_text(p99)}. The later requests have {time_text(later)}."
        )
    return ""
