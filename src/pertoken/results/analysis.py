"""Compares the trials with each other, and collects everything that a report shows."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pertoken.results import cache_gains, cost, grouped, trial_findings
from pertoken.results.answers import Verdict
from pertoken.results.cache_gains import CacheComparison
from pertoken.results.import_lengths import with_shared_lengths
from pertoken.results.quality import with_quality
from pertoken.results.ranking import Ranking, rankings
from pertoken.results.rivals import with_distinct_workloads
from pertoken.results.row import Row, hit_rate, is_paced
from pertoken.results.settings import OF_WORKLOAD, without
from pertoken.results.trials import RunResult, TrialResult, pool
from pertoken.spec.price_lookup import HostGpu
from pertoken.spec.report_settings import ReportSettings

# The input price is fitted only if the workloads' ratios of input to output differ by this factor,
# if the fit explains each of them to this share, and from runs with fewer cache hits than this.
_LEAST_SPREAD = 2
_WORST_MISFIT = 0.2
_MOST_HITS = 0.2
# Two workloads always fit two prices exactly, so only a third can show that the fit is wrong.
_FEWEST_WORKLOADS = 3


class Results(Struct, frozen=True, kw_only=True):
    # The runs in the order in which they were read, and the complete row of each.
    runs: list[RunResult]
    rows: list[Row]
    # There is one ranking for each model and workload. Those of measured runs come first.
    rankings: list[Ranking]
    cache_comparisons: list[CacheComparison]
    # The settings of all the folders, merged. Each run is priced by those of its own folder.
    report_settings: ReportSettings
    # Why each damaged file was left out.
    skipped: list[str]
    # What `load_results` was given, so that the page can show the command that makes it again.
    folders: list[Path] = []
    overrides: ReportSettings = ReportSettings()

    @property
    def trials(self) -> list[TrialResult]:
        return [trial for ranking in self.rankings for trial in ranking.trials]

    @property
    def hardware(self) -> list[HostGpu]:
        """Each host with each kind of GPU that it is billed for."""
        charges = ((t.row.host, charge) for t in self.trials for charge in t.bill.charges)
        return [(host, charge.item) for host, charge in charges if not charge.is_store]

    @property
    def unused_prices(self) -> list[str]:
        """The keys of the prices that no run used, perhaps because they are misspelt."""
        used = {charge.key for trial in self.trials for charge in trial.bill.charges}
        return [key for key in self.report_settings.prices if key not in used]


def analyze(
    runs: list[RunResult],
    report_settings: ReportSettings,
    skipped: list[str],
    verdicts: Mapping[Path, Verdict] | None = None,
) -> Results:
    """`verdicts` are those of the quality checks, by the folder of each run."""
    hosts = {run.figures.host for run in runs}
    runs = [replace(run, report_settings=run.report_settings.for_hosts(hosts)) for run in runs]
    report_settings = report_settings.for_hosts(hosts)
    trials = with_distinct_workloads(list(pool(with_shared_lengths(runs))))
    found = [*trial_findings.findings(trials), *cache_gains.findings(trials)]
    by_trial = grouped(found, lambda pair: pair[0].folder)
    trials = [t.with_findings(f for _, f in by_trial.get(t.folder, ())) for t in trials]
    trials = list(with_quality(trials, verdicts or {}))
    ranked = rankings(list(_with_fitted_split(trials)), report_settings.slo)
    trials = [trial for ranking in ranked for trial in ranking.trials]
    rows = {run.folder: row for t in trials for run, row in zip(t.runs, t.run_rows, strict=True)}
    return Results(
        runs=runs,
        rows=[rows[run.folder] for run in runs],
        rankings=ranked,
        cache_comparisons=cache_gains.comparisons(trials),
        report_settings=report_settings,
        skipped=skipped,
    )


def _with_fitted_split(trials: Sequence[TrialResult]) -> Iterator[TrialResult]:
    """Split the bill between input and output by a fit over each deployment's workloads."""

    def deployment_and_load(trial: TrialResult) -> Hashable:
        settings = without(trial.settings, *OF_WORKLOAD, "load")
        row = trial.row
        return row.source, row.basis, settings, row.max_concurrency, row.request_rate

    for group in grouped(trials, deployment_and_load).values():
        ratio = _fitted_ratio([trial.row for trial in group])
        for trial in group:
            yield replace(trial, row=cost.split(trial.row, ratio, "fitted"), fitted_ratio=ratio)


def _fitted_ratio(rows: Sequence[Row]) -> float | None:
    """Each second is spent on input or output: 1 = a × input tokens/s + b × output tokens/s."""
    # At a set rate, throughput shows what was sent, not what the server can do. A cached token
    # costs less than a computed one.
    usable = [row for row in rows if row.valid and not is_paced(row) and hit_rate(row) < _MOST_HITS]
    usable = [row for row in usable if cost.billed_input_throughput(row) and row.output_throughput]
    if len({row.workload for row in usable}) < _FEWEST_WORKLOADS:
        return None
    speeds = np.array([(cost.billed_input_throughput(r), r.output_throughput) for r in usable])
    if (mix := speeds[:, 0] / speeds[:, 1]).max() < _LEAST_SPREAD * mix.min():
        return None
    seconds = np.linalg.lstsq(speeds, np.ones(len(speeds)))[0]
    if seconds.min() <= 0 or np.abs(speeds @ seconds - 1).max() > _WORST_MISFIT:
        return None
    return float(seconds[0] / seconds[1])
