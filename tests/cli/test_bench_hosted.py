"""`bench` against a stand-in for a hosted API, and against servers that generate nothing."""

import json
from pathlib import Path

import pytest

import pertoken
from pertoken.errors import InputError
from pertoken.results.loader import load_results
from tests.load.fake import FakeServer, steady

API_PRICE = {"input": 1, "output": 2}


def strict(call):
    for field in ("ignore_eos", "max_completion_tokens", "stream_options"):
        if field in call.body:
            return call.answer(400, {"error": {"message": f"property '{field}' is unsupported"}})
    return steady(prompt_tokens=9)(call)


def pooling(call):
    usage = {"prompt_tokens": 18, "total_tokens": 18}
    call.answer(200, {"data": [{"embedding": [0.1]}] * 2, "results": [{}] * 2, "usage": usage})


def test_its_advice_leads_to_a_run_that_a_strict_api_accepts(bench):
    flags = "--backend openai-chat --model fake --api-price 1/2 --json"
    with FakeServer(strict, other=lambda call: call.answer(404, {})) as api:
        for advice in (
            "--no-ignore-eos",
            "--legacy-max-tokens",
            """--extra-body '{"stream_options": null}'""",
        ):
            refused = bench(f"{api.url}/v1/openai", flags)
            assert refused.status == 1
            assert any(f"give {advice}" in each["remedy"] for each in refused.row["findings"])
            flags += f" {advice}"
        done = bench(f"{api.url}/v1/openai", flags)
    assert {call.path for call in api.calls} == {"/v1/openai/chat/completions"}
    assert (done.status, done.row["usd_per_million_total"]) == (0, pytest.approx(15 / 12))


@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "OPENAI_API_KEY"), (404, "Check the URL"), (500, "server's log")]
)
def test_a_wrong_key_or_path_is_not_blamed_on_the_load(bench, status, remedy):
    with FakeServer(lambda call: call.answer(status, {})) as api:
        assert remedy in bench(api.url, "--json").row["findings"][0]["remedy"]


def test_a_folder_keeps_the_price_with_the_run(bench):
    with FakeServer(steady(prompt_tokens=9)) as server:
        bench(server.url, "--gpu h100 --price 3 -o runs")
        assert "a hosted API" in bench(server.url, "--api-price 1/2 --label acme -o runs").out
    (ranking,) = load_results([Path("runs")]).rankings
    gpu, api = sorted(ranking.rows, key=lambda row: row.hosted)
    assert api.usd_per_million_output == pytest.approx(15 / 3)
    assert (gpu.usd_per_hour, gpu.api_usd_per_million_total) == (3, None)


def test_with_a_gpu_the_price_is_only_compared(bench):
    with FakeServer(steady(prompt_tokens=9)) as server:
        row = bench(server.url, "--gpu h100 --price 3 --api-price 1/2 --json").row
    assert (row["hosted"], row["api_usd_per_million_total"]) == (False, pytest.approx(15 / 12))


def test_python_measures_an_api_too():
    names = {"model": "acme/Widget-8B", "served_model_name": "fake", "label": "acme"}
    small = {"workload": {"kind": "random", "input_tokens": 9, "output_tokens": 3}}
    small["load"] = {"concurrency": 1, "requests": 2}
    with FakeServer(steady(prompt_tokens=9)) as server:
        (row,) = pertoken.bench(server.url, **names, **small, api_prices={"*": API_PRICE})
    assert (row.model, row.host, server.calls[0].body["model"]) == (names["model"], "acme", "fake")
    assert row.usd_per_million_total == pytest.approx(15 / 12)


def test_rate_limits_have_a_line(bench):
    def limited(call):
        return call.answer(429, {"error": "slow down"}) if call.number else steady()(call)

    with FakeServer(limited) as server:
        outcome = bench(server.url)
    assert "Rate-limited requests (HTTP 429):        3" in outcome.out
    assert (outcome.status, len(server.calls)) == (1, 4)


@pytest.mark.parametrize("backend", ["openai-embeddings", "vllm-rerank"])
def test_a_run_without_output_shows_and_saves_no_figure_of_it(bench, backend):
    dataset = "random-rerank" if "rerank" in backend else "random"
    flags = f"--backend {backend} --dataset-name {dataset} --input-len 9 --random-batch-size 2"
    saving = "--save-result --save-detailed --result-filename r.json --percentile-metrics ttft"
    with FakeServer(pooling) as server:
        outcome = bench(server.url, f"{flags} --num-prompts 8 --api-price 0.02/0 {saving}")
    assert "USD per million input tokens:            0.0200" in outcome.out
    assert "Left out ttft" in outcome.err
    assert not [word for word in ("TTFT", "TPOT", "utput", "nan") if word in outcome.out]
    result = json.loads(Path("r.json").read_text())
    assert (result["total_input_tokens"], result["total_input_sequences"]) == (72, 8)
    assert len(result["latencies"]) == len(result["queue_times"]) == 4
    assert result.keys().isdisjoint({"ttfts", "output_throughput"})


def test_an_slo_on_tokens_is_refused_before_embeddings_are_sent(bench):
    with FakeServer(pooling) as server, pytest.raises(InputError, match="like p99_e2el"):
        bench(server.url, "--backend openai-embeddings --slo p99_ttft=1s")
    assert not server.calls
