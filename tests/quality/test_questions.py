import json
import re
from collections import Counter

import pytest

from pertoken.errors import InputError
from pertoken.quality.questions import Question, questions


def ids(*settings):
    return {question.id for question in questions(*settings)}


def test_fewer_samples_ask_a_subset_and_another_seed_asks_other_questions():
    assert ids(8, 0, 500) < ids(64, 0, 500)
    assert len(ids(8, 0, 500) & ids(8, 1, 500)) < 8


def test_every_kind_is_asked():
    kinds = Counter(question.kind for question in questions(8, 0, 500))
    assert set(kinds) == {
        *("retrieval", "copying", "arithmetic", "JSON", "tool call", "conversation", "text")
    }
    assert (kinds["text"], kinds["retrieval"]) == (32, 8)


@pytest.mark.parametrize(("context", "count"), [(128, 64), (1152, 64), (8192, 16), (30_000, 12)])
def test_retrieval_fills_the_context_and_long_prompts_are_fewer(context, count):
    found = [one for one in questions(64, 0, context) if one.kind == "retrieval"]
    assert len(found) == count
    for question in found:
        # A tokenizer may give each digit, and the space before a number, a token of its own.
        tokens = len(re.findall(r"[a-zA-Z]+|\S|\n| (?=\d)", question.prompt))
        assert context - 40 < tokens + question.max_tokens <= context
        assert question.prompt.count(question.expected) == 1


@pytest.mark.parametrize(
    ("expected", "reply", "score"),
    [
        ("147", " 147", 1),
        ("147", "It is **147**.", 1),
        ("147", " 1470", 0),
        ("147", "", 0),
        ({"a": 1, "b": 2}, ' {"b": 2,\n"a": 1} and more', 1),
        ({"a": 1}, '{"a": "1"}', 0),
        ({"a": 1}, '{"a": 1', 0),
        ({"a": 1}, '{"a":' * 100_000, 0),
        (None, "anything", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_grading(expected, reply, score):
    assert Question(kind="", prompt="", max_tokens=1, expected=expected).score(reply) == score


def test_the_users_prompts_replace_the_passages(tmp_path):
    rows = [{"prompt": f"Question {number}"} for number in range(100)]
    (file := tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    texts = [one.prompt for one in questions(4, 0, 128, str(file)) if one.kind == "text"]
    assert len(texts) == 16
    assert all(re.fullmatch(r"Question \d+", message["content"]) for (message,) in texts)
    file.write_text('{"prompt": "Hello"}\n{"text": "Hello"}\n')
    with pytest.raises(InputError, match=r"own\.jsonl:2"):
        questions(4, 0, 128, str(file))
