"""A run's requests as numpy columns. A streamed token takes four bytes, and a request about 200."""

import dataclasses
import math
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pertoken.records.request import Request
from pertoken.records.run import Run

Floats = NDArray[np.float64]
_TIMES = ("sent", "ended", "planned", "ttft", "visible_ttft", "e2el")
_COLUMNS = (
    *(*_TIMES, "turn", "merged_chunks", "cancelled"),
    *("input_tokens", "output_tokens", "cached_tokens", "shared_tokens", "counted_locally"),
    *("asked_input_tokens", "asked_output_tokens", "max_tokens", "timed_tokens", "tpot"),
)
_DTYPE = np.dtype([(name, np.float64) for name in (*_COLUMNS, "gaps", "gaps_us", "replica")])
_BLOCK = 1 << 14
_LONGEST_ERROR = 500


class Span(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def holds(self, times: Floats) -> NDArray[np.bool_]:
        return (times >= self.start) & (times < self.end)


class FailedRequest(NamedTuple):
    sent: float
    ended: float
    planned: float | None
    # Like "HTTP 503" or "truncated".
    cause: str
    error: str
    # The seconds between the last data that arrived and the failure.
    silence: float
    replica: int


@dataclasses.dataclass(frozen=True)
class RequestTable:
    # The requests that did not fail, under the names of Request's fields. NaN means unknown.
    # "gaps" is the number of gaps between a request's chunks, and "gaps_us" is their sum.
    # A cancelled request has estimated token counts.
    columns: NDArray[np.void]
    # Every gap, request by request. Single precision holds each microsecond up to 16 s.
    gaps_us: NDArray[np.float32]
    failures: list[FailedRequest]
    # The names that the "replica" numbers stand for.
    replicas: list[str | None]
    # When the measurement began. A request without a planned time was due then.
    start: float
    # Embeddings and rerank scores come at once. Such a request's "ttft" is its whole latency.
    generates: bool = True

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, column: str) -> Floats:
        values: Floats = self.columns[column]
        return values

    @property
    def per_replica(self) -> dict[str, int]:
        numbers = self.with_failures("replica").astype(np.intp)
        counts = np.bincount(numbers, minlength=len(self.replicas)).tolist()
        return {name: n for name, n in zip(self.replicas, counts, strict=True) if name and n}

    def where(self, chosen: NDArray[np.bool_]) -> "RequestTable":
        """These requests, and all the failures."""
        if chosen.all():
            return self
        gaps_us = self.gaps_us[np.repeat(chosen, self["gaps"].astype(np.intp))]
        return dataclasses.replace(self, columns=self.columns[chosen], gaps_us=gaps_us)

    def completed(self) -> "RequestTable":
        return self.where(self["cancelled"] == 0)

    def sent_in(self, span: Span) -> "RequestTable":
        failures = [each for each in self.failures if span.start <= each.sent < span.end]
        return dataclasses.replace(self.where(span.holds(self["sent"])), failures=failures)

    def with_failures(self, column: str) -> Floats:
        """A column that FailedRequest has too, for all requests including the failed ones."""
        failed = np.array([getattr(each, column) for each in self.failures], dtype=np.float64)
        return np.concatenate([self[column], failed])

    def total(self, column: str) -> int | None:
        total = float(self[column].sum())
        return None if math.isnan(total) else round(total)

    def latency(self, name: str) -> Floats:
        """A latency of each request, in seconds. It is NaN where a request has none.

        A cancelled request has its latency so far, which is a lower bound.
        """
        if name.endswith("ttft") and not self.generates:
            return np.full(len(self), np.nan)
        if name == "tpot":
            return self[name]
        if name in ("client_queue_time", "e2el_including_client_queue"):
            queued = self["sent"] - np.nan_to_num(self["planned"], nan=self.start)
            return queued if name == "client_queue_time" else queued + self.latency("e2el")
        if name.startswith("planned_"):
            return self["sent"] - self["planned"] + self.latency(name.removeprefix("planned_"))
        if name in ("first_ttft", "return_ttft"):
            chosen = self["turn"] == 0 if name == "first_ttft" else self["turn"] > 0
            return np.where(chosen, self.latency("ttft"), np.nan)
        so_far = np.where(self["cancelled"], self["ended"] - self["sent"], np.nan)
        if name == "e2el":
            return np.fmax(self[name], so_far)
        return np.where(np.isnan(self[name]), so_far, self[name])

    def arrivals(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield the arrival times of chunks and their token counts, in blocks to save memory.

        A request's tokens are spread evenly over its chunks, since servers report only the total.
        Where requests generate nothing, their input tokens count instead, once they are answered.
        """
        first = self["sent"] + np.nan_to_num(self["ttft"])
        tokens = np.nan_to_num(self["output_tokens"]) / (self["gaps"] + 1)
        if not self.generates:
            tokens = np.nan_to_num(self["input_tokens"]) * (self["cancelled"] == 0)
        yield first, tokens
        ends = np.cumsum(self["gaps"])
        earlier_us = np.cumsum(self["gaps_us"]) - self["gaps_us"]
        passed_us = 0.0
        for start in range(0, len(self.gaps_us), _BLOCK):
            running_us = passed_us + self.gaps_us[start : start + _BLOCK].cumsum(dtype=np.float64)
            passed_us = float(running_us[-1])
            owner = np.searchsorted(ends, np.arange(len(running_us)) + float(start), side="right")
            yield first[owner] + (running_us - earlier_us[owner]) / 1e6, tokens[owner]


def collect(run: Run, requests: Iterable[Request]) -> RequestTable:
    table, gaps_us = array("d"), array("f")
    failures = []
    replicas: dict[str | None, int] = {}
    for request in in_simulated_time(run, requests):
        replica = replicas.setdefault(request.replica, len(replicas))
        if request.failure:
            failures.append(_failed(request, replica))
            continue
        values = (getattr(request, column) for column in _COLUMNS)
        table.extend([math.nan if value is None else value for value in values])
        table.extend((len(request.gaps_us), sum(request.gaps_us), replica))
        gaps_us.fromlist(request.gaps_us)  # type: ignore[arg-type]
    gaps = np.frombuffer(gaps_us, np.float32)
    if not math.isfinite(gaps.sum(dtype=np.float64)):
        raise OverflowError("a gap is beyond single precision")
    columns = np.frombuffer(table, _DTYPE)
    _estimate_cancelled(columns)
    generates = run.trial.workload.generates
    return RequestTable(columns, gaps, failures, list(replicas), start_of(run), generates)


def _estimate_cancelled(columns: NDArray[np.void]) -> None:
    """A server reports its counts at the end of a reply, so a cancelled one has only chunks."""
    cancelled = columns["cancelled"] == 1
    cut, done = columns[cancelled], columns[~cancelled & ~np.isnan(columns["output_tokens"])]
    per_chunk = done["output_tokens"].sum() / (done["gaps"] + 1).sum() if len(done) else 1
    usual_input = done["input_tokens"].mean() if len(done) else 0
    answered = ~np.isnan(cut["ttft"])
    columns["output_tokens"][cancelled] = answered * (cut["gaps"] + 1) * per_chunk
    columns["input_tokens"][cancelled] = np.nan_to_num(cut["asked_input_tokens"], nan=usual_input)
    columns["e2el"][cancelled] = cut["ttft"] + cut["gaps_us"] / 1e6
    timed = np.fmin(done["timed_tokens"], done["output_tokens"]).sum()
    tokens = (cut["gaps"] + 1) * per_chunk * (timed / done["output_tokens"].sum() if timed else 1)
    later_tokens = np.where((cut["gaps"] > 0) & (tokens > 1), tokens - 1, np.nan)
    columns["tpot"][cancelled] = cut["gaps_us"] / 1e6 / later_tokens


def window_of(run: Run) -> Span | None:
    """The measured part of a steady run, in the time of its table."""
    window, factor = run.client and run.client.window, run.engine.speed_up
    return Span(window.start * factor, window.end * factor) if window else None


def paused_seconds(run: Run, span: Span) -> float:
    """For how much of this span of its table the load generator did not run."""
    pauses = np.array(run.client.pauses if run.client else ()).reshape(-1, 2) * run.engine.speed_up
    # The pauses of several workers overlap.
    starts, ends = pauses[np.argsort(pauses[:, 0])].clip(*span).T
    covered = np.append(span.start, np.maximum.accumulate(ends))[:-1]
    return float((ends - np.maximum(starts, covered)).clip(0).sum())


def measured(run: Run, table: RequestTable) -> RequestTable:
    """The requests whose latencies count: those sent in the window, or all that ended."""
    return table.sent_in(window) if (window := window_of(run)) else table.completed()


def start_of(run: Run) -> float:
    return run.client.started * run.engine.speed_up if run.client else 0.0


def in_simulated_time(run: Run, requests: Iterable[Request]) -> Iterable[Request]:
    """Convert the times of requests to a sped-up simulator. Other runs need no conversion."""
    factor = run.engine.speed_up

    def slowed(request: Request) -> Request:
        times = {name: t * factor for name in _TIMES if (t := getattr(request, name)) is not None}
        return replace(request, gaps_us=[round(gap * factor) for gap in request.gaps_us], **times)

    return requests if factor == 1 else map(slowed, requests)


def known(values: Floats) -> Floats:
    """The values that are not NaN, in rising order."""
    return np.sort(values[~np.isnan(values)])


def _failed(request: Request, replica: int) -> FailedRequest:
    last_data = request.sent + (request.ttft or 0) + sum(request.gaps_us) / 1e6
    has_status = request.failure == "http" and request.status
    cause = f"HTTP {request.status}" if has_status else str(request.failure)
    error = " ".join((request.error or "")[:_LONGEST_ERROR].split())
    silence = request.ended - last_data
    return FailedRequest(
        request.sent, request.ended, request.planned, cause, error, silence, replica
    )
