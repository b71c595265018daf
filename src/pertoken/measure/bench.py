"""`bench`: makes a trial of a server that is already up, and stores each repeat as a run."""

import itertools
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pertoken import catalog, engines, redact, store, workloads
from pertoken.errors import InputError
from pertoken.load.address import access, headers, parse_url
from pertoken.load.job import Target
from pertoken.load.tls import tls_context
from pertoken.measure import server
from pertoken.measure.jobs import new_job, steady_plan
from pertoken.measure.trial import Observed, OnProgress, measure, new_run
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import Deployment, RolePool, Roles
from pertoken.spec.load import Load
from pertoken.spec.price_lookup import find_price
from pertoken.spec.report_settings import ApiPrice, ReportSettings, check_slo
from pertoken.spec.trial import Gpus, Trial
from pertoken.spec.workload import Workload
from pertoken.store import RunFolder
from pertoken.workloads.tokenizer import Tokenizer


class BenchOptions(Struct, frozen=True, kw_only=True):
    """The server is asked for whatever is left out, including the target's model if it is empty."""

    target: Target
    workload: Workload
    load: Load
    # The model's own name, where it is served under another.
    model: str | None = None
    tokenizer: str | None = None
    reads_tokenizer: bool = True
    max_model_len: int | None = None
    # Of all replicas together.
    kv_cache_tokens: int | None = None
    gpus: tuple[Gpus, ...] = ()
    gpu_count_assumed: bool = False
    # Stored as the run's host, in place of the server's address.
    label: str | None = None
    # How long to wait for a first completion. With 0, none is sent.
    ready_limit: float = 0.0
    keep_text: bool = False
    # Whether the server's profiler runs during the load.
    profile: bool = False


class Bench:
    """Checks the options, and completes them from what the server says. It sends no load yet."""

    def __init__(self, options: BenchOptions, stop: threading.Event) -> None:
        redact.remember(options)
        _check(options)
        options = replace(options, target=server.with_api_paths(options.target))
        if options.ready_limit:
            server.wait_until_ready(options.target, options.workload, options.ready_limit, stop)
        served = server.served_model(options.target)
        model, context = options.model or served.source, options.max_model_len or served.context
        workloads.kind(options.workload).check(context, skip_long=True)
        server.warn_of_unlisted(options.target, options.workload.lora_modules)

        self._options, self._stop = options, stop
        self._target = replace(options.target, model=served.id)
        described = _describe(self._target) if engines.is_known(served.owned_by) else []
        self._engine = next(iter(described), EngineFacts())
        each = [engine.kv_cache_tokens or 0 for engine in described]
        self._kv_cache_tokens = options.kv_cache_tokens or (all(each) and sum(each)) or None
        self.tokenizer = (options.tokenizer or model) if options.reads_tokenizer else None
        # It is the trial as it is stored, without secrets, so that a new key makes no new trial.
        self.trial = new_run(_trial(options, model, context), self._engine).trial

    def run(self, results: Path, settings: ReportSettings, progress: OnProgress) -> list[RunFolder]:
        """Store one run for each repeat, unless it is stopped first."""
        observed = Observed(_replicas(self._target)) if self._engine.name else None
        check_slo(settings.slo, self.trial.workload)
        if api_price := self._own_price(settings):
            # In the folder's settings, it would become the comparison for all the other runs.
            settings = replace(settings, api_prices={})
        folders: list[RunFolder] = []
        for number in range(self.trial.load.repeats):
            trial, folder = _claim_next_repeat(self.trial, results)
            if settings != ReportSettings() and not folders:
                stored = store.read_report_settings(results)
                store.write_report_settings(results, settings.over(stored))
            folders.append(folder)
            job = new_job(
                # The seed follows this command's repeats, so that the same command sends the same.
                replace(trial, workload=self._options.workload, repeat=number),
                self._target,
                plan=steady_plan(trial.load, settings.slo),
                tokenizer=self.tokenizer,
                kv_cache_tokens=self._kv_cache_tokens,
                keep_text=self._options.keep_text,
            )
            assumed = self._options.gpu_count_assumed
            run = new_run(trial, self._engine, used_gpus=trial.gpus, gpu_count_assumed=assumed)
            run = replace(run, profiled=self._options.profile, api_price=api_price)
            profiler = server.profiling(self._target) if run.profiled else nullcontext()
            measure(run, job, folder, observed, self._stop, progress, during_load=profiler)
            if self._stop.is_set():
                break
        return folders

    def _own_price(self, settings: ReportSettings) -> ApiPrice | None:
        """A server is a hosted API if it has an API's price, and neither GPUs nor an hourly one."""
        trial = self.trial
        if trial.gpus or find_price(settings.prices, (trial.host,), None)[1]:
            return None
        return settings.api_price(trial.deployment.model, trial.deployment.family_name)


