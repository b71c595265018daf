"""Sends the questions to the servers, many at once, and grades the replies."""

import json
import math
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pertoken.deadlines import TICK
from pertoken.errors import ServerError
from pertoken.http_client import Access, HttpClient
from pertoken.quality.questions import Question
from pertoken.records.quality import Answer, Answers

# vLLM gives 20 at most, and the tokens after the tenth add little.
_TOP_TOKENS = 10
# A question may wait behind all the others.
_REPLY_SECONDS = 1800.0
STORED_CHARACTERS = 300
_EARLIER_REPLY_TOKENS = 8
# The server cannot take this question: it is too long, or needs a feature that is turned off.
_REFUSED = (400, 404, 405, 413, 422, 501)


class ServerAccess(Struct, frozen=True, kw_only=True):
    """The servers under test, and how many requests they get at once."""

    urls: tuple[str, ...]
    model: str
    access: Access
    concurrency: int


class _Alternative(Struct):
    token: str
    logprob: float | None = None


class _Position(Struct):
    token: str
    top_logprobs: list[_Alternative] | None = None


class _Logprobs(Struct):
    # Chats have this form, and so do llama.cpp's completions. Other completions have the second.
    content: list[_Position] | None = None
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def positions(self) -> list[_Position]:
        pairs = zip(self.tokens or (), self.top_logprobs or (), strict=False)
        return self.content or [
            _Position(token, [_Alternative(*pair) for pair in (top or {}).items()])
            for token, top in pairs
        ]


class _Function(Struct):
    name: str = ""
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function


class _ReplyMessage(Struct):
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Output(Struct):
    text: str | None = None
    message: _ReplyMessage | None = None
    logprobs: _Logprobs | None = None

    @property
    def reply(self) -> str:
        if not (self.message and self.message.tool_calls):
            return (self.message.content if self.message else self.text) or ""
        call = self.message.tool_calls[0].function
        given = call.arguments
        arguments = given if isinstance(given, str) else json.dumps(given)
        return f'{{"name": {json.dumps(call.name)}, "arguments": {arguments}}}'


class _Outputs(Struct):
    choices: list[_Output]


def ask(
    servers: ServerAccess,
    questions: Sequence[Question],
    order: int,
    cancelled: Callable[[], bool],
    progress: Callable[[int], None],
) -> Answers:
    """Each `order` shuffles the questions in its own way, so that they meet in other batches."""
    clients = [HttpClient(url, servers.access, _REPLY_SECONDS) for url in servers.urls]
    pool = ThreadPoolExecutor(servers.concurrency)
    try:
        shuffled = random.Random(order).sample(questions, len(questions))
        asked = {
            pool.submit(_answer, clients[at % len(clients)], servers.model, question): question.id
            for at, question in enumerate(shuffled)
        }
        answers, waiting = Answers(), set(asked)
        while waiting:
            progress(len(asked) - len(waiting))
            done, waiting = wait(waiting, TICK)
            if cancelled():
                raise ServerError("it was interrupted")
            answers |= {asked[future]: answer for future in done if (answer := future.result())}
        return answers
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _answer(client: HttpClient, model: str, question: Question) -> Answer | None:
    def generate(prompt: str | list[dict[str, Any]], **changes: Any) -> _Output | None:
        return _generate(client, model, replace(question, prompt=prompt, **changes))

    prompt = question.prompt
    for turn in question.turns:
        if not (earlier := generate(prompt, max_tokens=_EARLIER_REPLY_TOKENS)):
            return None
        assert isinstance(prompt, list)
        reply = {"role": "assistant", "content": earlier.reply}
        prompt = [*prompt, reply, {"role": "user", "content": turn}]
    output = generate(prompt)
    if isinstance(prompt, list):
        prompt = "\n".join(str(one.get("content")) for one in prompt if one["role"] != "assistant")
        if output is None and question.expected is None:  # A base model has no chat template.
            output = generate(prompt)
    if output is None:
        return None
    positions = output.logprobs.positions() if output.logprobs else []
    tops = [_top(position) for position in positions]
    # Where two tokens have one text, a server keeps the probability of only one of them.
    whole = max(map(len, tops), default=0)
    return Answer(
        kind=question.kind,
        question=prompt[-STORED_CHARACTERS:],
        text=output.reply,
        score=question.score(output.reply),
        tokens=tuple(position.token for position in positions),
        top=tuple(top if len(top) == whole else {} for top in tops),
    )


def _top(position: _Position) -> dict[str, float]:
    known = ((one.token, one.logprob) for one in position.top_logprobs or ())
    return {token: round(p, 4) for token, p in known if p is not None and math.isfinite(p)}


def _generate(client: HttpClient, model: str, question: Question) -> _Output | None:
    """None if the server refuses the question."""
    path, body = _request(question)
    try:
        status, content = client.request(path, body | {"model": model})
    except OSError as error:
        raise ServerError(f"a question got no reply: {error}") from None
    if status in _REFUSED:
        return None
    said = f"HTTP {status}: {content[:STORED_CHARACTERS].decode(errors='replace')}"
    if status == 500:  # It is a wrong answer. llama.cpp sends it for a reply that it cannot parse.
        return _Output(text=said)
    with suppress(msgspec.DecodeError, IndexError, RecursionError):
        return msgspec.json.decode(content.decode(errors="replace"), type=_Outputs).choices[0]
    raise ServerError(f"a question got no completion, but {said}")


def _request(question: Question) -> tuple[str, dict[str, Any]]:
    body: dict[str, Any] = {"max_tokens": question.max_tokens, "temperature": 0}
    graded = question.expected is not None
    if isinstance(question.prompt, str):
        body |= {"stop": ["\n"]} if graded else {"logprobs": _TOP_TOKENS}
        return "/v1/completions", body | {"prompt": question.prompt}
    body |= {} if graded else {"logprobs": True, "top_logprobs": _TOP_TOKENS}
    body |= {"tools": question.tools} if question.tools else {}
    # A reply is too short to hold any reasoning. Templates name that setting in two ways.
    body["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}
    return "/v1/chat/completions", body | {"messages": question.prompt}
