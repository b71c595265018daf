"""What is sent to each endpoint and URL, and how its replies are read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.load.address import parse_url
from pertoken.load.bodies import request_body
from pertoken.load.replies import reader_for
from pertoken.load.response import HttpResponse
from pertoken.spec.workload import Random, Sessions
from pertoken.workloads.prompt import Prompt
from tests.load.fake import FakeServer
from tests.load.running import job_for, send
from tests.load.test_response import chunked


def small(**keys):
    return Random(input_tokens=20, output_tokens=4, **keys)


def reply_to(endpoint, *pieces, body=None):
    response = HttpResponse(100, reader_for(endpoint, body or {"input": "a"}, 10))
    response.feed((piece, at) for at, piece in enumerate(chunked(*pieces), 1))
    return response.completion


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("", "/v1/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/llm", "/llm/v1/chat/completions"),
        ("/v1/openai", "/v1/openai/chat/completions"),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions"),
        ("/api/v3", "/api/v3/chat/completions"),
        ("/deployments/m/chat/completions?v=1", "/deployments/m/chat/completions?v=1"),
    ],
)
def test_a_base_or_an_endpoint_is_used_as_given(given, sent):
    assert parse_url(f"http://127.0.0.1{given}").api_path("/chat/completions") == sent


def test_a_null_leaves_out_only_the_keys_that_pertoken_adds():
    nulls = dict.fromkeys(["ignore_eos", "stream_options", "stop"])
    job = job_for("http://127.0.0.1", workload=small(extra_body=nulls))
    body = request_body(job, Prompt(content="a", input_tokens=1, output_tokens=2))
    assert body.keys() & nulls.keys() == {"stop"}


def test_the_responses_api_gets_its_own_spelling_of_a_chat():
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    prompt = Prompt(
        content=[{"role": "user", "content": parts}],
        input_tokens=None,
        output_tokens=2,
        settings={"max_tokens": 9, "temperature": 0},
    )
    job = job_for("http://127.0.0.1", workload=small(endpoint="responses", ignore_eos=False))
    body = request_body(job, prompt)
    assert body.pop("input")[0]["content"] == [
        {"type": "input_text", "text": "a"},
        {"type": "input_image", "image_url": "data:", "detail": "auto"},
    ]
    assert body == {
        "model": "fake",
        "stream": True,
        "store": False,
        "temperature": 0,
        "max_output_tokens": 2,
    }


def test_only_the_deltas_of_a_response_are_tokens():
    usage = {"input_tokens": 9, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
    done = reply_to(
        "responses",
        named("response.created", response={"status": "in_progress"}),
        named("response.reasoning_text.delta", delta="hm"),
        named("response.output_text.delta", delta="a"),
        named("response.output_text.delta", delta="b"),
        named("response.output_item.done", status="completed"),
        named("response.incomplete", response={"status": "incomplete", "usage": usage}),
    )
    assert (done.failure, done.finish_reason, done.text) == (None, "length", b"ab")
    assert (list(done.times), done.first_visible, done.usage.output_tokens) == ([3, 4, 5], 4, 3)
    assert done.usage.prompt_tokens_details.cached_tokens == 4


@pytest.mark.parametrize(
    ("last", "failure", "words"),
    [
        (named("response.failed", response={"error": {"message": "boom"}}), "server", "boom"),
        (named("error", message="boom"), "server", "boom"),
        (named("response.output_text.done", text="a"), "truncated", "finish reason"),
    ],
)
def test_a_response_that_does_not_end_well_fails(last, failure, words):
    done = reply_to("responses", named("response.output_text.delta", delta="a"), last)
    assert done.failure == failure
    assert words in done.error


@pytest.mark.parametrize(
    ("endpoint", "reply", "failure"),
    [
        ("embeddings", b'{"data": [{"embedding": [0.5]}, {"embedding": "AA=="}]}', None),
        ("embeddings", b'{"data": [{"embedding": [NaN]}, {}]}', None),
        ("embeddings", b'{"data": [{"embedding": [0.5]}]}', "protocol"),
        ("embeddings", b'{"error": {"message": "boom"}}', "server"),
        ("embeddings", b"Welcome", "protocol"),
        ("rerank", b'{"results": [{"relevance_score": 1}]}', None),
        ("rerank", b'[{"score": 1}]', None),
        ("rerank", b"{}", "protocol"),
    ],
)
def test_a_pooled_reply_must_hold_its_results(endpoint, reply, failure):
    assert reply_to(endpoint, reply, body={"input": ["a", "b"]}).failure == failure


@given(st.sampled_from(["responses", "embeddings", "rerank"]), st.binary(max_size=40))
def test_nonsense_fails_without_an_exception(endpoint, data):
    assert reply_to(endpoint, b"data: %b\n\n" % data).failure


def test_a_large_batch_of_embeddings_is_timed_to_its_last_byte():
    def script(call):
        vectors = [{"embedding": [0.123456789012345] * 4096}] * len(call.body["input"])
        call.answer(200, {"data": vectors, "usage": {"total_tokens": 1280}})

    with FakeServer(script) as server:
        (request,) = send(server, workload=small(endpoint="embeddings", batch_size=64), requests=1)
    assert (server.calls[0].path, list(server.calls[0].body)) == (
        "/v1/embeddings",
        ["model", "input"],
    )
    assert (request.failure, request.input_tokens, request.output_tokens) == (None, 1280, 0)
    assert request.ttft == request.e2el == pytest.approx(request.ended - request.sent, abs=1e-5)


def test_adapters_take_turns_whatever_the_workers_and_a_conversation_keeps_its_own():
    turns = {"lora_modules": ("a", "b"), "lora_assignment": "round-robin"}
    with FakeServer() as server:
        target = {"request_id_prefix": "run-"}
        send(server, workload=small(**turns), target=target, requests=6, workers=2, warmup=2)
    named = {call.headers.get("x-request-id"): call.body["model"] for call in server.calls[2:]}
    assert named == {f"run-{number}": "ab"[number % 2] for number in range(6)}
    assert not any("x-request-id" in call.headers for call in server.calls[:2])
    talks = Sessions(users=8, history_tokens=9, output_tokens=2, lora_modules=("a", "b"))
    with FakeServer() as server:
        send(server, workload=talks, concurrency=2)
    pairs = {(call.headers["x-pertoken-session"], call.body["model"]) for call in server.calls}
    assert (len(pairs), {model for _, model in pairs}) == (8, {"a", "b"})
