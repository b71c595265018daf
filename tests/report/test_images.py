import re
from xml.etree import ElementTree

import pytest

from pertoken import report
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.report.outputs import written
from tests.results.builder import store_probe


@pytest.mark.slow
def test_a_chart_names_its_series(priced, tmp_path):
    files = report.write(priced(), tmp_path / "{chart}.svg")
    frontier = next(file for file in files if file.name == "frontier-widget-8b.svg")
    assert {"1×H200", "1×RTX 5090"} <= set(ElementTree.parse(frontier).getroot().itertext())


def test_bars_on_a_sheet_use_their_room(priced, tmp_path):
    bars = re.findall(
        r'"bar" d="M[\d.]+,[\d.]+h([\d.]+)', written(priced(), tmp_path / "a.svg").read_text()
    )
    assert max(map(float, bars)) > 250


def test_the_bar_of_a_probe_that_is_cheaper_than_the_answer_says_so(tmp_path):
    store_probe(tmp_path / "runs", "rate", rate=20, answer=True)
    store_probe(tmp_path / "runs", "rate", concurrency=32)
    results = load_results([tmp_path / "runs"], from_flags(["h100=2"]))
    bars = report.write(results, tmp_path / "{chart}.svg")[0].read_text()
    assert re.findall(r"\$[\d.]+ · (\w+)<", bars) == ["cheapest", "probe"]


def test_a_chart_shows_only_what_its_runs_have(tmp_path):
    for rate in (10, 20):
        store_probe(tmp_path / "runs", "rate", rate=rate, answer=rate == 20)
    store_probe(tmp_path / "runs", "rate", gpu="h200", concurrency=4, ttft=0.5, answer=True)
    settings = from_flags(["h100=2", "h200=3"], slo=["p99_ttft=300ms"], traffic="40")
    files = report.write(load_results([tmp_path / "runs"], settings), tmp_path / "{chart}.svg")
    texts = {file.stem: set(ElementTree.parse(file).getroot().itertext()) for file in files}
    assert "too slow" in texts["bill-widget-8b"]
    assert {"P99 TTFT against rate", "1×H100 SXM"} <= texts["ttft-by-rate-widget-8b"]
    assert "1×H200" not in texts["ttft-by-rate-widget-8b"]
