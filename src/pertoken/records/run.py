"""A measured trial: the content of run.json."""

from typing import Literal

from msgspec import Struct

from pertoken.records.machine import Machine
from pertoken.records.request import ClientFacts
from pertoken.records.written import Written
from pertoken.spec.price_api import ApiPrice
from pertoken.spec.trial import Gpus, Trial

FORMAT = 1
Source = Literal["measured", "imported", "predicted", "simulated"]
# The path of an imported run's workload, if its file names no data set.
UNKNOWN_DATASET = "unknown"


class ModelFacts(Struct, frozen=True, kw_only=True):
    quantization: str | None = None
    weights_gib: float | None = None
    revision: str | None = None
    random_weights: bool = False
    # Whether it is a mixture of experts. None if its config was not read.
    has_experts: bool | None = None
    download_mib_per_s: float | None = None


class EngineFacts(Struct, frozen=True, kw_only=True):
    name: str | None = None
    version: str | None = None
    # Of one replica.
    kv_cache_tokens: int | None = None
    # The length that it was started with, which pertoken chooses if the trial states none.
    max_model_len: int | None = None
    image_digest: str | None = None
    # How much faster than the wall clock the simulator's clock ran.
    speed_up: float = 1.0
    # It was started with an API key, and answers requests that lack it.
    ignores_key: bool = False


class StoreFacts(Struct, frozen=True, kw_only=True):
    """The store behind a folder or Redis tier, as it was after the run."""

    description: str
    alive: bool = True
    stored_bytes: int | None = None
    read_bytes_per_s: float | None = None
    kv_bytes_per_token: float | None = None


class Reported(Struct, frozen=True, kw_only=True):
    """Another tool's figures, under our row keys and definitions."""

    tool: str
    file: str
    figures: dict[str, float]
    # What the file calls the set-up: a label or tag, and metadata or swept settings.
    label: str | None = None
    metadata: dict[str, str] = {}


class SearchFacts(Struct, frozen=True, kw_only=True):
    """A run's part in a search for the highest load."""

    # What the search looks for. A search for a rate begins with probes at a concurrency.
    goal: Literal["concurrency", "rate"]
    # The run is at the load that the search answered with. None is, until the search has ended.
    answer: bool = False


class Run(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # The name of its folder.
    id: str
    source: Source = "measured"
    # ISO 8601.
    date: str | None = None
    # A run that stays "running" was killed.
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    error: str | None = None
    pertoken_version: str | None = None
    trial: Trial
    machines: tuple[Machine, ...] = ()
    # The GPUs that the study declared. trial.gpus holds the detected ones, if any were.
    declared_gpus: Gpus | None = None
    # The part of trial.gpus that the replicas were given.
    used_gpus: tuple[Gpus, ...] = ()
    # `bench` was told which GPU but not how many, and counted one for each URL.
    gpu_count_assumed: bool = False
    # The server's profiler ran during the load.
    profiled: bool = False
    # The server was a hosted API with this price. No report's settings change it.
    api_price: ApiPrice | None = None
    model: ModelFacts = ModelFacts()
    engine: EngineFacts = EngineFacts()
    # Versions and hashes of the host's settings, the engine and the model. See `study.setup`.
    setup: dict[str, str] = {}
    # The names that Request.replica can take.
    replicas: tuple[str, ...] = ()
    # Each service's command line or configuration file, without secrets.
    commands: dict[str, str] = {}
    # Seconds, by phase.
    phases: dict[str, float] = {}
    client: ClientFacts | None = None
    written: Written | None = None
    # Seconds by which the times of one node may be off against those of another.
    clock_error: float | None = None
    # The seed of its lengths and arrivals, which differs between repeats.
    seed: int | None = None
    # What was found in the workload's file.
    workload_note: str | None = None
    search: SearchFacts | None = None
    kv_store: StoreFacts | None = None
    reported: Reported | None = None
