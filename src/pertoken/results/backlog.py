"""Whether a server kept up with requests that arrived on a schedule.

The number in flight cannot show that alone. Near capacity it wanders widely by chance, but a
healthy server then delivers more tokens than the rate asks for. An overloaded one delivers fewer.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.results.metrics import OutputCurve
from pertoken.results.request_table import Floats, RequestTable, Span, paused_seconds, window_of
from pertoken.units import time_text

_FEWEST_ARRIVALS = 10
# The server must have delivered this much less than was asked for, or half of it beside a queue.
_SHORTFALL = 0.04
# A queue has formed if the wait for a first token grew by this share of a reply's decoding time,
# and by this share of the time that passed.
_QUEUE_GROWTH, _QUEUE_SLOPE = 0.2, 0.03
# Without a queue, the backlog must grow by this many standard deviations of the arrivals.
_CLEAR_GROWTH = 3.0
# A whole run starts empty, so it needs more evidence: a longer run, and a clear shortfall too.
_FEWEST_LIFETIMES, _CLEAR_GROWTH_FROM_EMPTY, _CLEAR_SHORTFALL = 1.25, 4.0, 2.5
_POINTS = 200
_REMEDY = "Lower the rate or add replicas. `load: auto` finds the highest rate that holds."


class Backlog(NamedTuple):
    """The requests that were due and had not ended, in a window or the later half of a run."""

    seconds: float
    arrivals: int
    # The ends of a line fitted to the backlog.
    first: float
    last: float
    # The share by which output fell short of what the rate asks for, in the span's later half.
    shortfall: float
    # By how many seconds the wait for a first token grew, and the mean times of a request.
    wait_growth: float
    decoding: float
    lifetime: float

    @property
    def growth(self) -> float:
        """In standard deviations of a Poisson count of the arrivals."""
        return (self.last - self.first) / math.sqrt(self.arrivals)

    @property
    def has_queue(self) -> bool:
        least = max(_QUEUE_GROWTH * self.decoding, _QUEUE_SLOPE * self.seconds)
        return self.wait_growth > least

    def __str__(self) -> str:
        return (
            f"the backlog went from about {max(self.first, 0):,.0f} to {max(self.last, 0):,.0f} "
            f"requests in {time_text(self.seconds)}"
        )


def measure(run: Run, table: RequestTable, curve: OutputCurve) -> Backlog | None:
    """A request counts from its planned time, so a wait behind a concurrency limit counts too."""
    planned = ~np.isnan(table["planned"])
    if not run.trial.load.paced or not planned.any():
        return None
    due, window = np.where(planned, table["planned"], table["sent"]), window_of(run)
    span = window or Span(float(due.min() + due.max()) / 2, float(due.max()))
    inside = span.holds(table["sent"] if window else due)
    if inside.sum() < _FEWEST_ARRIVALS or not np.ptp(due[inside]):
        return None
    # A backlog that a paused load generator caused says nothing about the server.
    if paused_seconds(run, span) > _SHORTFALL * span.seconds:
        return None
    times = np.linspace(*span, _POINTS, endpoint=False)
    backlog = _count_until(due, times) - _count_until(table["ended"], times)
    if rate := run.trial.load.rate if window else None:
        # Requests that were still held back when the load stopped have no record.
        backlog += rate * (times - due.max()).clip(0)
    else:
        rate = len(due) / float(np.ptp(due)) if run.trial.load.rate else inside.sum() / span.seconds
    waits = np.nan_to_num(
        table["sent"] - due + table.latency("ttft" if table.generates else "e2el")
    )
    first, last = _trend(times, backlog, span)
    wait_first, wait_last = _trend((table["sent"] if window else due)[inside], waits[inside], span)
    return Backlog(
        seconds=span.seconds,
        arrivals=int(inside.sum()),
        first=first,
        last=last,
        shortfall=1 - _served_rate(table, curve, span, inside if window else planned) / rate,
        wait_growth=wait_last - wait_first,
        decoding=float(np.nan_to_num(table["e2el"] - table["ttft"])[inside].mean()),
        lifetime=float((table["ended"] - due).mean()),
    )


def findings(run: Run, backlog: Backlog | None) -> Iterator[Finding]:
    window = run.client and run.client.window
    if window and window.overloaded:
        evidence = f": {backlog}" if backlog and backlog.growth > 0 else ""
        message = f"Requests piled up so quickly that the load was stopped{evidence}."
    elif backlog and _is_overloaded(run, backlog):
        message = (
            f"Requests arrived faster than they finished: {backlog}, and output ended "
            f"{backlog.shortfall:.0%} short of what the load asks for."
        )
    else:
        return
    message += " Latency would keep rising in a longer run, so this one meets no SLO."
    yield Finding("overloaded", "warning", message, _REMEDY)


def _is_overloaded(run: Run, backlog: Backlog) -> bool:
    if backlog.has_queue:
        return backlog.growth > 0 and backlog.shortfall > _SHORTFALL / 2
    # Under a ramp or a trace, a rising rate makes the batch grow on a healthy server too.
    if not run.trial.load.rate or backlog.shortfall < _SHORTFALL:
        return False
    if window_of(run):
        return backlog.growth > _CLEAR_GROWTH
    return (
        2 * backlog.seconds > _FEWEST_LIFETIMES * backlog.lifetime
        and backlog.growth > _CLEAR_GROWTH_FROM_EMPTY
        and backlog.shortfall * math.sqrt(backlog.arrivals) > _CLEAR_SHORTFALL
    )


def _served_rate(
    table: RequestTable, curve: OutputCurve, span: Span, usual: NDArray[np.bool_]
) -> float:
    """Requests a second in the span's later half, from the tokens and the `usual` replies' length.

    Counting the requests that ended would be noisier.
    """
    late = Span(span.start + span.seconds / 2, span.end)
    done = usual & (table["cancelled"] == 0)
    if done.any() and (length := float(table["output_tokens"][done].mean())) > 0:
        before, after = np.interp(late, curve.times, curve.arrived)
        return float(after - before) / length / late.seconds
    return int(late.holds(table["ended"][table["cancelled"] == 0]).sum()) / late.seconds


def _count_until(events: Floats, times: Floats) -> Floats:
    return np.searchsorted(np.sort(events), times, side="right").astype(np.float64)


def _trend(times: Floats, values: Floats, span: Span) -> tuple[float, float]:
    """The least-squares line through the values, at the start and the end of the span."""
    offsets = times - times.mean()
    slope = offsets @ values / (offsets @ offsets or 1)
    first, last = values.mean() + slope * (np.array(span) - times.mean())
    return float(first), float(last)
