"""Encodes a prompt as an HTTP request, and turns the finished request into its stored record."""

import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace

from pertoken.load import bodies
from pertoken.load.address import Address, headers
from pertoken.load.chunks import PromptDetails, Usage
from pertoken.load.completion import Completion
from pertoken.load.connection import RoundTrip
from pertoken.load.job import Job, Target
from pertoken.load.replies import reader_for
from pertoken.records.request import Request
from pertoken.redact import scrub
from pertoken.spec.workload import ROUTES
from pertoken.workloads.prompt import Prompt
from pertoken.workloads.tokenizer import Tokenizer

_LONGEST_TEXT = 500


@dataclass(slots=True)
class PreparedRequest:
    # Its content is dropped, since the body holds it.
    prompt: Prompt
    body: bytes
    # What collects the reply.
    completion: Completion
    max_tokens: int | None
    ignores_eos: bool
    # When to send it, in seconds from the start of the load, and as a time.monotonic().
    due: float = 0.0
    planned: float | None = None
    index: int = 0
    # Its x-request-id header.
    id: str | None = None
    # With prefill/decode disaggregation: the one-token request for a prefill server, what collects
    # its reply, and when it was sent.
    prefill: tuple[bytes, Completion] | None = None
    prefill_sent: float | None = None


def request_path(job: Job, address: Address) -> str:
    own = job.target.endpoint
    return address.path(own) if own else address.api_path(ROUTES[job.workload.endpoint])


def prepare(job: Job, prompt: Prompt, due: float = 0.0) -> PreparedRequest:
    fields = bodies.request_body(job, prompt)
    limit = bodies.output_limit(fields)

    def encoded(body: bodies.Body) -> tuple[bytes, Completion]:
        reader = reader_for(job.workload.endpoint, body, limit or prompt.output_tokens)
        # The encoder's result keeps its spare room, which is up to half as much again.
        return bytes(memoryview(msgspec.json.encode(body))), reader

    return PreparedRequest(
        replace(prompt, content=""),
        *encoded(fields),
        max_tokens=limit,
        ignores_eos=fields.get("ignore_eos") is True,
        due=due,
        prefill=encoded(bodies.for_one_token(fields)) if job.target.prefill_urls else None,
    )


def request_head(job: Job, address: Address) -> bytes:
    """The request line and the headers that all requests to this address share."""
    fields = {
        "host": address.name.removesuffix(":443" if address.scheme == "https" else ":80"),
        "content-type": "application/json",
        "accept": "*/*",
        "accept-encoding": "identity",
        **headers(job.target, address),
    }
    lines = [f"POST {request_path(job, address)} HTTP/1.1"]
    lines += (f"{name}: {value}" for name, value in fields.items())
    return "".join(f"{line}\r\n" for line in lines).encode()


def own_headers(request: PreparedRequest, body: bytes) -> bytes:
    """The headers that follow the shared ones, and the empty line after them."""
    session = request.prompt.session
    affinity = b"" if session is None else b"x-pertoken-session: %d\r\n" % session
    name = b"x-request-id: %b\r\n" % request.id.encode() if request.id else b""
    return b"%b%bcontent-length: %d\r\n\r\n" % (affinity, name, len(body))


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
    uncounted, timed_tokens = False, None
    if not (completion.failure or cancelled):
        missing = completion.uncounted_tokens(tokenizer.count) if job.workload.generates else 0
        # Some servers send zeros where they mean that they did not count.
        uncounted = bool(missing) or not input_tokens
        input_tokens = input_tokens or prompt.input_tokens
        output_tokens = usage.output_tokens + missing
        if completion.choices > 1:
            timed_tokens = round(output_tokens * len(completion.timed) / len(completion.times))
    limit = request.max_tokens and request.max_tokens * max(1, completion.choices)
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
        asked_output_tokens=limit if request.ignores_eos else None,
        max_tokens=None if request.ignores_eos else limit,
        timed_tokens=timed_tokens,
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


def error_line(target: Target, address: Address, text: str) -> str:
    """A server's error as one short line. It is cut last, so that no half of a secret is left."""
    return " ".join(_scrubbed(target, address, text[: 20 * _LONGEST_TEXT]).split())[:_LONGEST_TEXT]


def _scrubbed(target: Target, address: Address, text: str) -> str:
    """A server may quote a header or the query, and those of any name may hold a secret."""
    sent = [*target.headers.values(), headers(target, address).get("authorization", "")]
    query = address.path(target.endpoint or "").partition("?")[2]
    sent += [query, *(value for _, value in parse_qsl(query))]
    return scrub(text, *sent)
