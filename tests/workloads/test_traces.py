import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Trace
from pertoken.workloads import traces
from pertoken.workloads.prompt import PromptBuilder
from pertoken.workloads.tokenizer import Tokenizer
from tests.workloads.samples import common_words, json_lines, take

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2023-11-16 23:59:59.5000000,37,4\r\n"
    "2023-11-17 00:00:01.0000000,1396,10\r\n"
)
BURSTGPT = (
    "Timestamp,Session ID,Model,Request tokens,Response tokens\n"
    "5,a,ChatGPT,47,18\n45,b,GPT-4,108,13\n50,c,GPT-4,41,0\n65,d,GPT-4,13,39\n"
)


def written(tmp_path, text, encoding="utf-8", **options):
    (path := tmp_path / "trace").write_bytes(text.encode(encoding))
    return Trace(path=str(path), **options)


def shape(workload):
    return [(p.time, p.input_tokens, p.output_tokens) for p in take(workload)]


def mooncake(tmp_path, *rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return json_lines(tmp_path / "m.jsonl", [dict(zip(keys, row, strict=True)) for row in rows])


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "Calls in November\n\n" + AZURE.replace(",", ";").lower().replace(".", ","),
        AZURE.replace(",", "\t").replace("1396", "1,396").replace("-", "/"),
        AZURE.replace("1396", "1.396e+03").replace("37", "37.0"),
        AZURE.replace("2023-11-17 00:00:01.0000000", "2023-11-17T01:00:01+01:00"),
    ],
    ids=["as published", "European", "spreadsheet", "numpy", "zone"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_azure(tmp_path, text, encoding):
    assert shape(written(tmp_path, text, encoding)) == [(0, 37, 4), (1.5, 1396, 10)]


def test_burstgpt_leaves_out_failed_calls_and_can_keep_one_model(tmp_path):
    assert shape(written(tmp_path, BURSTGPT)) == [(0, 47, 18), (40, 108, 13), (60, 13, 39)]
    assert shape(written(tmp_path, BURSTGPT, model="gpt-4")) == [(0, 108, 13), (20, 13, 39)]


def test_a_shuffled_trace_has_no_times_and_no_end(tmp_path):
    prompts = take(written(tmp_path, BURSTGPT, shuffle=True), 9)
    assert sorted(p.input_tokens for p in prompts) == [13] * 3 + [47] * 3 + [108] * 3
    assert {prompt.time for prompt in prompts} == {None}
    assert len({prompt.content for prompt in prompts}) == 9


def test_mooncakes_equal_hash_ids_are_a_shared_prefix_within_one_run(tmp_path, tokenizer):
    path = mooncake(tmp_path, (1000, 1100, 5, [0, 1, 2]), (3500, 1200, 6, ["0", 1, 3]))
    first, second = take(Trace(path=path), tokenizer=tokenizer)
    assert [tokenizer.count(p.content, special=True) for p in (first, second)] == [1100, 1200]
    assert common_words(first.content, second.content) in (1024, 1025)
    assert (first.shared_tokens, second.shared_tokens, second.time) == (0, 1024, 2.5)
    assert common_words(first.content, take(Trace(path=path), 1, tokenizer, salt=2)[0].content) < 4


def test_rows_too_long_are_counted_once_among_shards(tmp_path):
    path = mooncake(tmp_path, *[(time, length, 5, []) for time, length in enumerate([9, 99] * 4)])
    builders = [
        PromptBuilder(Trace(path=path), Tokenizer(), shard=(k, 2), max_model_len=50)
        for k in range(2)
    ]
    assert [len(list(workloads.prompts(builder))) for builder in builders] == [2, 2]
    assert sum(builder.skipped_rows for builder in builders) == 4
    with pytest.raises(InputError, match="the shortest row has 14 tokens"):
        workloads.kind(Trace(path=path)).check(10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE.replace("1396", "1.396"), 'trace:3: "1.396" is not a number of tokens'),
        (AZURE.replace("1396", "-5"), 'trace:3: "-5" is not a number of tokens'),
        (AZURE.replace("2023-11-17", "11/12/2023"), "trace:3: .* the day or the month"),
        (AZURE.replace("1396", "99999999"), "trace:3: a request is limited to"),
        (AZURE.splitlines()[0], "found no row"),
        ("a,b\n1,2\n", "not a trace"),
        ('\n{"timestamp": 1, "input_length": 5}', "no column of output tokens"),
    ],
    ids=range(7),
)
def test_a_bad_row_gets_its_line_number(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        workloads.kind(written(tmp_path, text)).check()


@pytest.mark.parametrize(
    ("name", "rows", "first"),
    [
        ("azure_2023_conv_head1000.csv", 1000, (0, 374, 44)),
        ("mooncake_conversation_head500.jsonl", 500, (0, 6758, 500)),
    ],
)
def test_published_traces(shared, name, rows, first):
    workload = Trace(path=str(shared / "traces" / name))
    [prompt] = take(workload, 1)
    assert (prompt.time, prompt.input_tokens, prompt.output_tokens) == first
    assert workloads.kind(workload).size() == rows


def test_rows_out_of_order_are_sorted(tmp_path):
    assert shape(written(tmp_path, BURSTGPT + "0,e,GPT-4,7,7\n"))[:2] == [(0, 7, 7), (5, 47, 18)]


def test_a_published_trace_is_read_whole_beforehand_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "CHECKED_ROWS", 2)
    text = BURSTGPT + "0,e,GPT-4,7,7\n"
    assert "begins with 2 requests" in workloads.kind(written(tmp_path, text)).note
    with pytest.raises(InputError, match=r"trace:6: earlier than the row above; .*format: log"):
        shape(written(tmp_path, text))
    assert shape(written(tmp_path, text, format="log"))[0] == (0, 7, 7)


def test_cached_tokens_become_a_shared_prefix(tmp_path):
    text = "prompt_tokens,completion_tokens,cached_tokens\n90,5,60\n80,5,40\n70,5,\n"
    first, second, third = take(written(tmp_path, text))
    assert [(p.time, p.shared_tokens) for p in (first, second)] == [(None, 0), (None, 40)]
    assert common_words(first.content, second.content) in (40, 41)
    assert common_words(first.content, third.content) < 4


def test_only_a_trace_with_times_can_be_replayed_at_them(tmp_path):
    workloads.kind(written(tmp_path, AZURE)).check_timed()
    for text, shuffle in [(AZURE, True), ("prompt_tokens,completion_tokens\n5,5", False)]:
        with pytest.raises(InputError, match="with a column of times and without shuffle"):
            workloads.kind(written(tmp_path, text, shuffle=shuffle)).check_timed()
