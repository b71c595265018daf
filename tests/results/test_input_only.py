"""Embedding and rerank runs generate nothing, so they are priced by their input."""

import msgspec
import pytest
from msgspec.structs import replace

from pertoken.records.request import Window
from pertoken.results.loader import load_results
from pertoken.spec.load import Load
from pertoken.spec.report_settings import from_flags
from tests.results.builder import embeddings, gpu_samples, store_hosted, store_run

PRICES = from_flags(["h100=3.6", "l4=0.72"])


@pytest.mark.parametrize("steady", [False, True])
def test_a_row_has_a_cost_of_input_and_no_figure_of_output(tmp_path, steady):
    of, requests = embeddings(concurrency=8, load=Load(concurrency=8, steady=steady))
    client = {"window": Window(start=0.55, end=2.55)} if steady else {}
    store_run(tmp_path, of, requests, gpu_samples(requests), client)
    (row,) = load_results([tmp_path], PRICES).rows
    assert row.usd_per_million_total == pytest.approx(1000 / 8000, rel=0.01)
    assert row.split_usd_per_million_input == row.usd_per_million_total
    assert row.median_e2el_ms == pytest.approx(100)
    known = [key for key, value in msgspec.structs.asdict(row).items() if value is not None]
    words = ("output", "ttft", "tpot", "itl", "per_user")
    assert [key for key in known if any(word in key for word in words)] == []
    assert {finding.code for finding in row.findings} <= {"not-saturated"}


def test_gpus_and_an_api_are_ranked_by_input(tmp_path):
    store_run(tmp_path, *embeddings("h100-sxm", 8))
    store_run(tmp_path, *embeddings("l4", 4))
    of, requests = embeddings()
    store_hosted(tmp_path, "0.1/0", requests, of)
    (ranking,) = load_results([tmp_path], PRICES).rankings
    assert [row.ranked_cost for row in ranking.rows] == pytest.approx([0.05, 0.1, 0.125])
    assert ranking.answer.endswith("$0.0500 per million input tokens.")


def test_repeats_get_an_interval_of_their_input(tmp_path):
    for repeat, tokens in enumerate((99, 101)):
        of, requests = embeddings(repeat=repeat)
        store_run(tmp_path, of, [replace(each, input_tokens=tokens) for each in requests])
    (trial,) = load_results([tmp_path], PRICES).trials
    assert trial.row.input_throughput_low < 4000 < trial.row.input_throughput_high
    assert trial.row.output_throughput_high is None


def test_an_slo_on_ttft_says_what_to_limit_instead(tmp_path):
    store_run(tmp_path, *embeddings())
    settings = from_flags(slo=["p99_ttft=1s"]).over(PRICES)
    assert load_results([tmp_path], settings).rankings[0].answer.endswith("limit E2EL.")
