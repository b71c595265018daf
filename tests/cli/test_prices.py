"""Price sheets and misspelt keys, through the commands that take prices."""

import json

import pytest

from tests.conftest import ROOT
from tests.results.builder import store_run

SHEETS = ROOT / "tests/data/prices"
MODEL = ROOT / "tests/data/release-1/models/dense"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("catalog_per_machine", "big-8, north, $24.00 an hour for 8 GPUs"),
        ("gpuhunt", "big-8, north, $24.00 an hour for 8 GPUs"),
        ("count_in_name", "$24.00 an hour for 8 GPUs"),
        ("ondemand", "on-demand price"),
    ],
)
@pytest.mark.slow
def test_report_prices_one_gpu_and_says_how(pertoken, tmp_path, name, said):
    store_run(tmp_path / "runs")
    done = pertoken("report", "runs", "--prices", SHEETS / f"{name}.csv", "--json")
    (row,) = json.loads(done.stdout)
    assert (row["usd_per_hour"], row["price_source"]) == (3, said)
    assert done.stderr == f"H100 SXM: $3.00 per GPU-hour ({said})\n"


def test_report_asks_what_a_price_beside_a_count_is_for(pertoken):
    done = pertoken("report", "runs", "--prices", SHEETS / "accelerator_count.csv")
    assert (done.returncode, "one GPU or of all 8?" in done.stderr) == (2, True)


def test_report_shows_its_choice_and_suggests_a_key(pertoken, tmp_path):
    store_run(tmp_path / "runs")
    (tmp_path / "a.csv").write_text("GPU,Region,Price\nh100,a,4.0\nh100,b,3.0\nh1000,a,1.0\n")
    done = pertoken("report", "runs", "--prices", "a.csv")
    assert "$3.00 per GPU-hour (cheapest of 2 on-demand offers, b)" in done.stdout
    assert done.stderr == 'The price of "h1000" matches no GPU or host; did you mean "h100"?\n'


def test_plan(pertoken):
    prices = ["--price", "H100:8=24", "--price", "b2000=5"]
    done = pertoken("plan", MODEL, "--gpu", "h100", "--gpu-count", 2, *prices, "--json")
    assert {row["usd_per_hour"] for row in json.loads(done.stdout)} == {6}
    assert 'did you mean "b200"?' in done.stderr
    assert "$24.00 an hour for 8 GPUs" in done.stderr


def test_a_dry_run(pertoken, tmp_path):
    (tmp_path / "study.yaml").write_text(
        f"hosts: {{box: {{gpu: h100, gpu_count: 2}}}}\ndeployments: [{MODEL}]\n"
        "load: {concurrency: 2}\nprices: {8x H100: 24, h2000: 3}\n"
    )
    done = pertoken("run", "--simulate", "--dry-run")
    assert 'did you mean "h200"?' in done.stderr
    assert "H100 SXM: $3.00 per GPU-hour" in done.stderr
