import pytest
from msgspec.structs import replace

from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.report.outputs import markdown_tables, written
from tests.results.builder import closed_loop, store_run, trial


@pytest.fixture
def blog_post(tmp_path):
    """Three models, each with one run of 120 requests at concurrency 4."""
    for model, tpot in (("a/Small", 0.01), ("a/Medium", 0.02), ("a/Large", 0.145)):
        store_run(tmp_path, trial(model=model), closed_loop(tpot=tpot))
    results = load_results([tmp_path], from_flags(["h200=2"]))
    return written(results, tmp_path / "a.md").read_text("utf-8")


def test_single_runs_of_several_models_make_one_table(blog_post):
    [table] = markdown_tables(blog_post)
    columns = {model: {line[""]: line[model] for line in table} for model in list(table[0])[1:]}
    assert set(columns) == {"a/Small", "a/Medium", "a/Large"}
    # Each of the 4 users sends 30 requests, which take 0.1 s + 20 × TPOT.
    assert [columns["a/Medium"][key] for key in ("Duration", "Requests/s")] == ["15 s", "8.00"]
    assert columns["a/Large"]["Advice"] == "Too slow as measured: median TPOT 145 ms"
    assert "- a/Medium: 1×H100 SXM at concurrency 4 gives 168 output tokens a second" in blog_post


def test_a_finding_of_several_models_is_stated_once(blog_post):
    assert blog_post.count("There is no price for H100 SXM.") == 1
    assert r"#1–3: There is no price" in blog_post


def test_rows_are_numbered_through_the_document(priced, tmp_path):
    document = written(priced("h100=2", "h200=3"), tmp_path / "a.md").read_text("utf-8")
    lines = [line for table in markdown_tables(document) for line in table if "Failed" in line]
    assert [line["#"] for line in lines] == [str(number) for number in range(1, 25)]
    assert [line["#"] for line in lines if "5090" in line["Set-up"]][::4] == ["9", "21"]
    assert "#9–12, #21–24: There is no price for RTX 5090." in document
    assert document.count("A model suits the hardware") == 1


def test_quality_and_acceptance_length_are_shown_only_where_a_row_has_them(priced, tmp_path):
    results = priced()
    first, *rest = (ranking := results.rankings[0]).trials
    first = replace(first, row=replace(first.row, quality="same", acceptance_length=2.5))
    rankings = [replace(ranking, trials=[first, *rest]), results.rankings[1]]
    document = written(replace(results, rankings=rankings), tmp_path / "a.md").read_text("utf-8")
    costs, latencies, *others = markdown_tables(document)[:4]
    assert [line["Quality"] for line in costs[:2]] == ["same", "–"]
    assert [line["Acceptance length"] for line in latencies[:2]] == ["2.50", "–"]
    assert not {"Quality", "Acceptance length"} & {title for table in others for title in table[0]}
