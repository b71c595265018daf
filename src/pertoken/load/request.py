"""Encodes a prompt as an HTTP request, and turns the finished request into its stored record."""

import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from pertoken.load.address import Address, headers
from pertoken.load.chunks import PromptDetails, Usage
from pertoken.load.completion import Completion
from pertoken.load.connection import RoundTrip
from pertoken.load.job import Job, Target
from pertoken.records.request import Request
from pertoken.redact import scrub
from pertoken.request_log.bodies import LENGTH_KEYS
from pertoken.workloads.prompt import Prompt
from pertoken.workloads.tokenizer import Tokenizer

_ENDPOINTS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_LONGEST_TEXT = 500


@dataclass(slots=True)
class PreparedRequest:
    prompt: Prompt
    body: bytes
    max_tokens: int
    ignores_eos: bool
    # When to send it, in seconds from the start of the load, and as a time.monotonic().
    due: float = 0.0
    planned: float | None = None
    index: int = 0
    # With prefill/decode disaggregation: the one-token request for a prefill server, and when
    # that was sent.
    prefill_body: bytes | None = None
    prefill_sent: float | None = None


def endpoint(job: Job) -> str:
    return job.target.endpoint or _ENDPOINTS[job.workload.endpoint]


def request_body(job: Job, prompt: Prompt) -> dict[str, Any]:
    workload = job.workload
    chat, own = workload.endpoint == "chat", prompt.settings or {}
    forced = workload.ignore_eos and prompt.forced
    # A recorded request keeps its own spelling of the limit, since some servers know only one.
    limits = [key for key in LENGTH_KEYS if key in own] or [LENGTH_KEYS[chat]]
    # A warm-up shortens replies, and a server refuses a minimum above the limit.
    if isinstance(least := own.get("min_tokens"), int) and least > prompt.output_tokens:
        limits.append("min_tokens")
    return {
        "model": job.target.model,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"ignore_eos": True} if forced else {}),
        # As in vLLM's own client: a model's default penalty would slow every decode step. A server
        # that refuses ignore_eos refuses this key too.
        **({"repetition_penalty": 1.0} if forced and not chat else {}),
        **own,
        **dict.fromkeys(limits, prompt.output_tokens),
        "messages" if chat else "prompt": prompt.content,
        **workload.extra_body,
    }


def prepare(job: Job, prompt: Prompt, due: float = 0.0) -> PreparedRequest:
    fields = request_body(job, prompt)
    lengths = [fields[key] for key in LENGTH_KEYS if isinstance(fields.get(key), int)]
    return PreparedRequest(
        prompt=prompt,
        body=msgspec.json.encode(fields),
        max_tokens=lengths[-1] if lengths else prompt.output_tokens,
        ignores_eos=fields.get("ignore_eos") is True,
        due=due,
        prefill_body=_for_one_token(fields) if job.target.prefill_urls else None,
    )


def _for_one_token(fields: dict[str, Any]) -> bytes:
    limits = {key: 1 for key in (*LENGTH_KEYS, "min_tokens") if key in fields}
    return msgspec.json.encode(fields | limits)


def request_head(job: Job, address: Address) -> bytes:
    """The request line and the headers that all requests to this address share."""
    fields = {
        "host": address.name.removesuffix(":443" if address.scheme == "https" else ":80"),
        "content-type": "application/json",
        "accept": "*/*",
        "accept-encoding": "identity",
        **headers(job.target, address),
    }
    path = address.path(endpoint(job))
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "".join(f"{line}\r\n" for line in lines).encode()


def encode_request(head: bytes, body: bytes, session: int | None) -> bytes:
    affinity = b"" if session is None else b"x-pertoken-session: %d\r\n" % session
    return b"%b%bcontent-length: %d\r\n\r\n%b" % (head, affinity, len(body), body)


def to_record(job: Job, request: PreparedRequest, trip: RoundTrip, tokenizer: Tokenizer) -> Request:
    """The stored record of a request. `trip` is its last round trip, which is cancelled if open."""
    prompt, response, completion = request.prompt, trip.response, trip.response.completion
    sent, usage = request.prefill_sent or trip.sent, completion.usage
    cancelled = not response.ended or request.prefill_sent == trip.sent
    ended = time.monotonic() if cancelled else max(sent, completion.last or 0, response.ended or 0)
    if request.prefill_sent == trip.sent:  # Its one token from a prefill server is not the reply's.
        completion, usage = Completion(), Usage()

    def since(start: float, end: float | None) -> float | None:
        return None if end is None else round(max(0.0, end - start), 6)

    gaps_us, address = completion.gaps_us(), trip.server.address
    input_tokens, output_tokens = usage.prompt_tokens, usage.completion_tokens
    # Some servers send zeros where they mean that they did not count.
    uncounted = not (completion.failure or cancelled) and not (input_tokens and output_tokens)
    if uncounted:
        input_tokens = input_tokens or prompt.input_tokens
        output_tokens = output_tokens or _count(completion, tokenizer)
    return Request(
        index=request.index,
        sent=round(sent - job.origin, 6),
        ended=round(ended - job.origin, 6),
        planned=since(job.origin, request.planned),
        ttft=since(sent, completion.first),
        visible_ttft=since(sent, completion.first_visible),
        e2el=since(sent, completion.last),
        gaps_us=gaps_us,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=(usage.prompt_tokens_details or PromptDetails()).cached_tokens,
        counted_locally=uncounted,
        asked_input_tokens=prompt.input_tokens,
        asked_output_tokens=request.max_tokens if request.ignores_eos else None,
        shared_tokens=prompt.shared_tokens,
        merged_chunks=gaps_us.count(0),
        finish_reason=completion.finish_reason and completion.finish_reason[:_LONGEST_TEXT],
        status=response.status,
        failure=completion.failure,
        error=completion.error and error_line(job.target, address, completion.error),
        cancelled=cancelled,
        replica=(response.replica or address.name)[:_LONGEST_TEXT],
        session=prompt.session,
        turn=prompt.turn,
        text=_scrubbed(job.target, address, completion.text.decode()) if job.keep_text else None,
    )


def _count(completion: Completion, tokenizer: Tokenizer) -> int:
    """The reply's tokens. Without a tokenizer or any text, each chunk counts as one token."""
    text = (completion.hidden_text + completion.text).decode()
    return tokenizer.count(text) or len(completion.times)


def error_line(target: Target, address: Address, text: str) -> str:
    """A server's error as one short line. It is cut last, so that no half of a secret is left."""
    return " ".join(_scrubbed(target, address, text[: 20 * _LONGEST_TEXT]).split())[:_LONGEST_TEXT]


def _scrubbed(target: Target, address: Address, text: str) -> str:
    """A server may quote a header or the query, and those of any name may hold a secret."""
    sent = [*target.headers.values(), headers(target, address).get("authorization", "")]
    query = address.path(target.endpoint or "").partition("?")[2]
    sent += [query, *(value for _, value in parse_qsl(query))]
    return scrub(text, *sent)
