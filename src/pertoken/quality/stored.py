"""Checks on disk: one file for each deployment on each host, in a results folder's `quality`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from pertoken import catalog, files, redact, store
from pertoken.errors import StoreError
from pertoken.records.quality import CheckHeader, StoredCheck
from pertoken.spec.trial import Trial

FOLDER = "quality"
Kind = TypeVar("Kind", bound=CheckHeader)


def check_file(results: Path, trial: Trial, deployment_key: str | None = None) -> Path:
    """All workloads and loads of a set-up share a check. A stored run has its own key."""
    key = deployment_key or store.deployment_key(trial.deployment)
    gpus = [(one.kind and catalog.kind(one.kind), one.count) for one in trial.gpus]
    setup = store.settings_hash([key, gpus, trial.runtime, trial.setup])
    words = map(files.file_name, (trial.host, trial.deployment.model_name, setup))
    return results / FOLDER / f"{'_'.join(words)}.json"


def read(file: Path, kind: type[Kind]) -> Kind:
    try:
        with store.as_store_error(file):
            return msgspec.json.decode(file.read_bytes(), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StoreError(f"{file}: damaged: {error}") from None


def write(file: Path, check: StoredCheck) -> None:
    with store.as_store_error(file), files.replacing(file, synced=True) as draft:
        draft.write_bytes(msgspec.json.encode(redact.scrubbed(check)) + b"\n")


def baselines(results: Path) -> Iterator[tuple[Path, CheckHeader]]:
    for file in sorted((results / FOLDER).glob("[!.]*.json")):
        with suppress(StoreError):
            if (header := read(file, CheckHeader)).is_baseline:
                yield file, header
