"""The builder's usual run gives 280 output and 1,333⅓ input tokens a second."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from pertoken.results import cost
from pertoken.results.row import Row
from pertoken.spec.price import price_of
from pertoken.spec.report_settings import ApiPrice, ReportSettings, from_flags
from pertoken.spec.trial import Gpus
from tests.results.builder import closed_loop, gpu_samples, store_run, trial

OWNED = {"purchase": "26280", "lifetime": "3y", "electricity": "0.10", "pue": "1.5"}
speeds = st.floats(0.01, 1e6)


def row(outputs=1000.0, inputs=3000.0, **fields):
    usual = {"id": "run", "source": "measured", "host": "lab", "gpu": "h100-sxm", "gpu_count": 8}
    return Row(output_throughput=outputs, total_token_throughput=inputs + outputs, **usual | fields)


def owned(**fields):
    return {"h100": price_of(OWNED | fields)}


@given(speeds, speeds, st.floats(0.01, 100), st.floats(0.01, 1), st.floats(0, 5))
def test_every_way_to_price_the_tokens_adds_up_to_the_bill(outputs, inputs, usd, share, ratio):
    settings = ReportSettings(
        prices={"h100": price_of({"price": f"{usd:.15e}"})},
        utilization=share,
        input_price_ratio=ratio,
    )
    priced = cost.priced(row(outputs, inputs), settings)
    out, into = (speed * 3600 * share / 1e6 for speed in (outputs, inputs))
    assert priced.usd_per_hour == approx(8 * usd)
    assert priced.usd_per_million_output * out == approx(8 * usd)
    assert priced.usd_per_million_total * (out + into) == approx(8 * usd)
    shares = priced.split_usd_per_million_input * into, priced.split_usd_per_million_output * out
    assert sum(shares) == approx(8 * usd)
    assert priced.split_usd_per_million_input == approx(ratio * priced.split_usd_per_million_output)


@pytest.mark.parametrize(
    ("prices", "bill", "usd"),
    [
        (["h100=2"], None, 16),
        (["h100=2"], "used", 4),
        (["h100=730/month"], None, 8),
        (["h100=20/machine-hour"], None, 20),
        (["h100=20/machine-hour"], "used", 5),
        (["h100=2", "H100 SXM=3"], None, 24),
        (["h100=2", "LAB=1"], None, 8),
        (["h100=0"], None, 0),
        (["h100-pcie=2", "h200=2"], None, None),
    ],
)
def test_the_hourly_bill_of_a_host_with_two_of_eight_gpus_in_use(prices, bill, usd):
    assert cost.priced(row(gpus_used=2), from_flags(prices, bill=bill)).usd_per_hour == approx(usd)


def test_a_later_price_wins_over_a_closer_name():
    settings = from_flags(["h100=1"]).over(from_flags(["H100 SXM=3", "lab=5"]))
    assert cost.priced(row(), settings).usd_per_hour == 8


def test_a_host_named_after_another_gpu_does_not_take_its_price():
    assert cost.priced(row(host="b200"), from_flags(["b200=9"])).usd_per_hour is None


def test_each_node_of_an_allocation_is_a_machine():
    hardware = cost.Hardware((Gpus("h100-sxm", 16),), machines=2)
    assert cost.bill_of(row(), from_flags(["h100=20/node-hour"]), hardware).usd_per_hour == 40


def test_pools_of_two_kinds_and_a_store_are_all_paid_for():
    hardware = cost.Hardware((Gpus("h100-sxm", 2), Gpus("l40s", 4)))
    prices = ["h100=2", "l40s=0.5", "redis=73/month"]

    def usd(prices):
        return cost.bill_of(row(kv_cache="redis"), from_flags(prices), hardware).usd_per_hour

    assert (usd(prices), usd(prices[:2]), usd(prices[1:])) == (approx(6.1), 6, None)
    assert cost.priced(row(kv_cache="redis"), from_flags(prices[:2])).has("unpriced")


def test_owned_hardware_pays_for_its_power_only_while_it_serves():
    settings = ReportSettings(prices=owned(watts="700", other_watts="100"), utilization=0.5)
    kilowatts = 8 * (0.1 + 0.7 * 0.5)
    assert cost.priced(row(), settings).usd_per_hour == approx(8 + kilowatts * 1.5 * 0.10)


def test_a_rental_price_over_an_owned_gpu_pays_no_electricity():
    settings = from_flags(["h100-sxm=2"]).over(ReportSettings(prices=owned(watts="700")))
    assert cost.priced(row(), settings).usd_per_hour == 16


def test_measured_power_replaces_the_stated(row_of):
    requests = closed_loop()
    priced = row_of(
        trial(), requests, gpu_samples(requests), settings=ReportSettings(prices=owned(watts="700"))
    )
    assert priced.usd_per_hour == approx(1 + 0.4 * 1.5 * 0.10)


def test_unknown_power_is_not_free():
    priced = cost.priced(row(), ReportSettings(prices=owned()))
    assert priced.usd_per_hour is None
    assert "watts" in priced.findings[0].remedy


@pytest.mark.parametrize("prices", [from_flags(["h100=1"]).prices, owned(watts="700")])
def test_at_the_break_even_volume_both_bills_are_equal(prices):
    api = {"*": ApiPrice(input=1, output=5)}
    priced = cost.priced(row(), ReportSettings(prices=prices, api_prices=api))
    assert priced.api_usd_per_million_total == approx(2)
    busy = priced.break_even_million_tokens_per_month / (4000 * 3600 * 730 / 1e6)
    then = cost.priced(row(), ReportSettings(prices=prices, utilization=busy))
    assert then.usd_per_million_total == approx(2)


def test_hardware_that_is_dearer_flat_out_never_breaks_even():
    priced = cost.priced(row(), from_flags(["h100=1"], api_price="0.1/0.4"))
    assert priced.api_usd_per_million_total < priced.usd_per_million_total
    assert priced.break_even_million_tokens_per_month is None


@pytest.mark.parametrize(("utilization", "volume"), [("30%", 2920), ("20%", None)])
def test_a_volume_that_it_does_not_serve_is_no_break_even(utilization, volume):
    """$8 an hour buys 4 million tokens of the API, and the hardware serves 14.4 flat out."""
    settings = from_flags(["h100=1"], api_price="1/5", utilization=utilization)
    assert cost.priced(row(), settings).break_even_million_tokens_per_month == approx(volume)


@pytest.mark.parametrize("theirs", [["h200=9"], ["h200=50/machine-hour"], []])
def test_at_its_tie_price_a_gpu_costs_what_the_winner_does(tmp_path, report, theirs):
    store_run(tmp_path, trial("h100-sxm", 2))
    store_run(tmp_path, trial("h200", 4), closed_loop(tpot=0.005))
    winner, other = report("h100=2", *theirs, utilization="60%").rows
    assert (winner.verdict, winner.tie_usd_per_gpu_hour) == ("winner", approx(2))
    again = report("h100=2", f"h200={other.tie_usd_per_gpu_hour:.9f}", utilization="60%").rows
    assert again[1].usd_per_million_output == approx(winner.usd_per_million_output)
