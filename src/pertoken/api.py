"""The Python API. Settings are written as in a study file, and results are rows.

`**terms` takes a study's keys for pricing and ranking: prices, slo, traffic and the like.
"""

import inspect
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from pertoken import catalog, report
from pertoken.errors import HostError, InputError
from pertoken.importers import import_files
from pertoken.load.job import Target
from pertoken.measure.bench import Bench, BenchOptions, gpus_of, results_folder
from pertoken.planner import candidates
from pertoken.planner.predict import Prediction
from pertoken.planner.query import PlanQuery
from pertoken.planner.shape import load_shape
from pertoken.progress import ProgressListener
from pertoken.report.comparison import as_data
from pertoken.results import compare as comparing
from pertoken.results import grouped
from pertoken.results.analysis import Results
from pertoken.results.fleet import AnyRow, Sizing
from pertoken.results.loader import load_results
from pertoken.results.row import Row, contest
from pertoken.spec import axes, price_lookup
from pertoken.spec.document import document_of
from pertoken.spec.load import Load
from pertoken.spec.report_settings import ReportSettings, read_report_settings
from pertoken.spec.traffic import request_lengths
from pertoken.spec.values import Count, Rate, Replicas, Unstated
from pertoken.spec.workload import Workload
from pertoken.study.budget import Limits
from pertoken.study.reader import read_study
from pertoken.study.runner import Outcome, default_results, run_study
from pertoken.study.tuning import tune_study

PathLike = str | os.PathLike[str]


_INPUT_TOKENS, _OUTPUT_TOKENS = Unstated(1024), Unstated(128)


def run(
    study: PathLike = "study.yaml",
    out: PathLike | None = None,
    *,
    force: bool = False,
    max_usd: float | None = None,
    max_seconds: float | None = None,
) -> list[Row]:
    """Measure what a study still lacks. Losing a host or reaching a limit gives a warning.

    If a host's release command fails, the runs are stored and HostError is raised.
    """
    read, limits = read_study(_path(study)), Limits(max_usd, max_seconds)
    results = _path(out) if out else default_results(read)
    return _rows(run_study(read, results, ProgressListener(), limits, force=force))


def tune(
    study: PathLike = "study.yaml",
    out: PathLike | None = None,
    *,
    lossless: bool = False,
    force: bool = False,
    max_usd: float | None = None,
    max_seconds: float | None = None,
) -> list[Row]:
    """Search for the cheapest settings within the SLO. It returns every try's rows, like `run`."""
    read, limits = read_study(_path(study)), Limits(max_usd, max_seconds)
    results = _path(out) if out else default_results(read)
    tuned = tune_study(read, results, ProgressListener(), limits, force=force, lossless=lossless)
    return _rows(tuned.outcome)


def _rows(outcome: Outcome) -> list[Row]:
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.still_billing:
        raise HostError("\n".join([*outcome.errors, *outcome.still_billing]))
    _warn(outcome.errors)
    return load_results(outcome.folders).rows


def bench(
    base_url: str | Sequence[str],
    *,
    model: str = "",
    workload: Mapping[str, Any] | None = None,
    load: Mapping[str, Any] | None = None,
    api_key: str | None = None,
    tokenizer: str | None = None,
    gpu: str | None = None,
    gpu_count: int | None = None,
    out: PathLike | None = None,
    served_model_name: str | None = None,
    label: str | None = None,
    **terms: Any,
) -> list[Row]:
    """Benchmark a server that is already up: one row for each repeat.

    With `api_prices` and no `gpu`, the server is a hosted API, and is priced per token.
    """
    api_key = api_key or os.environ.get("OPENAI_API_KEY")
    urls = (base_url,) if isinstance(base_url, str) else tuple(base_url)
    count = _spec(gpu_count, Count | None, "gpu_count")
    options = BenchOptions(
        target=Target(urls=urls, model=served_model_name or model, api_key=api_key),
        model=model if served_model_name else None,
        label=label,
        workload=_spec(dict(workload or {}), Workload, "workload"),
        load=_spec(dict(load or {}), Load, "load"),
        tokenizer=tokenizer,
        gpus=gpus_of((gpu, count or len(urls))) if gpu or count else (),
        gpu_count_assumed=bool(gpu) and not count,
    )
    settings = _report_settings(terms)
    with results_folder(_path(out) if out else None) as results:
        folders = Bench(options, threading.Event()).run(results, settings, lambda *_: None)
        measured = load_results(folders, settings)
    _warn([*price_lookup.hints(settings.prices, measured.hardware).values()])
    if any(each.code == "gpu-count-assumed" for row in measured.rows for each in row.findings):
        _warn(["the cost assumes one GPU behind each URL; give gpu_count (--gpu-count)"])
    return measured.rows


