import pytest

from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.report.outputs import on_screen
from tests.results.builder import store_probe, store_run, trial


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_terminal_of_any_width_shows_whole_figures(priced, width):
    results = priced()
    text = on_screen(results, width)
    assert max(map(len, text.splitlines())) <= width
    assert all(f"{row.output_throughput:,.0f}" in text for row in results.rows if row.verdict)


def test_a_sized_search_stays_a_table_in_80_columns(tmp_path):
    store_probe(tmp_path, "rate", rate=12.5, answer=True)
    store_probe(tmp_path, "rate", rate=20, ttft=0.5)
    settings = from_flags(["h100=2"], slo=["p99_ttft=200ms"], traffic="40", api_price="1/4")
    text = on_screen(load_results([tmp_path], settings), 80)
    winner = next(line for line in text.splitlines() if line.endswith("cheapest"))
    assert winner.split()[-5:] == ["4", "4", "$5,840", "$19,342", "cheapest"]
    assert text.count("too slow") == 1


def test_probes_are_explained_only_where_there_are_some(tmp_path):
    store_probe(tmp_path, "rate", rate=12.5, answer=True)
    assert "marked probe" not in on_screen(load_results([tmp_path]), 200)
    store_probe(tmp_path, "rate", rate=20)
    assert "marked probe" in on_screen(load_results([tmp_path]), 200)


def test_the_prices_of_two_hosts_with_one_gpu_are_told_apart(tmp_path):
    for host in "east", "west", "other":
        store_run(tmp_path, trial(host=host))
    settings = from_flags(["east=2", "west=2", "h100=3"], headroom="30%")
    lines = {line.strip() for line in on_screen(load_results([tmp_path], settings), 80).split("\n")}
    assert lines >= {
        "H100 SXM: $2.00 per GPU-hour (on east)",
        "H100 SXM: $2.00 per GPU-hour (on west)",
        "H100 SXM: $3.00 per GPU-hour",
        "Headroom: it has no effect, because no traffic was given",
    }
