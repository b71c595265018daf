"""What holds for every format."""

import csv
import re

import openpyxl
import pytest

from pertoken import report
from pertoken.errors import InputError
from pertoken.results.loader import load_results
from tests.report.outputs import on_screen, written


@pytest.mark.parametrize("kind", ["md", "csv", "json", "html", "svg"])
def test_a_simulated_run_is_marked_in_every_format(hostile, tmp_path, kind):
    assert "simulated" in written(hostile, tmp_path / f"a.{kind}").read_text("utf-8").lower()


def test_names_and_messages_stay_text(hostile, tmp_path):
    assert "\x1b" not in on_screen(hostile, 80)
    markdown = written(hostile, tmp_path / "a.md").read_text("utf-8")
    assert not re.search(r"(?<!\\)(<img|\[a\]|\x1b)", markdown)
    with written(hostile, tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["model"].startswith("'=1+1")
    book = openpyxl.load_workbook(written(hostile, tmp_path / "a.xlsx"))
    cells = [cell for sheet in book for row in sheet for cell in row if "1+1" in str(cell.value)]
    assert {cell.data_type for cell in cells} == {"s"}
    assert not any("_x001B_" in cell.value for cell in cells)
    assert book.worksheets[4]["D2"].value == "simulated"
    assert written(hostile, tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_extension_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'did you mean ".xlsx"'):
        report.check(tmp_path / "a.xls")


def test_a_p99_of_few_requests_has_no_upper_bound(priced, tmp_path):
    assert {row.p99_ttft_high_ms for row in priced().rows} == {None}
    page = written(priced(), tmp_path / "a.html").read_text("utf-8")
    assert "too few requests for an upper bound" in page


def test_the_page_sets_words_in_backticks_as_code(searches, tmp_path):
    page = written(load_results([searches]), tmp_path / "a.html").read_text("utf-8")
    assert "<code>prices</code>" in page
    assert "`" not in page.partition("<script")[0]


def test_rows_of_different_bases_say_so(searches, tmp_path):
    document = written(load_results([searches]), tmp_path / "a.md").read_text("utf-8")
    assert "| probe 32 | steady |" in document
    assert "| 25/s | whole-run |" in document
