"""Requests beside the load: which model a server has, whether it is ready, and its profiler."""

import ssl
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pertoken.errors import InputError, ServerError
from pertoken.http_client import HttpClient
from pertoken.load import request
from pertoken.load.address import access, parse_url
from pertoken.load.bodies import Body, request_body
from pertoken.load.chunks import error_message
from pertoken.load.completion import Completion
from pertoken.load.job import Job, Target
from pertoken.load.replies import reader_for
from pertoken.load.sse import EventStream
from pertoken.spec.load import Load
from pertoken.spec.workload import ROUTES, Workload
from pertoken.workloads.prompt import Prompt

_REPLY_SECONDS = 10.0
_RETRY_SECONDS = 0.5
# vLLM answers /stop_profile only once it has written the whole trace.
_PROFILER_SECONDS = 1800.0
_USUAL_PATHS = {f"/v1{route}" for route in ROUTES.values()}
_TEST_PROMPT = "Ready?"
# OpenAI's Responses API refuses a lower limit.
_FEWEST_RESPONSE_TOKENS = 16


class ServedModel(Struct, frozen=True):
    """An entry of /v1/models."""

    id: str
    # Where vLLM loaded it from.
    root: Any = None
    owned_by: Any = None
    max_model_len: Any = None
    meta: Any = None

    @property
    def source(self) -> str:
        return self.root if isinstance(self.root, str) and self.root else self.id

    @property
    def context(self) -> int | None:
        from_llama_cpp = self.meta.get("n_ctx") if isinstance(self.meta, dict) else None
        tokens = self.max_model_len or from_llama_cpp
        return tokens if type(tokens) is int and 0 < tokens <= 10**9 else None


class _ModelList(Struct):
    data: list[ServedModel]


class ServerWarning(UserWarning):
    """Something about a server that the user should know, and that does not stop a measurement."""


class NotReady(NamedTuple):
    reason: str
    # The server is up and failed the request, so waiting is unlikely to help.
    refused: bool = False


def with_api_paths(target: Target) -> Target:
    """A path like /team/v2 may be the API's own, or only the place of a server with its own /v1.

    Scripts for vLLM choose chat with an endpoint like /v1/chat/completions, whatever the URL. That
    must not add a /v1 to an API that has none there.
    """
    address = parse_url(target.urls[0])
    if address.api.endswith("/v1") or target.endpoint not in (None, *_USUAL_PATHS):
        return target
    as_given = replace(target, endpoint=None)
    if address.names_endpoint:
        return as_given
    below = replace(target, urls=tuple(map(_below, target.urls)))
    is_api = _lists_models(target)
    if (target.endpoint or not is_api) and _lists_models(below):
        return replace(below, prefill_urls=tuple(map(_below, target.prefill_urls)))
    return as_given if is_api else target


def _below(url: str) -> str:
    place, mark, query = url.partition("?")
    return f"{place.rstrip('/')}/v1{mark}{query}"


def _lists_models(target: Target) -> bool:
    with suppress(ServerError):
        return bool(_models(target))
    return False


def served_model(target: Target) -> ServedModel:
    """The target's model, or else the server's first. A model that was named need not be listed."""
    try:
        models = _models(target)
    except ServerError as error:
        if not target.model:
            raise InputError(str(error)) from None
        models = []
    if not target.model:
        return models[0]
    if named := [model for model in models if model.id == target.model]:
        return named[0]
    # llama.cpp serves its one model under any name.
    return replace(models[0], id=target.model) if len(models) == 1 else ServedModel(target.model)


def warn_of_unlisted(target: Target, adapters: Sequence[str]) -> None:
    """Some servers, such as llama.cpp, answer to any name with the base model."""
    with suppress(ServerError):
        listed = {model.id for model in _models(target)} if adapters else set()
        if unlisted := [name for name in adapters if name not in listed]:
            message = (
                f"{parse_url(target.urls[0]).name} does not list {', '.join(unlisted)} among its "
                "models; if it answers all the same, it may be without the adapter"
            )
            warnings.warn(message, ServerWarning, stacklevel=1)


