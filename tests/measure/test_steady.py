"""Steady runs through the real load generator."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time

import pytest

from pertoken import InputError, bench
from pertoken.load.job import Target
from pertoken.load.window import SteadyPlan
from pertoken.measure.jobs import new_job, seed_of
from pertoken.measure.trial import measure, new_run
from pertoken.records.request import Request
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import Deployment
from pertoken.spec.load import Load
from pertoken.spec.trial import Trial
from pertoken.spec.workload import Random
from pertoken.store import RunFolder
from tests.lab import wait_for
from tests.load.fake import FakeServer, steady

WORKLOAD = Random(input_tokens=10, output_tokens=32)
PLAN = {"lifetimes": 2, "min_seconds": 0.3, "samples": 10, "max_seconds": 5}


def trial(workload=WORKLOAD, load=Load(), **more):  # noqa: B008
    return Trial(host="h", deployment=Deployment(model="m"), workload=workload, load=load, **more)


def measured(tmp_path, script, plan=None, target=None, **load):
    asked, folder = trial(load=Load(steady=True, warmup=0, **load)), RunFolder(tmp_path)
    with FakeServer(script) as server:
        job = new_job(
            asked,
            Target(urls=(server.url,), model="m", **(target(server) if target else {})),
            tokenizer=None,
            kv_cache_tokens=None,
            plan=SteadyPlan(**PLAN | (plan or {})),
        )
        run = measure(new_run(asked, EngineFacts()), job, folder, None, threading.Event(), print)
    requests = sorted(folder.lines(Request), key=lambda request: request.sent)
    window = run.client.window
    assert run.status == "finished"
    assert len({request.index for request in requests}) == len(requests)
    return requests, window, [r for r in requests if window.start <= r.sent < window.end]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_users_start_gradually_and_load_stays_on_past_the_window(tmp_path, workers):
    requests, window, inside = measured(
        tmp_path, steady(0.01, 0.01), concurrency=8, workers=workers
    )
    first = [request for request in requests if request.asked_output_tokens < 32]
    assert sorted(request.asked_output_tokens for request in first) == [4, 8, 12, 16, 20, 24, 28]
    assert first[workers].sent >= first[0].sent + first[0].ttft
    assert window.start >= max(request.ended for request in first)
    assert len(inside) >= 16
    assert all(request.output_tokens == 32 and not request.cancelled for request in inside)
    last = max(request.ended for request in inside)
    assert any(request.cancelled and request.ended >= last for request in requests)
    assert not any(request.failure for request in requests)


@pytest.mark.parametrize("plan", [{}, {"users": 6}])
@pytest.mark.slow
def test_a_window_has_the_exact_rate_and_poisson_gaps(tmp_path, plan):
    requests, window, _ = measured(tmp_path, steady(0, 0.002), plan | {"samples": 100}, rate=80)
    planned = [r.planned for r in requests if r.planned and window.start <= r.planned < window.end]
    assert len(planned) >= 100
    assert len(planned) == pytest.approx(80 * (window.end - window.start))
    gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(planned))]
    assert statistics.stdev(gaps) == pytest.approx(statistics.mean(gaps), rel=0.3)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_count_or_a_duration_is_the_size_of_the_window(tmp_path, workers):
    script, load = steady(0, 0.002), {"concurrency": 4, "workers": workers}
    assert len(measured(tmp_path / "count", script, requests=13, **load)[2]) == 13
    _, window, _ = measured(tmp_path / "time", script, duration=0.7, **load)
    assert window.end - window.start == pytest.approx(0.7)


def test_a_probe_that_has_clearly_failed_stops_early(tmp_path):
    plan = {"limits": {"p99_ttft": 0.01}, "samples": 10**6, "max_seconds": 3600}
    _, window, _ = measured(tmp_path, steady(0.05, 0), plan, concurrency=4)
    assert window.missed == {"p99_ttft": 0.01}


def test_requests_between_prefill_and_decode_are_cancelled_too(tmp_path):
    def target(server):
        return {"prefill_urls": (server.url,), "handoff": 0.2}

    requests, _, inside = measured(tmp_path, steady(0, 0), target=target, rate=30)
    assert all(request.output_tokens == 32 and request.ttft > 0.2 for request in inside)
    assert any(request.cancelled and request.ttft is None for request in requests)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"load": {"steady": True}}, "needs a concurrency or a fixed rate"),
        (
            {"load": {"steady": True, "concurrency": 2}, "workload": {"kind": "sessions"}},
            "runs out",
        ),
    ],
)
def test_what_has_no_steady_state_is_refused(settings, cause):
    with FakeServer() as server, pytest.raises(InputError, match=cause):
        bench(server.url, **settings)


def test_each_repeat_and_start_has_its_own_seed():
    seeds = [seed_of(trial(repeat=r, start=s)) for s in range(20) for r in range(20)]
    assert seeds[0] == WORKLOAD.seed
    assert len(set(seeds)) == len(seeds)
    assert seed_of(trial(Random(reuse_prompts=True, seed=7), repeat=3)) == 7


@pytest.mark.slow
def test_a_pause_of_the_load_generator_is_recorded(tmp_path):
    with FakeServer(steady(0, 0.01)) as server:
        flags = ["--base-url", server.url, "--duration", "3s", "--max-concurrency", "2"]
        flags += ["--input-len", "9", "--output-len", "9", "-o", tmp_path]
        with subprocess.Popen([sys.executable, "-m", "pertoken", "bench", *flags]) as process:
            wait_for(lambda: len(server.calls) > 2)
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(1.2)
            os.kill(process.pid, signal.SIGCONT)
    (file,) = tmp_path.glob("*/run.json")
    began, ended = json.loads(file.read_text())["client"]["pauses"][0]
    assert ended - began > 1
