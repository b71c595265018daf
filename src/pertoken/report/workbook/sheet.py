"""Writes cells to a worksheet, so that text stays text and each formula has its value."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from pertoken.report import text

USD = "$#,##0.00##"
_LONGEST_CELL = 32_767
# A printed page holds this many characters, at a size that is still legible.
_PAGE_WIDTH = 200
_LINE_HEIGHT = 15
_NOTE_COLUMNS = 4


class Heading(NamedTuple):
    title: str
    width: int
    of_numbers: bool = False


class Cell(NamedTuple):
    # A formula's value is stored beside it, for viewers that calculate nothing.
    value: Any
    formula: str | None = None
    number_format: str = ""
    # What a reader may type into it, as XlsxWriter's data validation. It is shaded for that.
    accepts: dict[str, Any] | None = None


class Sheet:
    def __init__(self, workbook: Any, name: str, headings: Sequence[Heading]) -> None:
        self.name = name
        # The number of the last row that was written, as formulas count them.
        self.row = 1
        self._headings = headings
        self._format = cache(lambda **style: workbook.add_format(style))
        self._sheet = sheet = workbook.add_worksheet(name)
        for column, (title, width, of_numbers) in enumerate(headings):
            side = {"align": "right"} if of_numbers else {"indent": 1}
            style = self._format(bold=True, text_wrap=True, bottom=1, **side)
            sheet.write_string(0, column, _safe(title), style)
            sheet.set_column(column, column, width)
        sheet.set_row(0, _LINE_HEIGHT * max(1 + len(h.title) // (h.width - 2) for h in headings))
        sheet.freeze_panes(1, 1)
        sheet.set_landscape()
        sheet.repeat_columns(0)
        sheet.fit_to_pages(1 + sum(heading.width for heading in headings) // _PAGE_WIDTH, 0)

    def append(self, cells: Iterable[object], lines: int = 1) -> None:
        """Text wraps in a row of several lines."""
        for column, cell in enumerate(cells):
            self._write(column, cell if isinstance(cell, Cell) else Cell(cell), wrap=lines > 1)
        self._sheet.set_row(self.row, _LINE_HEIGHT * lines)
        self.row += 1

    def append_notes(self, title: str, notes: Iterable[str]) -> None:
        """Paragraphs beneath the table, each across its first columns."""
        self._sheet.write_string(self.row + 1, 0, title, self._format(bold=True, indent=1))
        self.row += 2
        widths = [heading.width for heading in self._headings[:_NOTE_COLUMNS]]
        for note in notes:
            self._sheet.merge_range(self.row, 0, self.row, len(widths) - 1 or 1, "", self._format())
            self.append([note], 1 + len(note) // sum(widths))

    def _write(self, column: int, cell: Cell, *, wrap: bool) -> None:
        where, value = (self.row, column), cell.value
        style: dict[str, Any] = {"num_format": cell.number_format, "text_wrap": wrap}
        right = self._headings[column].of_numbers
        style |= {"align": "right"} if right else {"align": "left", "indent": 1}
        if cell.accepts:
            style["bg_color"] = "#fff6d6"
            self._sheet.data_validation(*where, *where, cell.accepts)
        made = self._format(valign="top", **style)
        if isinstance(value, str):
            value = _safe(value)
        if cell.formula:
            self._sheet.write_formula(*where, cell.formula, made, "" if value is None else value)
        elif isinstance(value, str):
            # `write` would make a formula or a link of text that looks like one.
            self._sheet.write_string(*where, value, made)
        elif value is not None or cell.accepts:
            self._sheet.write(*where, value, made)


def _safe(words: str) -> str:
    return text.safe(words)[:_LONGEST_CELL]
