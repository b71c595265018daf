"""Reading, editing, saving and printing the page, in a real Chromium."""

import pytest

from pertoken.records.run import ModelFacts
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.report.browser import figures, tab, type_in, visit
from tests.results.builder import MODEL, closed_loop, failure, store_run, store_study, trial
from tests.results.test_quality import FP8_KV, store_checked, tasks

__all__ = ["tab", "visit"]
pytestmark = pytest.mark.real("chromium")
EDITS = {"rtx5090": "0,25", "peak": 900, "p99_ttft": 0.2, "api_input": 0.1, "api_output": 0.4}


@pytest.fixture(scope="module")
def decision(tmp_path_factory):
    """One model on three GPUs, with traffic, an SLO and an API's price."""
    store_study(folder := tmp_path_factory.mktemp("decision"), [MODEL], repeats=1)
    store_run(folder, trial("l40s"), [*closed_loop(), *map(failure, range(120, 150))])
    prices, flags = ["h100=2", "h200=3", "rtx5090=1.5"], {"traffic": "peak=400,mean=180"}
    settings = from_flags(prices, slo=["p99_ttft=300ms"], api_price="0.05/0.2", **flags)
    return load_results([folder], settings)


def is_on_screen(locator, width, height=10**6):
    box = locator.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= width and box["y"] + box["height"] <= height


@pytest.mark.parametrize("width", [1280, 375])
def test_the_first_screen_has_the_bill_and_its_chart(visit, decision, width):
    page = visit(decision, width)
    assert page.inner_text(".sentence") == decision.rankings[0].answer
    assert page.inner_text(".question") == (
        "To serve 400 requests a second at peak, and 180 on average. "
        "The target: 99% of replies begin within 300 ms."
    )
    assert is_on_screen(page.locator("figure.traffic svg"), width, 900)
    assert page.locator("figure.traffic .legend li").last.inner_text() == "The API"
    assert "100 tokens in, 21 tokens out" in page.inner_text(".about")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for word in ("cheapest", "invalid"):
        (
            badge := page.locator(".ranking .standing", has_text=word).first
        ).scroll_into_view_if_needed()
        assert is_on_screen(badge, width)
    assert page.evaluate("all('.scroll').every((table) => !table.scrollLeft)")


def test_the_charts_follow_an_edit(visit, decision):
    page = visit(decision)
    assert "5090" in page.inner_text("figure.traffic .legend")
    type_in(page, rtx5090=50)
    assert "5090" not in page.inner_text("figure.traffic .legend")
    type_in(page, peak=900, p99_ttft=0.2)
    assert page.input_value("[name=mean]") == "405"
    bill = page.text_content("[data-lead=usd_per_month]")
    page.wait_for_selector(f"figure.traffic [aria-label*='Per month: {bill}']")
    for chart, words in (("bill", f"{bill} · cheapest"), ("ttft-by-load", "SLO 200 ms")):
        page.locator(f"figure.{chart}").scroll_into_view_if_needed()
        page.wait_for_selector(f"figure.{chart} text:text-is('{words}')")


def test_edits_survive_a_reload_until_they_are_undone(visit, decision):
    before = figures(page := visit(decision))
    type_in(page, **EDITS, mean=180)
    edited = figures(page)
    page.reload()
    assert figures(page) == edited != before
    page.get_by_text("Undo my edits").click()
    assert figures(page) == before
    page.reload()
    assert (figures(page), page.input_value("[name=mean]")) == (before, "180")


def test_a_saved_copy_reopens_with_its_values_and_one_winner(visit, decision, tmp_path):
    before = figures(page := visit(decision))
    type_in(page, **EDITS)
    with page.expect_download() as saved:
        page.get_by_text("Save a copy").click()
    saved.value.save_as(copy := tmp_path / saved.value.suggested_filename)
    # A browser's own "Save page" also writes the document as it stands.
    (browsers_copy := tmp_path / "saved.html").write_text(page.content(), "utf-8")
    edited, command = figures(page), page.inner_text(".command pre")
    assert figures(page, copy.read_text("utf-8")) == edited != before
    for file in (copy, browsers_copy):
        reopened = visit(file)
        assert figures(reopened) == edited
        assert reopened.inner_text(".command pre") == command
        assert reopened.locator(".ranking > .scroll [data-standing=cheapest]").count() == 1
    reopened.get_by_text("Undo my edits").click()
    assert figures(reopened) == before


def test_a_bad_value_is_named_and_not_used(visit, decision):
    before = figures(page := visit(decision))
    cases = [("h200", "1,910"), ("h200", "-1"), ("peak", 0), ("mean", 401), ("p99_ttft", "2 days")]
    for name, text in cases:
        type_in(page, **{name: text})
        assert page.inner_text("label:has([aria-invalid=true]) .bad").endswith("It is not used.")
        assert figures(page) == before
        type_in(page, **{name: ""})


def test_when_nothing_meets_the_slo_the_card_shows_the_nearest_run(visit, study):
    page = visit(load_results([study], from_flags(["h100=2"], slo=["p99_ttft=1ms"])))
    label = page.text_content("[data-lead=label]")
    assert label == "1×H200 at concurrency 1"
    assert f"The nearest is {label}," in page.inner_text(".sentence")


