"""Reads the rows of a workload's file, and keeps them on disk so that they can be shuffled."""

import json
import os
import random
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from pertoken import files
from pertoken.errors import InputError, StoreError

T = TypeVar("T")


def json_rows(path: str, row_type: type[T]) -> Iterator[tuple[int, T]]:
    """The objects of a JSON array or of JSON Lines, each with the line on which it begins."""
    with files.opened(files.regular_file(path), files.STREAM_LIMIT) as file:
        for line, value in files.JsonScanner(Path(path), file=file).rows():
            try:
                yield line, msgspec.convert(value, row_type, strict=False)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise InputError(f"{path}:{line}: {str(error).replace('$.', '')}") from None


class DiskRows(Generic[T]):
    """Rows in a temporary file. Only their offsets are in memory, at eight bytes each."""

    def __init__(self, rows: Iterable[T], row_type: type[T]) -> None:
        self._decode = msgspec.json.Decoder(row_type).decode
        self._starts = array("Q", [0])
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for row in rows:
                self._starts.append(self._starts[-1] + self._file.write(_encode(row)))
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise StoreError(f"{folder}: {error.strerror}; set TMPDIR to another folder") from None

    def __len__(self) -> int:
        return len(self._starts) - 1

    def rows(self, seed: int | None = None) -> Iterator[T]:
        """The rows in the file's order, or shuffled with a seed as `vllm bench serve` does."""
        order = array("I", range(len(self)))
        if seed is not None:
            random.Random(seed).shuffle(order)
        for index in order:
            start, end = self._starts[index : index + 2]
            yield self._decode(os.pread(self._file.fileno(), end - start, start))


def _encode(row: object) -> bytes:
    try:
        return msgspec.json.encode(row)
    except UnicodeError:  # Scraped chats contain lone surrogates, such as half of an emoji.
        return json.dumps(msgspec.to_builtins(row), ensure_ascii=False).encode(errors="replace")
