"""A hosted API is priced per token, and ranked with the hardware."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.errors import InputError
from pertoken.results.loader import load_results
from pertoken.spec.price_api import ApiPrice
from pertoken.spec.report_settings import from_flags
from pertoken.spec.workload import Random
from pertoken.study.export import choose
from tests.results.builder import closed_loop, store_hosted, store_run, trial


def ranked(folder, *prices, **flags):
    (ranking,) = load_results([folder], from_flags(prices, **flags)).rankings
    return ranking


def test_each_cost_divides_the_whole_bill(tmp_path):
    store_hosted(tmp_path, "2/10")
    (row,) = ranked(tmp_path).rows
    # A request has 100 tokens in and 21 out, which cost 410 millionths of a dollar.
    assert (row.usd_per_million_output, row.usd_per_million_total) == pytest.approx(
        (410 / 21, 410 / 121)
    )
    assert (row.split_usd_per_million_input, row.split_usd_per_million_output) == (2, 10)
    assert (row.hosted, row.usd_per_hour, row.gpu_count, row.findings) == (True, None, None, ())


@pytest.mark.parametrize(("price", "per_input"), [("2/10/0.5", 1.1), ("2/10", 2)])
def test_cached_input_is_cheaper_only_if_it_has_a_price(tmp_path, price, per_input):
    store_hosted(tmp_path, price, closed_loop(cached_tokens=60))
    (row,) = ranked(tmp_path).rows
    assert row.usd_per_million_total == pytest.approx((100 * per_input + 210) / 121)


def test_a_reports_settings_leave_its_price_alone(tmp_path):
    store_hosted(tmp_path, "2/10")
    (row,) = ranked(tmp_path, "acme=5", utilization="10%", api_price="9/9").rows
    assert row.usd_per_million_total == pytest.approx(410 / 121)


@pytest.mark.parametrize(("rent", "winner"), [(3, "1×H100 SXM"), (30, "acme API")])
def test_it_is_ranked_with_gpus_though_it_needs_other_fields(tmp_path, rent, winner):
    store_run(tmp_path)
    fields = {"endpoint": "chat", "ignore_eos": False, "legacy_max_tokens": True}
    theirs = Random(input_tokens=100, output_tokens=21, **fields)
    store_hosted(tmp_path, of=trial(workload=theirs))
    ranking = ranked(tmp_path, f"h100={rent}")
    assert len(ranking.rows) == 2
    assert ranking.answer.startswith(f"{winner} at concurrency 4 is cheapest")
    assert "ignore_eos" in (caveats := " ".join(ranking.caveats))
    assert "legacy" not in caveats


def test_replies_of_another_length_are_pointed_out(tmp_path):
    store_run(tmp_path)
    store_hosted(tmp_path, requests=closed_loop(outputs=11, asked_output_tokens=None))
    assert "those of acme API 100 and 11" in " ".join(ranked(tmp_path, "h100=3").caveats)


def test_it_wins_at_low_traffic_and_needs_no_fleet(tmp_path):
    store_run(tmp_path)
    store_hosted(tmp_path)
    api, gpu = ranked(tmp_path, "h100=3", traffic="1").rows
    assert (api.hosted, api.copies_needed, gpu.copies_needed) == (True, None, 1)
    assert api.usd_per_month == pytest.approx(410e-6 * 730 * 3600)
    assert not ranked(tmp_path, "h100=3", traffic="10").rows[0].hosted


def test_runs_at_two_prices_are_not_repeats(tmp_path):
    store_hosted(tmp_path, "2/10")
    store_hosted(tmp_path, "1/5", of=trial(repeat=1))
    assert [row.split_usd_per_million_output for row in ranked(tmp_path).rows] == [5, 10]


def test_export_passes_over_it(tmp_path):
    store_hosted(tmp_path, "0.01/0.01")
    with pytest.raises(InputError, match="nothing to deploy"):
        choose(load_results([tmp_path]), None)
    store_run(tmp_path)
    assert choose(load_results([tmp_path], from_flags(["h100=3"])), None).trial.row.gpu


@given(st.lists(st.integers(0, 10**9).map(lambda n: n / 10**6), min_size=2, max_size=3))
def test_a_price_reads_back_from_its_text(amounts):
    price = ApiPrice(**dict(zip(("input", "output", "cached_input"), amounts, strict=False)))
    assert ApiPrice.parse(price.text) == price
