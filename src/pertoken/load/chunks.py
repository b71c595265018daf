"""The JSON chunks that OpenAI-compatible servers stream, with the fields that pertoken reads."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
# The finish reasons of a request that the server gave up.
ABORTED = ("abort", "error")
Tokens = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class Delta(Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None

    def hidden_text(self) -> str | None:
        """Its reasoning or tool calls, if any. They are tokens, but are not shown to the user."""
        if reasoning := self.reasoning or self.reasoning_content:
            return reasoning
        if not (self.tool_calls or self.function_call):
            return None
        calls = [self.function_call, *(call.get("function") for call in self.tool_calls or ())]
        return "".join(
            str(call.get(part) or "")
            for call in calls
            if isinstance(call, dict)
            for part in ("name", "arguments")
        )


class Choice(Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    # A server that does not stream sends this in place of `delta`.
    message: Delta | None = None
    finish_reason: str | None = None
    index: int | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: Tokens | None = None


class CompletionDetails(Struct, gc=False):
    reasoning_tokens: Tokens | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None
    total_tokens: Tokens | None = None

    @property
    def output_tokens(self) -> int:
        """With the reasoning, which some servers count apart. It is 0 if they did not count."""
        completion, details = self.completion_tokens or 0, self.completion_tokens_details
        reasoning = (details and details.reasoning_tokens) or 0
        in_all = (self.prompt_tokens or 0) + completion + reasoning
        apart = reasoning > completion or self.total_tokens == in_all
        return completion + reasoning * apart


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    # Older vLLM and SGLang put an error's message at the top level.
    message: Any = None

    def is_error(self) -> bool:
        return bool(self.error or (self.message and not self.choices))


class _PlainDelta(Struct, gc=False):
    content: str | None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: tuple[()] | None = None
    function_call: None = None


class _PlainChoice(Struct, gc=False):
    text: str | None = None
    delta: _PlainDelta | None = None
    message: None = None
    finish_reason: None = None


class _PlainChunk(Struct, gc=False):
    """A chunk with only text and usage, as nearly all are. Any other chunk fails to decode."""

    choices: tuple[_PlainChoice]
    usage: Usage | None = None
    error: None = None
    message: None = None


decode = msgspec.json.Decoder(Chunk, strict=False).decode
_decode_plain = msgspec.json.Decoder(_PlainChunk).decode


def plain_texts(payloads: Iterable[bytes]) -> tuple[list[str], Usage | None]:
    """The texts and the last usage of the leading chunks that have only text and usage."""
    texts, usage = [], None
    with suppress(*DECODE_ERRORS):
        for chunk in map(_decode_plain, payloads):
            choice = chunk.choices[0]
            if not (text := choice.delta.content if choice.delta else choice.text):
                break
            texts.append(text)
            usage = chunk.usage or usage
    return texts, usage


def repaired(data: bytes) -> bytes:
    """Mend what servers send and a strict decoder refuses: half a character, NaN, or 5.0 for 5."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    try:
        found = json.loads(
            data.decode(errors="replace"), parse_float=number, parse_constant=lambda _: None
        )
    except ValueError:
        return data
    return json.dumps(found, ensure_ascii=False).encode(errors="replace")


def error_message(data: bytes) -> str:
    """The message in an error's body, whichever key the server puts it under."""
    text = data.decode(errors="replace")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for key in ("response", "error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else text
