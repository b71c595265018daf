"""Streams that real servers send, and from which a plain reading gets wrong counts or times."""

import time

import pytest

from pertoken import bench
from pertoken.spec.workload import Random
from tests.load.fake import FakeServer
from tests.load.running import send
from tests.load.test_response import END, A, chunked, event, read, usage
from tests.workloads.samples import write_tokenizer

EMPTY = event({"content": ""})


def chat(script, tokenizer=None, **workload):
    workload = {"endpoint": "chat", "input_tokens": 9, "output_tokens": 16} | workload
    with FakeServer(script) as server:
        (row,) = bench(server.url, workload=workload, load={"requests": 1}, tokenizer=tokenizer)
    return row


def streaming(deltas, **finish):
    def script(call):
        call.start()
        for delta in deltas:
            call.token(delta=delta)
        call.finish(**finish)

    return script


@pytest.mark.parametrize("ignore_eos", [True, False])
def test_a_server_that_knows_only_max_tokens_is_named_with_a_remedy_that_works(ignore_eos):
    def ollama(call):
        streaming([{"content": " a"}] * call.body.get("max_tokens", 80))(call)

    row = chat(ollama, ignore_eos=ignore_eos)
    (finding,) = (each for each in row.findings if each.code == "output-long")
    assert "80 tokens on average, for a limit of 16" in finding.message
    assert "legacy_max_tokens: true" in finding.remedy
    row = chat(ollama, ignore_eos=ignore_eos, legacy_max_tokens=True)
    assert (row.total_output_tokens, row.has("output-long")) == (16, False)


@pytest.mark.parametrize(
    ("counts", "tokens", "local"),
    [
        ({"completion_tokens": 16}, 80, True),
        ({"completion_tokens": 80}, 80, False),
        # One token that a parser split in two.
        ({"completion_tokens": 79}, 79, False),
        (
            {"completion_tokens": 16, "completion_tokens_details": {"reasoning_tokens": 70}},
            86,
            False,
        ),
        (
            {"completion_tokens": 86, "completion_tokens_details": {"reasoning_tokens": 70}},
            86,
            False,
        ),
        (
            {"prompt_tokens": 9, "completion_tokens": 100, "total_tokens": 179}
            | {"completion_tokens_details": {"reasoning_tokens": 70}},
            170,
            False,
        ),
    ],
)
def test_reasoning_is_counted_once_whether_or_not_the_usage_holds_it(counts, tokens, local):
    deltas = [{"reasoning_content": " hm"}] * 64 + [{"content": " a"}] * 16
    row = chat(streaming(deltas, **counts), output_tokens=200, ignore_eos=False)
    assert (row.total_output_tokens, row.has("tokens-counted-locally")) == (tokens, local)


@pytest.mark.parametrize(
    ("texts", "tokens"),
    [
        ([" word"] * 80, 80),
        # A gateway that splits each token into characters.
        (list(" word" * 16), 16),
        ([" word"] * 20, 16),
    ],
)
def test_a_count_far_below_both_the_chunks_and_the_text_is_wrong(texts, tokens):
    script = streaming([{"content": text} for text in texts], completion_tokens=16)
    row = chat(script, output_tokens=200, ignore_eos=False)
    assert (row.total_output_tokens, row.has("tokens-counted-locally")) == (tokens, tokens > 16)


@pytest.mark.parametrize(("counted", "tokens"), [(16, 22), (22, 22), (23, 23)])
def test_choices_are_all_counted_even_if_the_usage_is_of_the_last(counted, tokens):
    def script(call):
        call.start()
        for index, length in enumerate([6, 16]):
            for _ in range(length):
                call.event(choices=[{"index": index, "delta": {"content": "a"}}])
            call.event(choices=[{"index": index, "delta": {}, "finish_reason": "stop"}])
        call.event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": counted})
        call.end()

    assert chat(script, extra_body={"n": 2}, ignore_eos=False).total_output_tokens == tokens


def responding(call):
    """As llama.cpp does, with a chat template of 30 tokens that its cache knows."""
    if any(each["role"] == "assistant" and "type" not in each for each in call.body["input"]):
        return call.answer(400, {"error": "Cannot determine type of 'item'"})
    call.start()
    call.event(type="response.output_text.delta", delta=" a")
    usage = {"input_tokens": 39, "output_tokens": 1, "input_tokens_details": {"cached_tokens": 24}}
    call.event(type="response.completed", response={"status": "completed", "usage": usage})
    return call.end()


def test_the_responses_endpoint_has_a_chat_template_too():
    row = chat(responding, endpoint="responses", output_tokens=1)
    assert row.local_cache_hit_rate == pytest.approx(24 / 39)
    assert not row.has("prompt-drift")
    assert not row.has("unintended-cache-hits")


def test_the_responses_endpoint_takes_a_conversation():
    workload = {"kind": "sessions", "endpoint": "responses", "users": 1, "turns": 2}
    with FakeServer(responding) as server:
        (row,) = bench(server.url, workload=workload, load={"requests": 2})
    assert (row.completed, row.failed) == (2, 0)


@pytest.mark.parametrize(("tokens", "times"), [(2, [3, 4]), (3, [2, 3, 4])])
def test_an_empty_first_chunk_is_a_token_only_if_the_counts_allow_it(tokens, times):
    done = read(*chunked(EMPTY, A, A, END, usage(tokens))).completion
    assert list(done.times) == times


@pytest.mark.parametrize("counts", [[], [usage(2)], [usage(50)]])
def test_an_empty_chunk_after_the_finish_reason_is_no_token(counts):
    done = read(*chunked(A, event({"content": "a"}, "length"), EMPTY, EMPTY, *counts)).completion
    assert list(done.times) == [2, 3]


def test_without_usage_there_are_never_fewer_tokens_than_chunks(tmp_path):
    script = streaming([{"content": " "}] * 80, usage=False)
    row = chat(script, write_tokenizer(tmp_path / "model"), output_tokens=80)
    assert row.total_output_tokens == 80


@pytest.mark.parametrize("together", [False, True])
def test_tpot_is_that_of_one_choice(together):
    def script(call):
        call.start()
        for step in range(16):
            time.sleep(0.005)
            reason = "length" if step == 15 else None
            parts = [
                {"index": index, "delta": {"content": " a"}, "finish_reason": reason}
                for index in range(call.body["n"])
            ]
            for choices in [parts] if together else zip(parts):
                call.event(choices=choices)
        call.event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 64})
        call.end()

    row = chat(script, extra_body={"n": 4})
    assert row.total_output_tokens == 64
    assert row.mean_tpot_ms == pytest.approx(row.mean_itl_ms, rel=1e-3)
    assert row.mean_tpot_ms * 15 == pytest.approx(row.mean_e2el_ms - row.mean_ttft_ms, rel=0.2)
    assert not row.has("output-long")
    assert not row.has("output-short")


def test_a_reply_with_an_unfinished_choice_fails_and_one_that_ignores_n_does_not():
    def script(call):
        call.start()
        call.token()
        if call.number:
            call.event(choices=[{"index": 1, "delta": {"content": "b"}}])
        call.finish()

    workload = Random(input_tokens=9, endpoint="chat", extra_body={"n": 2})
    with FakeServer(script) as server:
        requests = send(server, workload=workload, requests=2, concurrency=1)
    assert [each.failure for each in requests] == [None, "truncated"]
