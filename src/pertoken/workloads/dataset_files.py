"""Finds the one file of a Hugging Face dataset that holds a subset and a split."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

from pertoken import files, hub
from pertoken.errors import InputError

_READABLE = (".jsonl", ".json", ".csv", ".tsv")
_COLUMNAR = (".parquet", ".arrow")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_LISTED = 8
_CONVERT = (
    "pertoken reads JSON, JSON Lines and CSV, but not Parquet or Arrow; save the rows with "
    'load_dataset(NAME, split=SPLIT).to_json("rows.jsonl") of the datasets library, and give '
    "that file"
)


def on_disk(path: str, subset: str | None, split: str | None) -> str:
    """`path` is the file itself, or a folder with the dataset."""
    with files.located(path):
        if Path(path).is_dir():
            return str(Path(path, _chosen(list(hub.sizes_on_disk(Path(path))), subset, split)))
        if path.lower().endswith(_COLUMNAR):
            raise InputError(_CONVERT)
    return path


@cache
def from_hub(name: str, subset: str | None, split: str | None) -> str:
    """Download the file. `name` is like org/dataset, or like org/dataset/data/rows.jsonl."""
    from huggingface_hub import hf_hub_download, list_repo_files

    parts = name.split("/")
    dataset, file = "/".join(parts[:2]), "/".join(parts[2:])
    with _explained(dataset):
        names = [file] if file else list_repo_files(dataset, repo_type="dataset")
        chosen = _chosen(names, None, None) if file else _chosen(names, subset, split)
        return str(hf_hub_download(dataset, chosen, repo_type="dataset"))


@contextmanager
def _explained(dataset: str) -> Iterator[None]:
    try:
        with hub.explained(f"datasets/{dataset}"):
            yield
    except InputError as error:
        reason = str(error).removeprefix(f"model datasets/{dataset}: ")
        raise InputError(f"dataset {dataset}: {reason}") from None


def _chosen(names: list[str], subset: str | None, split: str | None) -> str:
    found = sorted(name for name in names if _holds_rows(PurePosixPath(name)))
    if not found:
        raise InputError("found no JSON, JSON Lines or CSV file there")
    for word in filter(None, (subset, split)):
        if having := _having(found, word):
            found = having
        elif not _is_implied(word, found):
            raise InputError(f'no file has "{word}" in its name; there are {_listed(found)}')
    found = _having(found, "train") or found
    if not (readable := [name for name in found if name.lower().endswith(_READABLE)]):
        raise InputError(_CONVERT)
    if len(readable) > 1:
        raise InputError(
            f"it has several files: {_listed(readable)}; choose one with a subset and a split, "
            "or add its name after a slash"
        )
    return readable[0]


def _holds_rows(file: PurePosixPath) -> bool:
    hidden = any(part.startswith(".") for part in file.parts)
    known = file.suffix.lower() in (*_READABLE, *_COLUMNAR)
    return known and not hidden and file.name not in _METADATA


def _having(names: list[str], word: str) -> list[str]:
    whole_word = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
    return [name for name in names if whole_word.search(name)]


def _is_implied(word: str, names: list[str]) -> bool:
    """The hub calls a dataset's only subset "default", and rows of no other split "train"."""
    has_splits = any(_having(names, split) for split in ("test", "valid", "validation", "dev"))
    return word == "default" or (word == "train" and not has_splits)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (", and more" if len(names) > _LISTED else "")