def gpus_of(*pools: tuple[str | None, int]) -> tuple[Gpus, ...]:
    """Add up pairs of a GPU's name and a count, by kind of GPU."""
    counts = Counter[str | None]()
    for name, count in pools:
        counts[catalog.kind(name) if name else None] += count
    return tuple(Gpus(kind, count) for kind, count in counts.items() if count)


@contextmanager
def results_folder(out: str | Path | None) -> Iterator[Path]:
    """`out`, or else a temporary folder."""
    if out is None:
        with tempfile.TemporaryDirectory(prefix="pertoken-") as scratch:
            yield Path(scratch)
    else:
        yield Path(out).expanduser()


def _check(options: BenchOptions) -> None:
    """Refuse what is wrong whatever the server says."""
    target = options.target
    if not target.urls:
        raise InputError("give the URL of a server, like http://127.0.0.1:8000")
    if target.prefill_urls and not options.workload.generates:
        raise InputError(
            f"the {options.workload.endpoint} endpoint has no decode phase, so prefill servers "
            "would only do its work twice; leave out --prefill-url"
        )
    for address in map(parse_url, (*target.urls, *target.prefill_urls)):
        headers(target, address)
        if target.ca_file:
            tls_context(target, address)
    if options.tokenizer and options.reads_tokenizer:
        Tokenizer(options.tokenizer).require_files()
    workloads.kind(options.workload).check(options.max_model_len, skip_long=True)
    options.load.check_in_flight()
    if options.load.steady:
        workloads.kind(options.workload).check_endless()


def _trial(options: BenchOptions, model: str, max_model_len: int | None) -> Trial:
    target, roles = options.target, None
    if target.prefill_urls:
        roles = Roles(
            prefill=RolePool(replicas=len(target.prefill_urls)),
            decode=RolePool(replicas=len(target.urls)),
            handoff=target.handoff,
        )
    return Trial(
        host=options.label or "+".join(_replicas(target)),
        gpus=options.gpus,
        deployment=Deployment(
            model=model, max_model_len=max_model_len, routing=target.routing, roles=roles
        ),
        workload=options.workload,
        workload_digest=workloads.kind(options.workload).file_hash,
        load=replace(options.load, warmup=options.load.warmup or 0),
    )


def _claim_next_repeat(trial: Trial, results: Path) -> tuple[Trial, RunFolder]:
    """Runs of this trial that the folder already holds count as its earlier repeats."""
    # The first release stored this key, which gave the same trial another id.
    penalty = {"repetition_penalty": 1.0} | trial.workload.extra_body
    earlier = replace(trial.workload, extra_body=penalty)
    for repeat in itertools.count():
        trial = replace(trial, repeat=repeat)
        if (results / store.run_id(replace(trial, workload=earlier))).exists():
            continue
        folder = RunFolder(results / store.run_id(trial))
        try:
            folder.path.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.path.is_dir():
                raise InputError(f"cannot write results to {results}: {error.strerror}") from None
    return trial, folder


def _describe(target: Target) -> list[EngineFacts]:
    from pertoken.observe.engine import describe

    return [describe(parse_url(url).root, access(target, url)) for url in target.urls]


def _replicas(target: Target) -> dict[str, str]:
    addresses = map(parse_url, (*target.urls, *target.prefill_urls))
    return {address.name: address.root for address in addresses}
