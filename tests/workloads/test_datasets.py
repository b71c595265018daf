import json
import os
import random
import tracemalloc

import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Custom, ShareGpt
from pertoken.workloads.prompt import PromptBuilder
from pertoken.workloads.tokenizer import Tokenizer
from tests.workloads.samples import common_words, json_lines, sharegpt, take, write_tokenizer

AS_WRITTEN = {"shuffle": False, "oversample": False, "reuse_prompts": True}
CLEAN = '{"prompt": "Où?", "output_tokens": 7}\n{"prompt": "Two"}\n'


def letters(count):
    return " ".join("a" * count)


@pytest.mark.parametrize("key", ["image", "video"])
def test_sharegpt_does_not_drop_a_rows_image_silently(tmp_path, key):
    turns = [{"from": "human", "value": "What is this?"}, {"from": "gpt", "value": "A cat."}]
    path = tmp_path / "s.json"
    path.write_text(json.dumps([{key: "a/1.jpg", "conversations": turns}]))
    with pytest.raises(InputError, match=f'this row has "{key}"'):
        workloads.kind(ShareGpt(path=str(path))).check()


def test_sharegpt_sends_the_first_exchange_within_vllms_limits(tmp_path, tokenizer):
    path = sharegpt(
        tmp_path / "s.json",
        [letters(9), letters(19), "later", "turns"],
        ["unanswered"],
        [letters(2), letters(9)],
        [letters(1024), letters(9)],
        [letters(1000), letters(1100)],
    )
    builder = PromptBuilder(ShareGpt(path=path, **AS_WRITTEN), tokenizer)
    stream = workloads.prompts(builder)
    assert [(p.content, p.input_tokens, p.output_tokens) for p in stream] == [(letters(9), 10, 20)]
    assert builder.skipped_rows == 2


def test_rows_are_shuffled_as_vllm_shuffles_them(tmp_path):
    texts = [f"row {number}" for number in range(30)]
    path = json_lines(tmp_path / "c.jsonl", [{"prompt": text} for text in texts])
    random.Random(5).shuffle(texts)
    assert [p.content for p in take(Custom(path=path, seed=5, reuse_prompts=True), 30)] == texts


def test_no_run_epoch_or_warm_up_begins_like_another(tmp_path):
    workload = Custom(path=json_lines(tmp_path / "c.jsonl", [{"prompt": letters(50)}]))
    prompts = take(workload, 3) + take(workload, 3, salt=2) + take(workload, 3, warmup=True)
    assert all(prompt.content.endswith("\n" + letters(50)) for prompt in prompts)
    assert len({prompt.content.partition("\n")[0] for prompt in prompts}) == 9


def test_a_prefix_that_the_rows_share_is_kept_and_declared(tmp_path):
    path = json_lines(tmp_path / "c.jsonl", [{"prompt": f"{letters(200)} {n}"} for n in range(2)])
    first, second = take(Custom(path=path), 2)
    assert common_words(first.content, second.content) >= 200
    assert first.shared_tokens == 0 < second.shared_tokens


def test_custom_rows_get_the_chat_template_on_completions_only(tmp_path, tokenizer):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    path = json_lines(tmp_path / "c.jsonl", [{"prompt": "P"}, {"messages": messages}])

    def contents(**options):
        return [p.content for p in take(Custom(path=path, **AS_WRITTEN, **options), 2, tokenizer)]

    assert contents() == ["user says P answer", "system says S user says U answer"]
    assert contents(chat_template=False) == ["P", "S\n\nU"]
    assert contents(endpoint="chat") == [[{"role": "user", "content": "P"}], messages]


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% if", "{{ 1 / 0 }}"])
def test_a_failing_template_is_named(tmp_path, template):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, template=template))
    with pytest.raises(InputError, match=r"the chat template of .* fails"):
        take(Custom(path=json_lines(tmp_path / "c.jsonl", [{"prompt": "P"}])), 1, tokenizer)


def test_a_file_with_no_row_that_fits_is_refused_not_read_for_ever(tmp_path):
    path = json_lines(tmp_path / "c.jsonl", [{"prompt": letters(500)}])
    with pytest.raises(InputError, match="no row can be sent"):
        take(Custom(path=path), 1, max_model_len=300)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace('"prompt"', '\x1b[34;1m"prompt"\x1b[0m').encode(),
        CLEAN.replace("7", '"7"').encode(),
        json.dumps([json.loads(line) for line in CLEAN.splitlines()], indent=2).encode(),
    ],
    ids=["windows", "utf-16", "colours", "quoted number", "array"],
)
def test_files_as_people_save_them(tmp_path, saved):
    (path := tmp_path / "c.jsonl").write_bytes(saved)
    prompts = take(Custom(path=str(path), **AS_WRITTEN))
    assert [(p.content, p.output_tokens) for p in prompts] == [("Où?", 7), ("Two", 256)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"text": "x"}', 'a row needs a "prompt" or "messages"'),
        ('{"prompt": 5}', 'a row needs a "prompt" or "messages"'),
        ('{"prompt": "x", "output_tokens": -2}', '"-2" is not a number of tokens'),
        ('{"messages": [{"content": "x"}]}', 'a message needs a "role"'),
        ('{"prompt": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=range(6),
)
def test_a_bad_row_gets_its_line_number(tmp_path, row, cause):
    (path := tmp_path / "c.jsonl").write_text(f"{CLEAN}\n{row}\n{CLEAN}")
    with pytest.raises(InputError, match=f"c.jsonl:4: {cause}"):
        workloads.kind(Custom(path=str(path))).check()


def test_a_pipe_or_a_folder_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "must be a file"), ("", "must be a file"), ("x", "No such file")]:
        with pytest.raises(InputError, match=cause):
            workloads.kind(Custom(path=str(tmp_path / name))).check()


def test_a_large_array_on_one_line_is_not_held_in_memory(tmp_path):
    row = json.dumps({"conversations": [{"value": letters(400)}] * 20})
    (path := tmp_path / "s.json").write_text(f"[{','.join([row] * 1000)}]")
    tracemalloc.start()
    try:
        assert len(take(ShareGpt(path=str(path)), 10)) == 10
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_a_changed_file_is_read_again_and_has_another_hash(tmp_path):
    workload = Custom(path=json_lines(tmp_path / "c.jsonl", [{"prompt": "a"}]), oversample=False)
    before = workloads.kind(workload).file_hash
    assert workloads.kind(workload).size() == 1
    json_lines(tmp_path / "c.jsonl", [{"prompt": "a"}] * 2)
    assert workloads.kind(workload).size() == 2
    assert workloads.kind(workload).file_hash != before


def test_a_published_sharegpt_file(shared):
    path = shared / "traces" / "sharegpt_format_fastchat_50.json"
    assert workloads.kind(ShareGpt(path=str(path), oversample=False)).size() == 50
