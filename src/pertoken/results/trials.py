"""Pools the repeats of each trial into one row, which is then priced and judged."""

import statistics
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.results import cost, failures, grouped, latencies, names, slo
from pertoken.results.columns import COLUMNS, pooled_by
from pertoken.results.import_lengths import LENGTHS
from pertoken.results.intervals import Interval, across_starts
from pertoken.results.latencies import Latencies
from pertoken.results.row import Row
from pertoken.results.settings import FlatSettings, without
from pertoken.results.summary import RunDetails
from pertoken.spec.deployment import Deployment
from pertoken.spec.report_settings import ApiPrice, ReportSettings

# Until several starts of the servers measure the noise, figures are assumed to vary by at least
# this share on each side.
THROUGHPUT_NOISE = 0.03
LATENCY_NOISE = 0.05
# Repeats are noisy if their throughputs span more than this share of their mean.
_NOISY_SPREAD = 0.2
_POOL: dict[str, Any] = {"sum": sum, "max": max, "any": any}
_POOL |= dict.fromkeys(("mean", "requests"), statistics.fmean)
_MEASURED, _PER_RUN = pooled_by("sum", "mean", "max", "requests", "any"), pooled_by("drop")
_PER_TRIAL = pooled_by("trial")
_THROUGHPUTS = [key for key in COLUMNS if "throughput" in key or "goodput" in key]


class RunResult(Struct, frozen=True, kw_only=True):
    """One stored run, with what its own records show."""

    run: Run
    folder: Path
    # This row has no costs or verdict yet. `TrialResult.run_rows` gives the complete one.
    figures: Row
    details: RunDetails
    latencies: Latencies
    settings: FlatSettings
    report_settings: ReportSettings


class TrialResult(Struct, frozen=True):
    """The valid repeats of a trial, or one invalid run."""

    runs: tuple[RunResult, ...]
    # The pooled row. It has the id of the first repeat.
    row: Row
    bill: cost.Bill
    # The findings about the trial as a whole. `row` includes them.
    shared_findings: tuple[Finding, ...] = ()
    # An input token's price over an output token's, where other workloads allowed a fit.
    fitted_ratio: float | None = None
    # The name of its set-up. The ranking gives it, because it depends on the rivals.
    name: str = ""
    # False for a search's probe that may not stand in for its answer. The ranking decides that.
    competes: bool = True
    # What its quality check found, or why it needs one. `results.quality` sets it.
    quality_note: str = ""

    @property
    def folder(self) -> Path:
        """The folder of the first repeat, which identifies the trial."""
        return self.runs[0].folder

    @property
    def settings(self) -> FlatSettings:
        return self.runs[0].settings

    @property
    def deployment(self) -> Deployment:
        return self.runs[0].run.trial.deployment

    @property
    def own_api_price(self) -> ApiPrice | None:
        """What it charges, if it is a hosted API."""
        return self.runs[0].run.api_price

    @property
    def api_price(self) -> ApiPrice | None:
        """The price that its hardware is compared with."""
        return self.runs[0].report_settings.api_price(self.row.model, self.row.family)

    @property
    def searched(self) -> bool:
        """Whether a steady search chose its load."""
        return self.runs[0].run.trial.probe

    @property
    def usable(self) -> bool:
        """Whether it is a load that one could run at, if its latencies are acceptable."""
        return self.competes and self.row.valid and self.row.sustained

    @property
    def rough_throughput(self) -> float:
        """Output tokens a second, even of a probe that was stopped early. Searches steer by it."""
        return statistics.fmean(run.figures.output_throughput or 0 for run in self.runs)

    @property
    def hardware(self) -> str:
        """Like "8×H100 SXM", or "groq API"."""
        if self.row.hosted:
            return names.api_name(self.row)
        return self.bill.hardware_label or self.row.host or "unknown hardware"

    @property
    def load_label(self) -> str:
        return names.load_label(self.runs[0].run.trial.load, self.row)

    @property
    def label(self) -> str:
        """Like "8×H100 SXM, 2×TP4 at concurrency 64"."""
        return f"{self.name} at {self.load_label}"

    @property
    def run_rows(self) -> list[Row]:
        """The complete row of each repeat: its own figures and costs, and the trial's verdict."""
        if len(self.runs) == 1:
            return [self.row]
        shared = {key: getattr(self.row, key) for key in _PER_TRIAL}
        rows = (_priced(run.figures, run)[0] for run in self.runs)
        split = (cost.split(row, self.fitted_ratio, "fitted") for row in rows)
        return [replace(row, **shared).with_findings(self.shared_findings) for row in split]

    def with_findings(self, findings: Iterable[Finding]) -> "TrialResult":
        shared = (*self.shared_findings, *findings)
        return replace(self, row=self.row.with_findings(shared), shared_findings=shared)

    @property
    def slo_row(self) -> Row:
        """The row that an SLO judges. In it, a failed request is slower than any other."""
        row = self.row
        if not (row.failed and row.completed and row.valid):
            return row
        share = row.failed / (row.failed + row.completed)
        counted: dict[str, Any] = latencies.pooled([run.latencies for run in self.runs], share)
        return replace(row, **counted)

    def judge(self, limits: slo.Slo) -> slo.SloCheck:
        return slo.judge(self.slo_row if limits else self.row, limits, self.estimate)

    def interval(self, key: str) -> Interval | None:
        """A figure's measured interval: across its runs, or else from one run's requests."""
        if key in cost.THROUGHPUT_OF:
            usd, speed = getattr(self.row, key), self.interval(cost.THROUGHPUT_OF[key])
            # To first order, cost is as uncertain as throughput. That keeps the interval finite.
            return speed.scaled_to(usd) if speed and usd is not None else None
        if len(self.runs) == 1:
            return self.runs[0].details.intervals.get(key)
        return _across(self.runs, key, getattr(self.row, key))

    def estimate(self, key: str) -> Interval | None:
        """The interval that decides ties. Within one start, it has the assumed noise as a floor."""
        if (value := getattr(self.row, key)) is None:
            return None
        # An API's price does not depend on its speed.
        if self.row.hosted and key in cost.THROUGHPUT_OF:
            return Interval(value, value, value, "assumed")
        measured = self.interval(key) or Interval(value, value, value, "assumed")
        noise = LATENCY_NOISE if COLUMNS[key].unit == "ms" else THROUGHPUT_NOISE
        return measured if measured.based_on == "starts" else replace(measured, floor=noise)


