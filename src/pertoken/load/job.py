"""What the load generator is asked to do."""

from msgspec import Struct

from pertoken import workloads
from pertoken.load.window import SteadyPlan
from pertoken.spec.deployment import HANDOFF, Routing
from pertoken.spec.load import Load
from pertoken.spec.workload import Workload


class Target(Struct, frozen=True, kw_only=True):
    """Where requests go."""

    # Base URLs, each with or without a path or a trailing /v1.
    urls: tuple[str, ...]
    model: str
    headers: dict[str, str] = {}
    api_key: str | None = None
    insecure: bool = False
    ca_file: str | None = None
    # The path after the URL. The default is that of the workload's endpoint.
    endpoint: str | None = None
    # A measured request's x-request-id is this and its number.
    request_id_prefix: str | None = None
    routing: Routing = "least_connections"
    # With prefill/decode disaggregation, a prompt goes to one of these for one token, and to one
    # of `urls` after `handoff` seconds.
    prefill_urls: tuple[str, ...] = ()
    handoff: float = HANDOFF
    # The number of replicas behind a load balancer's URL. The warm-up must reach each of them.
    replicas: int = 1

    def __repr__(self) -> str:
        return f"Target({self.model} at {len(self.urls)} URLs)"  # Other fields hold secrets.


class Job(Struct, frozen=True, kw_only=True):
    target: Target
    workload: Workload
    load: Load
    # A hub name or a folder.
    tokenizer: str | None = None
    max_model_len: int | None = None
    # The KV cache capacity of all replicas together.
    kv_cache_tokens: int | None = None
    # The salt differs between runs, so that they share no prompt prefix.
    salt: int = 0
    # The time.monotonic() from which the run's times are counted.
    origin: float = 0.0
    # This process's index, and the number of processes that share the load.
    shard: tuple[int, int] = (0, 1)
    # Set for a steady load.
    steady: SteadyPlan | None = None
    # Whether each record holds its reply's visible text.
    keep_text: bool = False


def planned_requests(job: Job) -> int | None:
    """How many requests all shards send, or None where a duration or a steady run decides."""
    return workloads.request_count(job.workload, job.load, job.kv_cache_tokens)
