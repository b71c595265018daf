"""Keeps the rows of a workload's file on disk, so that they can be shuffled or sorted."""

import json
import os
import random
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

from pertoken.errors import StoreError

T = TypeVar("T")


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
        return self.at(order)

    def at(self, order: Iterable[int]) -> Iterator[T]:
        for index in order:
            start, end = self._starts[index : index + 2]
            yield self._decode(os.pread(self._file.fileno(), end - start, start))


def _encode(row: object) -> bytes:
    try:
        return msgspec.json.encode(row)
    except UnicodeError:  # Scraped chats contain lone surrogates, such as half of an emoji.
        return json.dumps(msgspec.to_builtins(row), ensure_ascii=False).encode(errors="replace")
