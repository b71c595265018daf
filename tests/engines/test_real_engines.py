"""The whole path, on real engines."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest

from pertoken import engines
from pertoken.deploy import models
from pertoken.spec.deployment import Deployment
from tests.lab import CPU_VLLM, TEST_MODEL, cut_down, wait_for

RANDOM_WEIGHTS = "--load-format dummy --dtype float32"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ON_LOOPBACK = {"VLLM_NO_USAGE_STATS": 1, "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def redis_port(tmp_path):
    port = _free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        wait_for(lambda: _listens(port))
        yield port
        server.terminate()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.real("llama-server", "nginx")
@pytest.mark.timeout(300)
@pytest.mark.parametrize("library", [False, True])
def test_llama_cpp_behind_nginx(lab, library):
    # Many short requests: llama.cpp closes each connection after its stream.
    lab.write(f"""
        deployments: [{{model: {TEST_MODEL}, engine: llama.cpp, replicas: 2, max_model_len: 128}}]
        workload: {{input_tokens: 8, output_tokens: 3}}
        load: {{concurrency: 4, requests: 24}}
    """)
    (row,) = lab.run(env={"PATH": os.defpath} if library else None)
    (run,) = lab.runs()
    assert (row["completed"], row["failed"], row["total_output_tokens"]) == (24, 0, 72)
    assert (row["engine"], row["quantization"]) == ("llama.cpp", "q8_0")
    assert 0.1 < row["weights_gib"] < 0.2
    assert ("xllama" in run["commands"]["replica-1"]) == library
    assert {request["replica"] for request in lab.requests()} == set(run["replicas"])


@pytest.mark.real("vllm")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("layout", "args", "worker"),
    [
        ("tensor_parallel", "--enforce-eager", "Worker_TP1"),
        ("pipeline_parallel", """--compilation-config '{"mode":2,"backend":"eager"}'""", "PP1"),
    ],
)
def test_vllm_split_in_two(lab, layout, args, worker):
    cut_down(lab)
    lab.write(f"""
        deployments:
          - model: tiny
            {layout}: 2
            max_model_len: 256
            args: {RANDOM_WEIGHTS} {args}
            env: {CPU_VLLM}
        workload: {{input_tokens: 32, output_tokens: 8, endpoint: [completions, chat, responses]}}
        load: {{concurrency: 2, requests: 4}}
    """)
    completions, chat, responses = lab.run()
    assert (responses["completed"], responses["total_output_tokens"]) == (4, 32)
    assert (completions["total_input_tokens"], completions["total_output_tokens"]) == (128, 32)
    assert (chat["completed"], chat["total_output_tokens"], chat[layout]) == (4, 32, 2)
    assert chat["engine_version"]
    assert worker in next(lab.results.glob("*/logs/replica-1.log")).read_text()


@pytest.mark.real("vllm", "lmcache", "redis-server")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("tier", ["redis", "folder"])
def test_a_decode_replica_loads_what_a_prefill_replica_stored(lab, redis_port, tier):
    import redis
    from msgspec.structs import replace

    from pertoken.progress import ProgressListener
    from pertoken.results.loader import load_results
    from pertoken.study.budget import Limits
    from pertoken.study.reader import read_study
    from pertoken.study.runner import run_study

    cut_down(lab)
    # LMCache names its files after the model's path, and those in the hub's cache are this long.
    model = (lab.folder / "tiny").rename(lab.folder / ("long" * 30))
    place = {"redis": f"127.0.0.1:{redis_port}", "folder": "kv"}[tier]
    study = read_study(
        lab.write(
            f"""
            deployments:
              - model: {model}
                max_model_len: 1024
                args: {RANDOM_WEIGHTS} --enforce-eager
                env: {CPU_VLLM}
                roles: {{prefill: {{replicas: 1}}, decode: {{replicas: 1}}}}
                kv_cache: {{{tier}: "{place}"}}
                kv_memory_gib: 0.25
            workload:
              {{kind: sessions, users: 4, system_tokens: 0, history_tokens: 600, output_tokens: 4}}
            load: {{concurrency: 1}}
        """
        )
    )
    # The baseline would double the time, and has no hit to show.
    without_baseline = replace(study, experiments=study.experiments[1:])
    with redis.Redis(port=redis_port) as store:
        store.set("another user's", "key")
        outcome = run_study(without_baseline, lab.results, ProgressListener(), Limits())
        assert store.keys() == [b"another user's"]
    (row,) = load_results(outcome.folders).rows
    assert (row.completed, row.kv_cache) == (12, tier), row.findings
    # Each first visit loads two chunks. Later ones are in the decode replica's own cache.
    assert row.external_cache_hit_rate > 0.1
    assert [r["cached_tokens"] for r in lab.requests() if not r["turn"]] == [512] * 4
    assert not row.has("cache-not-hit")
    assert lab.runs()[0]["kv_store"]["read_bytes_per_s"] > 0


@pytest.mark.real("vllm")
@pytest.mark.timeout(600)
def test_vllm_with_data_parallel(lab):
    """The model is dense, because vLLM's CPU build fails with experts on several ranks."""
    cut_down(lab)
    # Each rank then runs its model itself, which saves two processes that import all of vLLM.
    env = CPU_VLLM | {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}
    processes = "--api-server-count 1 --distributed-executor-backend uni"
    lab.write(f"""
        deployments:
          - model: tiny
            data_parallel: 2
            args: {RANDOM_WEIGHTS} --enforce-eager {processes}
            env: {env}
        workload: {{input_tokens: 32, output_tokens: 8}}
        load: {{concurrency: 4, requests: 8}}
    """)
    (row,) = lab.run()
    assert (row["completed"], row["total_output_tokens"], row["data_parallel"]) == (8, 64, 2)
    log = next(lab.results.glob("*/logs/replica-1.log")).read_text()
    assert "EngineCore_DP1" in log
    assert row["max_model_len"] == 4096
    assert "max model len 4096" in log
    each = re.findall(r"KV cache size: ([\d,]+) tokens", log)
    assert lab.runs()[0]["engine"]["kv_cache_tokens"] == 2 * int(each[0].replace(",", ""))
    (samples,) = lab.results.glob("*/engine.jsonl")
    first, last = (s for s in map(json.loads, samples.read_text().splitlines()) if s.get("edge"))
    assert last["prompt_tokens"] - first["prompt_tokens"] == row["total_input_tokens"]


