"""Carries out `pertoken bench`. What only shows results is imported after the measurement."""

import signal
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pertoken.cli import INTERRUPTED
from pertoken.cli.bench import plots, result_file, specs
from pertoken.cli.bench.unused import note_unused
from pertoken.measure import server
from pertoken.measure.bench import Bench, results_folder
from pertoken.spec.workload import Workload

if TYPE_CHECKING:
    from pertoken.results.analysis import Results
    from pertoken.results.vllm_figures import VllmFigures

_OF_TOKENS = ["ttft", "tpot", "itl"]


def run(flags: Namespace) -> int:
    """Returns the exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", server.ServerWarning)
        warnings.showwarning = _show_warning
        return _run(flags)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from pertoken.cli.output import note

    note(f"warning: {message}")


def _run(flags: Namespace) -> int:
    options, settings = specs.options(flags), specs.settings(flags)
    note_unused(flags, options)
    stop = threading.Event()
    plots.check(flags)
    bench = Bench(options, stop)
    result_file.check(flags)
    metrics = _latencies_to_show(flags, options.workload)
    progress = _show_progress if sys.stderr.isatty() and not flags.disable_tqdm else lambda *_: None
    with results_folder(flags.output) as folder:
        with _stopped_by_signals(stop):
            try:
                runs = bench.run(folder, settings, progress)
            finally:
                progress("", None, None)
        from pertoken.results.loader import load_results
        from pertoken.results.vllm_figures import read_figures

        results = load_results(
            runs, settings, {name: float(ms) / 1000 for name, ms in flags.goodput}
        )
        asked = metrics, flags.metric_percentiles, flags.save_detailed
        summaries = [
            read_figures(run, row, *asked)
            for run, row in zip(results.runs, results.rows, strict=True)
        ]
        try:
            _show(flags, results, summaries)
        finally:
            file = result_file.save(flags, bench, summaries)
        plots.save(flags, results.runs, file)
    return INTERRUPTED if stop.is_set() else int(not all(row.valid for row in results.rows))


def _latencies_to_show(flags: Namespace, workload: Workload) -> list[str]:
    """Scripts for vLLM name TTFT whatever the backend, so that gets a note and not an error."""
    asked: list[str] = flags.percentile_metrics
    if workload.generates:
        return asked
    # The flag's default needs no note.
    named = ([] if asked == _OF_TOKENS else asked) + [name for name, _ in flags.goodput]
    if absent := [name for name in _OF_TOKENS if name in named]:
        from pertoken.cli.output import note

        note(f"Left out {', '.join(absent)}: {workload.endpoint} requests generate no tokens.")
    return [name for name in asked if name not in _OF_TOKENS] or ["e2el"]


def _show(flags: Namespace, results: "Results", summaries: "list[VllmFigures]") -> None:
    from pertoken.catalog.counts import split_count
    from pertoken.cli.output import note, print_json, shown
    from pertoken.cli.results import note_prices_of
    from pertoken.errors import StoreError
    from pertoken.report import vllm

    if results.skipped and not summaries:
        raise StoreError(results.skipped[0])
    trial = max(results.trials, key=lambda trial: (trial.row.valid, len(trial.runs)))
    row = trial.row
    if flags.json:
        print_json(row)
        for each in (each for each in row.findings if each.code == "gpu-count-assumed"):
            note(f"warning: {each.message} {each.remedy}")
    else:
        for summary in summaries:
            print(vllm.block(summary))
            for each in summary.row.findings:
                print(shown(f"{each.severity}: {each.code}: {each.message} {each.remedy}"))
        if interval := row.ranked_interval:
            print(
                f"Over {len(trial.runs)} repeats: {row.ranked_throughput:.2f} {row.ranked_tokens} "
                f"tokens/s, with a 95% interval from {interval[0]:.2f} to {interval[1]:.2f} "
                f"{row.interval_basis} of the server."
            )
    if flags.price or flags.prices:
        note_prices_of(results, flags.price)
    gpu, count = split_count(flags.gpu or "")
    if count:
        note(f'--gpu reads "{flags.gpu}" as one GPU; write --gpu {gpu} --gpu-count {count:g}.')
    for run in results.runs if flags.output else ():
        note(f"Stored in {run.folder}")


@contextmanager
def _stopped_by_signals(stop: threading.Event) -> Iterator[None]:
    """A first Ctrl-C ends the load and keeps its result. A second ends the command."""

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _show_progress(text: str, done: int | None, total: int | None) -> None:
    """One plain line. It is written between two reads of the sockets, so it must be quick."""
    of = f" of {total:,}" if total else ""
    count = "" if done is None else f": {done:,}{of} requests"
    sys.stderr.write(f"\r\x1b[K{text}{count}")
    sys.stderr.flush()
