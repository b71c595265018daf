"""Each request's times and token counts, checked against the server's own record."""

import time

import pytest

from tests.load.fake import FakeServer, steady
from tests.load.running import CHAT, job_for, measured, run
from tests.workloads.samples import write_tokenizer


def test_times_lie_between_the_servers_own():
    def script(call):
        call.start()
        call.event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        for _ in range(4):
            time.sleep(0.05)
            call.token()
        call.finish()

    with FakeServer(script) as server:
        (request,), _ = run(job := job_for(server, workload=CHAT, requests=1))
    (call,) = server.calls
    sent = job.origin + request.sent
    assert sent <= call.arrived
    assert call.token_times[0] - 0.001 <= sent + request.ttft
    assert call.token_times[-1] - 0.001 <= sent + request.e2el
    assert sum(request.gaps_us) / 1e6 == pytest.approx(request.e2el - request.ttft, abs=1e-5)


def test_a_few_chunks_for_many_tokens_are_no_decode_speed():
    def script(call):
        call.start()
        for _ in range(5):
            time.sleep(0.002)
            call.token()
        call.finish(completion_tokens=205)

    with FakeServer(script) as server:
        row = measured(server, 205)
    assert "decode speed" in next(f for f in row.findings if f.code == "buffered-stream").message


def test_four_tokens_to_a_chunk_part_itl_from_tpot():
    def script(call):
        call.start()
        for _ in range(6):
            time.sleep(0.04)
            call.token(" a b c d")
        call.finish(completion_tokens=24)

    with FakeServer(script) as server:
        row = measured(server, 24, requests=1)
    assert row.mean_tpot_ms * 23 == pytest.approx(row.mean_itl_ms * 5, rel=1e-3)
    assert row.max_output_tokens_per_s >= row.output_throughput
    assert not row.has("buffered-stream")


def test_one_event_may_hold_everything():
    def script(call):
        call.start()
        call.token(finish_reason="stop", usage={"prompt_tokens": 50, "completion_tokens": 1})
        call.end()

    with FakeServer(script) as server:
        row = measured(server, 1)
    assert (row.completed, row.total_output_tokens, row.mean_tpot_ms) == (2, 2, None)


def test_without_usage_tokens_are_counted_here(tmp_path):
    with FakeServer(steady(usage=False)) as server:
        row = measured(server, tokenizer=write_tokenizer(tmp_path / "model"))
    assert (row.total_input_tokens, row.total_output_tokens) == (100, 8)
    assert row.has("tokens-counted-locally")


def test_refusals_are_counted_and_never_retried():
    def script(call):
        call.answer(503, {"error": "busy"}) if call.number % 2 else steady()(call)

    with FakeServer(script) as server:
        row = measured(server, requests=10, concurrency=1)
    assert (row.completed, row.failed, len(server.calls), row.valid) == (5, 5, 10, False)
    assert "5× HTTP 503: busy." in row.findings[0].message


def test_the_servers_counts_are_the_ones_priced():
    def script(call):
        call.start()
        for _ in range(4):
            call.token()
        call.finish(prompt_tokens=30, completion_tokens=10)

    with FakeServer(script) as server:
        row = measured(server, 100)
    assert (row.total_input_tokens, row.total_output_tokens) == (60, 20)
    assert row.has("output-short")
    assert row.has("prompt-drift")


def test_a_proxy_that_holds_the_stream_back_is_noticed():
    def script(call):
        held, write, call.write = [], call.write, lambda data: held.append(data)
        steady()(call)
        write(b"".join(held))

    with FakeServer(script) as server:
        assert measured(server, 40).has("buffered-stream")


def test_a_proxy_that_times_out_is_noticed():
    with FakeServer(lambda call: call.answer(504, b"<html>Gateway Time-out</html>")) as server:
        assert measured(server).has("proxy-timeout")