@pytest.mark.real("llama-server")
@pytest.mark.timeout(300)
def test_a_command_serves_a_gguf_file(lab):
    engine = engines.of(Deployment(model=TEST_MODEL, engine="llama.cpp"))
    file = models.fetch(engine, lambda text: None).path
    lab.write(f"""
        deployments:
          - model: {file}
            engine: {{command: "llama-server -m {{model_path}} --port {{port}} -c 512 -t 1"}}
        workload: {{input_tokens: 8, output_tokens: 3}}
        load: {{concurrency: 1, requests: 3}}
    """)
    (row,) = lab.run()
    assert (row["completed"], row["engine"], row["quantization"]) == (3, "llama.cpp", "q8_0")
    assert row["engine_version"]


@pytest.mark.real("vllm")
@pytest.mark.timeout(600)
def test_embeddings_and_reranking_count_the_tokens_that_vllm_counts(pertoken):
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    command = f"vllm serve {EMBEDDER} --host 127.0.0.1 --port {port}"
    command += " --dtype float32 --enforce-eager"
    env = os.environ | {name: str(value) for name, value in (CPU_VLLM | ON_LOOPBACK).items()}
    common = f"bench --base-url {url} --input-len 32 --random-batch-size 4 --num-prompts 12 --json"
    common += " --gpu cpu --price 3.6"
    with subprocess.Popen(command.split(), env=env, start_new_session=True) as server:
        try:
            wait_for(lambda: server.poll() is not None or _healthy(url), limit=500)
            rows = [
                json.loads(pertoken(*f"{common} --backend {backend}".split()).stdout)
                for backend in ("openai-embeddings", "vllm-rerank --no-reranker")
            ]
            metrics = httpx.get(f"{url}/metrics", trust_env=False).text
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert [(row["completed"], row["total_input_tokens"]) for row in rows] == [(3, 384), (4, 512)]
    assert re.search(r"^vllm:prompt_tokens_total\S* 896\.0$", metrics, re.M)
    for row in rows:
        cost = 1000 * row["duration"] / row["total_input_tokens"]
        assert row["usd_per_million_total"] == pytest.approx(cost)


def _healthy(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
