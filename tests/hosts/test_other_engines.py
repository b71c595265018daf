"""Whole studies of SGLang and TensorRT-LLM, against programs that stand in for them."""

import json
import os
import sys

import pytest

from pertoken.results.loader import load_results
from pertoken.results.names import setup_names
from tests.engines import stand_ins
from tests.hosts.conftest import PODMAN

KEY = 'a "key": %s $(touch ran) 0123456789'
BOTH = {"engine": ["sglang", "tensorrt-llm"], "args": "--load-format dummy"}


def study(lab, host, deployment, **keys):
    host = {"gpu": "h100", "gpu_count": 4} | host
    lab.study({"box": host}, {"model": str(lab.folder / "tiny")} | deployment, **keys)


@pytest.fixture
def installed(lab, monkeypatch):
    folder = stand_ins.install(lab.folder / "bin", sys.executable)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.slow
def test_both_engines_run_and_rank_together(lab, installed, monkeypatch):
    monkeypatch.delenv("PERTOKEN_SAMPLING")
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    layout = {"data_parallel": 2, "pipeline_parallel": 2, "expert_parallel": True}
    study(lab, {}, BOTH | layout, prices={"h100": 2})
    folders = lab.measure().folders
    assert "touch ran" not in lab.stored_text()
    assert "statistics were emptied" not in lab.stored_text()
    results = load_results(folders)
    rows = sorted(results.rows, key=lambda row: row.engine)
    assert [(row.engine, row.engine_version, row.completed, row.gpus_used) for row in rows] == [
        ("sglang", "1.0.1", 8, 4),
        ("tensorrt-llm", "1.3.0rc29", 8, 4),
    ]
    assert {(row.total_output_tokens, row.random_weights) for row in rows} == {(80, True)}
    assert sorted(setup_names(results.trials)) == [
        f"4×H100 SXM, 1×TP1 PP2 DP2 EP, {engine}" for engine in BOTH["engine"]
    ]
    assert len(results.rankings) == 1
    for run in lab.runs():
        assert run["engine"]["kv_cache_tokens"] == 2 * stand_ins.KV_TOKENS_OF_A_RANK
        assert not run["engine"]["ignores_key"]
        lines = (lab.results / run["id"] / "engine.jsonl").read_text().splitlines()
        first, last = (sample for sample in map(json.loads, lines) if sample.get("edge"))
        assert (last["running"], last["waiting"], last["kv_usage"]) == (2, 0, 0.25)
        assert last["prompt_tokens"] - first["prompt_tokens"] == 8 * 16


def test_sglang_without_a_key_is_not_given_an_empty_one(lab, installed):
    args = "--load-format dummy --tokenizer-worker-num 2"
    study(lab, {"gpu_count": 1}, {"engine": "sglang", "args": args})
    lab.measure()
    assert lab.statuses() == [("box", "finished")]


@pytest.mark.slow
def test_tensorrt_llm_takes_a_chat_request_and_a_refused_field_is_named(lab, installed):
    workloads = [
        {"input_tokens": 16, "output_tokens": 10, "endpoint": "chat"},
        {"input_tokens": 16, "output_tokens": 10, "extra_body": {"cache_prompt": False}},
    ]
    study(lab, {"gpu_count": 1}, BOTH | {"engine": "tensorrt-llm"}, workload=workloads)
    rows = load_results(lab.measure().folders).rows
    (good,) = (row for row in rows if row.valid)
    (bad,) = (row for row in rows if not row.valid)
    assert good.completed == 8
    assert any("cache_prompt" in finding.message for finding in bad.findings)


@pytest.mark.parametrize(
    ("engine", "variable", "is_open"),
    [("sglang", "SGLANG_API_KEY", False), ("tensorrt-llm", "OPENAI_API_KEY", True)],
)
@pytest.mark.slow
def test_a_server_that_ignores_its_key_is_named(lab, installed, engine, variable, is_open):
    host = {"gpu_count": 1, "env": {variable: "key-0123456789"}}
    study(lab, host, BOTH | {"engine": engine})
    lab.measure()
    assert lab.statuses() == [("box", "finished")]
    assert any("without the API key" in note for note in lab.heard.notes) == is_open


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.slow
def test_a_command_that_ignores_its_key_is_named(lab, is_open):
    deployment = lab.engine() | {"env": {"OPENAI_API_KEY": "key-0123456789"}}
    deployment["engine"]["command"][:0] = ["env", "-u", "OPENAI_API_KEY"] * is_open
    lab.study({"box": {}}, deployment)
    lab.measure()
    assert any("without the API key" in note for note in lab.heard.notes) == is_open


@PODMAN
def test_both_engines_run_in_containers(lab, podman, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    folder = stand_ins.install(lab.folder / "bin", "/usr/bin/python3")
    mount = ["-v", f"{folder}:/opt/bin:ro", "--env", "PATH=/opt/bin:/usr/bin"]
    host = {"runtime": "podman", "container_args": mount, "gpu": "cpu", "gpu_count": 1}
    study(lab, host, BOTH | {"image": podman.IMAGE})
    lab.measure()
    finished = (run["engine"]["name"] for run in lab.runs() if run["status"] == "finished")
    assert sorted(finished) == BOTH["engine"]
    assert not any("without the API key" in note for note in lab.heard.notes)
    assert "touch ran" not in lab.stored_text()
    assert not podman.containers()
