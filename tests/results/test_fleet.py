"""A user of the builder's usual run sends 3⅓ requests a second, of 100 and 21 tokens."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from pertoken import store
from pertoken.records.request import Window
from pertoken.report import notes, tables
from pertoken.results import fleet
from pertoken.results.fleet import Copy, Sizing
from pertoken.results.loader import load_results
from pertoken.spec.load import Load
from pertoken.spec.price import price_of
from pertoken.spec.report_settings import ReportSettings, from_flags
from pertoken.spec.traffic import Traffic
from tests.results.builder import closed_loop, request, store_probe, store_run, trial
from tests.spec.test_traffic import write_log

VECTORS = json.loads((Path(__file__).parents[1] / "data/fleet-vectors.json").read_text("utf-8"))


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_the_figures_are_those_worked_out_by_hand(vector):
    sizing, copy = msgspec.convert(vector, Sizing), msgspec.convert(vector["copy"], Copy)
    assert sizing.figures(copy) == approx(vector["expected"])
    assert tuple(vector["expected"]) == fleet.KEYS


@given(st.floats(0.1, 50), st.floats(0.1, 1), st.floats(0.1, 9), st.floats(0, 1), st.floats(0, 1))
def test_the_api_wins_just_below_the_break_even_and_never_above(rate, shape, usd, power, headroom):
    copy = Copy(
        rate=rate,
        fixed_usd_per_hour=usd,
        busy_usd_per_hour=power,
        total_tokens=1000,
        api_usd_per_million_total=0.3,
    )

    def at(peak):
        return Sizing(Traffic(peak=peak, mean=peak * shape), headroom).figures(copy)

    def saving(peak):
        return at(peak)["api_usd_per_month"] - at(peak)["usd_per_month"]

    step, turn = rate / (1 + headroom), at(1)["break_even_peak_rate"]
    if turn is None:
        assert all(saving(step * copies) < 0.01 for copies in (0.5, 1, 2, 1000))
    else:
        after_steps = [step * (turn // step + copies + 1e-6) for copies in range(1, 6)]
        assert saving(turn * (1 - 1e-7)) < 0 < min(map(saving, [turn * (1 + 1e-7), *after_steps]))


@pytest.fixture
def small_and_large(tmp_path):
    """One copy serves 13⅓ requests a second on an L4, and 80 on an H200."""
    store_run(tmp_path, trial("l4"))
    store_run(tmp_path, trial("h200", concurrency=24))
    return "l4=1", "h200=3"


@pytest.mark.parametrize(
    ("traffic", "answer"),
    [
        ("5", "1 L4 GPU, $730 a month; the API would cost $2,418."),
        ("peak=100,mean=10", "2 H200 GPUs, $4,380 a month; the API would cost $4,836."),
    ],
)
def test_the_lowest_monthly_bill_wins(report, small_and_large, traffic, answer):
    [ranking] = report(*small_and_large, traffic=traffic, api_price="1/4").rankings
    assert (ranking.answer, ranking.winner) == (answer, ranking.trials[0])
    assert [row.verdict for row in ranking.rows] == ["winner", None]


def test_without_traffic_there_is_no_fleet(report, small_and_large):
    [ranking] = report(*small_and_large, api_price="1/4", headroom="50%").rankings
    assert ranking.winner.row.gpu == "h200"
    assert {getattr(row, key) for row in ranking.rows for key in fleet.KEYS} == {None}


def test_without_prices_the_fewest_gpus_come_first_and_nothing_wins(report, small_and_large):
    [ranking] = report(traffic="100").rankings
    assert (ranking.answer, ranking.winner) == ("2 H200 GPUs, with no price.", None)


def test_at_its_tie_price_a_fleet_costs_what_the_winner_does(report, small_and_large):
    assert report(*small_and_large, traffic="5").rankings[0].rows[1].tie_usd_per_gpu_hour == 1


def test_a_set_up_ties_if_noise_could_save_it_a_copy_but_never_with_itself(tmp_path, report):
    for gpu, users in ("l4", 4), ("l4", 3), ("a10", 4):
        store_run(tmp_path, trial(gpu, concurrency=users), closed_loop(120, users))

    def verdicts(traffic):
        results = report("l4=1", "a10=1.5", traffic=traffic, headroom="0")
        return [(row.gpu, row.verdict) for row in results.rankings[0].rows]

    assert verdicts("5") == [("l4", "winner"), ("l4", None), ("a10", None)]
    assert verdicts("13.5") == [("l4", "winner"), ("l4", None), ("a10", "tie")]


def test_only_a_load_that_may_win_sizes_a_fleet(tmp_path, report):
    store_probe(tmp_path, "rate", concurrency=16)
    store_probe(tmp_path, "rate", rate=20, ttft=0.5)
    store_probe(tmp_path, "rate", rate=10, answer=True)
    [ranking] = report("h100=2", slo=["p99_ttft=200ms"], traffic="39", api_price="1/4").rankings
    assert [row.copies_needed for row in ranking.rows] == [5, None, None]
    assert ranking.rows[0].api_usd_per_month == approx(39 * 2.628 * 184)
    assert not any("Its rate comes from" in caveat for caveat in ranking.caveats)
    [ranking] = report("h100=2", slo=["p99_ttft=1ms"], traffic="39").rankings
    assert {row.copies_needed for row in ranking.rows} == {None}
    assert ranking.answer.startswith("No valid run meets")


def test_a_probe_that_meets_the_slo_and_cannot_win_is_explained(tmp_path, report):
    store_probe(tmp_path, "rate", concurrency=16)
    store_probe(tmp_path, "rate", rate=20, ttft=0.5, answer=True)
    [ranking] = report("h100=2", slo=["p99_ttft=200ms"], traffic="39").rankings
    assert not ranking.winner
    assert ranking.answer.startswith("Only probes meet P99 TTFT ≤ 200 ms")


def test_a_copy_is_not_sized_for_more_than_it_was_sent(tmp_path, report):
    """A queue from before the window drains in it, so 103 requests end and 100 arrive."""
    slow = dict.fromkeys(range(15, 18), 0.5)
    requests = [request(n, n / 10, slow.get(n, 0.05), planned=n / 10) for n in range(130)]
    client = {"window": Window(start=2, end=12)}
    store_run(tmp_path, trial(load=Load(steady=True, rate=10)), requests, (), client)
    [ranking] = report("h100=2", traffic="102", headroom="0", api_price="1/4").rankings
    [row] = ranking.rows
    assert (row.request_throughput, row.copies_needed) == (approx(10.3), 11)
    assert row.api_usd_per_month == approx(102 * 2.628 * 184)
    assert "Each serves 10 requests a second" in ranking.caveats[0]


@pytest.mark.parametrize(
    ("load", "source"),
    [
        (Load(concurrency=4), "a closed loop"),
        (Load(requests=120), "one burst"),
        (Load(rate=2), "a fixed load"),
    ],
)
def test_a_rate_that_was_not_searched_for_says_so(tmp_path, report, load, source):
    paced = [request(n, n / 2, planned=n / 2) for n in range(120)] if load.rate else None
    store_run(tmp_path, trial(load=load), paced)
    caveats = " ".join(report("h100=2", traffic="40").rankings[0].caveats)
    assert f"Its rate comes from {source}" in caveats
    assert "No SLO was set" in caveats


def test_a_copy_is_what_is_billed(tmp_path, report):
    of = trial(gpu_count=8, replicas=2)
    store_run(tmp_path, of, used_gpus=trial(gpu_count=2).gpus)
    for bill, gpus in ("host", 16), ("used", 4):
        [row] = report("h100=2", traffic="20", bill=bill).rows
        assert (row.copies_needed, row.gpus_needed, row.usd_per_month) == (2, gpus, gpus * 1460)


def test_a_fleet_of_cpus_has_no_column_of_gpus(tmp_path, report):
    store_run(tmp_path, trial("cpu"))
    shown = [column.key for column in tables.fleet(report("cpu=1", traffic="20").rows)]
    assert shown[:2] == ["copies_needed", "fleet_utilization"]


def test_a_copy_that_is_too_large_for_the_traffic_says_so(tmp_path, report):
    store_run(tmp_path, trial(gpu_count=8))
    caveats = " ".join(report("h100=2", traffic="4").rankings[0].caveats)
    assert "About 3 of its 8 replicas would be enough" in caveats


def test_owned_gpus_pay_for_power_by_the_traffic_and_not_by_utilization(row_of):
    """The purchase costs $1 an hour. Flat out, at 13⅓ a second, the power costs $0.10."""
    keys = {"purchase": "26280", "lifetime": "3y", "electricity": "0.10", "watts": "1000"}
    owned = ReportSettings(prices={"h100": price_of(keys)})
    for utilization in None, "20%":
        row = row_of(settings=from_flags(traffic="20", utilization=utilization).over(owned))
        assert (row.usd_per_month, row.scaled_usd_per_month) == (approx(730 * 2.15), None)


def test_stored_traffic_needs_no_log_and_names_other_lengths(tmp_path):
    store_run(results := tmp_path / "results")
    log = write_log(tmp_path / "log.csv")
    store.write_report_settings(results, from_flags(["h100=2"], traffic=str(log)))
    log.unlink()
    found = load_results([results])
    assert found.rankings[0].answer == "1 H100 SXM GPU, $1,460 a month."
    assert "average 900 input and 50 output tokens" in " ".join(found.rankings[0].caveats)
    assert "log.csv has 1,296 requests" in " ".join(notes.of_settings(found))
    assert load_results([results], from_flags(traffic="20")).rows[0].copies_needed == 2


def test_a_log_with_only_input_lengths_is_compared_by_those(tmp_path, report):
    store_run(tmp_path)
    log = write_log(tmp_path / "log.csv", "created_at,prompt_tokens,latency")
    caveats = " ".join(report("h100=2", traffic=str(log)).rankings[0].caveats)
    assert "average 900 input tokens, but" in caveats


def test_folders_share_one_traffic(tmp_path):
    for gpu, traffic in ("l4", "5"), ("a10", "20"):
        store_run(tmp_path / gpu, trial(gpu))
        store.write_report_settings(tmp_path / gpu, from_flags(traffic=traffic))
    rows = load_results([tmp_path / "l4", tmp_path / "a10"]).rows
    assert [row.copies_needed for row in rows] == [2, 2]
