"""Streams the rows of a CSV, JSON Lines or JSON file as objects."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pertoken import files
from pertoken.errors import InputError

# The line on which a row begins, and its cells by heading.
Row = tuple[int, dict[str, Any]]
# No line of a CSV file begins like a JSON object, since quotes inside its cells are doubled.
_JSON = re.compile(r'\A[\s\ufeff]*(\[\s*([{\]["\d]|\Z)|\{)|^\[?\{"[^"]', re.MULTILINE)
_SAMPLE = 10_000


def rows(path: Path, known: Callable[[list[str]], int]) -> Iterator[Row]:
    """`known` counts the headings that the caller knows. It tells a header from a title."""
    # A JSON array may be one line of any length.
    with files.opened(path, files.STREAM_LIMIT) as file:
        is_json = _JSON.search(files.plain(file.read(_SAMPLE)))
    return json_rows(path) if is_json else _csv_rows(path, known)


def json_rows(path: Path) -> Iterator[Row]:
    with files.opened(path, files.STREAM_LIMIT) as file:
        for line, value in files.JsonScanner(path, file=file).rows():
            if not isinstance(value, dict | None):
                raise InputError(f"{path}:{line}: a row must be a JSON object")
            yield line, value or {}


def _csv_rows(path: Path, known: Callable[[list[str]], int]) -> Iterator[Row]:
    source = files.lines(path, files.STREAM_LIMIT, blank=True)
    head = list(islice(source, 2 * files.ROWS_ABOVE_HEADER))
    splits = [
        (next(files.csv_rows(path, [text[:_SAMPLE]], separator, line)), separator)
        for line, text in head
        for separator in ",;\t|"
    ]
    if not splits:
        return
    ranked = [(known(cells), known(cells) or len(cells), -line) for (line, cells), _ in splits]
    (start, header), separator = splits[ranked.index(max(ranked))]
    names = [files.column_name(heading) for heading in header]
    # Tables that were joined repeat headings like "id", which does no harm.
    if twice := [h for h in header if names.count(files.column_name(h)) > 1 and known([h])]:
        raise InputError(f'{path}:{start}: two columns are headed "{twice[0]}"')
    lines = chain(head[start:], source)
    for line, text in lines:
        cells = _cells(path, line, text, separator, lines)
        # Files that were joined repeat the header.
        if text.strip() and cells != header:
            files.check_width(path, (line, cells), len(header), separator)
            yield line, dict(zip(header, cells + [""] * len(header), strict=False))


def _cells(
    path: Path, line: int, text: str, separator: str, following: Iterator[tuple[int, str]]
) -> list[str]:
    if '"' not in text:
        return [cell.strip() for cell in text.split(separator)]
    # A prompt may span lines. Such a row is read strictly, so that a stray quote swallows no rows.
    spans = text.count('"') % 2 == 1
    source = (f"{one}\n" for _, one in chain([(line, text)], following if spans else ()))
    limit = csv.field_size_limit(files.LONGEST_LINE)
    try:
        cells = next(csv.reader(source, delimiter=separator, skipinitialspace=True, strict=spans))
    except csv.Error as error:
        raise InputError(f"{path}:{line}: a quote in this row is not closed: {error}") from None
    finally:
        csv.field_size_limit(limit)
    return [cell.strip() for cell in cells]
