"""The JSON body of a request, for each endpoint."""

from typing import Any

from pertoken.load.job import Job
from pertoken.request_log.bodies import LENGTH_KEYS
from pertoken.spec.workload import Workload
from pertoken.workloads.prompt import Prompt

Body = dict[str, Any]
LIMIT_KEYS = (*LENGTH_KEYS, "max_output_tokens")


def request_body(job: Job, prompt: Prompt) -> Body:
    workload, extra = job.workload, job.workload.extra_body
    defaults = _defaults(workload, prompt)
    body = {
        "model": job.target.model,
        **defaults,
        **_settings(workload, prompt),
        **_content(workload, prompt.content),
        **extra,
    }
    # A null leaves out a key that pertoken adds, since a server may refuse its very name.
    return {key: value for key, value in body.items() if value is not None or key not in defaults}


def output_limit(body: Body) -> int | None:
    return next((body[key] for key in LIMIT_KEYS[::-1] if isinstance(body.get(key), int)), None)


def for_one_token(body: Body) -> Body:
    return body | {key: 1 for key in (*LIMIT_KEYS, "min_tokens") if key in body}


def _defaults(workload: Workload, prompt: Prompt) -> Body:
    if not workload.generates:
        return {}
    body: Body = {"stream": True}
    if workload.endpoint == "responses":
        body["store"] = False  # A server that keeps every reply would grow during the run.
    else:
        body["stream_options"] = {"include_usage": True}
    if workload.ignore_eos and prompt.forced:
        body["ignore_eos"] = True
        # As in vLLM's own client: a model's default penalty would slow every decode step. A server
        # that refuses ignore_eos refuses this key too.
        if workload.endpoint == "completions":
            body["repetition_penalty"] = 1.0
    return body


def _settings(workload: Workload, prompt: Prompt) -> Body:
    """The prompt's own keys, and the limit on its reply."""
    own = prompt.settings or {}
    if not workload.generates:
        return own
    limits = _limit_keys(workload, own)
    # A warm-up shortens replies, and a server refuses a minimum above the limit.
    if isinstance(least := own.get("min_tokens"), int) and least > prompt.output_tokens:
        limits.append("min_tokens")
    others = {key: value for key, value in own.items() if key not in LENGTH_KEYS}
    return others | dict.fromkeys(limits, prompt.output_tokens)


def _limit_keys(workload: Workload, own: Body) -> list[str]:
    if workload.endpoint == "responses":
        return ["max_output_tokens"]
    if workload.legacy_max_tokens:
        return ["max_tokens"]
    # A recorded request keeps its own spelling of the limit, since some servers know only one.
    usual = "max_completion_tokens" if workload.endpoint == "chat" else "max_tokens"
    return [key for key in LENGTH_KEYS if key in own] or [usual]


def _content(workload: Workload, content: Any) -> Body:
    match workload.endpoint:
        case "completions":
            return {"prompt": content}
        case "chat":
            return {"messages": content}
        case "responses":
            return {"input": [_as_input(message) for message in content]}
        case "embeddings":
            return {"input": content}
        case "rerank":
            return {"query": content[0], "documents": content[1:]}


def _as_input(message: Body) -> Body:
    """A chat message as the Responses API spells it."""
    if message.get("role") == "assistant":
        message = {"type": "message"} | message  # llama.cpp refuses an earlier reply without it.
    if not isinstance(parts := message.get("content"), list):
        return message
    text_type = "output_text" if message.get("role") == "assistant" else "input_text"

    def respelled(part: Any) -> Any:
        match part:
            case {"type": "text"}:
                return part | {"type": text_type}
            case {"type": "image_url", "image_url": {"url": url} as image}:
                detail = image.get("detail", "auto")
                return {"type": "input_image", "image_url": url, "detail": detail}
        return part

    return message | {"content": [respelled(part) for part in parts]}
