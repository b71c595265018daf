"""Recorded traffic: Mooncake's, Azure's and BurstGPT's times and lengths, with synthetic text."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from pertoken import files
from pertoken.errors import InputError
from pertoken.files import cached_per_file, regular_file
from pertoken.spec.limits import MOST_TOKENS
from pertoken.spec.workload import ExtraLength, Trace
from pertoken.workloads.base import SAMPLED_ROWS, WorkloadKind, mean_of
from pertoken.workloads.context import Context
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.rows import DiskRows, json_rows
from pertoken.workloads.synthetic_text import Segment

# A trace may hold tens of millions of rows. Those after these are checked as they are sent.
CHECKED_ROWS = 100_000
# A log written by several threads is a little out of order.
_DISORDER = 1.0
_COLUMNS = {
    "azure": ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    "burstgpt": ("Timestamp", "Request tokens", "Response tokens"),
}
_COUNT = re.compile(r"(\d{1,9}|\d{1,3}(?:[,'\s]\d{3}){1,2})(?:[.,]00?)?", re.ASCII)
# A value like 1,250 is refused, since its comma could be a decimal mark or a thousands separator.
_SECONDS = re.compile(r"\d{1,15}(\.\d*|,\d{1,2}|,\d{4,})?", re.ASCII)
# numpy.savetxt writes every number like 1.25e+03.
_EXPONENT = re.compile(r"\d(\.\d{1,30})?[eE][-+]?[01]?\d", re.ASCII)


class TraceRow(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e19)]
    input_length: ExtraLength
    output_length: ExtraLength
    # There is one id for each block of the prompt. Rows with equal ids share a prefix.
    hash_ids: list[int | str] = []

    def __post_init__(self) -> None:
        self.hash_ids = [str(block) for block in self.hash_ids]


class _ReadOptions(NamedTuple):
    format: str = "auto"
    model: str | None = None
    time_unit: float = 1.0
    shuffle: bool = False


class TraceKind(WorkloadKind[Trace]):
    steady_by_default = False
    too_long = "the shortest row has {:,} tokens"

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, file = self.workload, (self.workload.path, self._options)
        timed = not workload.shuffle and not builder.warmup
        for _ in builder.epochs(workload.path, repeat=workload.shuffle):
            sent: set[int | str] = set()
            rows = _on_disk(*file).rows(workload.seed) if workload.shuffle else _rows(*file)
            for index, row in enumerate(rows):
                accepted = builder.accepted
                if builder.accepts(row.input_length + row.output_length):
                    known = sum(1 for _ in itertools.takewhile(sent.__contains__, row.hash_ids))
                    yield builder.synthetic_prompt(
                        self._segments(builder, row, index),
                        row.output_length,
                        min(row.input_length, known * workload.block_tokens),
                        row.timestamp if timed else None,
                    )
                if builder.accepted > accepted:
                    sent.update(row.hash_ids)

    @property
    def endless(self) -> bool:
        return self.workload.shuffle

    @property
    def made_up(self) -> bool:
        return True

    def size(self, kv_cache_tokens: int | None = None) -> int | None:
        return None if self.workload.shuffle else _size(self.workload.path, self._options)

    def typical_lengths(self) -> tuple[int, int]:
        head = itertools.islice(_rows(self.workload.path, self._options), SAMPLED_ROWS)
        return mean_of([(row.input_length, row.output_length) for row in head])

    def recorded_seconds(self, requests: int | None) -> float | None:
        if self.workload.shuffle:
            return None
        rows = itertools.islice(_rows(self.workload.path, self._options), requests)
        return max(row.timestamp for row in rows)

    def _longest_request(self) -> Context:
        lengths = _checked_lengths(self.workload.path, self._options)
        return Context(max(lengths), max(lengths) if len(lengths) < CHECKED_ROWS else None)

    def _segments(self, builder: PromptBuilder, row: TraceRow, index: int) -> list[Segment]:
        """A segment for each hash id, and one of the row's own for the tokens that are left."""
        segments, left = [], row.input_length
        for block in row.hash_ids:
            segments.append(builder.segment(min(left, self.workload.block_tokens), "block", block))
            left -= segments[-1].tokens
        return [*segments, builder.segment(left, index)]

    def _length_to_fit(self, skip_long: bool) -> int:
        """The shortest row, since longer rows are skipped."""
        if not (lengths := _checked_lengths(self.workload.path, self._options)):
            model = f" for the model {self.workload.model}" if self.workload.model else ""
            raise InputError(f"{self.path}: found no row{model} with tokens in and out")
        return min(lengths)

    def _label_parts(self) -> list[str]:
        model = self.workload.model
        return [f"trace {self._file_name}", *([f"rows of {model}"] if model else [])]

    @property
    def _options(self) -> _ReadOptions:
        trace = self.workload
        return _ReadOptions(trace.format, trace.model, trace.time_unit, trace.shuffle)


