"""We must serve Qwen3-32B to 40 requests a second at peak and 8 at night, within our SLO.

Which GPU, how many, what does it cost a month, and is an API cheaper? With 20% of headroom, a
fleet must sustain 48 a second. The mean is 24, so a month of 730 hours has 63,072,000 requests.
"""

import json
import math
import sys

import pytest
import yaml
from pytest import approx  # noqa: PT013

import pertoken as api
from pertoken.cli import _status
from pertoken.cli.init import EXAMPLES
from pertoken.study.reader import read_study
from tests.spec.test_traffic import write_log
from tests.study.configs import MODELS

MODEL = "Qwen/Qwen3-32B"
# Each request has 1,000 tokens at $0.29 a million, and 300 at $0.59.
API_USD = 63_072_000 * 0.000467
PRICES = {"h100-sxm": 1.91, "h200": 2.06}
QUESTION = (
    "--gpu h100 --gpu h200 --price h100=1.91 --price h200=2.06 --input-tokens 1000 "
    "--output-tokens 300 --slo p99_ttft=2s,p99_tpot=50ms --traffic peak=40,night=8 "
    "--api-price 0.29/0.59"
)


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    (tmp_path / MODEL).mkdir(parents=True)
    (tmp_path / MODEL / "config.json").write_text(json.dumps(MODELS[MODEL]))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `pertoken plan` in this process, and give its output on one line."""

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["pertoken", "plan", MODEL, *flags.split()])
        assert not _status("plan")
        return " ".join(capsys.readouterr().out.split())

    return run


def plan(traffic, **keys):
    usual = {"input_tokens": 1000, "output_tokens": 300, "prices": PRICES, "gpus": [*PRICES]}
    return api.plan(MODEL, traffic=traffic, **usual | keys)


@pytest.mark.slow
def test_plan_answers_it(command, tmp_path):
    rows = json.loads(command(f"{QUESTION} --json --write-study next.yaml"))
    sized = [row for row in rows if row["meets_slo"]]
    assert {row["gpu"] for row in sized} == set(PRICES)
    assert all(row["copies_needed"] is None for row in rows if row not in sized)
    for row in sized:
        gpus = math.ceil(48 / row["request_rate"]) * row["gpu_count"]
        assert row["gpus_needed"] == gpus
        assert row["usd_per_month"] == approx(gpus * PRICES[row["gpu"]] * 730)
        assert row["api_usd_per_month"] == approx(API_USD)
    assert rows[0]["verdict"] == "winner"
    assert rows[0]["usd_per_month"] == min(row["usd_per_month"] for row in sized)
    said = command(QUESTION)
    fleet = f"{rows[0]['gpus_needed']} H200 GPUs, ${rows[0]['usd_per_month']:,.0f} a month"
    assert f"{fleet} (predicted); the API would cost $29,455." in said
    assert "That rate is a prediction: its 80% interval means" in said
    settings = read_study(tmp_path / "next.yaml").report_settings
    assert (settings.traffic.mean, settings.api_price(MODEL).output) == (approx(24), 0.59)


@pytest.mark.real(uses="two simulated hosts in real time")
def test_a_rehearsal_of_the_packaged_study_answers_it(pertoken, tmp_path):
    """A fixed rate takes the place of the search, and no pause of this machine misses the SLO."""
    study = yaml.safe_load(EXAMPLES["fleet"].read_text())
    study["load"] = {"rate": 2.6, "arrivals": "constant", "duration": "30s", "steady": True}
    study["slo"] = {"p99_ttft": "10m"}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    done = pertoken("run", "--simulate", "--speed-up", "40", "-o", "runs")
    said = " ".join(done.stdout.split())
    # 48 / 2.6 is 18.5, so 19 copies. Each has two GPUs, and 38 × $1.91 × 730 is $52,983.40.
    assert "38 H100 SXM GPUs, $52,983 a month (simulated); the API would cost $29,455." in said
    assert "The API saves $23,529 a month." in said
    rows = api.load_runs("runs")
    bills = {row.gpu: row.usd_per_month for row in rows}
    assert bills == approx({"h100-sxm": 52_983.4, "h200": 57_144.4})
    assert api.winner(rows).served_usd_per_million_output == approx(52_983.4 / (63.072 * 300))


def test_a_cheaper_gpu_wins_at_low_traffic():
    slo = {"p99_ttft": "2s", "p99_tpot": "50ms"}
    low, high = (api.winner(plan(traffic, slo=slo, gpu_count=1)) for traffic in (0.2, 40))
    assert (low.gpu, low.usd_per_month, high.gpu) == ("h100-sxm", approx(1.91 * 730), "h200")


def test_a_plan_says_what_could_overturn_its_answer(command):
    """The interval has one or two H100s, at $1,460 each. The API costs $2,422 or more."""
    flags = "--gpu h100 --gpu h200 --gpu-count 1 --price h100=2 --traffic 3 --api-price"
    said = command(f"{flags} 0.3/0")
    assert "This hardware has no price, and was left out: H200." in said
    assert "either the fleet or the API may be cheaper" in said
    assert "either the fleet" not in command(f"{flags} 3/0")


def test_without_an_slo_a_plan_sizes_for_the_highest_rate_that_holds():
    row = plan(40, gpus=["h200"], gpu_count=1)[0]
    assert 0.8 < row.request_rate / row.saturation_rate <= 0.95
    assert row.copies_needed == math.ceil(48 / row.request_rate)


def test_a_rate_that_is_too_high_sizes_nothing():
    assert {row.copies_needed for row in plan(40, rate=500, gpu_count=1)} == {None}


def test_a_log_gives_a_plan_the_lengths_that_are_not_typed(command, tmp_path):
    log = write_log(tmp_path / "log.csv")
    row = api.plan(MODEL, gpus="h200", gpu_count=1, output_tokens=128, traffic={"path": log})[0]
    assert row.mean_lengths == (900, 128)
    said = command("--gpu h200 --gpu-count 1 --traffic log.csv --input-tokens 1024")
    assert "1,024 in, 50 out" in said
    assert "The log's requests average 900 input and 50 output tokens" in said
