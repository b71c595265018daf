"""Every format shows the same fleet for one folder, and it is the one worked out by hand."""

import json
import re

import openpyxl
import pytest

from pertoken.report import tables
from pertoken.report.workbook import columns
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.report.outputs import markdown_tables, on_screen, sheet_lines, written
from tests.results.builder import closed_loop, store_run, trial

# A request has 100 + 21 tokens, and takes 0.1 s + 20 × TPOT. So 4 users send 8 a second to the
# H100, and 20 to the two H200s. The fleet must sustain 90 × 1.2 = 108 a second. A month has
# 30 × 2,628,000 requests, which at $0.00041 each cost $32,324.40 at the API.
FLEETS = [
    # 14 × $3 × 730. Scaled, a mean of 1 + 13 × 30/90 copies. It is 30/112 busy.
    ["14", "14", "27%", "$30,660", "$11,680", "$32,324", "$18.52", "$3.21"],
    # 6 × $7.50 × 730. Scaled, a mean of 1 + 5 × 30/90 copies. It is 30/120 busy.
    ["6", "12", "25%", "$32,850", "$14,600", "$32,324", "$19.84", "$3.44"],
]


def printed(numbers):
    forms = ["{}", "{}", "{:.0%}", *["${:,.0f}"] * 3, *["${:.2f}"] * 2]
    return [form.format(number) for form, number in zip(forms, numbers, strict=True)]


def in_terminal(results, _):
    lines = re.findall(r"^[12]  \d×H.*", on_screen(results, 120), re.M)
    return [re.split(r"  +", line)[3:11] for line in lines[:2]]


def in_markdown(results, folder):
    table = markdown_tables(written(results, folder / "a.md").read_text("utf-8"))[0]
    titles = [column.title for column in tables.figures([], *tables.FLEET_KEYS)]
    return [[line[title] for title in titles] for line in table]


def in_json(results, folder):
    rows = json.loads(written(results, folder / "a.json").read_text("utf-8"))
    rows.sort(key=lambda row: row["verdict"] != "winner")
    return [printed([row[key] for key in tables.FLEET_KEYS]) for row in rows]


def in_workbook(results, folder):
    book = openpyxl.load_workbook(written(results, folder / "a.xlsx"), data_only=True)
    titles = [columns.title(key) for key in tables.FLEET_KEYS]
    return [printed([line[title] for title in titles]) for line in sheet_lines(book["Widget-8B"])]


def in_page(results, folder):
    """As it is before any script runs."""
    page = written(results, folder / "a.html").read_text("utf-8")
    cells = [re.findall(rf'<td data-key="{key}">([^<]*)', page) for key in tables.FLEET_KEYS]
    return [list(line) for line in zip(*cells, strict=True)]


@pytest.mark.parametrize("read", [in_terminal, in_markdown, in_json, in_workbook, in_page])
def test_every_format_shows_the_same_fleets(read, tmp_path):
    store_run(tmp_path, trial("h100-sxm"), closed_loop(tpot=0.02))
    store_run(tmp_path, trial("h200", 2), closed_loop(tpot=0.005))
    settings = from_flags(["h100=3", "h200=3.75"], traffic="peak=90,mean=30", api_price="2/10")
    assert read(load_results([tmp_path], settings), tmp_path) == FLEETS
