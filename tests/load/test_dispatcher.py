"""The concurrency, the duration, and the hand-off from prefill to decode."""

import threading

import pytest

from tests.load.fake import FakeServer, steady
from tests.load.running import job_for, measured, run, send


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_the_server_sees_the_concurrency_and_never_more(workers):
    everyone = threading.Barrier(300, timeout=60)

    def script(call):
        if call.number >= 20:
            everyone.wait()
        steady()(call)

    with FakeServer(script) as server:
        requests = send(server, concurrency=300, requests=600, warmup=20, workers=workers)
    assert (server.peak, len(server.calls)) == (300, 620)
    assert [(r.index, r.failure) for r in requests] == [(index, None) for index in range(600)]


def test_a_wait_behind_the_cap_is_reported():
    with FakeServer(steady(ttft=0.1)) as server:
        row = measured(server, rate=50, arrivals="constant", concurrency=1, requests=5)
    assert row.planned_request_rate == pytest.approx(50, rel=0.01)
    assert row.achieved_request_rate < 15
    assert row.p99_planned_ttft_ms > row.median_ttft_ms + 200


def test_requests_in_turn_are_never_concurrent():
    with FakeServer() as server:
        assert measured(server, requests=3, concurrency=1).max_concurrent_requests == 1


def test_ttft_covers_the_prefill_and_the_wait_for_the_store():
    with FakeServer() as prefill, FakeServer() as decode:
        target = {"prefill_urls": (prefill.url,), "handoff": 0.2}
        (request,) = send(decode, target=target, requests=1)
    assert request.ttft > decode.calls[0].arrived - prefill.calls[0].arrived > 0.2


def test_a_duration_ends_the_sending_and_waits_for_the_replies():
    with FakeServer(steady(ttft=0.2)) as server:
        requests, facts = run(job_for(server, concurrency=2, duration=0.3))
    assert [request.failure for request in requests] == [None] * len(server.calls)
    assert facts.ended - facts.started >= 0.3
    assert len(requests) <= 4
