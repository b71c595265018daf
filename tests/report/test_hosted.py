"""Every format ranks a hosted API with the GPUs, and shows embeddings without output."""

import csv
import re

import openpyxl
import pytest

from pertoken.report.workbook import columns
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.report.browser import assert_its_command_agrees, tab, type_in, visit
from tests.report.outputs import markdown_tables, on_screen, sheet_lines, written
from tests.report.test_workbook import assert_same, edited, recalculated, values
from tests.results.builder import embeddings, store_hosted, store_run

__all__ = ["tab", "visit"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    chat, vectors = tmp_path_factory.mktemp("chat"), tmp_path_factory.mktemp("vectors")
    store_run(chat)
    store_hosted(chat, "2/10")
    for concurrency in (4, 8):
        store_run(vectors, *embeddings(concurrency=concurrency))
    of, requests = embeddings()
    store_hosted(vectors, "0.2/0", requests, of)
    return {"chat": chat, "vectors": vectors}


def load(folder, **flags):
    return load_results([folder], from_flags(["h100=3"], **flags))


def test_the_api_is_a_row_in_every_format(folders, tmp_path):
    results = load(folders["chat"])
    assert re.search(r"1  1×H100 SXM .*\n2  acme API +4 +\$19.52 +\$3.39", on_screen(results, 140))
    table = markdown_tables(written(results, tmp_path / "a.md").read_text("utf-8"))[0]
    assert {"acme API", "$19.52"} <= set(table[1].values())
    lines = csv.DictReader(written(results, tmp_path / "a.csv").read_text("utf-8").splitlines())
    (api,) = (line for line in lines if line["hosted"].lower() == "true")
    assert float(api["usd_per_million_output"]) == pytest.approx(410 / 21)
    sheet = openpyxl.load_workbook(written(results, tmp_path / "a.xlsx"), data_only=True)
    costs = [
        line[columns.title("usd_per_million_output")] for line in sheet_lines(sheet["Ranking"])
    ]
    assert costs[1] == pytest.approx(410 / 21)


def test_embeddings_are_shown_without_output(folders, tmp_path):
    results = load(folders["vectors"], traffic="50")
    book = values(written(results, tmp_path / "a.xlsx"))
    for shown in (
        on_screen(results, 140),
        written(results, tmp_path / "a.md").read_text("utf-8"),
        " ".join(sheet_lines(book["Widget-8B"])[0]),
        " ".join(sheet_lines(book["Ranking"])[0]),
        " ".join(line["Model"] for line in sheet_lines(book["Answers"])),
    ):
        assert "million input" in shown
        assert not re.findall(r"(?i).{0,30}(?:output|TTFT|TPOT).{0,30}", shown)


def test_one_workbook_holds_models_with_and_without_output(folders, tmp_path):
    store_run(tmp_path, *embeddings(model="acme/Embedder"))
    results = load_results([folders["chat"], tmp_path], from_flags(["h100=3"]))
    lines = sheet_lines(values(written(results, tmp_path / "a.xlsx"))["Ranking"])
    assert sum(line[columns.title("usd_per_million_output")] is None for line in lines) == 1


@pytest.mark.real("chromium")
@pytest.mark.parametrize("kind", ["chat", "vectors"])
def test_the_page_agrees_with_python_whichever_wins(visit, folders, kind):
    page, apis_won = visit(load(folders[kind])), []
    for edit in ({"h100-sxm": 30}, {"h100-sxm": 1}, {"peak": 0.5}, {"peak": 500}):
        type_in(page, **edit)
        assert_its_command_agrees(page)
        apis_won.append(page.inner_text(".sentence").startswith("acme API"))
    assert apis_won == [True, False, True, False]


@pytest.mark.real("soffice")
def test_the_workbook_calculates_what_python_does(folders, tmp_path):
    def book(kind, **flags):
        return written(load(folders[kind], **flags), tmp_path / "a.xlsx")

    edit = {"Peak, requests/s": 0.5}
    books = {kind: edited(openpyxl.load_workbook(book(kind)), edit) for kind in folders}
    for kind, calculated in recalculated(books, tmp_path).items():
        expected = values(book(kind, traffic="0.5"))
        assert_same(*(sheet_lines(each["Ranking"]) for each in (calculated, expected)))
        assert sheet_lines(calculated["Ranking"])[0]["Set-up"] == "acme API"
