"""Reads users' files as text, lines, CSV rows or JSON values, and writes files atomically."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

from pertoken.errors import InputError

MIB = 1 << 20
GIB = 1 << 30
# The size of a file that is read row by row.
STREAM_LIMIT = 16 * GIB
LONGEST_LINE = 16 * MIB
ROWS_ABOVE_HEADER = 20
_READ_SIZE = 256 * 1024
_ROW_START = re.compile(r"[^\s,\ufeff]")
_OBJECT_START = re.compile(r'\{\s*"')
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\(B)")


T = TypeVar("T")
Reader = TypeVar("Reader", bound=Callable[..., Any])
# A line's number and its cells.
CsvRow = tuple[int, list[str]]


def plain(text: str) -> str:
    """Text without a terminal's colour codes."""
    return _ESCAPE.sub("", text)


@contextmanager
def located(source: Path | str, line: int | None = None) -> Iterator[None]:
    """Prefix the source and line to any InputError that does not name that source yet."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith(f"{source}:"):
            error.args = (f"{source}:{line}: {error}" if line else f"{source}: {error}",)
        raise


@contextmanager
def opened(path: Path, limit: int) -> Iterator[io.TextIOWrapper]:
    """Open UTF-8, -16 or -32 text of at most `limit` bytes. Every line ending reads as \\n."""
    try:
        if path.stat().st_size > limit:
            raise too_large(path, limit)
        with path.open("rb") as raw:
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; unpack it, or save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def regular_file(path: str) -> Path:
    """Refuse a pipe, since each worker and each warm-up reads the file again."""
    file = Path(path)
    if os.path.exists(path) and not file.is_file():  # noqa: PTH110  Path.exists() can raise.
        raise InputError(f"{path}: this must be a file, not a folder or a pipe")
    return file


def cached_per_file(read: Reader) -> Reader:
    """Cache `read(path, ...)` until the file changes, so that checks and repeats share one read."""
    cached = lru_cache(maxsize=8)(lambda _version, *arguments: read(*arguments))

    @wraps(read)
    def wrapper(path: str, *options: Any) -> Any:
        try:
            status = Path(path).stat()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        return cached((status.st_ino, status.st_size, status.st_mtime_ns), path, *options)

    return cast(Reader, wrapper)


def read_text(path: Path, limit: int) -> str:
    with opened(path, limit) as file:
        text = file.read(limit + 1)  # A pipe has no size to check beforehand.
    if len(text) > limit:
        raise too_large(path, limit)
    return plain(text)


def read_json_object(path: Path, limit: int) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path}: expected a JSON object")
    return found


def lines(path: Path, limit: int, *, blank: bool = False) -> Iterator[tuple[int, str]]:
    """Stream the lines with their numbers. Blank ones are left out, unless `blank` is set."""
    with opened(path, limit) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) == LONGEST_LINE:
                raise InputError(f"{path}:{number}: a line is limited to {LONGEST_LINE // MIB} MiB")
            text = plain(line).rstrip("\n").lstrip("\ufeff")
            if blank or text.strip():
                yield number, text


@contextmanager
def replacing(path: Path, *, synced: bool = False) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    A reader never sees half a file, and a full disk leaves the old content in place. With
    `synced`, neither does a power cut leave half a file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}")
    try:
        yield draft
        if synced:
            sync(draft)
        draft.replace(path)
        if synced:
            # Some network file systems cannot sync a folder.
            with suppress(OSError):
                sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's or a folder's content is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_all(file: io.FileIO, data: bytes) -> None:
    """An unbuffered write may take only a part of the data, so it is repeated with the rest."""
    while data:
        data = data[file.write(data) :]


def file_name(text: str) -> str:
    """A short form of the text that is safe in a file's name."""
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")[:48]


def column_name(heading: str) -> str:
    """One spelling for "Request tokens", "request_tokens" and "RequestTokens"."""
    return re.sub(r"[\W_]+", "", heading).lower()


