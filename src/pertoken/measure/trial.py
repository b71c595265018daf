"""Builds a trial's run, sends its load, and stores both as it goes."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from datetime import UTC, datetime
from threading import Event
from typing import Any, NamedTuple

from msgspec.structs import replace

import pertoken
from pertoken import engines, load, store, workloads
from pertoken.errors import PertokenError, ServerError
from pertoken.load.address import access
from pertoken.load.job import Job, planned_requests
from pertoken.load.window import Snapshot, WindowTracker
from pertoken.records.machine import Gpu
from pertoken.records.request import ClientFacts, Request, Window
from pertoken.records.run import EngineFacts, Run
from pertoken.records.written import Written
from pertoken.redact import without_secrets
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder

_PROGRESS_SECONDS = 0.5

# Takes the name of the phase, the requests that have ended, and how many there will be.
OnProgress = Callable[[str, int | None, int | None], None]
# Waits for the other nodes, and returns the time.monotonic() at which all go on.
Barrier = Callable[[], float | None]


class Observed(NamedTuple):
    """What is sampled during a run."""

    # The replicas' URLs, by name.
    replicas: dict[str, str]
    gpus: tuple[Gpu, ...] = ()
    # The servers' process groups.
    groups: tuple[int, ...] = ()


def new_run(trial: Trial, engine: EngineFacts, **facts: Any) -> Run:
    """A run of this trial that has not been measured yet. It holds no secret."""
    return Run(
        id=store.run_id(trial),
        source="simulated" if engines.is_simulated(engine) else "measured",
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        pertoken_version=pertoken.__version__,
        trial=without_secrets(trial),
        engine=engine,
        **facts,
    )


def failed(run: Run, error: object) -> Run:
    return replace(run, status="failed", error=str(error))


def with_client(run: Run, client: ClientFacts) -> Run:
    phases = {"warm_up": client.started, "load": client.ended - client.started}
    return replace(run, client=client, phases=run.phases | phases)


def measure(
    run: Run,
    job: Job,
    folder: RunFolder,
    observed: Observed | None,
    stop: Event,
    progress: OnProgress,
    *,
    barrier: Barrier = lambda: None,
    sends_load: bool = True,
    during_load: AbstractContextManager[None] | None = None,
    conclude: Callable[[Run, bool], Run] = lambda run, any_failed: run,
) -> Run:
    """Warm up, send the load, and return the run. However it ends, `folder` says how.

    `during_load` is entered after the warm-up.
    `conclude` may amend the run before it is stored, and is told whether any request failed.
    On several nodes, each one calls this with a `barrier`, and some only take samples.
    """
    run = replace(run, seed=job.workload.seed, workload_note=workloads.kind(job.workload).note)
    folder.write(run)
    job = replace(job, origin=job.origin or time.monotonic())
    try:
        with (
            ExitStack() as entered,
            folder.appending(Request) as append,
            _sampling(job, folder, observed) as take_sample,
        ):
            recorder = _Recorder(job, append, progress)

            def begin() -> float | None:
                barrier()  # Every node's warm-up must end before the first sample.
                entered.enter_context(during_load or nullcontext())
                recorder.report()
                take_sample()
                return barrier()

            progress("preparing" if job.load.warmup == 0 else "warming up", None, None)
            if sends_load:
                client = load.generate(job, recorder.add, stop, begin, recorder.update)
                run = with_client(run, replace(client, window=recorder.window))
            else:
                begin()
            with suppress(ServerError):  # The node that dropped out reports why.
                barrier()
        status = "interrupted" if stop.is_set() else "finished"
        run = conclude(replace(run, status=status, written=recorder.written), recorder.any_failed)
    except KeyboardInterrupt:
        run = replace(run, status="interrupted")
        raise
    except PertokenError as error:
        run = failed(run, error)
        raise
    finally:
        folder.write(run)
    return run


class _Recorder:
    """Stores each request as it ends, reports progress, and follows a steady run's window."""

    def __init__(self, job: Job, append: Callable[[Request], None], progress: OnProgress) -> None:
        self.any_failed, self.written = False, Written()
        self._append, self._progress, self._total = append, progress, planned_requests(job)
        self._done, self._next_report = 0, 0.0
        self._tracker = job.steady and WindowTracker(job.load, job.steady, nodes=job.shard[1])

    @property
    def window(self) -> Window | None:
        return self._tracker.window if self._tracker else None

    def add(self, request: Request) -> None:
        self._append(request)
        self.written += Written.of(request)
        self._done += not request.cancelled
        self.any_failed |= request.failure is not None
        if self._tracker:
            self._tracker.add(request)
        if request.ended >= self._next_report:
            self._next_report = request.ended + _PROGRESS_SECONDS
            self.report()

    def update(self, snapshot: Snapshot) -> bool:
        return bool(self._tracker and self._tracker.update(snapshot))

    def report(self) -> None:
        self._progress(
            self._tracker.phase if self._tracker else "measuring", self._done, self._total
        )


def _sampling(
    job: Job, folder: RunFolder, observed: Observed | None
) -> AbstractContextManager[Callable[[], None]]:
    if observed is None:
        return nullcontext(lambda: None)
    from pertoken.observe.sampler import SamplerConfig, sampling

    config = SamplerConfig(
        origin=job.origin,
        gpus=observed.gpus,
        replicas=observed.replicas,
        process_groups=observed.groups,
        access=access(job.target),
    )
    return sampling(folder, config)
