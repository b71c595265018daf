"""Lays out paragraphs and tables in a terminal of any width."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from pertoken.report import text
from pertoken.report.tables import TextColumn
from pertoken.results.row import Row
from pertoken.units import UNKNOWN

_GAP = "  "
# Names wrap down to the first width before a table is split, and to the second before it is a list.
_NARROW_NAME, _NARROWEST_NAME = 24, 14


@dataclass
class Paragraph:
    """Wrapped text. Its lines after the first are indented by `hang` more."""

    content: str | Text
    style: str = ""
    indent: int = 0
    hang: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        words = self.content
        words = Text(text.safe(words), self.style) if isinstance(words, str) else words
        width = max(options.max_width - self.indent - self.hang, 10)
        for number, line in enumerate(words.wrap(console, width)):
            line.rstrip()
            yield Text(" " * (self.indent + (self.hang if number else 0))) + line


def heading(title: str, detail: str | None, rows: Sequence[Row]) -> Paragraph:
    line = Text.assemble((text.safe(title), "bold"), f" · {text.safe(detail)}" if detail else "")
    for mark in text.marks(rows):
        line.append(" · ")
        line.append(Text(mark) if mark == "imported" else Text(mark.upper(), "bold magenta"))
    return Paragraph(line)


def sections(*parts: Iterable[RenderableType]) -> Group:
    """Put a blank line between the parts that are not empty."""
    lines = [line for part in map(list, parts) if part for line in (Text(), *part)]
    return Group(*lines[1:])


@dataclass
class Grid:
    """Shows its parts as one table if they fit, else as a table each, else as a list.

    Rich's own tables cannot span a heading over columns, and truncate figures to make them fit.
    """

    # These columns are repeated beside each part. The left-aligned one has the names, and may wrap.
    keys: Sequence[TextColumn]
    parts: Sequence[Sequence[TextColumn]]
    styles: Sequence[str] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room, parts = options.max_width, [part for part in self.parts if part]
        whole = [column for part in parts for column in part]
        if _span(_widths([*self.keys, *whole])) <= room:
            parts = [sorted(whole, key=lambda column: column.left)]
        name = next(index for index, column in enumerate(self.keys) if column.left)
        wanted = _widths(self.keys)[name]

        def fits(part: Sequence[TextColumn], name_width: int) -> bool:
            return _span(_widths([*self.keys, *part])) - max(wanted - name_width, 0) <= room

        parts = [
            p for part in parts for p in ([part] if fits(part, _NARROW_NAME) else _split(part))
        ]
        if not all(fits(part, _NARROWEST_NAME) for part in parts):
            yield from self._list(whole)
            return
        for number, part in enumerate(parts):
            widths = _widths(columns := [*self.keys, *part])
            widths[name] -= max(_span(widths) - room, 0)
            # The first table has every row. The others leave out rows with nothing to show.
            indices = [i for i in range(len(part[0].cells)) if not number or _has_figures(part, i)]
            yield from [Text()] if number else ()
            yield from self._table(console, columns, widths, indices)

    def _table(
        self, console: Console, columns: list[TextColumn], widths: list[int], indices: list[int]
    ) -> Iterator[Text]:
        spans = groupby(zip(columns, widths, strict=True), lambda pair: pair[0].group)
        upper = [_ruled(group, _span([width for _, width in pairs])) for group, pairs in spans]
        if any(column.group for column in columns):
            yield Text(_GAP.join(upper).rstrip(), "dim")
        yield Text(_line([column.heading for column in columns], columns, widths), "dim")
        for index in indices:
            cells = [
                _wrapped(console, column.cells[index], width)
                for column, width in zip(columns, widths, strict=True)
            ]
            for pieces in zip_longest(*cells, fillvalue=""):
                yield Text(_line(pieces, columns, widths), self._style(index))

    def _list(self, columns: list[TextColumn]) -> Iterator[Text]:
        for index in range(len(self.keys[0].cells)):
            yield from [Text()] if index else ()
            names = [key.cells[index] for key in self.keys if key.left or key.heading == "#"]
            yield Text(text.safe(" ".join(names)), f"bold {self._style(index)}")
            others = [key for key in self.keys if not key.left and key.heading != "#"]
            for group, same in groupby([*others, *columns], lambda column: column.group):
                shown = [column for column in same if _has_figures([column], index)]
                if cells := [f"{c.heading} {c.cells[index]}".strip() for c in shown]:
                    yield Text(text.safe(f"  {group}{': ' if group else ''}{', '.join(cells)}"))

    def _style(self, index: int) -> str:
        return self.styles[index] if self.styles else ""


def _split(part: Sequence[TextColumn]) -> Iterator[list[TextColumn]]:
    return filter(None, ([c for c in part if c.minor == minor] for minor in (False, True)))


def _has_figures(columns: Sequence[TextColumn], index: int) -> bool:
    return any(column.cells[index] not in (UNKNOWN, "") for column in columns)


def _widths(columns: Sequence[TextColumn]) -> list[int]:
    widths = []
    for group, same in groupby(columns, lambda column: column.group):
        own = [max(map(cell_len, [column.heading, *column.cells])) for column in same]
        own[0] += max(cell_len(group) - _span(own), 0)
        widths += own
    return widths


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _ruled(group: str, width: int) -> str:
    return (
        f" {group} ".center(width, "─") if group and len(group) + 4 <= width else group.rjust(width)
    )


def _wrapped(console: Console, cell: str, width: int) -> list[str]:
    cell = text.safe(" ".join(cell.split()))
    if cell_len(cell) <= width:
        return [cell]
    # Rich would cut a word that is too long, like a flag, anywhere. textwrap cuts after a hyphen.
    pieces = (piece for word in cell.split() for piece in textwrap.wrap(word, width))
    return [line.plain.rstrip() for line in Text(" ".join(pieces)).wrap(console, width)]


def _line(cells: Sequence[str], columns: Sequence[TextColumn], widths: Sequence[int]) -> str:
    padded = []
    for cell, column, width in zip(cells, columns, widths, strict=True):
        padding = " " * (width - cell_len(cell))
        padded.append(cell + padding if column.left else padding + cell)
    return _GAP.join(padded).rstrip()