def pool(runs: Iterable[RunResult]) -> Iterator[TrialResult]:
    def trial_key(run: RunResult) -> Hashable:
        return run.folder.parent, run.run.source, without(run.settings)

    for repeats in grouped(runs, trial_key).values():
        repeats.sort(key=_number)
        # Runs with the same number are not repeats: they differ in something unrecorded.
        distinct = len({_number(run) for run in repeats}) == len(repeats)
        if valid := [run for run in repeats if run.figures.valid and distinct]:
            yield _trial(valid).with_findings(_noisy_repeats(valid, len(repeats)))
        yield from (_trial([run]) for run in repeats if not (run.figures.valid and distinct))


def _number(run: RunResult) -> tuple[int, int]:
    return run.run.trial.start, run.run.trial.repeat


def _trial(runs: Sequence[RunResult]) -> TrialResult:
    row = runs[0].figures if len(runs) == 1 else _pooled(runs)
    row = replace(row, workload=runs[0].settings.get(LENGTHS, row.workload))
    trial, limits = TrialResult(tuple(runs), *_priced(row, runs[0])), runs[0].report_settings.slo
    if not limits:
        return trial
    return replace(trial, row=replace(trial.row, meets_slo=trial.judge(limits).met))


def _across(runs: Sequence[RunResult], key: str, pooled: float | None) -> Interval | None:
    """The interval of a figure over several runs, around its pooled value."""
    starts = grouped(runs, lambda run: run.run.trial.start).values()
    values = [[getattr(run.figures, key) for run in own] for own in starts]
    if pooled is None or any(None in own for own in values):
        return None
    return across_starts(values).scaled_to(pooled)


def _pooled(runs: Sequence[RunResult]) -> Row:
    rows = [run.figures for run in runs]
    figures: dict[str, Any] = dict.fromkeys(_PER_RUN)
    for key in _MEASURED:
        values = [getattr(row, key) for row in rows]
        figures[key] = None if None in values else _POOL[COLUMNS[key].pooling](values)
    over_requests = latencies.pooled([run.latencies for run in runs])
    figures |= {key: value for key, value in over_requests.items() if figures[key] is not None}
    if any(row.search == "answer" for row in rows):
        figures["search"] = "answer"
    speed = f"{rows[0].ranked_tokens}_throughput"
    if interval := _across(runs, speed, figures[speed]):
        several = interval.based_on == "starts"
        figures["interval_basis"] = "across starts" if several else "within one start"
        figures[f"{speed}_low"] = max(interval.low, 0)
        figures[f"{speed}_high"] = interval.high
    # Each code keeps the first repeat's message. Failed requests are counted again over all.
    by_code = {finding.code: finding for row in reversed(rows) for finding in row.findings}
    pooled = replace(rows[0], **figures)
    by_code |= {finding.code: finding for finding in failures.counted(pooled)}
    return replace(pooled, findings=()).with_findings(by_code.values())


def _priced(row: Row, run: RunResult) -> tuple[Row, cost.Bill]:
    # A stopped probe may have measured only its ramp or a burst, and so look too cheap.
    if row.search and row.stopped_early:
        unknown: dict[str, Any] = dict.fromkeys([*_THROUGHPUTS, "interval_basis"])
        row = replace(row, **unknown)
    if api := run.run.api_price:
        return cost.priced_per_token(row, api), cost.Bill(())
    bill = cost.bill_of(row, run.report_settings, cost.Hardware.of_run(run.run))
    return cost.priced(row, run.report_settings, bill), bill


def _noisy_repeats(valid: Sequence[RunResult], repeats: int) -> Iterator[Finding]:
    speeds = [run.figures.ranked_throughput or 0 for run in valid]
    if invalid := repeats - len(valid):
        yield Finding(
            "noisy-repeats",
            "warning",
            f"{invalid} of this trial's {repeats} repeats went wrong; its means leave them out.",
            "Find out why before you rely on this set-up.",
        )
    elif max(speeds) - min(speeds) > _NOISY_SPREAD * statistics.fmean(speeds):
        yield Finding(
            "noisy-repeats",
            "warning",
            f"The repeats range from {min(speeds):,.0f} to {max(speeds):,.0f} "
            f"{valid[0].figures.ranked_tokens} tokens/s.",
            "Look for other work on the host, add a warm-up, or make the runs longer.",
        )
