"""Runs one process's share of a job: it connects, warms up, and sends the measured load."""

import gc
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from pertoken import redact, workloads
from pertoken.http_client import HttpClient
from pertoken.load import warm_up
from pertoken.load.address import access, parse_url
from pertoken.load.client_load import ClientLoad
from pertoken.load.connection import RoundTrip
from pertoken.load.dispatcher import Dispatcher
from pertoken.load.job import Job, planned_requests
from pertoken.load.request import PreparedRequest, prepare, to_record
from pertoken.load.schedule import RequestQueue, scheduled_requests
from pertoken.load.sockets import raise_file_limit
from pertoken.load.steady import OnSnapshot, SteadyControl, opening_requests
from pertoken.records.request import ClientFacts, Request
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.tokenizer import Tokenizer

# An open loop first connects for this many seconds of arrivals, within these bounds.
_OPENING_SECONDS = 0.25
_OPENING_CONNECTIONS = (4, 256)
_CONNECT_SECONDS = 5.0
_OBJECTS_PER_COLLECTION = 100_000


def run_shard(
    job: Job,
    record: Callable[[Request], None],
    stop: threading.Event,
    begin: Callable[[], float],
    on_snapshot: OnSnapshot,
) -> ClientFacts:
    """`begin` is called after the warm-up, and returns the time at which to start measuring."""
    redact.remember(job)  # A worker is a new process.
    with HttpClient(parse_url(job.target.urls[0]).root, access(job.target)) as server:
        tokenizer = Tokenizer(job.tokenizer, server, job.target.model)
        return _run(job, tokenizer, record, stop, begin, on_snapshot)


def _run(
    job: Job,
    tokenizer: Tokenizer,
    record: Callable[[Request], None],
    stop: threading.Event,
    begin: Callable[[], float],
    on_snapshot: OnSnapshot,
) -> ClientFacts:
    total, slots = planned_requests(job), _share(job.load.concurrency, job)
    first_wave = _first_wave(job, _share(total, job), slots)
    raise_file_limit(first_wave * (2 if job.target.prefill_urls else 1))
    builder = _prompt_builder(job, tokenizer, warmup=False)
    prompts = workloads.prompts(builder)
    steady = SteadyControl(job, opening_requests(job, prompts), on_snapshot) if job.steady else None
    requests = scheduled_requests(job, prompts, total, _lengths(job, tokenizer))
    queue = RequestQueue(job, requests, _request_limit(job, total), first_wave)
    queue.build_ahead(stop)
    first_wave = min(first_wave, len(queue))  # A conversation's turns share a connection.
    dispatcher = Dispatcher(job, slots, stop)
    start = ended = math.inf

    def report(request: PreparedRequest, trip: RoundTrip) -> None:
        nonlocal ended
        finished = to_record(job, request, trip, tokenizer)
        ended = max(ended, finished.ended)
        record(finished)

    def close() -> None:
        for request, trip in dispatcher.close(cancel=bool(steady)):
            if start < math.inf:
                report(request, trip)

    with ExitStack() as cleanup:
        cleanup.enter_context(_rare_collections())
        cleanup.callback(close)
        dispatcher.connect(first_wave, _CONNECT_SECONDS)
        most = min(limit for limit in (_share(total, job), slots, math.inf) if limit is not None)
        _warm_up(job, dispatcher, tokenizer, first_wave, most)
        not_before = begin()
        # The server may close idle connections during a wait, so they are replaced near its end.
        dispatcher.wait(not_before - 0.1)
        dispatcher.connect(first_wave, timeout=0.1)
        dispatcher.wait(not_before)
        client_load = dispatcher.transport.client_load = ClientLoad()
        start = max(not_before, time.monotonic())
        ended = round(start - job.origin, 6)
        dispatcher.run(queue, start, None if steady else job.load.duration, report, steady)
    return client_load.facts(job.origin, round(start - job.origin, 6), ended, builder.skipped_rows)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Collect garbage rarely. It pauses the loop for milliseconds, and the loop makes no cycles."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _prompt_builder(job: Job, tokenizer: Tokenizer, warmup: bool) -> PromptBuilder:
    return PromptBuilder(
        job.workload,
        tokenizer,
        salt=job.salt,
        shard=job.shard,
        max_model_len=job.max_model_len,
        kv_cache_tokens=job.kv_cache_tokens,
        warmup=warmup,
    )


def _lengths(job: Job, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """The input and output tokens of the requests that all shards will send."""
    builder = _prompt_builder(replace(job, shard=(0, 1)), tokenizer, warmup=False)
    yield from workloads.kind(job.workload).lengths(builder)


def _share(total: int | None, job: Job) -> int | None:
    """This shard's part of a total that is dealt out round-robin."""
    shard, shards = job.shard
    return None if total is None else len(range(shard, total, shards))


def _request_limit(job: Job, total: int | None) -> int | None:
    """How many requests this shard sends, or None if the duration or the workload's end decides."""
    kind, concurrency = workloads.kind(job.workload), job.load.concurrency
    if total and kind.multi_turn and total >= (kind.size(job.kv_cache_tokens) or math.inf):
        # A shard sends every turn of its own users, which may be more than an even share.
        return None
    if total and concurrency and kind.endless and not job.load.paced:
        # Each shard gets requests in proportion to its slots, so that all shards end together.
        # A finite workload's rows are dealt out evenly, so there a shard could run out.
        waves, rest = divmod(total, concurrency)
        return waves * (_share(concurrency, job) or 0) + (_share(rest, job) or 0)
    return _share(total, job)


def _first_wave(job: Job, count: int | None, slots: int | None) -> int:
    """How many requests need a connection and an encoded body at the start."""
    load, limits = job.load, [limit for limit in (count, slots) if limit is not None]
    if load.paced:
        rate = load.ramp.start if load.ramp else load.rate or 0
        fewest, most = _OPENING_CONNECTIONS
        limits.append(min(max(fewest, round(rate * _OPENING_SECONDS / job.shard[1])), most))
    return min(limits)


def _warm_up(
    job: Job, dispatcher: Dispatcher, tokenizer: Tokenizer, first_wave: int, most: float
) -> None:
    count = _share(job.load.warmup, job)
    if count == 0 or first_wave == 0:
        return
    job = replace(job, target=replace(job.target, request_id_prefix=None))
    prompts = workloads.prompts(_prompt_builder(job, tokenizer, warmup=True))
    waves: Iterable[Iterable[Prompt]] = [itertools.islice(prompts, count)]
    if count is None:
        waves = warm_up.waves(job, prompts, warm_up.wave_size(job, first_wave, most))
    for wave in waves:
        queue = RequestQueue(job, (prepare(job, prompt) for prompt in wave), None, first_wave)
        dispatcher.run(queue, time.monotonic(), None, lambda *_: None)
