"""The load generator: it sends requests and times the replies.

`generate` splits a job into shards, one for each process. In a shard, the `RequestQueue` says which
request is due, the `Dispatcher` sends it, and the `Transport` reads the sockets. An `HttpResponse`
parses the bytes into a `Completion`, from which `to_record` makes the stored record.
"""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from pertoken.load.client_load import combine_facts
from pertoken.load.job import Job
from pertoken.load.shard import run_shard
from pertoken.load.steady import OnSnapshot
from pertoken.records.request import ClientFacts, Request

__all__ = ["combine_facts", "generate"]


def generate(
    job: Job,
    record: Callable[[Request], None],
    stop: threading.Event,
    before_start: Callable[[], float | None] = lambda: None,
    on_snapshot: OnSnapshot = lambda snapshot: False,
) -> ClientFacts:
    """Warm up, call `before_start`, and send the load. It blocks until the last reply has ended.

    `before_start` may return the time.monotonic() at which to begin, so that nodes start together.
    `record` gets each measured request as it ends, on the calling thread. Setting `stop` ends the
    load at once; requests still in flight are not recorded.

    A steady load has no end of its own. `on_snapshot` is told what is in flight several times a
    second, and ends the load by returning True. Requests in flight are then recorded as cancelled.
    """

    def begin() -> float:
        return before_start() or 0.0

    jobs = _shards(job)
    if len(jobs) > 1:
        from pertoken.load.workers import run_workers

        return run_workers(jobs, record, stop, begin, on_snapshot)
    if jobs:
        return run_shard(jobs[0], record, stop, begin, on_snapshot)
    idle_at = max(begin(), time.monotonic()) - job.origin
    return ClientFacts(started=idle_at, ended=idle_at, kernel_timestamps=True, workers=0)


def _shards(job: Job) -> list[Job]:
    """One job for each worker of this node. There are never more shards than requests in flight."""
    (node, nodes), load = job.shard, job.load
    shards = nodes * load.workers
    shards = min(shards, load.concurrency or shards, load.requests or shards)
    return [replace(job, shard=(shard, shards)) for shard in range(node, shards, nodes)]