def load_runs(*folders: PathLike, **terms: Any) -> list[Row]:
    """Price stored runs. A damaged run gives a warning."""
    return _results(folders, terms).rows


def write_report(file: PathLike, *folders: PathLike, **terms: Any) -> None:
    """Write a report of stored runs. The file's extension picks the format."""
    report.write(_results(folders, terms), _path(file))


def import_runs(
    *files: PathLike,
    out: PathLike,
    gpu: str | None = None,
    gpu_count: int | None = None,
    model: str | None = None,
) -> list[Row]:
    """Store other tools' results as runs. A file that cannot be read gives a warning."""
    paths, results = [_path(file) for file in files], _path(out)
    gpu_count = _spec(gpu_count, Count | None, "gpu_count")
    imported = import_files(paths, results, gpu=gpu, gpu_count=gpu_count, model=model)
    _warn(imported.errors)
    return load_results([results / stored.id for stored in imported.runs]).rows


def plan(
    model: PathLike,
    *,
    gpus: Sequence[str] = (),
    gpu_count: int | None = None,
    input_tokens: int = _INPUT_TOKENS,
    output_tokens: int = _OUTPUT_TOKENS,
    concurrency: int | None = None,
    quantization: str | None = None,
    rate: float | None = None,
    **terms: Any,
) -> list[Prediction]:
    """Predict fit, speed and cost, best first. Whatever is left out is searched.

    With a log as `traffic`, the lengths default to its means.
    """
    names, settings = [gpus] if isinstance(gpus, str) else gpus, _report_settings(terms)
    input_tokens, output_tokens = request_lengths(settings.traffic, input_tokens, output_tokens)
    query = PlanQuery(
        shape=load_shape(os.fspath(model), quantization),
        gpus=catalog.chosen(names),
        gpu_count=_spec(gpu_count, Replicas | None, "gpu_count"),
        input_tokens=_spec(input_tokens, Count, "input_tokens"),
        output_tokens=_spec(output_tokens, Count, "output_tokens"),
        concurrency=_spec(concurrency, Count | None, "concurrency"),
        rate=_spec(rate, Rate | None, "rate"),
        report_settings=settings,
        sizing=Sizing.of(settings),
    )
    return candidates.plan(query)


def compare(
    base: PathLike, new: PathLike, *, fail_on: Mapping[str, str] | None = None, **terms: Any
) -> dict[str, Any]:
    """What changed between two results folders, as `pertoken compare --json` prints it.

    With gates like `fail_on={"output_throughput": "5%"}`, its "outcome" says whether they passed.
    """
    gates = comparing.parse_gates([f"{key}={share}" for key, share in (fail_on or {}).items()])
    comparison = comparing.compare(_results([base], terms), _results([new], terms), gates)
    return msgspec.json.decode(msgspec.json.encode(as_data(comparison)), type=dict[str, Any])


def winners(rows: Sequence[AnyRow]) -> list[AnyRow]:
    """The winner for each model and workload that has one. Of its repeats, the first is given."""
    won = (row for row in rows if row.verdict == "winner")
    return [repeats[0] for repeats in grouped(won, contest).values()]


def winner(rows: Sequence[AnyRow]) -> AnyRow:
    """The cheapest valid row that meets the SLO. Raises InputError unless there is one."""
    if len(found := winners(rows)) > 1:
        raise InputError(
            f"these rows have {len(found)} winners, one for each model and workload; "
            "pass the rows of one, or use winners()"
        )
    if not found:
        usable = any(row.valid and row.sustained and row.meets_slo is not False for row in rows)
        why = "that may meet the SLO has a price" if usable else "is valid and meets the SLO"
        raise InputError(f"there is no winner, because no row {why}")
    return found[0]


def to_dicts(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Rows as `--json` prints them, which pandas.DataFrame takes."""
    return msgspec.json.decode(msgspec.json.encode(list(rows)), type=list[dict[str, Any]])


def _results(folders: Sequence[PathLike], terms: Mapping[str, Any]) -> Results:
    results = load_results([_path(folder) for folder in folders], _report_settings(terms))
    _warn(results.skipped)
    if not results.runs:
        raise InputError(f"found no runs in {', '.join(map(str, folders)) or 'no folder'}")
    return results


def _report_settings(terms: Mapping[str, Any]) -> ReportSettings:
    keys = document_of(terms, "terms").mapping("terms")
    axes.check_keys(keys, ReportSettings.__struct_fields__)
    return read_report_settings(keys)


def _spec(value: object, kind: Any, name: str) -> Any:
    return axes.build_one(document_of(value, name), kind, name)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _warn(messages: Sequence[str]) -> None:
    """A warning names the line of the user's code that called the API."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals is globals():
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, stacklevel=level)
