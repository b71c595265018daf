"""Whole studies of models from a stand-in for the hub: what is fetched, and when."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import MagicMock

import psutil
import pytest

from pertoken.errors import InputError
from pertoken.spec.deployment import Deployment
from pertoken.spec.host import Host
from pertoken.study import host_checks
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns
from tests.hosts import fake_vllm
from tests.hosts.fake_hub import hub
from tests.lab import wait_for

__all__ = ["hub"]
AGENT = """
import signal, sys
from pertoken.deploy.prefetch import BackgroundDownload, Deployment
download = BackgroundDownload(Deployment(model="org/a"))
sys.stdin.read()
download.pause()
signal.pause()
"""
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def study(lab, hub):
    host = {"gpu": "cpu", "env": {"PATH": f"{fake_vllm.install(lab)}:$PATH"}}
    return lambda *models: lab.study({"box": host}, {"engine": "vllm", "model": [*models]})


@pytest.mark.slow
def test_the_next_model_downloads_during_a_start_and_never_during_a_load(lab, hub, study):
    go = threading.Event()

    def midway(model, file):
        """The first engine is ready only once the second model is half fetched."""
        if model == "org/b" and file in SHARDS:
            wait_for(lambda: any("loading the weights" in phase for phase in lab.heard.phases))
            (lab.notes / "slow").unlink(missing_ok=True)
            go.wait(60)

    study("org/a", "org/b")
    hub.midway = midway
    (lab.notes / "slow").touch()
    lab.hold.touch()
    with ThreadPoolExecutor() as pool:
        measuring = pool.submit(lab.measure)
        try:
            wait_for(lambda: lab.noted("requests") or measuring.done())
            (download,) = lab.find("pertoken.deploy.prefetch")
            assert download.status() == psutil.STATUS_STOPPED
        finally:
            go.set()
            lab.hold.unlink()
        measuring.result()
    assert lab.statuses() == [("box", "finished")] * 2
    assert fake_vllm.weights_read(lab) == ["firstsecond"] * 2
    assert sorted(hub.weights_fetched()) == [(f"org/{n}", file) for n in "ab" for file in SHARDS]
    assert any(phase.endswith("starting: loading the weights") for phase in lab.heard.phases)


def test_a_suspended_download_ends_with_a_killed_agent(lab, hub, tmp_path):
    go = threading.Event()
    hub.midway = lambda model, file: file in SHARDS and go.wait(60)
    with subprocess.Popen([sys.executable, "-c", AGENT], stdin=subprocess.PIPE) as agent:
        wait_for(lambda: len(hub.weights_fetched()) == 2)
        (download,) = psutil.Process(agent.pid).children()
        agent.stdin.close()
        wait_for(lambda: download.status() == psutil.STATUS_STOPPED)
        assert list(tmp_path.glob("hf/**/*.incomplete"))
        agent.kill()
    wait_for(lambda: not lab.processes())
    go.set()
    assert not list(tmp_path.glob("hf/**/*.incomplete"))


def test_models_that_fit_the_disk_only_one_at_a_time_are_refused(lab, hub, study, tmp_path):
    hub.claimed_size = shutil.disk_usage(tmp_path).free // 3
    study("org/a", "org/b")
    with pytest.raises(InputError, match=r"needs .* GiB more \(org/a [\d,.]+, org/b [\d,.]+\)"):
        lab.measure()
    assert hub.weights_fetched() == []


def test_only_a_model_with_runs_left_is_counted_or_fetched_ahead():
    names = ["org/now", "org/now", "org/stored", "org/blocked", "/a/folder", "org/next"]
    assignments = [
        Assignment("box", Host(), Deployment(model=name, replicas=at + 1), (), [()])
        for at, name in enumerate(names)
    ]
    assignments[3] = assignments[3]._replace(problem="no room")
    host = MagicMock(assignments=assignments)
    runs = MagicMock(matched=lambda one: one, is_complete=lambda one: one is assignments[2])
    runs.pending = partial(StudyRuns.pending, runs)
    assert host_checks.next_model(host, assignments[0], runs).model == "org/next"
    assert host_checks.next_model(host, assignments[-1], runs) is None
    host.connect().ask_all.return_value = [[None] * 4]
    host_checks.check_disk(host, runs)
    counted = host.connect().ask_all.call_args.args[0].deployments
    assert {one.model for one in counted} == {"org/now", "/a/folder", "org/next"}
