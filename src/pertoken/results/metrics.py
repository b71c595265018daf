"""Throughput and latency, by `vllm bench serve`'s definitions where it has one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pertoken.records.request import ClientFacts
from pertoken.results import intervals
from pertoken.results.failures import RATE_LIMITED
from pertoken.results.intervals import Interval
from pertoken.results.request_table import Floats, RequestTable, Span, known
from pertoken.spec.report_settings import LATENCIES, SPECIAL_LATENCIES

PER_REQUEST = ("ttft", "tpot", "e2el")
PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}
# Each throughput is the sum of these counts, divided by the duration.
THROUGHPUT_COUNTS = {
    "request_throughput": ["completed"],
    "input_throughput": ["total_input_tokens"],
    "output_throughput": ["total_output_tokens"],
    "total_token_throughput": ["total_input_tokens", "total_output_tokens"],
}
_STEPS_PER_SECOND = 10
_MOST_STEPS = 1_000_000


class OutputCurve(NamedTuple):
    """Output tokens over time, or input tokens where requests generate none."""

    # `arrived` counts the tokens up to each of `times`, which are evenly spaced over the span.
    times: Floats
    arrived: Floats
    steady_per_second: float | None


def span_of(table: RequestTable, client: ClientFacts | None, speed_up: float = 1.0) -> Span | None:
    """The whole run after its warm-up. If it was killed, that is taken from the requests."""
    if not len(sent := table.with_failures("sent")):
        return None
    if client:
        span = Span(client.started * speed_up, client.ended * speed_up)
    else:
        span = Span(float(sent.min()), float(table.with_failures("ended").max()))
    return span if 1e-9 < span.seconds < 1e9 else None


def figures(
    everything: RequestTable, table: RequestTable, span: Span, curve: OutputCurve, steady: bool
) -> dict[str, Any]:
    """Every figure that follows from the requests alone, under row keys.

    `table` has the measured requests. `span` is a steady run's window, or else the whole run.
    """
    done, sent = table.completed(), table.with_failures("sent")
    found: dict[str, Any] = {
        "completed": len(done),
        "failed": len(table.failures),
        "rate_limited": sum(each.cause == RATE_LIMITED for each in table.failures),
        "duration": span.seconds,
        "max_concurrent_requests": int(in_flight(everything, np.append(sent, span.start)).max()),
        "planned_request_rate": _rate(known(table.with_failures("planned"))),
    }
    for side in ("input", "output"):
        total = found[f"total_{side}_tokens"] = done.total(f"{side}_tokens")
        found[f"mean_{side}_tokens"] = total / len(done) if total else None
    if steady:
        found |= _window_counts(everything, span, curve)
    if not table.generates:
        inputs, found["total_output_tokens"] = found["total_input_tokens"], None
        found["total_token_throughput"] = inputs and inputs / span.seconds
    if found["planned_request_rate"]:
        found["achieved_request_rate"] = _rate(known(sent))
    if outputs := found["total_output_tokens"]:
        found["steady_output_throughput"] = curve.steady_per_second
        found["max_output_tokens_per_s"] = max(
            _peak_per_second(curve, span), outputs / span.seconds
        )
    for name in LATENCIES:
        found |= latency_statistics(table, name, (90, 95, 99))
    for name in SPECIAL_LATENCIES:
        statistics = latency_statistics(table, name, (99,))
        found |= {key: statistics[key] for key in (f"median_{name}_ms", f"p99_{name}_ms")}
    return with_throughputs(found)


def _window_counts(everything: RequestTable, window: Span, curve: OutputCurve) -> dict[str, Any]:
    """Tokens count when they arrive, and a prompt's when the first token of its reply does."""
    prefilled = window.holds(everything["sent"] + everything["ttft"])
    ended = window.holds(everything["ended"]) & (everything["cancelled"] == 0)
    inputs = float(everything["input_tokens"][prefilled].sum())
    outputs = round((curve.steady_per_second or 0) * window.seconds)
    return {
        "total_input_tokens": None if math.isnan(inputs) else round(inputs),
        "total_output_tokens": None if everything.total("output_tokens") is None else outputs,
        "request_throughput": int(ended.sum()) / window.seconds,
    }


