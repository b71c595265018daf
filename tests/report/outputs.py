"""The report as a file, and as a terminal shows it."""

import re
from itertools import takewhile

from rich.console import Console

from pertoken import report
from pertoken.report.terminal import render


def written(results, path):
    (file,) = report.write(results, path)
    return file


def on_screen(results, width):
    console = Console(width=width, force_terminal=False)
    with console.capture() as shown:
        console.print(render(results))
    return shown.get()


def markdown_tables(document):
    """Each table as a list of lines, keyed by its headings."""
    tables = []
    for block in re.findall(r"(?:^\|.*\n)+", document, re.M):
        headings, _, *lines = (
            [re.sub(r"\\(.)", r"\1", cell.strip()) for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
            for line in block.splitlines()
        )
        tables.append([dict(zip(headings, cells, strict=True)) for cells in lines])
    return tables


def sheet_lines(sheet):
    """The lines of a worksheet's table, keyed by its headings. Empty text is None."""
    headings, *lines = ([None if value == "" else value for value in line] for line in sheet.values)
    return [dict(zip(headings, line, strict=True)) for line in takewhile(any, lines)]
