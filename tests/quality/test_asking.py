import math

import pytest
from msgspec.structs import replace

from pertoken.errors import ServerError
from pertoken.quality.asking import ask
from pertoken.quality.questions import Question, questions
from tests.quality import engine

QUESTIONS = questions(4, 0, 200)
OWN = Question(kind="text", prompt=[{"role": "user", "content": "Hello"}], max_tokens=3)


def asked(servers, these=QUESTIONS, cancelled=False):
    return ask(servers, these, 0, lambda: cancelled, lambda done: None)


@pytest.mark.parametrize(("fault", "score"), [(None, 1), ("garbage", 0), ("errors", 0)])
def test_every_task_is_graded(served, fault, score):
    answers = asked(served(fault)[1])
    assert len(answers) == len(QUESTIONS)
    assert {one.score for one in answers.values() if one.kind != "text"} == {score}


def test_a_conversation_carries_the_models_own_replies(served):
    server, servers = served()
    asked(servers, [next(one for one in QUESTIONS if one.turns)])
    roles = [[message["role"] for message in body["messages"]] for body in server.bodies]
    assert [len(each) for each in roles] == [1, 3, 5]
    assert server.bodies[-1]["messages"][1] == {"role": "assistant", "content": "OK"}


def test_both_forms_of_logprobs_give_the_same(served):
    answers = asked(served()[1], [OWN, replace(OWN, prompt="Hello")]).values()
    top = {" a": round(math.log(0.6), 4), " b": round(math.log(0.4), 4)}
    assert [(one.tokens, one.top) for one in answers] == [((" a",) * 3, (top,) * 3)] * 2


def test_a_position_where_two_tokens_had_one_text_is_left_out(served, monkeypatch):
    tops = [{"a": -0.1, "b": -3}, {"a": -3}, None, {"a": -0.1, "b": None}]
    monkeypatch.setattr(engine, "logprobs", lambda *_: {"tokens": ["a"] * 4, "top_logprobs": tops})
    (answer,) = asked(served()[1], [OWN]).values()
    assert answer.top == (tops[0], {}, {}, {})


def test_a_model_without_a_chat_template_gets_the_users_prompts_as_text(served):
    answers = asked(served("base")[1], [*QUESTIONS, OWN])
    assert answers[OWN.id].tokens
    assert set(answers) - {OWN.id} == {one.id for one in QUESTIONS if isinstance(one.prompt, str)}


def test_a_refused_key_is_no_wrong_answer(served, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")
    with pytest.raises(ServerError, match="HTTP 401"):
        asked(served()[1])


def test_it_can_be_cancelled(served):
    with pytest.raises(ServerError, match="interrupted"):
        asked(served()[1], cancelled=True)
