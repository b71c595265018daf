"""The whole path, on the simulator."""

import json
import os
import re
import signal
import socket
import sys
from collections import Counter

import httpx
import pytest

from tests.lab import Lab, wait_for

pytestmark = pytest.mark.slow

SMALL = """
    hosts: {box: {gpu: h100, gpu_count: 2}}
    prices: {h100: 1.80}
    deployments:
      - {model: tiny, engine: sim, replicas: 1}
    workload: {input_tokens: 20, output_tokens: 10}
"""
LONG = SMALL + "    load: {concurrency: 2, duration: 10m}\n"
DIES_AT_THE_SECOND_REQUEST = """
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
measured = []
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        measured.extend([1] * (b'"max_tokens":9' in body))
        if len(measured) > 1:
            print("KeyError: 7")
        self.send_response(500 if len(measured) > 1 else 200)
        self.end_headers()
        self.wfile.write(b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\\n\\n')
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_a_study_is_measured_priced_and_resumed(lab):
    lab.write(SMALL + "    load: {concurrency: [1, 2], requests: 4}\n")
    rows = lab.run()
    assert [(row["max_concurrency"], row["completed"]) for row in rows] == [(1, 4), (2, 4)]
    for row in rows:
        assert (row["source"], row["total_output_tokens"]) == ("simulated", 40)
        # The idle GPU is on the bill too.
        expected = 2 * 1.80 / 3600 / row["output_throughput"] * 1e6
        assert row["usd_per_million_output"] == pytest.approx(expected)
    assert lab.said.count(": fetching the model") == 1
    assert "simulated" in (lab.results / "report.html").read_text()

    lab.write(SMALL.replace("1.80", "3.60") + "    load: {concurrency: [1, 2, 3], requests: 4}\n")
    again = lab.run()
    assert "2 of 3 trials are finished already" in lab.said
    assert [row["duration"] for row in again[:2]] == [row["duration"] for row in rows]
    assert again[0]["usd_per_hour"] == pytest.approx(7.20)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ending_leaves_no_process_and_loses_no_request(lab, ending):
    lab.write(LONG)
    with lab.start("run") as process:
        wait_for(lambda: len(lab.requests()) >= 5)
        seen = lab.requests()
        process.send_signal(ending)
        process.communicate()
    assert process.returncode == (-9 if ending == signal.SIGKILL else 130)
    wait_for(lambda: not lab.processes())
    assert lab.requests()[: len(seen)] == seen
    assert [run["status"] for run in lab.runs()] == ["interrupted"]


def test_a_replica_that_dies_or_hangs_fails_only_its_own_trials(lab):
    dies = "print('ValueError: no room for weights'); raise SystemExit('see above')"
    hangs = "import signal, time; signal.signal(15, lambda *_: exit()); time.sleep(600)"
    commands = [json.dumps([sys.executable, "-c", code, "{port}"]) for code in (dies, hangs)]
    lab.write(f"""
        hosts: {{box: {{gpu: h100}}}}
        deployments:
          - {{model: dies, engine: {{command: {commands[0]}}}, env: {{MY_TOKEN: hunter2hunter2}}}}
          - {{model: hangs, engine: {{command: {commands[1]}}}, start_limit: 300ms}}
          - {{model: tiny, engine: sim}}
        workload: {{input_tokens: 20, output_tokens: 5}}
        load: {{requests: 2}}
    """)
    rows = {row["model"]: row for row in lab.run(status=1)}
    assert "no room for weights" in json.dumps(rows["dies"]["findings"])
    assert "start_limit" in json.dumps(rows["hangs"]["findings"])
    assert rows["tiny"]["completed"] == 2
    assert rows["tiny"]["usd_per_million_output"] is None
    stored = b"".join(file.read_bytes() for file in lab.results.rglob("*") if file.is_file())
    assert b"hunter2" not in stored


def test_a_replica_whose_engine_dies_behind_its_front_is_started_anew(lab):
    (lab.folder / "engine.py").write_text(DIES_AT_THE_SECOND_REQUEST)
    command = json.dumps([sys.executable, "engine.py", "{port}"])
    lab.write(f"""
        deployments: [{{model: m, engine: {{command: {command}}}}}]
        workload: {{input_tokens: 5, output_tokens: 9}}
        load: [{{concurrency: 1, requests: 3}}, {{concurrency: 2, requests: 1}}]
    """)
    lab.run(status=1)
    died, after = lab.runs()
    assert (died["status"], after["status"]) == ("interrupted", "finished")
    assert "stopped serving: KeyError: 7" in died["error"]


def test_a_limit_stops_the_study_cleanly(lab):
    lab.write(LONG.replace("1.80", "1800"))
    lab.run("--max-cost", "$1.50", status=1)
    assert "stopped at --max-cost $1.50" in lab.said


def test_a_cost_limit_needs_a_price(lab):
    lab.write(LONG.replace("h100: 1.80", "b200: 1"))
    lab.run("--max-cost", "5", status=2)
    assert "needs a price" in lab.said


def test_a_search_finds_the_limit_and_resumes(lab):
    lab.write("""
        hosts: {box: {gpu: rtx4090}}
        deployments: [{model: tiny, engine: sim, args: --max-num-seqs 4 --speed-up 2}]
        workload: {input_tokens: 20, output_tokens: 100}
        load: {concurrency: auto, requests: 8}
        slo: {p99_ttft: 250ms}
    """)
    rows = lab.run()
    assert len(rows) <= 8
    assert max(row["max_concurrency"] for row in rows if row["meets_slo"]) == 4
    assert "is concurrency 4" in lab.said
    assert lab.run() == rows
    assert "starting" not in lab.said


def test_each_start_has_new_servers_and_each_run_its_own_seed(lab):
    study = SMALL.replace("replicas: 1", "replicas: [1, 2], starts: 2")
    lab.write(study + "    load: {concurrency: 2, requests: 4, repeats: 2}\n")
    rows = lab.run()
    assert lab.said.count(": stopping") == 4
    assert {row["interval_basis"] for row in rows} == {"across starts"}
    seeds = Counter(run["seed"] for run in lab.runs())
    assert list(seeds.values()) == [2] * 4  # The two layouts share each of four seeds.


def test_a_resumed_study_measures_a_whole_run_again_in_steady_state_and_keeps_it(lab):
    lab.write(SMALL + "    load: {concurrency: 2, steady: false}\n")
    [old] = lab.run()
    lab.write(SMALL + "    load: {concurrency: 2}\n")
    [new] = lab.run()
    assert "measured 1 run over the whole run" in lab.said
    assert (old["basis"], new["basis"]) == ("whole-run", "steady")
    assert {run["id"] for run in lab.runs()} == {old["id"], new["id"]}


def test_serve_keeps_a_deployment_up_on_the_port_that_was_asked(lab):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lab.write(SMALL)
    with lab.start("serve", "--port", port) as process:
        url = process.stdout.readline().strip()
        body = {"model": "tiny", "prompt": "Hello", "max_tokens": 3}
        reply = httpx.post(f"{url}/v1/completions", json=body, trust_env=False)
        process.terminate()
        process.communicate()
    assert url == f"http://127.0.0.1:{port}"
    assert reply.json()["usage"]["completion_tokens"] == 3
    assert process.returncode == 130


@pytest.mark.parametrize("balancer", ["direct", "nginx"])
def test_without_nginx_the_client_balances(lab, balancer):
    # The agent also looks in /usr/sbin, so PATH alone cannot hide NGINX from it.
    hide = "import shutil; real = shutil.which\n"
    hide += "shutil.which = lambda name, **more: None if name == 'nginx' else real(name, **more)"
    (lab.folder / "sitecustomize.py").write_text(hide)
    study = SMALL.replace("replicas: 1", f"balancer: {balancer}")
    lab.write(study + "    load: {concurrency: 4, requests: 8}\n")
    lab.run(env={"PYTHONPATH": str(lab.folder)})
    (run,) = lab.runs()
    assert {request["replica"] for request in lab.requests()} == set(run["replicas"])
    assert set(run["commands"]) == {"replica-1", "replica-2"}
    assert ("NGINX is not installed" in lab.said) == (balancer == "nginx")


def test_force_measures_again_and_keeps_the_earlier_run(lab):
    lab.write(SMALL + "    load: {requests: 2}\n")
    (first,) = lab.run()
    (second,) = lab.run("--force")
    assert (second["id"], len(lab.runs())) == (first["id"], 2)
    assert second["duration"] != first["duration"]
    assert (lab.results / f"{first['id']}.attempt-1" / "requests.jsonl").exists()


def test_a_time_limit_stops_the_study_cleanly(lab):
    lab.write(LONG)
    lab.run("--max-time", "3s", status=1)
    assert "stopped at --max-time 3 s" in lab.said
    assert {run["status"] for run in lab.runs()} <= {"interrupted"}


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run["trial"]["load"].update(from_the_future=1),
        lambda run: run.update(format=99),
        lambda run: run.update(pertoken_version="99.0", source="dreamt"),
    ],
    ids=["key", "format", "value"],
)
def test_a_newer_run_is_refused_and_not_measured_again(lab, change):
    lab.write(SMALL + "    load: {requests: 2}\n")
    lab.run()
    (run,), (file,) = lab.runs(), lab.results.glob("*/run.json")
    change(run)
    file.write_text(json.dumps(run))
    lab.run(status=1)
    assert "upgrade pertoken" in lab.said
    assert "damaged" not in lab.said
    assert lab.runs() == [run]


def test_a_rehearsal_gives_every_deployment_a_row_and_names_what_it_ignores(lab):
    lab.write("""
        hosts: {box: {ssh: nowhere.invalid, gpu: h100, gpu_count: 1}}
        deployments:
          - {model: tiny}
          - {model: tiny, args: --quantization fp8}
          - {model: tiny, args: -O.cudagraph_mode=NONE --enforce-eager}
          - {model: tiny, env: {VLLM_ATTENTION_BACKEND: FLASHINFER, MY_TOKEN: hunter2hunter2}}
          - {model: tiny, engine: llama.cpp}
        workload: {input_tokens: 20, output_tokens: 200}
        load: {concurrency: 2, requests: 2}
    """)
    _, fp8, *others = lab.run("--simulate", "-o", lab.results)
    assert len(others) == 3
    assert fp8["quantization"] == "fp8"
    quantized = [run for run in lab.runs() if "--quantization fp8" in run["commands"]["replica-1"]]
    assert [run["id"] for run in quantized] == [fp8["id"]]
    for ignored in ("--enforce-eager", "env VLLM_ATTENTION_BACKEND", "engine llama.cpp"):
        assert re.search(f"the simulator does not model .*{ignored}", lab.said)
    assert "does not model --quantization" not in lab.said
    assert "hunter2" not in lab.said + json.dumps(lab.runs())


def test_a_rehearsal_names_an_image_and_a_hosts_env(lab):
    lab.write("""
        hosts:
          box: {gpu: h100, gpu_count: 1, env: {NCCL_P2P_DISABLE: "1", MY_TOKEN: hunter2hunter2}}
        deployments: [{model: tiny, image: vllm/vllm-openai:nightly}]
        workload: {input_tokens: 20, output_tokens: 20}
        load: {concurrency: 2, requests: 2}
    """)
    lab.run("--simulate", "-o", lab.results)
    assert "does not model image vllm/vllm-openai:nightly" in lab.said
    assert 'does not model the env of host "box": NCCL_P2P_DISABLE, MY_TOKEN' in lab.said
    assert "hunter2" not in lab.said


def test_a_rehearsal_names_a_value_that_it_cannot_model_and_goes_on(lab):
    args = "args: --max-num-batched-tokens 8k --kv-cache-dtype nvfp4 --max_num_seqs=4"
    lab.write(SMALL.replace("engine: sim", args) + "    load: {requests: 2}\n")
    (row,) = lab.run("--simulate", "-o", lab.results)
    assert row["completed"] == 2
    assert "does not model --max-num-batched-tokens 8k, --kv-cache-dtype nvfp4\n" in lab.said
    assert lab.runs()[0]["commands"]["replica-1"].endswith("--max-num-seqs 4 --speed-up 20")


def test_a_key_that_cannot_be_sent_is_refused_without_waiting_for_the_server(lab):
    lab.write(SMALL.replace("replicas: 1", "start_limit: 20s, env: {VLLM_API_KEY: sékrit123}"))
    lab.run(status=2)
    assert "must be printable ASCII" in lab.said


@pytest.mark.real("nginx")
def test_four_replicas_share_the_load_evenly_while_another_study_runs(lab, tmp_path):
    study = """
        hosts: {box: {gpu: h100, gpu_count: 4}}
        deployments: [{model: tiny, engine: sim}]
        workload: {input_tokens: 20, output_tokens: 200}
        load: {concurrency: 16, requests: 96}
    """
    other = Lab(tmp_path / "other")
    other.write(study)
    lab.write(study)
    with other.start("run") as beside:
        lab.run()
        _, said = beside.communicate()
    assert beside.returncode == 0, said
    (run,) = lab.runs()
    shares = Counter(request["replica"] for request in lab.requests())
    assert "nginx.conf" in run["commands"]
    assert sorted(shares) == sorted(run["replicas"])
    assert len(shares) == 4
    assert all(20 <= share <= 28 for share in shares.values())


@pytest.mark.real("nginx")
def test_affinity_keeps_a_user_on_one_replica(lab):
    lab.write("""
        hosts: {box: {gpu: h100, gpu_count: 2}}
        deployments: [{model: tiny, engine: sim, routing: session}]
        workload: {kind: sessions, users: 24, history_tokens: 64, turns: 3, output_tokens: 4}
        load: {concurrency: 3}
    """)
    lab.run()
    visits = {(request["session"], request["replica"]) for request in lab.requests()}
    assert len(visits) == 24
    assert len({replica for _, replica in visits}) == 2


def test_a_second_study_is_kept_out_of_the_same_folder(lab):
    from pertoken import store

    lab.write(SMALL)
    with store.locked(lab.results):
        lab.run(status=2)
    assert "another study is writing" in lab.said


def test_a_dry_run_shows_everything_and_starts_nothing(lab):
    nginx = lab.folder / "nginx"
    nginx.touch(0o755)
    lab.write("""
        hosts: {box: {gpu: h100, gpu_count: 4}}
        prices: {h100: 2}
        deployments: [{model: tiny, tensor_parallel: 2, args: [--note, "a b; $(c)"]}]
        load: {concurrency: [8, 16]}
    """)
    path = f"{lab.folder}{os.pathsep}{os.environ['PATH']}"
    text, _ = lab.start("run", "--dry-run", env={"PATH": path}).communicate()
    for shown in ("concurrency 16", "CUDA_VISIBLE_DEVICES=2,3", "'a b; $(c)'", "least_conn"):
        assert shown in text
    assert "box: predicted" in text
    assert not lab.results.exists()
