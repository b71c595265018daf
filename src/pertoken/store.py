"""Runs on disk: one folder per run, inside a results folder. All that is written is scrubbed."""

import codecs
import fcntl
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

import pertoken
from pertoken import files, redact
from pertoken.errors import InputError, NewerRunError, StoreError
from pertoken.records.request import Request
from pertoken.records.run import FORMAT, Run
from pertoken.records.samples import EngineSample, GpuSample, HostSample
from pertoken.spec.deployment import Deployment
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.trial import NO_EFFECT, Trial
from pertoken.spec.values import without_tokens

Line = TypeVar("Line", Request, EngineSample, GpuSample, HostSample)
Document = TypeVar("Document")

RUN_FILE = "run.json"
REPORT_SETTINGS_FILE = "terms.json"
LINE_FILES: dict[type, str] = {
    Request: "requests.jsonl",
    EngineSample: "engine.jsonl",
    GpuSample: "gpu.jsonl",
    HostSample: "host.jsonl",
}
_DOCUMENT_LIMIT = 16 << 20
_LINE_LIMIT = 256 << 20
# A change to one of these does not make a finished trial run again.
_UNHASHED_FIELDS = {key.partition(".")[2] for key in NO_EFFECT}


class _Versioned(msgspec.Struct):
    format: int
    pertoken_version: Any = None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def read(self) -> Run:
        """Raises NewerRunError for a run that only a newer pertoken can read."""
        file = self.path / RUN_FILE
        stored = _read_document(file, _Versioned)
        if stored.format > FORMAT:
            raise NewerRunError(
                f"{file}: stored in format {stored.format}, and this pertoken reads up to "
                f"{FORMAT}; upgrade pertoken"
            )
        run = _read_document(file, Run, stored.pertoken_version)
        # The first release stored some secrets.
        return run if redact.without_secrets(run.trial) == run.trial else _without_secrets(run)

    def write(self, run: Run) -> None:
        """The records reach the disk first, so that no crash leaves a finished run without them."""
        records = [file for name in LINE_FILES.values() if (file := self.path / name).exists()]
        with as_store_error(self.path):
            for file in records:
                files.sync(file)
        _write_document(self.path / RUN_FILE, _without_secrets(run), synced=bool(records))

    def relabel(self, deployment: Deployment) -> None:
        """Give a finished run the name and family that the study now has for its deployment."""
        if self.finished:
            run = self.read()
            labelled = replace(run.trial.deployment, name=deployment.name, family=deployment.family)
            if labelled != run.trial.deployment:
                self.write(replace(run, trial=replace(run.trial, deployment=labelled)))

    def lines(
        self,
        kind: type[Line],
        on_damaged: Callable[[int], None] = lambda number: None,
        is_sound: Callable[[Line], bool] = lambda record: True,
    ) -> Iterator[Line]:
        """Stream one kind of record. `on_damaged` gets the number of each line that is not one."""
        file, decode = self.path / LINE_FILES[kind], msgspec.json.Decoder(kind).decode
        if not file.exists():
            return
        with as_store_error(file), file.open("rb") as source:
            for number, line in enumerate(iter(lambda: source.readline(_LINE_LIMIT), b""), 1):
                try:
                    record = decode(line.removeprefix(codecs.BOM_UTF8))
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    record = None
                if record and is_sound(record):
                    yield record
                elif line.strip():
                    on_damaged(number)

    @contextmanager
    def appending(self, kind: type[Line]) -> Iterator[Callable[[Line], None]]:
        """Each record is one unbuffered write, so a kill loses none and processes can share it."""
        file, encode = self.path / LINE_FILES[kind], msgspec.json.Encoder().encode
        with as_store_error(file):
            sink = file.open("ab", buffering=0)

        def append(record: Line) -> None:
            quotes_server = isinstance(record, Request) and (record.error or record.text)
            data = encode(redact.scrubbed(record) if quotes_server else record) + b"\n"
            with as_store_error(file):
                files.write_all(sink, data)

        with sink:
            yield append

    def write_logs(self, texts: Mapping[str, str]) -> None:
        logs = self.path / "logs"
        with as_store_error(logs):
            logs.mkdir(exist_ok=True)
            for service, text in texts.items():
                (logs / f"{service}.log").write_text(redact.scrub(text), "utf-8")

    @property
    def attempts(self) -> int:
        """How many earlier attempts at this run were set aside."""
        return next(n for n in itertools.count() if not self.attempt(n + 1).exists())

    def attempt(self, number: int) -> Path:
        """Attempt 0 is the one that is being measured, while a finished run keeps the place."""
        return Path(f"{self.path}.attempt-{number}")

    def move_to(self, path: Path) -> "RunFolder":
        with as_store_error(self.path):
            return RunFolder(self.path.rename(path))

    @property
    def finished(self) -> bool:
        """A damaged run counts as unfinished. A newer one raises, so that it is never replaced."""
        try:
            return self.read().status == "finished"
        except NewerRunError:
            raise
        except StoreError:
            return False


