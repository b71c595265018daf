"""What goes on the wire for each layout of recorded requests."""

import json
from pathlib import Path

import pytest

from pertoken import workloads
from pertoken.cli.bench import flags as bench_flags
from pertoken.cli.bench import specs as bench_specs
from pertoken.errors import InputError
from pertoken.load.bodies import request_body
from pertoken.load.job import Job, Target
from pertoken.spec.load import Load
from pertoken.spec.workload import ROUTES, Custom, ShareGpt, Trace
from tests.workloads.samples import common_words, json_lines, take

CASES = Path(__file__).parents[1] / "data" / "requests"
STREAMED = {"model": "served", "stream": True, "stream_options": {"include_usage": True}}
RIVERS = [{"role": "user", "content": "Name three rivers."}]
QUESTION = {"role": "user", "content": "Which three rivers should I see?"}


def case(kind, name, **options):
    return kind(path=str(CASES / name), reuse_prompts=True, **options)


def sent(workload, count=1):
    """The endpoint, and the bodies without the keys that every request has."""
    workload = workloads.kind(workload).settled()
    job = Job(target=Target(urls=("http://x",), model="served"), workload=workload, load=Load())
    bodies = [request_body(job, prompt) for prompt in take(workload, count)]
    assert all({key: body.pop(key) for key in STREAMED} == STREAMED for body in bodies)
    return ROUTES[workload.endpoint].removeprefix("/"), *bodies


def bench(flags):
    return bench_specs.workload(bench_flags.parse(f"{flags} --reuse-prompts".split()))


def test_a_whole_request_body_is_sent_as_it_is():
    path = CASES / "request_bodies.jsonl"
    expected = ("chat/completions", json.loads(path.read_text()))
    assert sent(case(Custom, path)) == sent(case(Trace, path)) == expected
    assert sent(bench(f"--dataset-name custom --dataset-path {path}")) == expected


def test_bench_flags_that_are_given_win_or_are_refused():
    flags = f"--dataset-name custom --dataset-path {CASES / 'request_bodies.jsonl'}"
    _, body = sent(bench(f"{flags} --custom-output-len 256 --temperature 1"))
    assert (body["max_tokens"], body["temperature"]) == (256, 1)
    with pytest.raises(InputError, match="the rows are chat requests"):
        bench(f"{flags} --endpoint /v1/completions")


def test_a_batch_file(tmp_path):
    body = {"messages": RIVERS, "max_completion_tokens": 12}
    assert sent(case(Custom, "batch.jsonl")) == ("chat/completions", body)
    body = {"prompt": "Once", "max_tokens": 5, "echo": True}
    path = json_lines(tmp_path / "b", [{"url": "/v1/completions", "body": body | {"model": "m"}}])
    assert sent(case(Custom, path)) == ("completions", body)


@pytest.mark.parametrize("name", ["finetune.jsonl", "alpaca.json"])
def test_a_recorded_answer_is_left_out_and_gives_the_length(name):
    body = {"messages": RIVERS, "max_completion_tokens": 9, "ignore_eos": True}
    assert sent(case(Custom, name, endpoint="chat")) == ("chat/completions", body)


@pytest.mark.parametrize("kind", [ShareGpt, Custom])
def test_sharegpts_system_text_is_a_system_message(kind, tokenizer):
    system = {"role": "system", "content": "You are a careful and friendly travel guide."}
    _, body = sent(case(kind, "sharegpt_system_first.json", endpoint="chat"))
    assert (body["messages"], body["max_completion_tokens"]) == ([system, QUESTION], 69)
    [prompt] = take(case(kind, "sharegpt_system_first.json"), 1, tokenizer)
    assert prompt.content.startswith(f"system says {system['content']} user says Which")


def test_sharegpt_with_roles_and_contents():
    _, body = sent(case(ShareGpt, "sharegpt_role_content.json", endpoint="chat"))
    assert (body["messages"], body["max_completion_tokens"]) == ([QUESTION], 8)


