"""A run's single requests, reduced to as many marks as a chart can show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertoken.errors import InputError
from pertoken.records.request import Request
from pertoken.results.request_table import Floats, RequestTable, collect, known, measured
from pertoken.results.trials import RunResult
from pertoken.store import RunFolder

# What a request does at a moment: it waits for its first token, is in a gap between chunks that
# is short, medium or long, or is on its way to failing.
WAITING, FAILING = 0, 4
STATES = 5
_MOMENTS, _MOST_ROWS, _MOST_STRETCHES = 300, 60, 100
_BINS, _MOST_BARS = 40, 100


class Stretch(NamedTuple):
    """A time in which a request stayed in one state. Requests count from 1, as they were sent."""

    request: int
    start: float
    end: float
    state: int


class Activity(NamedTuple):
    requests: int
    thresholds_ms: tuple[float, float]
    # For each state, the mean number of requests in it between each of these times and the next.
    seconds: list[float]
    in_state: list[list[float]]
    # Of all requests if they are few, or else of consecutive ones from the middle of the run.
    stretches: list[Stretch]


class Bar(NamedTuple):
    start: float
    end: float
    height: float


class Lengths(NamedTuple):
    requests: int
    # For "input", and if there is output, for "output" and "total".
    histograms: dict[str, list[Bar]]
    # For "input" and "output", the mean length of each few requests in the order of sending.
    in_order: dict[str, list[Bar]]


def activity(run: RunResult, thresholds_ms: tuple[float, float]) -> Activity:
    table = _table(run)
    if not len(sent := table.with_failures("sent")):
        raise InputError("no request was recorded")
    seconds = np.linspace(0, table.with_failures("ended").max() - sent.min(), _MOMENTS + 1)
    numbers, skipped = sent.argsort().argsort() + 1, max(len(sent) - _MOST_ROWS, 0) // 2
    spent, stretches = np.zeros((STATES, len(seconds))), list[Stretch]()
    for number, (edges, states) in zip(
        numbers.tolist(), _states(table, thresholds_ms), strict=True
    ):
        edges = edges - sent.min()
        for state in np.unique(states):
            so_far = np.append(0, (np.diff(edges) * (states == state)).cumsum())
            spent[state] += np.interp(seconds, edges, so_far)
        if skipped < number <= skipped + _MOST_ROWS:
            stretches += _stretches(number, edges, states)
    in_state = (np.diff(spent) / seconds[1]).round(3).tolist()
    return Activity(len(sent), thresholds_ms, seconds.tolist(), in_state, sorted(stretches))


def lengths(run: RunResult) -> Lengths:
    """Of the measured requests, as the server counted them."""
    table = measured(run.run, _table(run)).completed()
    order, sides = table["sent"].argsort(), ("input", "output")[: 1 + table.generates]
    counts = {side: table[f"{side}_tokens"][order] for side in sides}
    if not all(len(known(each)) for each in counts.values()):
        raise InputError("no request has token counts")
    totals = {"total": counts["input"] + counts["output"]} if table.generates else {}
    return Lengths(
        requests=len(table),
        histograms={side: _histogram(known(each)) for side, each in (counts | totals).items()},
        in_order={side: _means(np.nan_to_num(each)) for side, each in counts.items()},
    )


def _table(run: RunResult) -> RequestTable:
    return collect(run.run, RunFolder(run.folder).lines(Request))


def _states(
    table: RequestTable, thresholds_ms: tuple[float, float]
) -> Iterator[tuple[Floats, NDArray[np.intp]]]:
    """For each request and then each failure, some rising times and the state between each two."""
    first = np.where(np.isnan(table["ttft"]), table["ended"], table["sent"] + table["ttft"])
    own_gaps = np.split(table.gaps_us, table["gaps"].cumsum().astype(np.intp))
    for sent, answered, gaps_us in zip(table["sent"], first, own_gaps, strict=False):
        chunks = answered + gaps_us.cumsum(dtype=np.float64) / 1e6
        speeds = 1 + np.searchsorted(thresholds_ms, gaps_us / 1000, side="right")
        yield np.append([sent, answered], chunks), np.append(WAITING, speeds)
    for failure in table.failures:
        yield np.array([failure.sent, failure.ended]), np.array([FAILING])


def _stretches(number: int, edges: Floats, states: NDArray[np.intp]) -> Iterator[Stretch]:
    """A reply that changes state too often is sampled at even times."""
    if np.count_nonzero(np.diff(states)) > _MOST_STRETCHES:
        times = np.linspace(edges[1], edges[-1], _MOST_STRETCHES + 1)
        sampled = states[np.searchsorted(edges, (times[:-1] + times[1:]) / 2) - 1]
        edges, states = np.append(edges[0], times), np.append(WAITING, sampled)
    starts = np.flatnonzero(np.diff(states, prepend=-1))
    for start, end in zip(starts, [*starts[1:], len(states)], strict=True):
        yield Stretch(number, float(edges[start]), float(edges[end]), int(states[start]))


def _histogram(ordered: Floats) -> list[Bar]:
    """Each bin holds the same number of whole lengths."""
    width = np.ceil((np.ptp(ordered) + 1) / _BINS)
    counts = np.bincount(((ordered - ordered[0]) // width).astype(np.intp)).tolist()
    edges = (ordered[0] - 0.5 + width * np.arange(len(counts) + 1)).tolist()
    return list(map(Bar, edges, edges[1:], counts))


def _means(values: Floats) -> list[Bar]:
    parts = np.array_split(values, min(len(values), _MOST_BARS))
    edges = np.cumsum([0.5, *map(len, parts)]).tolist()
    return list(map(Bar, edges, edges[1:], (float(part.mean()) for part in parts)))
