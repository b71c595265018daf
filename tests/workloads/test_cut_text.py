import itertools
import random
from pathlib import Path

import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Random
from pertoken.workloads.tokenizer import Tokenizer
from tests.lab import TEST_MODEL
from tests.workloads.samples import WORDS, common_words, take


@pytest.fixture
def text(tmp_path):
    rng = random.Random(0)
    words = (rng.choice(WORDS) + rng.choice([" "] * 9 + ["\n\n", "  "]) for _ in range(3000))
    (tmp_path / "notes.txt").write_text("".join(words))
    return str(tmp_path / "notes.txt")


@pytest.mark.parametrize("length", [1, 2, 5, 6, 300, 2000])
def test_lengths_are_exact(text, tokenizer, length):
    workload = Random(text=text, input_tokens=length, range_ratio=0.5, prefix_tokens=length // 2)
    for prompt in take(workload, 20, tokenizer):
        assert tokenizer.count(prompt.content, special=True) == prompt.input_tokens
    ids = Random(text=text, input_tokens=length, prompt_format="token_ids")
    assert len(take(ids, 1, tokenizer)[0].content) == length


def test_every_run_gets_the_same_passages_behind_its_own_salt(text, tokenizer):
    workload, source = Random(text=text, input_tokens=200), " ".join(Path(text).read_text().split())
    first, second = (take(workload, 150, tokenizer, salt=salt) for salt in (1, 2))
    passages = [[" ".join(p.content.split()[4:-1]) for p in run] for run in (first, second)]
    assert passages[0] == passages[1]
    assert all(passage in f"{source} {source}" for passage in passages[0])
    # There are more prompts than places to begin at, so only the salt tells some apart.
    assert 50 < len(set(passages[0])) < 150
    pairs = itertools.pairwise(sorted(prompt.content for prompt in first + second))
    assert max(common_words(*pair) for pair in pairs) < 4


def test_a_prefix_is_shared_and_no_more(text, tokenizer):
    one, other = take(Random(text=text, input_tokens=50, prefix_tokens=100), 2, tokenizer)
    pairs = zip(tokenizer.encode(one.content), tokenizer.encode(other.content), strict=True)
    assert len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))) == 100


def test_the_file_is_part_of_the_workloads_identity(text):
    kind = workloads.kind(Random(text=text))
    assert (kind.label, kind.made_up) == ("1,024 in, 128 out, from notes.txt", False)
    assert kind.with_path("/elsewhere").text == "/elsewhere"
    before = kind.file_hash
    Path(text).write_text("Edited")
    assert before != kind.file_hash
    assert workloads.kind(Random()).made_up


def test_a_short_text_or_a_missing_tokenizer_is_refused(text):
    with pytest.raises(InputError, match="a prompt needs 90,000; give a longer text"):
        workloads.kind(Random(text=text, input_tokens=90_000)).check()
    with pytest.raises(InputError, match="needs the model's tokenizer"):
        take(Random(text=text), 1)


@pytest.mark.real(uses="a real model's tokenizer")
def test_lengths_are_exact_for_a_real_tokenizer_on_prose_code_and_chinese(tmp_path):
    real, root = Tokenizer(TEST_MODEL), Path(__file__).parents[2]
    real.require_files()
    texts = [(root / name).read_text("utf-8") for name in ("docs/load.md", "tests/lab.py")]
    for number, text in enumerate([*texts, "今天天气很好。我们去公园散步吧🙂\n" * 500]):
        (path := tmp_path / f"{number}.txt").write_text(text, "utf-8")
        for prompt in take(Random(text=str(path), input_tokens=400, range_ratio=0.9), 100, real):
            assert real.count(prompt.content, special=True) == prompt.input_tokens