def test_a_fleet_without_gpus_is_counted_in_copies(visit, tmp_path):
    store_run(tmp_path / "runs", trial("cpu"))
    type_in(page := visit(load_results([tmp_path / "runs"], from_flags(["cpu=1"]))), peak=40)
    # 4 users send 4 / 0.3 s requests a second, so a peak of 40 × 1.2 needs 4 copies.
    assert page.inner_text("[data-lead=copies_needed]") == "4"
    assert "GPUs" not in page.inner_text(".leader")


def test_a_new_winner_links_to_its_own_findings(visit, tmp_path):
    store_run(tmp_path / "runs", trial("h100-sxm"))
    store_run(tmp_path / "runs", trial("h200"), client={"cpu_share": 0.99})
    page = visit(load_results([tmp_path / "runs"], from_flags(["h100=2", "h200=9"])))
    assert "Read its findings" not in page.inner_text(".caveats")
    type_in(page, h200=1)
    link = page.locator(".caveats a", has_text="client-bound")
    assert "99%" in link.get_attribute("data-explanation")
    link.click()
    assert page.get_attribute(":target", "data-code") == "client-bound"


def test_printing_leaves_nothing_out(visit, tmp_path):
    command = "vllm serve " + " ".join(f"--flag-{number} value" for number in range(250))
    for number in range(7):
        of = trial(model=f"acme/A-rather-long-name-of-model-{number}-Instruct")
        store_run(tmp_path / "runs", of, commands={"replica-0": command})
    page = visit(load_results([tmp_path / "runs"], from_flags(["h100=2"], traffic="40")))
    assert [page.locator(f"{part} figure.traffic").count() for part in ("header", "main")] == [1, 6]
    # This listener runs after the page's own, and sees what the printer gets.
    page.evaluate("""addEventListener("beforeprint", () => window.printed = {
      folded: document.querySelectorAll("details:not([open])").length,
      undrawn: document.querySelectorAll("figure.traffic:not(:has(svg))").length,
    })""")
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate("printed") == {"folded": 0, "undrawn": 0}
    assert page.locator(".run[open]").count() == 0
    # This is the width of A4 within the margins.
    page.set_viewport_size({"width": 733, "height": 900})
    page.emulate_media(media="print")
    page.evaluate("unfoldForPrinting()")
    clipped = "e => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1"
    assert page.evaluate(f"all('.scroll, pre').filter({clipped}).length") == 0
    assert page.locator(".models thead th:visible").count() == 7


def test_the_dark_theme_reaches_the_charts_but_not_the_paper(visit, decision):
    page = visit(decision, color_scheme="dark")
    label = page.locator("figure.traffic .role-axis-label text").first

    def lightness():
        colours = label.evaluate(
            "e => [e, document.body].map(e => getComputedStyle(e))"
            ".map((s, body) => body ? s.backgroundColor : s.fill)"
        )
        return [int(colour.removeprefix("rgb(").split(",")[0]) for colour in colours]

    text, paper = lightness()
    assert text > 128 > paper
    page.emulate_media(media="print")
    text, paper = lightness()
    assert text < 128 < paper


def test_a_runs_details_name_its_revision_flags_and_balancer(visit, tmp_path):
    of, commands = trial(gpu_count=2, args=("--max-num-seqs", "64")), {"nginx": "upstream"}
    store_run(tmp_path / "runs", of, model=ModelFacts(revision="9216db5"), commands=commands)
    details = visit(load_results([tmp_path / "runs"])).text_content(".facts")
    for line in ("Revision9216db5", "flags--max-num-seqs 64", "BalancerNGINX, least connections"):
        assert line in details


def test_a_variant_whose_answers_are_worse_says_so_and_wins_at_no_price(visit, tmp_path):
    store_checked(tmp_path / "runs", trial(), tasks(range(40)), is_baseline=True)
    store_checked(tmp_path / "runs", FP8_KV, tasks(()), tpot=0.001)
    type_in(page := visit(load_results([tmp_path / "runs"])), **{"h100-sxm": 2, "peak": 500})
    assert page.locator("[data-key=quality]").all_text_contents() == ["baseline", "worse"]
    assert "Its answers are the baseline" in page.text_content(".leader")
    assert page.inner_text(".caveats a") == "quality-worse"


def test_names_and_messages_stay_text(visit, hostile):
    type_in(page := visit(hostile), peak=5)
    assert "<img src=x" in page.inner_text("h2")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_steady_runs_timeline_shades_its_window(visit, searches):
    page = visit(load_results([searches]))
    run = page.locator("details.run", has_text="at 20 requests/s")
    run.locator("summary").click()
    shade = run.locator("figure.timeline .mark-rect path").first.bounding_box()
    line = run.locator("figure.timeline .mark-line path").first.bounding_box()
    assert shade["width"] / line["width"] == pytest.approx(10 / 13.25, abs=0.03)
