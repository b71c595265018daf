"""Reads stored runs for analysis, and caches each run's summary in the run's folder."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

import pertoken
from pertoken import files, store
from pertoken.errors import InputError, StoreError
from pertoken.records.run import Run
from pertoken.results.analysis import Results, analyze
from pertoken.results.integrity import LARGEST, SMALLEST, CheckedRecords
from pertoken.results.quality import verdicts_of
from pertoken.results.settings import flat_settings, row_of
from pertoken.results.summary import RunSummary, summarize
from pertoken.results.trials import RunResult
from pertoken.spec.report_settings import ReportSettings
from pertoken.store import RunFolder

CACHE_FILE = ".digest"
_NEVER_NEGATIVE = ("trial", "used_gpus", "engine", "kv_store", "reported", "api_price")


def load_results(
    folders: Sequence[Path | RunFolder],
    overrides: ReportSettings | None = None,
    goodput: Mapping[str, float] | None = None,
    *,
    quality: bool = True,
) -> Results:
    """Analyze the runs in and below these folders. A damaged run is named in `skipped`.

    A run is priced by `overrides`, and then by the settings stored in its own results folder.
    All runs share one SLO, so that they can be ranked together. `goodput` takes the place of the
    SLO in counting goodput: it has limits in seconds for each request, like {"ttft": 2}.
    Without `quality`, the stored quality checks are ignored.
    """
    overrides, skipped = overrides or ReportSettings(), list[str]()
    found = _run_folders(folders)
    stored = {path: _stored_settings(path, skipped) for path in dict.fromkeys(map(_parent, found))}
    merged = ReportSettings()
    for layer in (*stored.values(), overrides):
        merged = layer.over(merged)
    own = {path: replace(overrides.over(stored[path]), slo=merged.slo) for path in stored}
    runs = []
    for folder in found:
        try:
            run, summary = _read(folder)
        except StoreError as error:
            skipped.append(str(error))
            continue
        runs.append(
            RunResult(
                run=run,
                folder=folder.path,
                figures=summary.with_goodput(goodput or merged.slo),
                details=summary.details,
                latencies=summary.latencies,
                settings=flat_settings(run),
                report_settings=own[_parent(folder)],
            )
        )
    results = analyze(runs, merged, skipped, verdicts_of(runs, skipped) if quality else {})
    given = [each.path if isinstance(each, RunFolder) else each for each in folders]
    return replace(results, folders=given, overrides=overrides)


def is_valid(folder: RunFolder) -> bool:
    """Whether it holds a finished run that can be read, and that no finding makes invalid."""
    if not folder.finished:
        return False
    try:
        return _read(folder)[1].row.valid
    except StoreError:
        return False


def _run_folders(folders: Sequence[Path | RunFolder]) -> list[RunFolder]:
    runs: dict[Path, RunFolder] = {}
    for folder in folders:
        for run in [folder] if isinstance(folder, RunFolder) else store.find(folder):
            runs.setdefault(run.path.resolve(), run)
    return list(runs.values())


def _parent(folder: RunFolder) -> Path:
    """The results folder of a run. A linked run belongs to the folder that holds the link."""
    return Path(os.path.abspath(folder.path)).parent  # noqa: PTH100


def _stored_settings(results: Path, skipped: list[str]) -> ReportSettings:
    file = results / store.REPORT_SETTINGS_FILE
    try:
        settings = store.read_report_settings(results)
        _check_numbers(file, msgspec.to_builtins(settings), signed=False)
        return settings
    except StoreError as error:
        skipped.append(str(error))
    except InputError as error:
        skipped.append(f"{file}: damaged: {error}")
    return ReportSettings()


def _read(folder: RunFolder) -> tuple[Run, RunSummary]:
    # The stamp is taken first, so that records which are added during the read void the cache.
    stamp, file = _stamp(folder), folder.path / CACHE_FILE
    run = folder.read()
    with suppress(OSError, ValueError, msgspec.DecodeError), file.open("rb") as cached:
        if cached.read(len(stamp)) == stamp:
            return run, msgspec.msgpack.decode(cached.read(), type=RunSummary)
    summary = _checked_summary(folder, run)
    # A folder that is read-only or full only makes the next report slower.
    with suppress(OSError), files.replacing(file) as draft:
        draft.write_bytes(stamp + msgspec.msgpack.encode(summary))
    return run, summary


def _checked_summary(folder: RunFolder, run: Run) -> RunSummary:
    """Refuse here, where the run can be named, any number that a later stage cannot work with."""
    file, stored = folder.path / store.RUN_FILE, msgspec.to_builtins(run)
    del stored["trial"]["workload"]["extra_body"]  # A request may hold any number.
    _check_numbers(file, stored, signed=True)
    _check_numbers(file, {key: stored[key] for key in _NEVER_NEGATIVE}, signed=False)
    if not run.engine.speed_up:
        raise StoreError(f"{file}: damaged: engine.speed_up cannot be 0")
    records = CheckedRecords(folder, run)
    try:
        with np.errstate(over="raise"):
            summary = summarize(run, records.requests(), records.samples())
    except ArithmeticError:
        raise StoreError(f"{folder.path}: damaged: its records hold an impossible number") from None
    if damage := records.damage:
        return RunSummary(row_of(run, {}).with_findings([damage]))
    row, origin = msgspec.to_builtins(summary.row), file if run.reported else folder.path
    _check_numbers(origin, row, signed=True)
    totals = {key: row[key] for key in ("total_input_tokens", "total_output_tokens")}
    _check_numbers(origin, totals, signed=False)
    return replace(summary, row=summary.row.with_findings(records.skipped_samples))


def _check_numbers(file: Path, data: object, *, signed: bool) -> None:
    for name, number in _numbers(data, ""):
        if number and not SMALLEST <= (abs(number) if signed else number) <= LARGEST:
            raise StoreError(f"{file}: damaged: {name} cannot be {number!s:.30}")


def _numbers(data: object, path: str) -> Iterator[tuple[str, float]]:
    """Every number in plain data, with a path like "engine.speed_up"."""
    if isinstance(data, int | float):
        yield path.removeprefix("."), data
    elif isinstance(data, dict | list | tuple):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _numbers(value, f"{path}.{key}")


def _stamp(folder: RunFolder) -> bytes:
    """A hash that changes whenever the run's files or pertoken's own do."""
    stamp = hashlib.sha256(_source_hash(Path(pertoken.__file__).parent))
    for name in (store.RUN_FILE, *store.LINE_FILES.values()):
        with suppress(OSError):
            stat = (folder.path / name).stat()
            stamp.update(f"{name} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())
    return stamp.digest()


@cache
def _source_hash(package: Path) -> bytes:
    """Hash the whole package, so that no list of what a summary depends on can go out of date."""
    sources = (
        f for f in sorted(package.rglob("*")) if f.is_file() and "__pycache__" not in f.parts
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).digest()
