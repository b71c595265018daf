"""Saves the charts of --plot-timeline and --plot-dataset-stats, under vLLM's names for them."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from pertoken.errors import InputError

if TYPE_CHECKING:
    from pertoken.results.trials import RunResult

_USUAL_THRESHOLDS_MS = (25.0, 50.0)


def check(flags: Namespace) -> None:
    if flags.timeline_itl_thresholds and not flags.plot_timeline:
        raise InputError("--timeline-itl-thresholds needs --plot-timeline")


def save(flags: Namespace, runs: "list[RunResult]", result_file: Path) -> None:
    """A chart that cannot be drawn is only noted, since the measurement is still good."""
    asked = {".timeline.html": flags.plot_timeline, ".dataset_stats.png": flags.plot_dataset_stats}
    for number, run in enumerate(runs, 1):
        for suffix in filter(asked.get, asked):
            from pertoken.cli.output import note

            file = result_file.with_suffix(suffix if number == 1 else f".{number}{suffix}")
            try:
                _draw(run, file, flags.timeline_itl_thresholds or _USUAL_THRESHOLDS_MS)
            except Exception as error:
                note(f"warning: {file} was not drawn: {error}")
            else:
                note(f"Wrote {file}")


def _draw(run: "RunResult", file: Path, thresholds_ms: tuple[float, float]) -> None:
    from pertoken import report
    from pertoken.report import request_charts
    from pertoken.results import request_series

    if file.suffix == ".html":
        content = request_charts.timeline(run.figures, request_series.activity(run, thresholds_ms))
    else:
        content = request_charts.lengths(run.figures, request_series.lengths(run))
    report.save(file, content)