def table(path: Path, limit: int, needs: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Stream the rows under the header that has the columns in `needs`, keyed by `column_name`."""

    def read_header(number: int, cells: list[str]) -> list[str] | None:
        names = [column_name(cell) for cell in cells]
        if not all(column_name(name) in names for name in needs):
            return None
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f'{path}:{number}: two columns are headed "{twice[0]}"')
        return names

    source = lines(path, limit)
    for number, line in islice(source, ROWS_ABOVE_HEADER):
        # A title may be longer than the csv module allows a cell to be.
        split = partial(csv_rows, path, [line[:10_000]], start=number)
        if found := find_header(line, split, read_header):
            break
    else:
        raise InputError(f"{path}: found no header row with the columns {', '.join(needs)}")
    separator, _, header = found
    for number, line in source:
        # Each line is one row, so that a stray quote cannot swallow the rest of a long file.
        _, cells = next(csv_rows(path, [line], separator, number))
        if any(cells) and [column_name(cell) for cell in cells] != header:
            check_width(path, (number, cells), len(header), separator)
            yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def csv_rows(path: Path, lines: Iterable[str], separator: str, start: int = 1) -> Iterator[CsvRow]:
    """Split lines into cells. `start` is the number of the first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield start + reader.line_num - 1, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}:{start + reader.line_num - 1}: {error}") from None


def find_header(
    sample: str,
    rows: Callable[[str], Iterable[CsvRow]],
    read_header: Callable[[int, list[str]], T | None],
) -> tuple[str, int, T] | None:
    """The separator, line number and result of the first row that `read_header` accepts.

    `rows` splits the file by a separator. The commonest separator in `sample` is tried first.
    """
    for separator in sorted(",;\t|", key=sample.count, reverse=True):
        for number, cells in islice(rows(separator), ROWS_ABOVE_HEADER):
            if header := read_header(number, cells):
                return separator, number, header
    return None


def check_width(path: Path, row: CsvRow, headings: int, separator: str) -> None:
    number, cells = row
    if any(cells[headings:]):
        raise InputError(
            f"{path}:{number}: {len(cells)} cells under {headings} headings; "
            f"put quotes around a value that contains {separator!r}"
        )


class JsonScanner:
    """Reads one JSON value after another, from `text` or streamed from `file`.

    It accepts NaN and Infinity, which SGLang writes.
    """

    def __init__(self, path: Path, *, text: str = "", file: TextIO | None = None) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = text, 0, 1

    def rows(self) -> Iterator[tuple[int, Any]]:
        """The items of a JSON array or of JSON Lines, each with the line on which it begins."""
        in_array = False
        while True:
            if not (start := _ROW_START.search(self._text, self._at)):
                self._advance(len(self._text))
                if not self._read_more():
                    break
            elif start[0] == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(start.end())
            else:
                self._advance(start.start())
                yield self._line, self._value(multiline=in_array)
        if in_array:
            raise InputError(f"{self._path}:{self._line}: the file ends before its closing ]")

    def objects(self) -> Iterator[dict[str, Any]]:
        """The JSON objects in `text`, whatever is around them, such as a log's other lines."""
        while start := _OBJECT_START.search(self._text, self._at):
            self._advance(start.start())
            yield self._value(multiline=True)

    def _value(self, multiline: bool) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply, or has a huge number")
                reason = reason.removesuffix(" at")
                if self._file and len(self._text) - self._at > LONGEST_LINE:
                    reason += f" (a row is limited to {LONGEST_LINE // MIB} MiB)"
                elif self._read_more():
                    continue  # The value may only have been cut off by the end of the last read.
                # In JSON Lines, the parser may notice a truncated row only on a later line.
                if multiline:
                    self._advance(getattr(error, "pos", self._at))
                raise InputError(f"{self._path}:{self._line}: not valid JSON: {reason}") from None
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._file.read(max(_READ_SIZE, len(self._text) - self._at)) if self._file else ""
        if self._file and "\x1b" in more:  # Finish the line, so that no colour code is cut in two.
            more = plain(more + self._file.readline(LONGEST_LINE))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def too_large(path: Path, limit: int) -> InputError:
    return InputError(f"{path}: larger than the limit of {limit / MIB:,g} MiB for such a file")