def check_ready(
    target: Target, workload: Workload, timeout: float, health_path: str | None = None
) -> NotReady | None:
    """None once the server has streamed a completion, or has answered at `health_path` if given.

    An engine can pass /health and then die on its first request, so only a completion counts.
    """
    address, problem = parse_url(target.urls[0]), None
    try:
        if health_path:
            status, body = _request(target, address.path(health_path), timeout)
        else:
            target = replace(target, model=target.model or _models(target)[0].id)
            job = Job(target=target, workload=workload, load=Load())
            sent = _test_request(job)
            status, body = _request(target, request.request_path(job, address), timeout, sent)
            problem = _reply_error(reader_for(workload.endpoint, sent, 0), body)
    except ServerError as error:
        return NotReady(str(error))
    if status == 503 or (status >= 300 and not health_path):
        problem = f"HTTP {status}: {error_message(body)}"
    if problem is None:
        return None
    return NotReady(request.error_line(target, address, problem), status != 503)


def wait_until_ready(
    target: Target, workload: Workload, limit: float, stop: threading.Event
) -> None:
    """Wait until each of the target's servers has streamed a completion."""
    deadline = monotonic() + limit
    for url in (*target.urls, *target.prefill_urls):
        server = replace(target, urls=(url,), prefill_urls=())
        while why := check_ready(server, workload, max(deadline - monotonic(), _RETRY_SECONDS)):
            if monotonic() + _RETRY_SECONDS >= deadline:
                name = parse_url(url).name
                raise ServerError(f"{name} was not ready in {limit:g} s: {why.reason}")
            if stop.wait(_RETRY_SECONDS):
                return


@contextmanager
def profiling(target: Target) -> Iterator[None]:
    """Run the profiler of each of the target's servers, as vLLM and SGLang offer it."""
    with ExitStack() as started:
        for url in (*target.urls, *target.prefill_urls):
            _tell_profiler(target, url, "start")
            started.callback(_stop_profiler, target, url)
        yield


def _stop_profiler(target: Target, url: str) -> None:
    try:
        _tell_profiler(target, url, "stop")
    except ServerError as error:  # The measurement is whole, and must not be lost for this.
        warnings.warn(str(error), ServerWarning, stacklevel=1)


def _tell_profiler(target: Target, url: str, verb: str) -> None:
    address = parse_url(url)
    path = f"{address.base.removesuffix('/v1')}/{verb}_profile"
    status, body = _request(replace(target, urls=(url,)), path, _PROFILER_SECONDS, {})
    if status >= 300:
        reason = request.error_line(target, address, f"HTTP {status}: {error_message(body)}")
        remedy = "; start vLLM with --profiler-config, or leave out --profile" * (verb == "start")
        raise ServerError(f"{address.name} did not {verb} its profiler: {reason}{remedy}")


def _test_request(job: Job) -> Body:
    workload = job.workload
    content: Any = [_TEST_PROMPT] * 2 if workload.endpoint == "rerank" else _TEST_PROMPT
    if workload.sends_messages:
        content = [{"role": "user", "content": _TEST_PROMPT}]
    tokens = _FEWEST_RESPONSE_TOKENS if workload.endpoint == "responses" else 2
    return request_body(job, Prompt(content=content, input_tokens=None, output_tokens=tokens))


def _reply_error(completion: Completion, body: bytes) -> str | None:
    # A server that does not stream sends one JSON object.
    completion.add(EventStream().feed([body, b"\n\n"], [0, 0]) or [(b"", body, 0)])
    completion.close()
    return completion.error


def _models(target: Target) -> list[ServedModel]:
    address = parse_url(target.urls[0])
    status, body = _request(target, address.api_path("/models"), _REPLY_SECONDS)
    if status in (401, 403):
        raise ServerError(f"{address.name} wants a valid key ({status}); set OPENAI_API_KEY")
    try:
        models = msgspec.json.decode(body, type=_ModelList).data
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        models = []
    if not models or not models[0].id:
        raise ServerError(
            f"{address.scheme}://{address.name}{address.api}/models lists no model "
            f"(status {status}); check the URL, or name the model with --model"
        )
    return models


def _request(target: Target, path: str, timeout: float, body: Any = None) -> tuple[int, bytes]:
    address = parse_url(target.urls[0])
    client = HttpClient(f"{address.scheme}://{address.name}", access(target), timeout)
    try:
        return client.request(path, body)
    except OSError as error:
        if untrusted := _certificate_error(error):
            raise InputError(
                f"the certificate of {address.name} is not trusted: {untrusted.verify_message}; "
                "give its authority with --ca-file, or accept any with --insecure"
            ) from None
        raise ServerError(f"cannot reach {address.root}: {error}; is the server up?") from None


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLCertVerificationError) else None