def with_throughputs(given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the throughputs that follow from these figures. One that is given is kept."""
    found = {key: value for key, value in given.items() if value is not None}
    for key, counts in THROUGHPUT_COUNTS.items():
        if found.get("duration") and all(count in found for count in counts):
            found.setdefault(key, sum(found[count] for count in counts) / found["duration"])
    for side in ("input", "output"):
        if found.get("completed") and (total := found.get(f"total_{side}_tokens")):
            found.setdefault(f"mean_{side}_tokens", total / found["completed"])
    if "total_token_throughput" in found and "output_throughput" in found:
        rest = found["total_token_throughput"] - found["output_throughput"]
        found.setdefault("input_throughput", rest)
    if found.get("median_tpot_ms"):
        found.setdefault("tokens_per_s_per_user", 1000 / found["median_tpot_ms"])
    return found


def statistic_keys(name: str, percents: Iterable[float] = (90, 95, 99)) -> list[str]:
    """The keys of a latency's mean, median, deviation and percentiles, like "p99.9_ttft_ms"."""
    statistics = ("mean", "median", "std", *(f"p{percent:g}" for percent in percents))
    return [f"{statistic}_{name}_ms" for statistic in statistics]


def latency_statistics(
    table: RequestTable, name: str, percents: Sequence[float]
) -> dict[str, float | None]:
    ordered = np.sort(table.gaps_us) if name == "itl" else known(table.latency(name))
    keys, to_ms = statistic_keys(name, percents), 1e-3 if name == "itl" else 1e3
    if not len(ordered):
        return dict.fromkeys(keys)
    mean = float(ordered.mean(dtype=np.float64))
    # The squares are summed in parts, because `numpy.std` would copy every gap as a double.
    parts = np.array_split(ordered, 1 + len(ordered) // 50_000)
    squares = sum(float(np.square(part.astype(np.float64) - mean).sum()) for part in parts)
    median, *others = (intervals.percentile(ordered, percent) for percent in (50, *percents))
    values = (mean, median, math.sqrt(squares / len(ordered)), *others)
    return {key: value * to_ms for key, value in zip(keys, values, strict=True)}


def latency_intervals(table: RequestTable) -> dict[str, Interval]:
    """Intervals by row key. ITL has none, because the gaps of one reply are not independent."""
    found = {}
    for name in (*PER_REQUEST, *SPECIAL_LATENCIES):
        if len(ordered := known(table.latency(name)) * 1000) < 2:
            continue
        if name in PER_REQUEST:
            found[f"mean_{name}_ms"] = intervals.of_mean(ordered)
        for stat in PERCENTILES if name in PER_REQUEST else ("median", "p99"):
            found[f"{stat}_{name}_ms"] = intervals.of_percentile(ordered, PERCENTILES[stat])
    return found


def in_flight(table: RequestTable, times: Floats) -> Floats:
    sent, ended = (np.sort(table.with_failures(edge)) for edge in ("sent", "ended"))
    begun, over = (np.searchsorted(edge, times, side="right") for edge in (sent, ended))
    return (begun - over).astype(np.float64)


def output_curve(table: RequestTable, span: Span, window: Span | None) -> OutputCurve:
    step = max(1 / _STEPS_PER_SECOND, span.seconds / _MOST_STEPS)
    tokens = np.zeros(math.ceil(span.seconds / step) + 1)
    window, in_window = window or _steady_window(table), 0.0
    for times, counts in table.arrivals():
        # Rounding first puts all the chunks on the edge of a step on the same side of it.
        steps = np.ceil(((times - span.start) / step).round(6)).clip(1, len(tokens) - 1)
        np.add.at(tokens, steps.astype(np.intp), counts)
        if window:
            in_window += float(counts[(times > window.start) & (times <= window.end)].sum())
    times = span.start + step * np.arange(len(tokens))
    return OutputCurve(times, tokens.cumsum(), in_window / window.seconds if window else None)


def _steady_window(table: RequestTable) -> Span | None:
    """The time between ramp-up and drain: from the first reply's end to the last request sent."""
    if not len(e2el := known(table["e2el"])):
        return None
    window = Span(float(table["ended"].min()), float(table.with_failures("sent").max()))
    return window if window.seconds > intervals.percentile(e2el, 50) / 2 else None


def _peak_per_second(curve: OutputCurve, span: Span) -> float:
    """The most tokens in any one second."""
    step = float(curve.times[1] - curve.times[0])
    steps = max(round(1 / step), 1)
    arrived = curve.arrived[(curve.times >= span.start) & (curve.times < span.end + step)]
    most = (arrived[steps:] - arrived[:-steps]).max(initial=0)
    return float(most) / round(steps * step, 6)


def _rate(times: Floats) -> float | None:
    return (len(times) - 1) / float(times[-1] - times[0]) if len(times) and np.ptp(times) else None
