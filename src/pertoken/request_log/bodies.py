"""Reads what a row says to send: a request body, messages, a prompt or an Alpaca instruction."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from pertoken.errors import InputError
from pertoken.request_log.cells import count, is_blank
from pertoken.request_log.columns import decoded

Message = dict[str, Any]

LENGTH_KEYS = ("max_tokens", "max_completion_tokens")
# With one of these, a reply cannot be made to go on after its natural end.
_CONSTRAINTS = (
    *("response_format", "structured_outputs", "json_schema", "grammar", "stop", "stop_token_ids"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_CHAT_SETTINGS = (
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
    *("reasoning_effort", "chat_template_kwargs", "continue_final_message", "top_logprobs"),
    *("add_generation_prompt", "max_completion_tokens"),
)
# The keys that are sent from a row which has its messages or prompt among its other columns.
_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "logprobs", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "max_tokens"),
    *("ignore_eos", "extra_body", *_CONSTRAINTS, *_CHAT_SETTINGS),
)
_TEXT_KEYS = ("messages", "prompt", "system")
# pertoken chooses the model and streams. A gateway may log its credentials beside the body.
_NEVER_SENT = ("model", "stream", "stream_options", "api_key", "headers", "extra_headers")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
_ROLES |= {"bing": "assistant", "bot": "assistant", "model": "assistant"}
_MEDIA = ("image_url", "input_audio", "audio_url", "video_url", "file", "refusal")


class Body(Struct, omit_defaults=True):
    messages: list[Message]
    # The request's other keys, such as its tools and sampling settings.
    settings: dict[str, Any] = {}
    # The recorded reply, which is not sent.
    answer: str | None = None
    # Set if only this endpoint takes the request as it is.
    endpoint: Literal["chat", "completions"] | None = None

    @property
    def max_tokens(self) -> int | None:
        return next((self.settings[key] for key in LENGTH_KEYS[::-1] if key in self.settings), None)

    @property
    def choices(self) -> int:
        return n if isinstance(n := self.settings.get("n"), int) and n > 1 else 1

    @property
    def constrained(self) -> bool:
        forced_call = self.settings.get("tool_choice", "auto") not in ("auto", "none")
        return forced_call or any(self.settings.get(key) for key in _CONSTRAINTS)

    @property
    def text(self) -> str:
        """All the text that the model reads, with tools first as most chat templates have them."""
        tools = self.settings.get("tools")
        return (json.dumps(tools, ensure_ascii=False) if tools else "") + plain(self.messages)

    @property
    def is_only_text(self) -> bool:
        """Whether its text shows all its tokens, but for a chat template's few."""
        simple = all(one.keys() == {"role", "content"} for one in self.messages)
        return simple and not (self.has_media or self.settings.keys() & {"tools", "functions"})

    @property
    def has_media(self) -> bool:
        contents = (one["content"] for one in self.messages if isinstance(one.get("content"), list))
        return any(part["type"] != "text" for content in contents for part in content)


def as_request(cell: Any) -> dict[str, Any] | None:
    found = decoded(cell)
    return found if isinstance(found, dict) and found.keys() & {"messages", "prompt"} else None


def of_request(request: Mapping[str, Any]) -> Body:
    """A whole request body, as in a batch file or a gateway's log."""
    chat = "messages" in request
    messages = _messages(request["messages"]) if chat else _prompt(request.get("prompt"))
    keys = [key for key in request if key not in _TEXT_KEYS]
    body = Body(_with_system(request, messages), _settings(request, keys))
    body.endpoint = "chat" if chat else "completions"
    return body


def of_row(row: Mapping[str, Any], column: str) -> tuple[Body, list[str]]:
    """A row with its text in `column`, and the other columns that were used."""
    name = column.lower()
    chat = isinstance(row[column], list) or name in ("messages", "conversations")
    messages = _messages(decoded(row[column])) if chat else _prompt(row[column])
    keys = [key for key in _SETTINGS if key in row]
    body = Body(_with_system(row, messages), _settings(row, keys))
    answer = "output" if name == "instruction" else "completion"
    if isinstance(row.get(answer), str):
        body.answer = row[answer] or None
    if name == "instruction" and row.get("input"):
        messages[0]["content"] += f"\n\n{row['input']}"
    answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
    if answered and not row.get("continue_final_message"):
        body.answer = plain([body.messages.pop()])
    if not body.is_only_text or any(chat or key in _CHAT_SETTINGS for key in body.settings):
        body.endpoint = "chat"
    return body, [*keys, "system", answer, *(["input"] if name == "instruction" else [])]


def message(given: Any) -> Message:
    """A message in OpenAI's form, from that or from ShareGPT's."""
    if isinstance(given, dict) and "value" in given and "content" not in given:
        given = {"role": given.get("from", given.get("role", "")), "content": given["value"]}
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError('a message needs a "role", and text as "content"')
    content, role = given.get("content"), given["role"].strip().lower()
    calls = given.get("tool_calls") or given.get("function_call") or given.get("refusal")
    if not (isinstance(content, str) or (content and isinstance(content, list)) or calls):
        raise InputError(f'a message needs text as "content"; this one has {", ".join(given)}')
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if not (isinstance(part.get(kind), str) if kind == "text" else kind in _MEDIA):
            raise InputError(
                f"cannot send the message part {json.dumps(part)[:60]}; the types that can be "
                f"sent are text, {', '.join(_MEDIA)}"
            )
    kept = {key: value for key, value in given.items() if value is not None or key == "content"}
    return kept | {"role": _ROLES.get(role, role)}


def plain(messages: list[Message]) -> str:
    return "\n\n".join(map(_text, messages))


def estimated_tokens(text: str) -> int:
    """The usual four characters to a token."""
    return (len(text) + 3) // 4


def _text(message: Message) -> str:
    content, calls = message.get("content") or "", message.get("tool_calls")
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content)
    return str(content) + (json.dumps(calls, ensure_ascii=False) if calls else "")


def _messages(given: Any) -> list[Message]:
    if not given or not isinstance(given, list):
        raise InputError('"messages" must be a list of messages, and not empty')
    return [message(one) for one in given]


def _prompt(given: Any) -> list[Message]:
    if not given or not isinstance(given, str):
        raise InputError('a row needs a "prompt" or "messages" with text')
    return [{"role": "user", "content": given}]


def _with_system(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    if not row.get("system") or messages[0]["role"] == "system":
        return messages
    return [message({"role": "system", "content": row["system"]}), *messages]


def _settings(row: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    found = {key: row[key] for key in keys if row[key] is not None and row[key] != ""}
    # A CSV file has every setting as text.
    found |= {key: _typed(found[key]) for key in _SETTINGS if key in found and key != "stop"}
    if isinstance(extra := found.pop("extra_body", None), dict):
        found |= extra
    for key in LENGTH_KEYS:
        # llama.cpp takes -1 for no limit.
        if not is_blank(limit := found.pop(key, None)) and limit not in (0, -1):
            found[key] = count(limit)
    return {key: value for key, value in found.items() if key not in _NEVER_SENT}


def _typed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
