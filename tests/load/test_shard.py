"""The prompts, the warm-up, and each worker's share of a job."""

import gc
import threading
from contextlib import suppress

import pytest

from pertoken import bench
from pertoken.load import generate
from pertoken.spec.workload import Custom, Random, Sessions, Trace
from tests.load.fake import FakeServer
from tests.load.running import job_for, send
from tests.workloads.samples import json_lines, write_tokenizer


@pytest.mark.parametrize("body", [b"\xff{nonsense", b"[]", b'{"data": 7, "tokens": "x"}'])
def test_nonsense_from_other_pages_stops_nothing(body):
    with FakeServer(other=lambda call: call.answer(200, body)) as server:
        (row,) = bench(server.url, model="m", workload={"output_tokens": 2}, load={"requests": 2})
    assert row.completed == 2


def full_disk(request):
    raise OSError("No space left on device")


@pytest.mark.parametrize("record", [lambda request: None, full_disk], ids=["whole", "failed"])
@pytest.mark.slow
def test_a_run_leaves_no_connection_open(record, recwarn):
    with FakeServer() as server:
        with suppress(OSError):
            generate(job_for(server, requests=2), record, threading.Event())
        gc.collect()  # Python warns of each open socket that it collects.
    assert server.calls
    assert not [warning for warning in recwarn if f", {server.port})" in str(warning.message)]


@pytest.mark.slow
def test_no_prefix_is_sent_twice_by_repeats_workers_or_warm_ups():
    with FakeServer() as server:
        load = {"requests": 8, "concurrency": 4, "repeats": 2, "workers": 2, "warmup": 4}
        bench(server.url, workload={"input_tokens": 30, "output_tokens": 1}, load=load)
    assert len({tuple(call.prompt.split()[:4]) for call in server.calls}) == len(server.calls) == 24


@pytest.mark.slow
def test_a_worker_that_is_too_busy_for_heartbeats_is_not_ended(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes; from pertoken.load import shard\n"
        # A call through PyDLL keeps Python's global lock, as a tokenizer can.
        "shard.raise_file_limit = lambda _: ctypes.PyDLL(None).sleep(2)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("pertoken.deadlines.silence_limit", lambda: 0.5)
    with FakeServer() as server:
        requests = send(server, concurrency=2, requests=2, workers=2)
    assert [request.failure for request in requests] == [None, None]


def test_a_prompt_of_one_token_is_not_empty(tmp_path):
    tokenizer = {"tokenizer": write_tokenizer(tmp_path / "model")}
    with FakeServer() as server:
        send(server, workload=Random(input_tokens=1, output_tokens=1), job=tokenizer, requests=1)
    assert server.calls[0].prompt.strip()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("warmup", [2, 7])
@pytest.mark.slow
def test_a_warm_up_sends_as_many_whole_requests_as_asked(warmup, workers):
    workload = Random(input_tokens=100, output_tokens=20)
    with FakeServer() as server:
        load = {"concurrency": 4, "requests": 5, "warmup": warmup, "workers": workers}
        requests = send(server, workload=workload, **load)
    assert len(requests) == 5
    assert [(c.prompt_tokens, c.max_tokens) for c in server.calls] == [(100, 20)] * (warmup + 5)


@pytest.mark.parametrize(
    ("load", "input_tokens", "whole", "short"),
    [
        ({"concurrency": 1}, 100, 1, 0),
        ({"concurrency": 12}, 100, 1 + 2 + 4 + 8, 12),
        ({"concurrency": 12}, 6000, 1 + 2, 12),
        # This rate keeps about 20 in flight, though only 10 arrive in the first quarter second.
        ({"rate": 40}, 6000, 1 + 2, 20),
    ],
)
@pytest.mark.slow
def test_the_default_warm_up_covers_prefill_and_decode_sizes(load, input_tokens, whole, short):
    workload = Random(input_tokens=input_tokens, output_tokens=20)
    with FakeServer() as server:
        send(server, workload=workload, requests=24, warmup=None, **load)
    warm_up = [call for call in server.calls if call.max_tokens <= 8]
    assert len(server.calls) - len(warm_up) == 24
    assert [call.prompt_tokens == input_tokens for call in warm_up] == [1] * whole + [0] * short


def shares(workload, **load):
    """How many requests each of two shards sends."""
    with FakeServer() as server:
        jobs = [{"shard": (shard, 2)} for shard in range(2)]
        return [len(send(server, workload=workload, job=job, **load)) for job in jobs]


def test_shards_share_a_closed_loop_in_proportion_to_their_concurrency():
    assert shares(Random(input_tokens=5, output_tokens=1), concurrency=3, requests=12) == [8, 4]


def test_shards_send_every_row_of_a_trace(tmp_path):
    rows = [{"timestamp": 0, "input_length": 5, "output_length": 1}] * 12
    assert shares(Trace(path=json_lines(tmp_path / "trace.jsonl", rows)), concurrency=3) == [6, 6]


def test_shards_send_every_row_of_a_data_set_that_is_not_repeated(tmp_path):
    path = json_lines(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(12)])
    workload = Custom(path=path, output_tokens=1, oversample=False, chat_template=False)
    assert shares(workload, concurrency=3, requests=12) == [6, 6]


@pytest.mark.parametrize(("requests", "sent"), [(None, [8, 4]), (6, [3, 3])])
def test_a_shard_sends_every_turn_of_its_users_unless_fewer_are_asked(requests, sent):
    workload = Sessions(users=3, turns=4, history_tokens=9, output_tokens=1)
    assert shares(workload, concurrency=3, requests=requests) == sent
