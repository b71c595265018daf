"""Streams the requests of a log, and counts the rows that it skips."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from pertoken import files
from pertoken.errors import InputError
from pertoken.request_log import bodies
from pertoken.request_log.bodies import Body
from pertoken.request_log.cells import Clock, count, is_blank
from pertoken.request_log.columns import Columns, decoded
from pertoken.request_log.formats import Row, rows

# Published traces, by the columns of their time and input, with the seconds per unit of time.
_PUBLISHED = {
    ("timestamp", "contexttokens"): 1.0,  # Azure
    ("timestamp", "requesttokens"): 1.0,  # BurstGPT
    ("timestamp", "inputlength"): 0.001,  # Mooncake
}
# The first rows show which columns a log has, even if some of them are of failed requests.
_HEAD_ROWS = 200
_BLOCK_TOKENS = 512
_MOST_NAMES = 200
_FAILED = re.compile(r"[3-5]\d\d\b|false$|.*(fail|err|time.?out|cancel|abort|reject|denied|limit)")
_OTHER_ENDPOINT = re.compile(r"embeddings|moderations|rerank|/(audio|images|models|health|metrics)")


class Options(NamedTuple):
    columns: tuple[tuple[str, str], ...] = ()
    # Keep only this model's rows.
    model: str | None = None
    # Whether to read the times, and the seconds per unit of those that are numbers.
    timed: bool = True
    time_unit: float | None = None
    # The tokens per hash id. The default is what fits the first rows.
    block_tokens: int | None = None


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
            self._columns = Columns(dict(options.columns))
            self.clock = Clock(dict(options.columns), options.time_unit)
            source = self._rows(files.regular_file(path))
            head = list(itertools.islice(source, _HEAD_ROWS))
            self._left = itertools.chain(head, source)
            self._names = dict.fromkeys(name for _, row in head for name in row)
            # For each field that the first rows have, its columns, the best first.
            self.fields = self._columns.match(tuple(self._names))
            if head:
                self._columns.check_found(self._names)
            if head and options.model and "model" not in self.fields:
                raise InputError(f"found no column of models, so cannot pick {options.model}")
            self.block_tokens = options.block_tokens or self._fitting_block(head)
        self._time = self.fields["time"][0] if options.timed and "time" in self.fields else None
        self._date = next((n for n in self.fields.get("time", [])[1:] if n.lower() == "date"), None)
        layout = (self._time or "", self.fields.get("input_tokens", ["inputlength"])[0])
        unit = _PUBLISHED.get((files.column_name(layout[0]), files.column_name(layout[1])))
        self.is_published = bool(unit) and bool({"input_tokens", "prompt"} & set(self.fields))
        self._usual_unit = unit if self.is_published and not self._unit_in_doubt(head) else None

    def __iter__(self) -> Iterator[Entry]:
        line = 0
        try:
            for line, row in self._left:
                if isinstance(found := self._entry(line, row), Entry):
                    yield found
                else:
                    self.skipped[found] += 1
        except InputError:
            with files.located(self.path, line):
                raise

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def ignored(self) -> list[str]:
        """The top-level columns from which nothing was taken."""
        used = {self._top(name) for name in self._used}
        return [name for name in self._names if name and name == self._top(name) not in used]

    def _top(self, name: str) -> str:
        return parent if (parent := name.partition(".")[0]) in self._names else name

    def _rows(self, path: Path) -> Iterator[Row]:
        for line, row in rows(path, lambda headings: len(self._columns.match(tuple(headings)))):
            yield line, self._columns.flat(row)

    def _entry(self, line: int, row: dict[str, Any]) -> Entry | str:
        """The row's request, or the reason for skipping it."""
        if len(self._names) < _MOST_NAMES and not row.keys() <= self._names.keys():
            self._names |= dict.fromkeys(row)
        where = {}
        for field, names in self._columns.match(tuple(row)).items():
            for name in names:
                if not is_blank(row[name]):
                    where[field] = name
                    break
        cells = {field: row[name] for field, name in where.items()}
        self._used.update(name for field, name in where.items() if field != "time")
        if reason := self._reason_to_skip(cells):
            return reason
        entry = Entry(line, body=self._body(row, where))
        _read_counts(entry, cells, files.column_name(where.get("input_tokens", "")))
        if entry.output_tokens == 0 or (entry.input_tokens == 0 and not entry.body):
            return "failed"
        if self._is_incomplete(entry) or (self._time and is_blank(row.get(self._time))):
            return "blank"
        if self._time:
            self._used.add(self._time)
            time = row[self._time]
            if str(time).lower() in ("total", "totals", "sum"):
                return "with totals"
            if self._date and re.match(r"\d\d?:", str(time)):
                self._used.add(self._date)
                time = f"{row.get(self._date)} {time}"
            entry.time = self.clock.seconds(time, self._time, self._usual_unit)
        model = str(cells.get("model", ""))[:80]
        if model and (model in self.models or len(self.models) < _MOST_NAMES):
            self.models[model] += 1
        return entry

    def _reason_to_skip(self, cells: dict[str, Any]) -> str | None:
        wanted = self.options.model
        if wanted and str(cells.get("model", wanted)).casefold() != wanted.casefold():
            return "of other models"
        if "url" in cells and _OTHER_ENDPOINT.search(str(cells["url"])) and "prompt" not in cells:
            return "of other endpoints"
        # In a plain file of prompts, a column such as "error" is part of the data.
        if not self.fields.keys() & {"time", "body", "input_tokens"}:
            return None
        error = cells.get("error")
        failed = error and str(error).lower() not in ("0", "false", "no")
        status = "status" in cells and _FAILED.match(str(cells["status"])[:80].lower())
        return "failed" if failed or status else None

    def _is_incomplete(self, entry: Entry) -> bool:
        if entry.body:
            return False
        lengths = [field for field in ("input_tokens", "output_tokens") if field in self.fields]
        return any(getattr(entry, field) is None for field in lengths) or (
            not lengths and ("prompt" in self.fields or not self._time)
        )

    def _body(self, row: dict[str, Any], where: dict[str, str]) -> Body | None:
        request = decoded(row[where["body"]]) if "body" in where else None
        if isinstance(request, dict) and request.keys() & {"messages", "prompt"}:
            return bodies.of_request(request)
        if "prompt" in where:
            body, used = bodies.of_row(row, where["prompt"])
            self._used.update(used)
            return body
        if "body" in where and "input_tokens" not in where and not self._time:
            raise InputError(f'"{where["body"]}" must be a JSON object with "messages" or "prompt"')
        self._used.discard(where.get("body", ""))
        return None

    def _fitting_block(self, head: list[Row]) -> int:
        """The power of two with which the first rows have about one hash id for each block."""
        entries = []
        for line, row in head if "hash_ids" in self.fields else ():
            cells = {field: row.get(names[0]) for field, names in self.fields.items()}
            entries.append(Entry(line))
            with files.located(self.path, line):
                _read_counts(entries[-1], {k: v for k, v in cells.items() if not is_blank(v)}, "")
        sizes = [(one.input_tokens, len(one.hash_ids)) for one in entries if one.input_tokens]
        # Ids may cover only the start of a prompt, but cannot go on after its end.
        block = _BLOCK_TOKENS
        while block > 1 and any((ids - 1) * block >= tokens for tokens, ids in sizes):
            block //= 2
        return block

    def _unit_in_doubt(self, head: list[Row]) -> bool:
        """Mooncake's times are whole milliseconds, but other traces in its layout have seconds."""
        if files.column_name(self.fields.get("input_tokens", ["inputlength"])[0]) != "inputlength":
            return False
        times = [t for _, row in head if isinstance(t := row.get(self._time or ""), int | float)]
        # As milliseconds, these would be over ten requests a second.
        dense = bool(times) and 0 < max(times) - min(times) < 100 * len(times)
        other_blocks = not self.options.block_tokens and self.block_tokens != _BLOCK_TOKENS
        return not times or (dense and (other_blocks or any(isinstance(t, float) for t in times)))


def _read_counts(entry: Entry, cells: dict[str, Any], input_column: str) -> None:
    for field in ("input_tokens", "output_tokens", "cached_tokens"):
        if field in cells:
            setattr(entry, field, count(cells[field]))
    # Anthropic's input_tokens leaves out the tokens that were read from or written to its cache.
    if "cache_write_tokens" in cells and entry.input_tokens is not None and "input" in input_column:
        entry.input_tokens += (entry.cached_tokens or 0) + count(cells["cache_write_tokens"])
    if "hash_ids" in cells:
        if not isinstance(ids := decoded(cells["hash_ids"]), list):
            raise InputError("hash_ids must be a list")
        entry.hash_ids = [str(block) for block in ids]
