import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trustme

import pertoken
from pertoken.errors import InputError, ServerError
from pertoken.measure import server as readiness
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.load.fake import FakeServer, models, steady
from tests.workloads.samples import json_lines, write_tokenizer


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def listing(**card):
    def answer(call):
        found = call.path.endswith("/v1/models")
        call.answer(200 if found else 404, {"data": [card]})

    return answer


def test_a_url_is_enough_and_only_the_measured_completions_are_sent(bench, tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    with FakeServer(other=listing(id="alias", root=folder, max_model_len=99)) as server:
        row = bench(server.url, "--json").row
    assert [(call.body["model"], call.prompt_tokens) for call in server.calls] == [("alias", 8)] * 4
    assert (row["model"], row["max_model_len"], row["completed"]) == (folder, 99, 4)
    assert (row["gpu"], row["usd_per_hour"], row["request_rate"]) == (None, None, None)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_request_is_vllms(bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-ours")
    with FakeServer() as server:
        bench(f"{server.url}/llm/v1/", "--model m --served-model-name s --header X-A=b=c --min-p 0")
    call = server.calls[0]
    assert call.path == "/llm/v1/completions"
    assert (call.headers["authorization"], call.headers["x-a"]) == ("Bearer key-of-ours", "b=c")
    assert call.body == {
        "model": "s",
        "prompt": call.prompt,
        "max_tokens": 3,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "repetition_penalty": 1.0,
        "min_p": 0,
    }


def test_a_result_is_printed_when_every_request_fails(bench, closed_port):
    outcome = bench(closed_port, "--model m --save-result --result-filename r.json")
    assert outcome.status == 1
    assert "Failed requests:                         4 " in outcome.out
    assert "Connection refused" in outcome.out
    saved = json.loads(Path("r.json").read_text())
    assert (saved["completed"], saved["failed"], saved["mean_ttft_ms"]) == (0, 4, None)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, {}, "set OPENAI_API_KEY"),
        (404, {}, "name the model with --model"),
        (200, b"\xff<html>", "lists no model"),
        (200, {"data": []}, "lists no model"),
    ],
)
def test_a_server_that_lists_no_model_needs_one_named(bench, status, body, message):
    with FakeServer(other=lambda call: call.answer(status, body)) as server:
        with pytest.raises(InputError, match=message):
            bench(server.url)
        assert bench(server.url, "--model m").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-len 97", "max_model_len is 99"),
        ("-o file/results", "cannot write results to"),
        ("--save-result --result-dir file", "cannot save the result to file"),
        ("--tokenizer .", "found no tokenizer"),
        ("--price 2", '--price "2"'),
        ("--dataset-name custom --dataset-path file", "file: found no row: no JSON object"),
        ("--dataset-name sessions --working-set 2 --max-model-len 9999", "does not report"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(bench, flags, message):
    Path("file").write_text("text")
    other = listing(id="m", meta={"n_ctx": 99})
    with FakeServer(other=other) as server, pytest.raises(InputError, match=message):
        bench(server.url, flags)
    assert not server.calls


def test_an_unknown_certificate_is_named_with_both_ways_out(bench):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    with FakeServer(tls=context) as server:
        with pytest.raises(InputError, match=r"certificate of .* --ca-file, .* --insecure"):
            bench(server.url, "--model m")
        assert bench(server.url, "--ca-file ca.pem").status == 0
        assert bench(server.url, "--insecure").status == 0


def test_a_proxy_in_the_environment_is_not_used(bench, monkeypatch, closed_port):
    monkeypatch.setenv("HTTP_PROXY", closed_port)
    monkeypatch.setenv("NO_PROXY", "")
    with FakeServer() as server:
        assert bench(server.url).status == 0


def test_the_ready_check_waits_for_a_completion(bench, closed_port, monkeypatch):
    monkeypatch.setattr(readiness, "_RETRY_SECONDS", 0.05)

    def starting(call):
        return call.answer(503, {"error": "loading"}) if call.number < 2 else steady()(call)

    with FakeServer(starting) as server:
        row = bench(server.url, "--ready-check-timeout-sec 60 --num-warmups 2 --json").row
    assert (len(server.calls), row["completed"], row["failed"]) == (2 + 1 + 2 + 4, 4, 0)
    with pytest.raises(ServerError, match="was not ready in 1 s: cannot reach"):
        bench(closed_port, "--ready-check-timeout-sec 1")


def test_stored_runs_add_up_as_repeats_with_fresh_prompts_and_keep_their_price(bench):
    with FakeServer() as server:
        pooled = bench(server.url, "-o out --repeats 2 --gpu h100 --gpu-count 2 --price 3 --json")
        bench(server.url, "-o out --gpu h100 --gpu-count 2")
    assert (pooled.row["completed"], pooled.row["usd_per_hour"]) == (8, 6)
    rows = load_results([Path("out")]).rows
    assert sorted((row.repeat, row.usd_per_hour) for row in rows) == [(0, 6), (1, 6), (2, 6)]
    assert len({tuple(call.prompt.split()[:4]) for call in server.calls}) == 12


def test_an_assumed_gpu_count_is_a_warning_whenever_the_run_is_priced(bench):
    with FakeServer() as server:
        priced = bench(server.url, "--gpu h100 --price 3 --json")
        shown = bench(server.url, "--gpu h100 --price 3").out
        unpriced = bench(server.url, "--gpu h100 -o out --json")
        sure = [
            bench(server.url, f"--gpu h100 {flags} --json")
            for flags in ("--gpu-count 1 --price 3", "--price 3/machine-hour")
        ]
    assert (priced.status, priced.row["usd_per_hour"]) == (0, 3)
    assert "--gpu-count" in priced.err
    assert "warning: gpu-count-assumed" in shown
    assert not any("gpu-count-assumed" in each.codes for each in (unpriced, *sure))
    (later,) = load_results([Path("out")], from_flags(["h100=2"])).rows
    assert "gpu-count-assumed" in {finding.code for finding in later.findings}


def test_bench_from_python_warns_of_an_assumed_gpu_count():
    small = {"workload": {"input_tokens": 9, "output_tokens": 3}, "load": {"requests": 2}}
    with FakeServer() as server, pytest.warns(UserWarning, match="give gpu_count"):
        (row,) = pertoken.bench(server.url, gpu="h100", prices={"h100": 2}, **small)
    assert row.usd_per_hour == 2


def test_a_misspelt_price_gets_a_suggestion(bench):
    with FakeServer() as server:
        err = bench(server.url, "--gpu h100 --gpu-count 1 --price h1000=3").err
        other = bench(server.url, "--gpu 8xh100 --price h200=3").err
    assert err == 'The price of "h1000" matches no GPU or host; did you mean "h100"?\n'
    assert "No run is priced by h200" in other
    assert "--gpu h100 --gpu-count 8" in other


def test_a_run_with_a_new_key_in_its_body_is_a_repeat(bench):
    with FakeServer() as server:
        for key in ("first-key", "second-key"):
            bench(server.url, f"""-o out --extra-body '{{"api_key": "{key}"}}'""")
    assert server.calls[-1].body["api_key"] == "second-key"
    (trial,) = load_results([Path("out")]).trials
    assert [run.run.trial.repeat for run in trial.runs] == [0, 1]


def test_a_run_is_a_repeat_of_those_that_the_first_release_stored(bench):
    with FakeServer() as server:
        # The first release stored this key with every run.
        bench(server.url, "-o out --repeats 2 --repetition-penalty 1")
        bench(server.url, "-o out")
    (trial,) = load_results([Path("out")]).trials
    assert [run.run.trial.repeat for run in trial.runs] == [0, 1, 2]


def test_no_secret_is_stored_or_shown(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "hush-hush-1")

    def refuse(call):
        call.answer(401, {"error": f"{call.path} {call.headers}"})

    with FakeServer(refuse) as server:
        outcome = bench(
            f"{server.url}?key=hush-hush-2",
            """--header X-Api-Key=hush-hush-3 --extra-body '{"auth": {"api_key": "hush-hush-4"}}'"""
            " --model m --metadata token=hush-hush-5 -o out --save-result --save-detailed",
        )
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert b"401" in b"".join(stored)
    assert b"hush" not in b"".join([*stored, outcome.out.encode(), outcome.err.encode()])


def test_rows_too_long_for_the_model_are_reported(bench, tmp_path):
    rows = [{"timestamp": 0, "input_length": n, "output_length": 2} for n in (5, 500, 7)]
    path = json_lines(tmp_path / "t.jsonl", rows)
    with FakeServer(other=listing(id="m", max_model_len=99)) as server:
        outcome = bench(server.url, f"--dataset-name mooncake --dataset-path {path} --json")
    assert (outcome.row["completed"], outcome.row["total_input_tokens"]) == (2, 12)
    assert "rows-skipped" in outcome.codes


def test_conversations_over_a_prefill_pool_and_two_decode_servers(bench):
    with FakeServer() as prefill, FakeServer() as one, FakeServer() as other:
        row = bench(
            f"{one.url},{other.url}",
            f"--prefill-url {prefill.url} --routing session --dataset-name sessions --users 2 "
            "--turns 2 --history-tokens 20 --output-len 2 --gpu h100 --prefill-gpu h200 "
            "--price h100=1 h200=10 --json",
        ).row
    assert [call.max_tokens for call in prefill.calls] == [1] * 4
    for server in (one, other):
        first, second = (call.prompt for call in server.calls)
        assert second.startswith(f"{first} a a")
    assert (row["completed"], row["total_output_tokens"], row["usd_per_hour"]) == (4, 8, 12)
    assert min(row["median_first_ttft_ms"], row["median_return_ttft_ms"]) > 0


def test_vllms_own_counters_are_sampled(bench):
    def pages(call):
        sent = len(call.server.calls)
        hits = f"vllm:prompt_tokens_total {8 * sent}\nvllm:prefix_cache_hits_total {2 * sent}\n"
        texts = {"/metrics": hits.encode(), "/version": {"version": "0.32.0"}}
        call.answer(200, texts.get(call.path, {"data": [{"id": "m", "owned_by": "vllm"}]}))

    with FakeServer(other=pages) as server:
        row = bench(server.url, "--json").row
    assert (row["engine"], row["engine_version"]) == ("vllm", "0.32.0")
    assert row["local_cache_hit_rate"] == 0.25


def test_the_function_is_silent_on_any_thread(capfd):
    with FakeServer() as server, ThreadPoolExecutor(1) as thread:
        [row] = thread.submit(
            pertoken.bench,
            server.url,
            workload={"input_tokens": 5, "output_tokens": 2},
            load={"requests": 3},
            prices={"h100": 3.6},
            gpu="h100",
            gpu_count=1,
        ).result()
    assert (len(server.calls), row.total_output_tokens) == (3, 6)
    assert row.usd_per_million_output == pytest.approx(1000 / row.output_throughput)
    assert capfd.readouterr() == ("", "")


def test_bad_input_exits_with_2(pertoken):
    done = pertoken("bench", "--use-beam-search")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: pertoken lacks vLLM's --use-beam-search")


def test_ctrl_c_keeps_and_prints_what_was_measured(tmp_path):
    stalled = threading.Event()

    def third_stalls(call):
        if call.number < 2:
            return steady()(call)
        stalled.set()
        return call.stall()

    with FakeServer(third_stalls, other=models) as server:
        flags = f"bench --base-url {server.url} --max-concurrency 1 --json -o {tmp_path}"
        command = [sys.executable, "-m", "pertoken", *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            waited = stalled.wait(60)
            os.kill(process.pid, signal.SIGINT)
            row = json.load(process.stdout)
    assert (waited, process.returncode, row["completed"]) == (True, 130, 2)
    assert row["findings"][0]["code"] == "interrupted"
    assert load_results([tmp_path]).runs[0].run.status == "interrupted"


def test_a_steady_runs_block_and_file_describe_its_window(bench):
    flags = "--steady --max-concurrency 2 --save-result --save-detailed --result-filename a.json"
    with FakeServer(steady(0.01, 0.01)) as server:
        outcome = bench(server.url, flags)
    saved = json.loads(Path("a.json").read_text())
    assert len(server.calls) > saved["completed"] == len(saved["ttfts"]) == 4
    assert (saved["basis"], saved["output_lens"]) == ("steady", [3] * 4)
    assert saved["output_throughput"] == saved["total_output_tokens"] / saved["duration"]
    assert "These figures describe a window" in outcome.out


def test_the_profiler_runs_from_after_the_warm_up_and_the_run_says_so(bench):
    seen = []

    def profiler(call):
        seen.append((call.method, call.path, len(call.server.calls)))
        return call.answer(200, b"") if call.path.endswith("_profile") else models(call)

    with FakeServer(other=profiler) as server:
        outcome = bench(f"{server.url}/v1", "--profile --num-warmups 2 --json")
    assert seen[-2:] == [("POST", "/start_profile", 2), ("POST", "/stop_profile", 6)]
    assert "profiled" in outcome.codes
    with FakeServer() as server, pytest.raises(ServerError, match=r"404.*--profiler-config"):
        bench(server.url, "--profile")
    assert not server.calls


def test_a_profiler_that_does_not_stop_gets_a_plain_warning(bench):
    def profiler(call):
        return call.answer(200, b"") if call.path == "/start_profile" else models(call)

    with FakeServer(other=profiler) as server:
        outcome = bench(server.url, "--profile")
    assert outcome.status == 0
    assert outcome.err == f"warning: {server.name} did not stop its profiler: HTTP 404: Not Found\n"


def test_an_adapter_that_the_server_does_not_list_gets_a_warning(bench):
    with FakeServer() as server:
        assert "does not list sql among" in bench(server.url, "--lora-modules fake sql").err
        assert not bench(server.url, "--lora-modules fake").err


def test_embeddings_take_no_prefill_server(bench, closed_port):
    with pytest.raises(InputError, match="no decode phase"):
        bench(closed_port, f"--backend openai-embeddings --prefill-url {closed_port}")


def test_minus_one_prompts_sends_each_row_of_a_dataset_once(bench):
    Path("q.jsonl").write_text('{"turns": ["Why?"]}\n{"turns": ["How?"]}\n')
    flags = "--dataset-name spec_bench --dataset-path q.jsonl --output-len 2 --num-prompts -1"
    with FakeServer() as server:
        bench(server.url, flags)
    assert sorted(call.prompt[-4:] for call in server.calls) == ["How?", "Why?"]


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/deployments/m/chat/completions?v=1", "/deployments/m/chat/completions?v=1"),
        # Where nothing lists models, the endpoint follows the URL, as in vLLM.
        ("/team/v2", "/team/v2/v1/chat/completions"),
    ],
)
def test_vllms_usual_endpoint_leaves_a_full_url_as_it_is(bench, url, path):
    with FakeServer(other=lambda call: call.answer(404, {})) as server:
        bench(server.url + url, "--model m --endpoint /v1/chat/completions")
    assert {call.path for call in server.calls} == {path}


@pytest.mark.parametrize("flags", ["", "--endpoint /v1/completions"])
@pytest.mark.parametrize("api", ["/team/v2", "/team/v2/v1"])
def test_a_path_with_a_version_is_the_api_unless_only_its_v1_lists_models(bench, api, flags):
    def listed(call):
        call.answer(200, {"data": [{"id": "m"}] * (call.path == f"{api}/models")})

    with FakeServer(other=listed) as server:
        bench(f"{server.url}/team/v2", flags)
    assert {call.path for call in server.calls} == {f"{api}/completions"}


@pytest.mark.parametrize("prefix", ["'a\nb'", "é", "a --header X-Request-Id=b"])
def test_a_request_id_that_cannot_be_sent_is_refused(bench, closed_port, prefix):
    with pytest.raises(InputError, match="x-request-id"):
        bench(closed_port, f"--request-id-prefix {prefix}")
