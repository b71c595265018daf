"""Streams the requests of a log, and counts the rows that it skips."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from pertoken import files
from pertoken.errors import InputError
from pertoken.request_log import bodies
from pertoken.request_log.bodies import Body
from pertoken.request_log.cells import Clock, count, is_blank
from pertoken.request_log.columns import Columns, decoded
from pertoken.request_log.formats import rows
from pertoken.request_log.layout import LogLayout

# The first rows show which columns a log has, even if some of them are of failed requests.
_HEAD_ROWS = 200
_MOST_NAMES = 200
_FAILED = re.compile(
    r"[3-5](\d\d\b|\.\d+e\+02)|-\d|.*(fail|error|timed?.?out|cancel|abort|reject|denied|limit)"
)
# PostgreSQL writes false as "f".
_NO = ("0", "0.0", "false", "f", "no", "n")
# A gateway that is told not to log prompts leaves one of these.
_NO_TEXT: tuple[object, ...] = ("", None, {}, [], "{}", "[]", "redacted-by-litellm")
_OTHER_ENDPOINT = re.compile(
    r"([A-Z]+ )?\S*(embeddings|moderations|rerank|/(audio|images)/"
    r"|/(models|healthz?|metrics)/?($|[\s?]))"
)


class Options(NamedTuple):
    columns: tuple[tuple[str, str], ...] = ()
    # Keep only this model's rows.
    model: str | None = None
    # Whether to read the times, and the seconds per unit of those that are numbers.
    timed: bool = True
    time_unit: float | None = None
    # The tokens per hash id. The default is what fits the first rows.
    block_tokens: int | None = None
    most_tokens: int = 1 << 30
    # If the requests are only counted, one that could not be sent is counted by its tokens.
    sent: bool = True


class Entry(Struct, omit_defaults=True):
    """One request. What its row does not hold is None."""

    line: int
    time: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # There is one id for each block of the prompt. Rows with equal ids share a prefix.
    hash_ids: list[str] = []
    body: Body | None = None


class Log:
    """One pass over a file. Its counts are complete when its entries have run out."""

    def __init__(self, path: str, options: Options) -> None:
        self.path, self.options = path, options
        # By the reason, like "failed".
        self.skipped: Counter[str] = Counter()
        self.models: Counter[str] = Counter()
        self._used: set[str] = set()
        with files.located(path):
            self._columns = columns = Columns(dict(options.columns))
            source = rows(files.regular_file(path), lambda names: len(columns.match(tuple(names))))
            flat = ((line, columns.flattened(row)) for line, row in source)
            head = list(itertools.islice(flat, _HEAD_ROWS))
            self._rows = itertools.chain(head, flat)
            self.names = dict.fromkeys(name for _, row in head for name in row)
            # For each field that the first rows have, its columns, the best first.
            self.fields = columns.match(tuple(self.names))
            if head:
                columns.check_found(self.names, rare_too=False)
            self.layout = layout = LogLayout(
                [row for _, row in head], self.fields, options.block_tokens
            )
            if head and options.model and not (layout.is_published or "model" in self.fields):
                raise InputError(f"found no column of models, to keep the rows of {options.model}")
            self.clock = Clock(layout.time_options | dict(options.columns), options.time_unit)
        self._time = layout.time if options.timed else ""

    def __iter__(self) -> Iterator[Entry]:
        line = 0
        try:
            for line, row in self._rows:
                if isinstance(found := self._entry(line, row), Entry):
                    yield found
                else:
                    self.skipped[found] += 1
        except InputError:
            with files.located(self.path, line):
                raise
        if self.names:
            with files.located(self.path):
                self._columns.check_found(self.names, rare_too=True)

    @property
    def ignored(self) -> list[str]:
        """The top-level columns from which nothing was taken."""
        used = {self._top(name) for name in self._used}
        return [name for name in self.names if name and name == self._top(name) not in used]

    def _top(self, name: str) -> str:
        return parent if (parent := name.partition(".")[0]) in self.names else name

    def _entry(self, line: int, row: dict[str, Any]) -> Entry | str:
        """The row's request, or the reason for skipping it."""
        where, cells = self._cells(row)
        if reason := self._reason_to_skip(cells):
            return reason
        entry = Entry(line, body=self._body(row, where))
        _read_counts(entry, cells, where)
        if max(entry.input_tokens or 0, entry.output_tokens or 0) > self.options.most_tokens:
            raise InputError(f"a request is limited to {self.options.most_tokens:,} tokens")
        if entry.output_tokens == 0 or (entry.input_tokens == 0 and not entry.body):
            return "failed"
        if self._is_incomplete(entry, row) or (self._time and "time" not in where):
            return "blank"
        if self._time:
            entry.time = self._seconds(row, where["time"])
        model = str(cells.get("model", ""))[:80]
        if model and (model in self.models or len(self.models) < _MOST_NAMES):
            self.models[model] += 1
        return entry

    def _cells(self, row: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """For each field, the best column that is not blank in this row, and its cell."""
        if not row.keys() <= self.names.keys() and len(self.names) < _MOST_NAMES:
            self.names |= dict.fromkeys(row)
        where, cells = {}, {}
        for field, names in self._columns.match(tuple(row)).items():
            for name in names:
                # All times come from one column, since two may differ in unit and meaning.
                if field == "time" and name != self._time:
                    continue
                self._used.add(name)
                if not (self._has_no_text if field == "prompt" else is_blank)(row[name]):
                    where[field], cells[field] = name, row[name]
                    break
        return where, cells

    def _has_no_text(self, cell: Any) -> bool:
        return cell in (_NO_TEXT if self.layout.is_log else ("", None))

    def _seconds(self, row: dict[str, Any], column: str) -> float:
        time = row[column]
        if (date := self.layout.date) and re.match(r"\d\d?:", str(time)):
            self._used.add(date)
            time = f"{row.get(date)} {time}"
        return self.clock.seconds(time, column, self.layout.unit)

    def _reason_to_skip(self, cells: dict[str, Any]) -> str | None:
        wanted = self.options.model
        if wanted and str(cells.get("model", wanted)).casefold() != wanted.casefold():
            return "of other models"
        if not self.layout.is_log:
            return None
        if isinstance(url := cells.get("url"), str) and _OTHER_ENDPOINT.match(url[:200]):
            return "of other endpoints"
        if str(cells.get("time")).lower() in ("total", "totals", "sum"):
            return "with totals"
        if "requests" in cells and str(cells["requests"]) != "1":
            raise InputError("this row sums several requests; export a log with a row for each")
        return "failed" if _has_failed(cells) else None

    def _is_incomplete(self, entry: Entry, row: dict[str, Any]) -> bool:
        if entry.body:
            return False
        has_text = self.layout.has_text
        if has_text and not self.layout.is_log and not all(map(is_blank, row.values())):
            raise InputError('a row needs a "prompt" or "messages" with text')
        if "input_tokens" not in self.fields:
            return has_text or not self._time
        no_output = entry.output_tokens is None and "output_tokens" in self.fields
        return no_output or entry.input_tokens is None

    def _body(self, row: dict[str, Any], where: dict[str, str]) -> Body | None:
        if "body" not in where and "prompt" not in where:
            return None
        try:
            return self._read_body(row, where)
        except InputError as error:
            if "input_tokens" not in where:
                raise
            if not self.options.sent:
                return None
            raise InputError(
                f"{error}. To send made-up words of the recorded lengths, give kind: trace and "
                "send: lengths"
            ) from None

    def _read_body(self, row: dict[str, Any], where: dict[str, str]) -> Body | None:
        if request := "body" in where and bodies.as_request(row[where["body"]]):
            return bodies.of_request(request)
        if "prompt" in where:
            body, used = bodies.of_row(row, where["prompt"])
            self._used.update(used)
            return body
        if "input_tokens" not in where and not self._time:
            raise InputError(f'"{where["body"]}" must be a JSON object with "messages" or "prompt"')
        self._used.discard(where["body"])
        return None


def _has_failed(cells: dict[str, Any]) -> bool:
    error = cells.get("error")
    return bool(
        (error and str(error).lower() not in (*_NO, "ok"))
        or ("status" in cells and _FAILED.match(str(cells["status"])[:80].lower()))
        or ("success" in cells and str(cells["success"]).lower() in _NO)
    )


def _read_counts(entry: Entry, cells: dict[str, Any], where: dict[str, str]) -> None:
    for field in ("input_tokens", "output_tokens", "cached_tokens"):
        if field in cells:
            setattr(entry, field, count(cells[field]))
    if "thought_tokens" in cells:
        entry.output_tokens = (entry.output_tokens or 0) + count(cells["thought_tokens"])
    if ("cached_tokens" in cells or "cache_write_tokens" in cells) and _cache_is_apart(where):
        apart = (entry.cached_tokens or 0) + count(cells.get("cache_write_tokens", 0))
        entry.input_tokens = (entry.input_tokens or 0) + apart
    if "hash_ids" in cells:
        if not isinstance(ids := decoded(cells["hash_ids"]), list):
            raise InputError("hash_ids must be a list")
        entry.hash_ids = [str(block) for block in ids]


def _cache_is_apart(where: dict[str, str]) -> bool:
    """Anthropic's input_tokens leaves out the tokens that were read from or written to its cache.

    OpenTelemetry's gen_ai.usage.input_tokens includes them, beside columns of the same names.
    """
    inputs, cached = (where.get(field, "").lower() for field in ("input_tokens", "cached_tokens"))
    anthropic = "cache_write_tokens" in where or "read" in cached
    return anthropic and "input" in inputs and "gen_ai" not in inputs
