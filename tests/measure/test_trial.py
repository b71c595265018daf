"""`run` and `bench` share one way of measuring, so they must agree."""

import json
import sys

import pytest

from pertoken.redact import HIDDEN
from tests.conftest import ROOT

# It logs each measured request's body. The readiness check asks for two tokens.
SERVER = """
import json, sys, threading
sys.path.insert(0, sys.argv[1])
from tests.load.fake import FakeServer

def reply(call):
    if call.max_tokens != 2:
        with open("bodies.jsonl", "a") as log:
            print(json.dumps(call.body), file=log)
    call.start()
    for _ in range(call.max_tokens):
        call.token()
    call.finish()

with FakeServer(reply, port=int(sys.argv[2])):
    threading.Event().wait()
"""
EXTRA_BODY = {"top_k": 5, "auth": {"api_key": "hunter2hunter2"}}


@pytest.mark.parametrize(
    ("keys", "flags", "penalty"),
    [
        ({}, [], 1.0),
        ({"endpoint": "chat"}, ["--backend", "openai-chat"], None),
        ({"ignore_eos": False}, ["--no-ignore-eos"], None),
    ],
)
@pytest.mark.slow
def test_run_and_bench_send_the_same_request_and_store_the_same_trial(lab, keys, flags, penalty):
    (lab.folder / "server.py").write_text(SERVER)
    command = [sys.executable, "server.py", str(ROOT), "{port}"]
    workload = {"input_tokens": 9, "output_tokens": 3, "reuse_prompts": True}
    study = {
        "deployments": [{"model": "m", "engine": {"command": command}}],
        "workload": workload | {"extra_body": EXTRA_BODY} | keys,
        "load": {"concurrency": 1, "requests": 2, "warmup": 0},
    }
    lab.write(json.dumps(study))
    lab.run()
    with lab.start("serve") as server:
        bench = lab.start(
            *["bench", "--base-url", server.stdout.readline().strip(), "--model", "m", *flags],
            *["--input-len", 9, "--output-len", 3, "--reuse-prompts", "-o", lab.results],
            *["--num-prompts", 2, "--max-concurrency", 1, "--extra-body", json.dumps(EXTRA_BODY)],
        )
        _, errors = bench.communicate()
        server.terminate()
        server.communicate()
    assert bench.returncode == 0, errors

    bodies = [json.loads(line) for line in (lab.folder / "bodies.jsonl").read_text().splitlines()]
    assert bodies[:2] == bodies[2:]
    assert bodies[0].get("repetition_penalty") == penalty
    assert bodies[0]["auth"] == EXTRA_BODY["auth"]
    one, other = lab.runs()
    for key in ("workload", "workload_digest", "load", "repeat"):
        assert one["trial"][key] == other["trial"][key]
    assert one["trial"]["workload"]["extra_body"] == {"top_k": 5, "auth": {"api_key": HIDDEN}}
    assert {"warm_up", "load"} <= set(one["phases"]) & set(other["phases"])
