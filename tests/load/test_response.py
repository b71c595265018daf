"""Replies as bytes: the real ones of three engines, and all that SSE and HTTP/1.1 allow."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.load.completion import Completion
from pertoken.load.response import HttpResponse

WIRE = sorted((Path(__file__).parents[1] / "data/wire").glob("*/*.http"))
OK = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"


def read(*pieces):
    """The nth piece comes at second n. Then the server closes."""
    reply = HttpResponse(100, Completion())
    for at, piece in enumerate(pieces, 1):
        if piece and not reply.ended:
            reply.feed([(piece, at)])
    if not reply.ended:
        reply.abort("truncated", "closed", len(pieces))
    return reply


def gist(reply):
    done = reply.completion
    return reply.status, done.failure, done.error, done.finish_reason, done.usage, done.text


def chunked(*parts):
    body = (b"%x\r\n%b\r\n" % (len(part), part) for part in parts if part)
    return [OK + b"transfer-encoding: chunked\r\n\r\n", *body, b"0\r\n\r\n"]


def event(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"delta": delta, "finish_reason": finish}]
    return b"data: %b\n\n" % json.dumps({"choices": choices, **more}, ensure_ascii=False).encode()


def usage(tokens, **more):
    return event(usage={"prompt_tokens": 9, "completion_tokens": tokens, **more})


A, END = event({"content": "a"}), event({}, "length")


@pytest.mark.parametrize("file", WIRE, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_real_reply_reads_alike_wherever_it_is_split(file):
    data = file.read_bytes()
    whole = read(data)
    assert whole.status == int(data.split()[1])
    if whole.status != 200:
        assert whole.completion.failure == "http"
    elif b'data: {"error"' in data:
        assert whole.completion.failure == "server"
    elif not file.stem.startswith("error"):
        counted = re.findall(rb'"completion_tokens": ?(\d+)', data)
        assert whole.completion.failure is None
        assert whole.completion.usage.completion_tokens == (int(counted[-1]) if counted else None)
    assert gist(read(*(data[at : at + 1] for at in range(len(data))))) == gist(whole)
    for at in range(1, len(data), 37):
        assert gist(read(data[:at], data[at:])) == gist(whole)


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1, max_size=8),
    ending=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    extra=st.sampled_from([b"", b": ping\n\n", b"id: 7\nretry: 5\n", b"event: message\n", b"\n"]),
    start=st.sampled_from([b"data: {", b"data:{", b"data: {\ndata: "]),
    mark=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    framing=st.sampled_from(["chunked", "length", "close"]),
    cuts=st.lists(st.integers(0, 600), max_size=12),
)
def test_every_form_that_the_standards_allow_reads_alike(
    texts, ending, extra, start, mark, framing, cuts
):
    events = [*(event({"content": text}) for text in texts), END, usage(len(texts))]
    body = b"".join(extra + start + each.removeprefix(b"data: {") for each in events)
    body = mark + body.replace(b"\n", ending)
    parts = [body[a:b] for a, b in pairwise([0, *sorted(cuts), len(body) + 600])]
    length = b"content-length: %d\r\n" % len(body) if framing == "length" else b""
    done = read(*(chunked(*parts) if framing == "chunked" else [OK + length + b"\r\n", *parts]))
    assert done.completion.failure is None
    assert done.completion.text.decode() == "".join(texts)
    assert len(done.completion.times) == done.completion.usage.completion_tokens == len(texts)


@given(st.lists(st.binary(max_size=40), max_size=6), st.booleans())
def test_nonsense_fails_without_an_exception(pieces, framed):
    assert read(*(chunked(*pieces) if framed else [*pieces, b"?"])).completion.failure


@pytest.mark.parametrize("content", [{"content": ""}, {"content": None}, {}])
def test_a_role_is_no_token(content):
    done = read(*chunked(event({"role": "assistant", **content}), A, END, usage(1))).completion
    assert list(done.times) == [3]


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "hm"},
        {"reasoning_content": "hm"},
        {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]},
    ],
)
@pytest.mark.parametrize(("after", "visible"), [([A], 4), ([], None)])
def test_unseen_tokens_count_and_the_first_visible_one_is_apart(delta, after, visible):
    counts = usage(100, completion_tokens_details={"reasoning_tokens": 60})
    done = read(*chunked(event(delta), event(delta), *after, END, counts)).completion
    assert (done.failure, done.first, done.first_visible) == (None, 2, visible)
    assert done.usage.completion_tokens == 100


def test_comments_are_no_tokens():
    done = read(*chunked(b": hi\n\n", A, b": hi\n\n", A, END, usage(2))).completion
    assert list(done.times) == [3, 5]


@pytest.mark.parametrize(
    ("events", "failure", "words"),
    [
        ([A, b'data: {"error": {"message": "boom"}}\n\n', b"data: [DONE]\n\n"], "server", "boom"),
        ([A, b"event: error\ndata: boom\n\n", END], "server", "boom"),
        ([A, event({}, "abort")], "server", "abort"),
        ([b"data: [DONE]\n\n"], "truncated", "finish reason"),
        ([A, A], "truncated", "finish reason"),
        ([b"data: <html>\n\n", END], "protocol", "<html>"),
    ],
)
def test_a_stream_that_does_not_end_well_fails_with_its_cause(events, failure, words):
    done = read(*chunked(*events)).completion
    assert done.failure == failure
    assert words in done.error


def test_an_interim_reply_is_passed_over():
    reply = read(b"HTTP/1.1 103 Early Hints\r\n\r\n", *chunked(A, END))
    assert (reply.status, reply.completion.failure) == (200, None)


@pytest.mark.parametrize("filler", [b"a", b": padding\n", b"data: more\n"])
def test_a_line_or_a_reply_without_end_fails_at_a_limit(filler):
    piece = filler * (2**16 // len(filler))
    reply = read(OK + b"\r\ndata: ", *[b"\n\n" * (filler[0] == ord(":")) + piece] * 400)
    assert reply.completion.failure == "too-large"
    assert reply.received < 18 * 2**20