def run_id(trial: Trial) -> str:
    """A readable name, and a hash of the settings that matter and differ from their defaults."""
    trial = redact.without_secrets(trial)  # A new API key does not make a new trial.
    deployment, load = trial.deployment, trial.load
    layout = deployment.layout
    if layout and deployment.has_expert_flag:
        layout = layout._replace(expert_parallel=False)
    words = [
        trial.host,
        deployment.model_name,
        layout and str(layout).replace("×", "x").lower(),
        deployment.kv_tier,
        load.concurrency and f"c{load.concurrency}",
        load.rate and f"r{load.rate:g}",
    ]
    name = "_".join(files.file_name(word) for word in words if word)
    return f"{name}_{settings_hash(trial)}"


def trial_key(trial: Trial) -> str:
    """Like its id, but the same after the study's folder was moved or was given a token."""
    deployment = replace(trial.deployment, env=without_tokens(trial.deployment.env))
    return settings_hash(redact.scrubbed(replace(trial.without_paths(), deployment=deployment)))


def deployment_key(deployment: Deployment) -> str:
    return settings_hash(replace(deployment, env=without_tokens(deployment.env)))


def settings_hash(spec: object) -> str:
    settings = changed_settings(redact.without_secrets(spec))
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:10]


def changed_settings(spec: Any) -> Any:
    """A spec as plain data, with only the settings that differ from their defaults."""
    if not isinstance(spec, msgspec.Struct):
        return msgspec.to_builtins(spec)
    tag = spec.__struct_config__.tag
    changed = {"kind": tag} if tag else {}
    for name, default in _hashed_defaults(type(spec)).items():
        if (value := getattr(spec, name)) != default:
            whole = isinstance(value, float) and value.is_integer()
            changed[name] = int(value) if whole else changed_settings(value)
    if isinstance(spec, Deployment) and spec.has_expert_flag:
        changed.pop("expert_parallel", None)
    return changed


@cache
def _hashed_defaults(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {
        one.name: one.default if one.default_factory is msgspec.NODEFAULT else one.default_factory()
        for one in msgspec.structs.fields(kind)
        if one.name not in _UNHASHED_FIELDS
    }


@contextmanager
def locked(results: Path) -> Iterator[None]:
    """Keep a second study out of this folder. The lock is released when the process ends."""
    try:
        results.mkdir(parents=True, exist_ok=True)
        lock = (results / ".lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write results to {results}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another study is writing to {results}; choose a folder with -o"
            ) from None
        yield


def begin(results: Path, run: Run) -> RunFolder:
    """Make the folder of a new run. An earlier attempt is kept beside it."""
    folder = RunFolder(results / run.id)
    set_aside(folder)
    folder.write(run)
    return folder


def begin_attempt(results: Path, run: Run) -> RunFolder:
    """Like `begin`, but a finished run keeps its place, and the new one is measured beside it."""
    place = RunFolder(results / run.id)
    attempt = RunFolder(place.attempt(0))
    if attempt.path.exists():  # A study was killed while it measured this.
        keep_beside(attempt, place)
    if not place.finished:
        return begin(results, run)
    attempt.write(run)
    return attempt


def set_aside(folder: RunFolder) -> None:
    if folder.path.exists():
        keep_beside(folder, folder)


def keep_beside(attempt: RunFolder, place: RunFolder) -> RunFolder:
    """Keep a folder as the next attempt at the run in `place`."""
    return attempt.move_to(place.attempt(place.attempts + 1))


def find(results: Path) -> list[RunFolder]:
    """The runs in and below a folder, without the attempts that were replaced."""
    if not results.is_dir():
        raise InputError(f"{results}: no such folder")
    found = []
    for parent, folders, names in os.walk(results):
        folders[:] = sorted(name for name in folders if not re.search(r"\.attempt-\d+$", name))
        if RUN_FILE in names or LINE_FILES[Request] in names:
            found.append(RunFolder(Path(parent)))
            folders.clear()
    return found


def read_report_settings(results: Path) -> ReportSettings:
    """The prices and the SLO of the study that wrote this folder."""
    file = results / REPORT_SETTINGS_FILE
    return _read_document(file, ReportSettings) if file.exists() else ReportSettings()


def write_report_settings(results: Path, settings: ReportSettings) -> None:
    _write_document(results / REPORT_SETTINGS_FILE, redact.scrubbed(settings))


def _without_secrets(run: Run) -> Run:
    if (trial := redact.without_secrets(run.trial)) != run.trial:
        redact.remember(run.trial)
    return redact.scrubbed(replace(run, trial=trial))


def _read_document(file: Path, kind: type[Document], written_by: object = None) -> Document:
    with as_store_error(file), file.open("rb") as source:
        data = source.read(_DOCUMENT_LIMIT)
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, InputError, UnicodeError, RecursionError) as error:
        # An unknown key cannot be ignored, or a run would be pooled with those of another trial.
        is_newer = _version_key(written_by) > _version_key(pertoken.__version__)
        if is_newer or "unknown field" in str(error):
            raise NewerRunError(
                f"{file}: written by a newer pertoken ({error}); upgrade pertoken, or move it "
                "away if it was edited"
            ) from None
        raise StoreError(f"{file}: damaged: {error}") from None


def _write_document(file: Path, document: msgspec.Struct, *, synced: bool = False) -> None:
    with as_store_error(file), files.replacing(file, synced=synced) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def _version_key(version: object) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", str(version))]


@contextmanager
def as_store_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror or error}") from None