@pytest.mark.parametrize("kind", [ShareGpt, Custom, Trace])
@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "tool_result", "content": "x"}]},
        {"content": [{"type": "text", "value": "x"}]},
        {"content": ["x"]},
        {"content": []},
        {"parts": [{"text": "x"}]},
    ],
    ids=range(5),
)
def test_a_message_that_is_not_understood_is_refused(tmp_path, kind, message):
    path = json_lines(tmp_path / "c", [{"messages": [{"role": "user"} | message, *RIVERS]}])
    with pytest.raises(InputError, match=r"c:1: (cannot send the message part|a message needs)"):
        workloads.kind(kind(path=path)).check()


def test_an_image_and_a_tool_call_go_to_the_chat_endpoint_whole(tmp_path):
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]
    where, body = sent(case(Custom, json_lines(tmp_path / "c", [{"messages": messages}])))
    assert (where, body["messages"]) == ("chat/completions", messages)


def gateway(tmp_path, *rows):
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 30}}
    logged = [{"ts": 1.8e9 + time, "request": body, "response": usage} for time, body in rows]
    return json_lines(tmp_path / "gateway.jsonl", logged)


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [
        ({}, {}, {"max_tokens": 30, "ignore_eos": True}),
        ({"n": 3, "min_tokens": 20}, {}, {"max_tokens": 10, "min_tokens": 10, "ignore_eos": True}),
        ({}, {"ignore_eos": False}, {"max_tokens": 900}),
        ({"response_format": {"type": "json_object"}}, {}, {"max_tokens": 900}),
    ],
)
def test_the_recorded_length_is_forced_where_it_can_be(tmp_path, own, options, expected):
    body = {"messages": RIVERS, "max_tokens": 900, **own}
    path = gateway(tmp_path, (0, body | {"api_key": "sk-1", "stream": False}))
    assert sent(case(Trace, path, **options))[1] == body | expected


def test_a_gateways_log_is_replayed_in_order_at_its_times(tmp_path):
    system = {"role": "system", "content": "Be brief. " * 20}
    bodies = [{"messages": [system, {"role": "user", "content": word}]} for word in "abc"]
    given = Trace(path=gateway(tmp_path, *zip((5, 0, 2.5), bodies, strict=True)))
    kind = workloads.kind(workloads.kind(given).settled())
    prompts = take(kind.workload)
    assert [(p.time, p.content[1]["content"]) for p in prompts] == [(0, "b"), (2.5, "c"), (5, "a")]
    assert len({prompt.content[0]["content"] for prompt in prompts}) == 1
    assert prompts[0].content != take(kind.workload, salt=2)[0].content
    assert (kind.made_up, kind.size(), kind.recorded_seconds(2)) == (False, 3, 2.5)


def test_redacted_text_is_pointed_out_and_lengths_can_be_sent_instead(tmp_path):
    path = json_lines(tmp_path / "l", [{"prompt": "***", "input_tokens": 900, "output_tokens": 5}])
    assert "send: lengths" in workloads.kind(Trace(path=path)).note
    kind = workloads.kind(workloads.kind(Trace(path=path, send="lengths")).settled())
    assert (kind.made_up, len(take(kind.workload)[0].content.split())) == (True, 900)


def test_a_trace_in_seconds_with_small_blocks_gets_a_question():
    path = str(CASES / "seconds_16_token_blocks.jsonl")
    with pytest.raises(InputError, match="in seconds or milliseconds"):
        workloads.kind(Trace(path=path)).check()
    for answer in ({"time_unit": 1}, {"columns": {"time_format": "s"}}):
        prompts = take(Trace(path=path, **answer))
        assert [(p.time, p.shared_tokens) for p in prompts] == [(0, 0), (1, 32), (2, 32), (3, 32)]
        assert common_words(prompts[0].content, prompts[1].content) in (32, 33)
    flags = f"--dataset-name trace --dataset-path {path}"
    assert take(bench(f"{flags} --dataset-columns time_format=s"))[1].time == 1
    assert take(bench(f"{flags} --timed-trace-sec-multiplier 0.001"))[1].time == 0.001


def test_a_trace_with_text():
    [prompt] = take(case(Trace, "text_input.jsonl"))
    assert (prompt.time, prompt.content, prompt.output_tokens) == (0, "Name three rivers.", 5)


def test_a_column_that_is_ignored_is_named():
    workload = case(Trace, "az2025_images.csv")
    assert [(p.time, p.input_tokens) for p in take(workload)] == [(0, 50), (0.5, 70), (1, 90)]
    assert "Ignored columns: NumImages." in workloads.kind(workload).note
