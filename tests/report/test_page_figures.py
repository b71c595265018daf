"""The page's scripts compute what Python does, whatever the reader types."""

import json
import random

import pytest

from pertoken import store
from pertoken.importers import import_files
from pertoken.results.loader import load_results
from pertoken.spec.load import Load
from pertoken.spec.report_settings import from_flags
from pertoken.units import monthly_text, number_text, time_text, usd_text
from tests.conftest import ROOT
from tests.report.browser import assert_its_command_agrees, tab, type_in, visit
from tests.results.builder import (
    closed_loop,
    failure,
    gpu_samples,
    request,
    store_imported,
    store_probe,
    store_run,
    store_sessions,
    store_virtual,
    trial,
)

__all__ = ["tab", "visit"]
pytestmark = pytest.mark.real("chromium")
OWNED = "h100: {purchase: 26280, lifetime: 3y, electricity: 0.5, other_watts: 300}\n"


@pytest.fixture(scope="module", autouse=True)
def _without_charts(tab):
    """Drawing takes most of a page's time, and test_page.py covers it."""
    tab.add_init_script("IntersectionObserver.prototype.observe = () => {}")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Searches, repeats, failures, an invalid run and an overloaded one, in one ranking."""
    folder = tmp_path_factory.mktemp("mixed")
    for rate, ttft in ((10, 0.08), (15, 0.14), (20, 0.3), (25, 0.9)):
        store_probe(folder, "rate", rate=rate, ttft=ttft, answer=rate == 20)
    store_probe(folder, "rate", concurrency=32, ttft=0.05)
    store_probe(folder, "rate", gpu="h200", rate=31, ttft=0.2, answer=True)
    store_probe(folder, "rate", gpu="h200", rate=12, ttft=0.06)
    store_virtual(folder, Load(rate=25, requests=500))
    for repeat in range(2):
        requests = closed_loop(200, 8, 0.11, 0.013, jitter=0.2, seed=repeat)
        store_run(folder, trial("l40s", 4, 8, repeat=repeat), requests)
    for concurrency, failed in ((4, 1), (16, 30)):
        requests = closed_loop(150, concurrency, 0.07, 0.02, jitter=0.3)
        requests += [failure(150 + number) for number in range(failed)]
        store_run(folder, trial("rtx5090", 1, concurrency), requests)
    return folder


@pytest.mark.parametrize("with_traffic", [False, True])
def test_its_command_gives_the_same_figures_after_any_edits(visit, mixed, with_traffic):
    flags = {"traffic": "peak=40,night=8"} if with_traffic else {"utilization": "60%"}
    page = visit(load_results([mixed], from_flags(["h100=2", "h200=3"], **flags)))
    draw, answers = random.Random(with_traffic), set()
    choices = {
        **dict.fromkeys(("h100-sxm", "h200", "rtx5090", "l40s"), ("", 0.27, 1.1, 2.93, 7)),
        "p99_ttft": ("", 0.03, 0.07, 0.1, 0.145, 0.21, 0.5),
        "tokens_per_s_per_user": ("", "", 40, 90),
        "peak": ("", 3, 77.7, 5000) if with_traffic else ("",),
        "mean": ("", "", 2.5) if with_traffic else ("",),
        "headroom": ("", 0, 55),
        "api_input": (0.02, 0.3),
        "api_output": (0.1, 1.7),
    }
    for _ in range(6):
        type_in(page, **{name: draw.choice(texts) for name, texts in choices.items()})
        assert_its_command_agrees(page)
        answers.add(page.inner_text(".sentence"))
    assert len(answers) >= 4


def test_a_probe_competes_once_the_answer_of_its_search_misses_the_slo(visit, mixed):
    page = visit(load_results([mixed], from_flags(["h100=1", "h200=9"], slo=["p99_ttft=1s"])))
    assert "at 20 requests/s is cheapest" in page.inner_text(".sentence")
    type_in(page, p99_ttft="200ms")
    assert "at 15 requests/s is cheapest" in page.inner_text(".sentence")
    assert "It is a probe" in page.inner_text(".caveats")


def test_a_failed_request_counts_as_slow(visit, tmp_path):
    slow = [request(198, ttft=5), request(199, ttft=5), failure(200)]
    store_run(tmp_path / "runs", trial(), [*closed_loop(198), *slow])
    results = load_results([tmp_path / "runs"], from_flags(["h100=2"]))
    type_in(page := visit(results), p99_ttft=1)
    assert results.rows[0].p99_ttft_ms < 1000
    assert page.inner_text(".sentence").endswith("(failed requests count).")
    assert_its_command_agrees(page)


def test_the_scripts_size_fleets_and_write_numbers_as_python_does(visit, priced):
    page = visit(priced())
    for case in json.loads((ROOT / "tests/data/fleet-vectors.json").read_text("utf-8")):
        found = page.evaluate("({copy, ...sizing}) => fleetOf(copy, sizing)", case)
        assert found == pytest.approx(case["expected"]), case["name"]
    draw = random.Random(0)
    values = [0.0, 0.125, 0.9995, 2.675, 99.995, 1460.5, 1461.5, 999.5, 0.09996]
    values += [10 ** draw.uniform(-4, 7) for _ in range(500)]
    writers = (number_text, usd_text, monthly_text, time_text)
    script = "all => all.map(v => [numberText, usdText, monthlyText, timeText].map(f => f(v)))"
    assert page.evaluate(script, values) == [[write(v) for write in writers] for v in values]


def test_a_rent_typed_over_an_owned_gpu_has_no_electricity(visit, tmp_path):
    store_run(tmp_path / "runs", trial(), requests := closed_loop(), gpu_samples(requests))
    store_run(tmp_path / "runs", trial("h200"))
    (sheet := tmp_path / "owned.yaml").write_text(OWNED)
    page = visit(load_results([tmp_path / "runs"], from_flags(sheet=sheet)))
    for edit, hourly in (({"h200": 9, "peak": 50}, "$1.35"), ({"h100-sxm": 2}, "$2.00")):
        type_in(page, **edit)
        assert page.text_content("[data-key=usd_per_hour]") == hourly
        assert_its_command_agrees(page, sheet)


def test_a_gpu_that_is_first_priced_on_the_page_gets_split_prices(visit, tmp_path):
    store_run(tmp_path / "runs")
    page = visit(load_results([tmp_path / "runs"], from_flags(input_price_ratio="0.5")))
    type_in(page, **{"h100-sxm": 2})
    assert page.text_content("[data-key=split_usd_per_million_input]") == "$0.293"
    assert_its_command_agrees(page)


@pytest.mark.parametrize("stored", [["h100=2"], ["east=2", "my west's=16/machine-hour"]])
def test_hosts_with_the_same_gpu_have_a_box_each(visit, tmp_path, stored):
    store_run(runs := tmp_path / "my runs", trial(host="east"))
    store_run(runs, trial(gpu_count=2, host="my west's"))
    store.write_report_settings(runs, from_flags(stored))
    page = visit(load_results([runs]))
    assert page.get_by_label("H100 SXM on east").input_value() == "2"
    page.get_by_label("H100 SXM on my west's").fill("0.5")
    hourly = page.locator("[data-key=usd_per_hour]").all_text_contents()
    assert hourly == ["$1.00" if len(stored) == 1 else "$0.500", "$2.00"]
    assert_its_command_agrees(page)


def test_the_price_of_a_gpu_leaves_that_of_its_edition_alone(visit, tmp_path):
    store_imported(runs := tmp_path / "runs", trial("h100", host="lab"))
    store_imported(runs, trial("h100-pcie", host="lab"))
    store.write_report_settings(runs, from_flags(["h100=2"]))
    type_in(page := visit(load_results(store.find(runs))), h100=5)
    assert page.locator("[data-key=usd_per_hour]").all_text_contents() == ["$2.00", "$5.00"]
    assert page.inner_text(".command pre").startswith(f"pertoken report {runs} --price")
    assert_its_command_agrees(page)


def test_embeddings_are_priced_again_by_their_input(visit, tmp_path):
    for gpu, seconds in (("h100", 30), ("h200", 20)):
        counts = {"completed": 300, "duration": seconds, "total_input_tokens": 150_000}
        (tmp_path / "result.json").write_text(json.dumps(counts))
        import_files([tmp_path / "result.json"], tmp_path / "runs", gpu=gpu, gpu_count=1)
    page = visit(load_results([tmp_path / "runs"], from_flags(["h100=3.6", "h200=9"])))
    type_in(page, h200=2.7)
    assert "$0.100 per million input tokens" in page.inner_text(".sentence")
    type_in(page, peak=100, api_input=0.02, api_output=0)
    assert_its_command_agrees(page)


def test_a_stores_price_changes_its_gain_in_cost(visit, tmp_path):
    store_sessions(tmp_path / "runs", "none", 1.0)
    store_sessions(tmp_path / "runs", "folder", 0.1, external=0.6)
    page = visit(load_results([tmp_path / "runs"], from_flags(["h100=2", "folder=0"])))
    assert page.text_content("[data-gain]") == "2.00×"
    type_in(page, folder=0.5)
    assert page.text_content("[data-gain]") == "1.60×"
    assert_its_command_agrees(page)
