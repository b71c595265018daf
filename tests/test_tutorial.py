"""The tutorial's commands are run as the page gives them, in one folder and in their order.

Set PERTOKEN to the `pertoken` program of another install, to follow the tutorial with that one.
"""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import pertoken
from tests.study.configs import dense

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S)
PROGRAM = Path(os.environ.get("PERTOKEN") or Path(sys.executable).with_name("pertoken"))
COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for language, text in BLOCKS
    for line in text.replace("\\\n", "").splitlines()
    if language == "sh" and line.startswith("pertoken ")
]
QWEN3_8B = dense("qwen3", 36, 4096, 12_288, 32, 8, 40_960)


@pytest.fixture
def follow(tmp_path):
    """Run one command. Only the quickstart's model comes from the hub."""
    cached, commit = tmp_path / "hub/models--Qwen--Qwen3-8B", "0" * 40
    files = {"refs/main": commit, f"snapshots/{commit}/config.json": json.dumps(QWEN3_8B)}
    for name, text in files.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    offline = {"HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1"}

    def run(words, statuses=(0,)):
        # Without llama-server on PATH, the engine is that of the `cpu` extra.
        env = os.environ | {"PATH": os.defpath} | ({} if "laptop.yaml" in words else offline)
        done = subprocess.run(
            [PROGRAM, *words], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode in statuses, done.stdout + done.stderr
        return " ".join((done.stdout + done.stderr).split())

    return run


def test_the_plan_prints_what_the_page_shows(follow):
    said = follow(COMMANDS[0])
    shown = next(text for language, text in BLOCKS if language == "text")
    for excerpt in shown.split("…"):
        assert " ".join(excerpt.split()) in said


@pytest.mark.real(uses="the cpu extra's llama.cpp, and the simulator in real time")
@pytest.mark.timeout(900)
def test_the_other_commands_lead_to_a_deployment(follow, tmp_path):
    _, dry_run, rehearse, init, measure, tune, size, export = COMMANDS
    # A search rejects the probes during which this machine was busy, and takes minutes. So the
    # rehearsal gets a fixed rate and a limit that no pause misses, and the tuning little time.
    (study,) = (yaml.safe_load(text) for language, text in BLOCKS if language == "yaml")
    study["load"] = {"rate": 7, "arrivals": "constant", "duration": "20s", "steady": True}
    study["slo"] = {"p99_ttft": "10m"}
    (tmp_path / "study.yaml").write_text(json.dumps(study))

    assert "serve Qwen/Qwen3-8B" in follow(dry_run)
    assert "a month (simulated)" in follow(rehearse)
    (rehearsed,) = pertoken.load_runs(tmp_path / "results/chat-simulated")
    # The later steps keep 30% of headroom above a peak of 200 requests a second.
    copies = math.ceil(200 * 1.3 / min(7, rehearsed.request_throughput))

    follow(init)
    assert "a month (example price)" in follow(measure)
    rows = {row.name: row for row in pertoken.load_runs(tmp_path / "results/quickstart")}
    assert (rows["plain"].quality, rows["batched"].quality) == ("baseline", "same")
    assert {row.basis for row in rows.values()} == {"steady"}
    assert pertoken.winner(list(rows.values())).copies_needed
    assert (tmp_path / "results/quickstart/report.html").stat().st_size

    said = follow([*tune, "--max-time", "10s", "-o", "cut-short"], statuses=(0, 1))
    assert "Tuning Qwen3-8B on h100" in said

    assert re.search(rf"{copies} H100 SXM GPUs, .* the API would cost \$28,382", follow(size))
    assert (tmp_path / "decision.html").stat().st_size

    follow(export)
    documents = yaml.safe_load_all((tmp_path / "deploy/kubernetes.yaml").read_text())
    (deployment,) = (one for one in documents if one["kind"] == "Deployment")
    assert deployment["spec"]["replicas"] == copies
