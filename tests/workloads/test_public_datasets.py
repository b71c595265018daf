import csv
import json
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Hf, SpecBench
from pertoken.workloads import dataset_files
from pertoken.workloads.prompt import PromptBuilder
from pertoken.workloads.tokenizer import Tokenizer
from tests.hosts.fake_hub import FakeHub
from tests.workloads.samples import conversation, json_lines, take

ONCE = {"reuse_prompts": True, "shuffle": False, "oversample": False}
QUESTION, ANSWER = "What is one plus one?", "It is two, as all know."
TURNS = [
    {"question_id": 1, "category": "qa", "turns": ["Who, me?", "And then?"]},
    {"question_id": 2, "category": "translation", "turns": ['Say "yes"\nin French']},
]


def sent(workload):
    return [(prompt.content, prompt.output_tokens) for prompt in take(workload)]


def test_spec_bench_sends_first_turns_in_the_chat_template(tmp_path, tokenizer):
    workload = SpecBench(path=json_lines(tmp_path / "q.jsonl", TURNS), category="QA", **ONCE)
    [prompt] = take(workload, tokenizer=tokenizer)
    assert (prompt.content, prompt.output_tokens) == ("user says Who, me? answer", 256)
    kind = workloads.kind(workload)
    assert (kind.label, kind.size()) == ("spec_bench q.jsonl, QA, reused prompts", 1)
    assert kind.typical_lengths() == (2, 256)


def test_rows_that_are_embedded_keep_their_input_length(tmp_path):
    path = json_lines(tmp_path / "q.jsonl", TURNS[:1])
    assert workloads.kind(SpecBench(path=path, endpoint="embeddings")).typical_lengths() == (2, 0)


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_list_in_a_csv_file_is_json_or_python(tmp_path, spell):
    with (tmp_path / "q.csv").open("w") as file:
        csv.writer(file).writerows([["Turns"], *([spell(row["turns"])] for row in TURNS)])
    workload = SpecBench(path=str(tmp_path / "q.csv"), output_tokens=5, **ONCE)
    assert sent(workload) == [(row["turns"][0], 5) for row in TURNS]


@pytest.mark.parametrize(
    ("row", "start", "output"),
    [
        ({"turns": [QUESTION, "Why?"]}, QUESTION, 256),
        ({"question": QUESTION, "answer": ANSWER}, QUESTION, 256),
        ({"prompt": [QUESTION]}, QUESTION, 256),
        ({"prompt": "    return [", "test": ""}, "    return [", 256),
        ({"problem": QUESTION, "solution": ANSWER}, QUESTION, 6),
        (conversation(QUESTION, ANSWER) | {"image": None}, QUESTION, 6),
        ({"instruction": "Rename x.", "input": "x = 1"}, "x = 1\n\nRename x. ", 200),
    ],
)
def test_the_columns_decide_the_prompt_and_the_length_of_its_reply(tmp_path, row, start, output):
    [(text, tokens)] = sent(Hf(path=json_lines(tmp_path / "rows.jsonl", [row]), **ONCE))
    assert (text[: len(start)], tokens) == (start, output)


def test_conversations_outside_vllms_limits_are_left_out_unless_the_length_is_given(tmp_path):
    rows = [conversation(QUESTION, reply) for reply in (ANSWER, "No", "long " * 2000)]
    path = json_lines(tmp_path / "rows.jsonl", [*rows, conversation(QUESTION)])
    builder = PromptBuilder(Hf(path=path, **ONCE), Tokenizer())
    assert [prompt.output_tokens for prompt in workloads.prompts(builder)] == [6]
    assert builder.skipped_rows == 1  # A row that is too short is not reported as too long.
    assert sent(Hf(path=path, output_tokens=3, **ONCE)) == [(QUESTION, 3)] * 3


@pytest.mark.parametrize(
    ("kind", "rows", "keys", "message"),
    [
        (SpecBench, TURNS, {"category": "translaton"}, 'no row has the category.*"translation"'),
        (SpecBench, [{"prompt": "a"}], {}, ':1: a row needs "turns", and this one has prompt'),
        (SpecBench, [*TURNS, {"turns": "a"}], {}, ':3: "turns" must be a list'),
        (SpecBench, [{"turns": [], "id": 1}], {}, "must hold the text of a question"),
        (Hf, [{"question": "a", "image": {"path": "a.png"}}], {}, 'this row has "image"'),
        (Hf, [], {}, "found no question"),
    ],
)
def test_refusals(tmp_path, kind, rows, keys, message):
    with pytest.raises(InputError, match=message):
        take(kind(path=json_lines(tmp_path / "rows.jsonl", rows), **keys), 1)


def test_any_row_is_sent_as_text_or_refused(tmp_path):
    rng, read = random.Random(1), 0
    columns = ["turns", "conversations", "problem", "solution", "instruction", "input", "question"]
    cells = [QUESTION, [QUESTION], "", "[", "['a']", None, 3, [], [3], {}, [{"from": "human"}]]
    for number in range(300):
        rows = [{key: rng.choice(cells) for key in rng.sample(columns, 3)}]
        with suppress(InputError):
            [(text, tokens)] = sent(Hf(path=json_lines(tmp_path / f"{number}", rows), **ONCE))
            assert text.strip()
            assert tokens > 0
            read += 1
    assert read > 20


def folder_with(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return str(folder)


@pytest.mark.parametrize(
    ("names", "subset", "split", "chosen"),
    [
        ("README.md dataset_infos.json question.jsonl", "default", "train", "question.jsonl"),
        ("pretrain.json train.json valid.json", None, None, "train.json"),
        ("main/test.csv main/train.csv other/test.csv", "main", "test", "main/test.csv"),
        ("data/train-0.parquet raw/train.jsonl", None, "train", "raw/train.jsonl"),
    ],
)
def test_the_subset_and_the_split_choose_a_file(tmp_path, names, subset, split, chosen):
    assert dataset_files.on_disk(folder_with(tmp_path, names), subset, split) == str(
        tmp_path / chosen
    )


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ("README.md", None, "found no JSON"),
        ("train-0.parquet test.jsonl", None, "not Parquet or Arrow"),
        ("train.json", "test", 'no file has "test" in its name; there are train.json'),
        ("test.json", "train", 'no file has "train" in its name'),
        ("a.json b.json", None, "several files: a.json, b.json"),
    ],
)
def test_no_file_is_guessed(tmp_path, names, split, message):
    with pytest.raises(InputError, match=message):
        dataset_files.on_disk(folder_with(tmp_path, names), None, split)


def test_a_dataset_on_the_hub_is_downloaded_and_then_sent_as_a_file(tmp_path):
    held = {
        f"{split}.jsonl": json.dumps({"question": split}).encode() for split in ("train", "test")
    }
    script = (
        "from pertoken import workloads; from pertoken.spec.workload import Hf\n"
        "for keys in {'dataset': 'org/set', 'split': 'test'}, {'dataset': 'org/set/train.jsonl'}:\n"
        "    print(workloads.kind(Hf(**keys)).settled().path)\n"
        "workloads.kind(Hf(dataset='org/set/none.json')).check()"
    )
    with FakeHub({"org/set": {"main": held}}, tmp_path) as hub:
        done = subprocess.run(
            [sys.executable, "-c", script], env=hub.env, capture_output=True, text=True, check=False
        )
    assert [sent(Hf(path=path, **ONCE))[0][0] for path in done.stdout.split()] == ["test", "train"]
    assert "InputError: dataset org/set: a file is missing" in done.stderr