def blocks_fit(path: str, block_tokens: int) -> bool:
    """Whether the first rows have enough hash ids for blocks of this size."""
    head = itertools.islice(_rows(path, _ReadOptions()), 20)
    return all(
        row.input_length <= (len(row.hash_ids) + 1) * block_tokens for row in head if row.hash_ids
    )


def _rows(path: str, options: _ReadOptions) -> Iterator[TraceRow]:
    """The requests that succeeded, with timestamps in seconds since the first."""
    first = latest = None
    for line, row in _read(path, options):
        if not row.input_length or not row.output_length:
            continue
        if first is None or latest is None:
            first = latest = row.timestamp
        if row.timestamp < latest - _DISORDER and not options.shuffle:
            raise InputError(f"{path}:{line}: earlier than the row above; sort by time")
        latest = max(latest, row.timestamp)
        row.timestamp = latest - first
        yield row


@cached_per_file
def _on_disk(path: str, options: _ReadOptions) -> DiskRows[TraceRow]:
    return DiskRows(_rows(path, options), TraceRow)


@cached_per_file
def _checked_lengths(path: str, options: _ReadOptions) -> list[int]:
    head = itertools.islice(_rows(path, options), CHECKED_ROWS)
    return [row.input_length + row.output_length for row in head]


@cached_per_file
def _size(path: str, options: _ReadOptions) -> int:
    return sum(1 for _ in _rows(path, options))


def _read(path: str, options: _ReadOptions) -> Iterator[tuple[int, TraceRow]]:
    format = _detect(path) if options.format == "auto" else options.format
    if format == "mooncake":
        for line, row in json_rows(path, TraceRow):
            row.timestamp *= options.time_unit
            yield line, row
        return
    columns = _COLUMNS[format]
    time, inputs, outputs = map(files.column_name, columns)
    wanted = options.model and options.model.casefold()
    for line, cells in files.table(regular_file(path), files.STREAM_LIMIT, columns):
        if not wanted or cells.get("model", wanted).casefold() == wanted:
            try:
                row = TraceRow(_time(cells[time]), _count(cells[inputs]), _count(cells[outputs]))
            except InputError as error:
                raise InputError(f"{path}:{line}: {error}") from None
            yield line, row


def _detect(path: str) -> str:
    for _, line in itertools.islice(
        files.lines(regular_file(path), files.STREAM_LIMIT), files.ROWS_ABOVE_HEADER
    ):
        if line.strip() == "[" or line.lstrip("[ \t").startswith("{"):
            return "mooncake"
        for format, columns in _COLUMNS.items():
            if all(files.column_name(name) in files.column_name(line) for name in columns):
                return format
    tables = " or ".join(", ".join(columns) for columns in _COLUMNS.values())
    raise InputError(f"{path}: not a trace; expected Mooncake's JSON Lines, or columns {tables}")


def _count(text: str) -> int:
    if _EXPONENT.fullmatch(text) and float(text).is_integer():
        text = f"{float(text):.0f}"
    match = _COUNT.fullmatch(text.replace("\u00a0", " ").replace("\u202f", " "))
    if not match or (count := int(re.sub(r"\D", "", match[1]))) > MOST_TOKENS:
        raise InputError(f'"{text[:40]}" is not a number of tokens, from 0 to {MOST_TOKENS:,}')
    return count


def _time(text: str) -> float:
    if _SECONDS.fullmatch(text) or _EXPONENT.fullmatch(text):
        return float(text.replace(",", "."))
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.replace("/", "-"))
        # Read as local time, an hour of the trace could be lost to daylight saving.
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise InputError(f'"{text[:40]}" is not a time; write seconds, or like 2023-11-16 18:15:46.68')
