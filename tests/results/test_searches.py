import pytest

from pertoken.records.run import SearchFacts
from pertoken.report import tables
from pertoken.spec.load import Load
from tests.results.builder import closed_loop, store_probe, store_run, trial
from tests.results.test_ranking import PRICES, store


@pytest.fixture
def searched(tmp_path):
    store_probe(tmp_path, "rate", concurrency=32, ttft=0.05)
    store_probe(tmp_path, "rate", rate=20, ttft=0.1)
    store_probe(tmp_path, "rate", rate=40, ttft=0.3, answer=True)
    store_probe(tmp_path, "rate", rate=50, ttft=0.15)


def test_only_the_answer_of_a_search_wins(searched, report):
    [ranking] = report(*PRICES, slo=["p99_ttft=1s"]).rankings
    assert [row.verdict for row in ranking.rows] == ["winner", None, None, None]
    loads = tables.identity(ranking)[1].cells
    assert loads == ["answer 40/s", "probe 32", "probe 50/s", "probe 20/s"]
    assert "about 20 " in ranking.caveats[0]


def test_under_a_stricter_slo_a_lower_probe_of_the_same_kind_wins(searched, report):
    [ranking] = report(*PRICES, slo=["p99_ttft=200ms"]).rankings
    assert (ranking.winner.row.request_rate, ranking.winner.row.search) == (20, "probe")
    [ranking] = report(*PRICES, slo=["p99_ttft=60ms"]).rankings
    assert "The nearest is 1×H100 SXM at 20 requests/s" in ranking.answer


def test_a_probe_that_was_stopped_early_has_no_throughput_or_cost(tmp_path, report):
    store_probe(tmp_path, "rate", rate=50, ttft=2, window={"missed": {"p99_ttft": 1}})
    [ranking] = report(*PRICES, slo=["p99_ttft=1s"]).rankings
    [stopped] = ranking.trials
    shown = tables.costs(ranking.rows) + tables.throughputs(ranking.rows)
    assert not tables.known(shown)
    assert "The nearest is 1×H100 SXM at 50 requests/s, with P99 TTFT 2 s" in ranking.answer
    assert stopped.rough_throughput == pytest.approx(50 * 21, rel=0.05)


def test_an_unfinished_search_names_no_winner(tmp_path, report):
    store_probe(tmp_path, "concurrency", concurrency=8)
    assert report(*PRICES).rankings[0].answer.startswith("The search has no answer")


def test_searches_raise_no_findings_against_each_other(searched, tmp_path, report):
    store_probe(tmp_path, "rate", gpu="h200", concurrency=48)
    store_probe(tmp_path, "rate", gpu="h200", rate=60, answer=True)
    assert {finding.code for row in report(*PRICES).rows for finding in row.findings} == set()


def test_the_runs_of_a_whole_run_search_all_compete(tmp_path, report):
    for users in (4, 8):
        search = SearchFacts(goal="concurrency", answer=users == 4)
        store(tmp_path, "h200", concurrency=users, facts={"search": search})
    winner = report(*PRICES).rankings[0].winner.row
    assert (winner.max_concurrency, winner.search) == (8, "probe")


def test_a_probe_and_a_fixed_load_are_told_apart(tmp_path, report):
    store_probe(tmp_path, "concurrency", concurrency=4)
    store_run(tmp_path, trial(load=Load(concurrency=4, steady=True)), closed_loop())
    assert {each.name for each in report().trials} == {"1×H100 SXM", "1×H100 SXM, searched"}


def test_the_starts_of_a_trial_are_its_repeats(tmp_path, report):
    for start, starts in ((0, 1), (1, 2)):
        store_run(tmp_path, trial(start=start, starts=starts))
    results = report()
    assert [each.name for each in results.trials] == ["1×H100 SXM"]
    assert sorted(row.start for row in results.rows) == [0, 1]
