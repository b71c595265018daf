"""A model, an engine and a layout."""

import re
from typing import Literal, NamedTuple

from msgspec.structs import force_setattr

from pertoken.spec.family import inferred_family
from pertoken.spec.values import (
    Count,
    Positive,
    Repeats,
    Replicas,
    Seconds,
    Spec,
    check_variable_names,
)

Routing = Literal["least_connections", "round_robin", "session"]
HANDOFF = 0.5
EXTERNAL_TIERS = ("cpu", "folder", "redis")
_EXPERT_FLAGS = ("--enable-expert-parallel", "--enable_expert_parallel", "-ep")


class Layout(NamedTuple):
    tensor_parallel: int
    pipeline_parallel: int
    replicas: int
    data_parallel: int = 1
    expert_parallel: bool = False

    def __str__(self) -> str:
        return f"{self.replicas}×{self.of_replica}"

    @property
    def of_replica(self) -> str:
        pipeline = f" PP{self.pipeline_parallel}" if self.pipeline_parallel > 1 else ""
        data = f" DP{self.data_parallel}" if self.data_parallel > 1 else ""
        experts = " EP" if self.expert_parallel else ""
        return f"TP{self.tensor_parallel}{pipeline}{data}{experts}"

    @property
    def gpus(self) -> int:
        """The GPUs that it takes, unless replicas share them."""
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel * self.replicas


class CommandEngine(Spec, frozen=True, kw_only=True):
    """Any OpenAI-compatible server, started by a command of your own."""

    command: tuple[str, ...]
    """The command that starts one replica. Its words may hold placeholders such as `{model}`,
    `{port}` and `{max_model_len}`."""


class KvStore(Spec, frozen=True, kw_only=True):
    """Where replicas share their KV cache. It is either a folder or a Redis server."""

    folder: str | None = None
    """A folder on the host."""
    redis: str | None = None
    """The `HOST:PORT` of a Redis server that the host can reach. Its password goes in the variable
    `LMCACHE_RESP_PASSWORD`."""


class RolePool(Spec, frozen=True, kw_only=True):
    """The replicas of one role."""

    replicas: Replicas = 1
    """How many replicas have this role."""
    gpu: str | None = None
    """The kind of GPU that they run on, if the host has several kinds. Default: any."""


class Roles(Spec, frozen=True, kw_only=True):
    """Separate replicas for prefill and decode, which share a KV store."""

    prefill: RolePool = RolePool()
    """The replicas that read prompts. Default: one replica."""
    decode: RolePool = RolePool()
    """The replicas that generate replies. Default: one replica."""
    handoff: Seconds = HANDOFF
    """The wait between prefill and decode. It is needed because a prefill replica answers before
    its KV cache has reached the store."""

    @property
    def replicas(self) -> int:
        return self.prefill.replicas + self.decode.replicas

    def __str__(self) -> str:
        return f"{self.prefill.replicas} prefill + {self.decode.replicas} decode"


class Deployment(Spec, frozen=True, kw_only=True):
    """A model, the engine that serves it, and its layout on the GPUs."""

    model: str
    """A model's name on the Hugging Face Hub, or a folder. For llama.cpp or a command, it may also
    be a GGUF file, or `org/repo:Q4_K_M`."""
    name: str | None = None
    """A label for reports. Changing it does not make new trials."""
    family: str | None = None
    """Models of one family are ranked together, and their answers are compared. Default: inferred
    from the model's name."""
    engine: Literal["vllm", "sglang", "tensorrt-llm", "llama.cpp", "sim"] | CommandEngine = "vllm"
    """The server to start. `sim` is pertoken's simulator."""
    image: str | None = None
    """The engine's image, on a host that runs containers. Default: a pinned image."""
    tensor_parallel: Replicas = 1
    """The number of GPUs over which each layer is split. With `auto`, pertoken tries the layouts
    that should fit."""
    pipeline_parallel: Replicas = 1
    """The number of stages into which the layers are divided, each on its own GPUs."""
    data_parallel: Replicas = 1
    """The number of copies of the attention layers inside one replica, each on its own GPUs. It is
    meant for a mixture of experts."""
    expert_parallel: bool = False
    """Whether each GPU of a replica holds whole experts, and not a slice of every expert."""
    # In a stored run, None means that the layout is unknown.
    replicas: Replicas | None = None
    """The number of servers. If you ask for more replicas than fit, they share GPUs and split 80%
    of each GPU's memory. Default: as many as fill the host."""
    max_model_len: Count | None = None
    """The most tokens in one request, input and output together. Default: enough for the
    workloads."""
    args: tuple[str, ...] = ()
    """Arguments for the engine's command line. A flag that contradicts a key of the study is
    refused."""
    env: dict[str, str] = {}
    """Environment variables for the engine."""
    trust_remote_code: bool = False
    """Whether the engine may run the model's own code."""
    balancer: Literal["nginx", "direct"] = "nginx"
    """What spreads requests over the replicas. With `direct`, the load generator does it, as also
    happens when NGINX is not installed."""
    routing: Routing = "least_connections"
    """How the balancer picks a replica. `session` keeps each user on one replica."""
    kv_cache: Literal["none", "gpu", "cpu"] | KvStore | None = None
    """Where the KV cache of earlier requests is kept: nowhere, in the GPU's prefix cache, also in
    host memory, or in a shared store. Once it is given, `none` is measured too, as the baseline.
    Default: as the engine decides."""
    kv_connector: Literal["lmcache", "vllm"] = "lmcache"
    """What moves the KV cache out of the GPU: LMCache, or vLLM's own offloading, which cannot use
    Redis."""
    kv_memory_gib: Positive = 8.0
    """The host memory for each replica's KV cache, in GiB."""
    roles: Roles | None = None
    """Runs prefill and decode on separate replicas."""
    start_limit: Seconds = 1800.0
    """The longest wait for a replica to start."""
    check_fit: bool = True
    """With `false`, the deployment is started even if the planner says that it cannot fit."""
    starts: Repeats = 1
    """How many times the servers are started. Every trial is measured on each start, so intervals
    include the variation between starts."""

    def __post_init__(self) -> None:
        check_variable_names(self.env)
        if self.has_expert_flag:
            force_setattr(self, "expert_parallel", True)

    def __str__(self) -> str:
        """Like "Qwen3-32B 2×TP4, cache cpu"."""
        is_named = isinstance(self.engine, str) and self.engine not in ("vllm", "sim")
        engine = f", {self.engine}" if is_named else ""
        cache = f", cache {self.kv_tier}" if self.kv_tier else ""
        return f"{self.model_name} {self.layout_text}{engine}{cache}"

    @property
    def has_expert_flag(self) -> bool:
        """vLLM's flag sets the key. It stays in `args`, because the ids of stored runs hash it."""
        return self.engine in ("vllm", "sim") and any(word in _EXPERT_FLAGS for word in self.args)

    @property
    def model_name(self) -> str:
        return short_model_name(self.model)

    @property
    def family_name(self) -> str:
        return self.family or inferred_family(self.model)

    @property
    def family_key(self) -> str:
        """Equal for the deployments of one family. Publishers differ in their use of capitals."""
        return self.family_name.casefold()

    @property
    def layout_text(self) -> str:
        return str(self.layout or self._layout(1).of_replica)

    @property
    def layout(self) -> Layout | None:
        return None if self.replicas is None else self._layout(self.replicas)

    def _layout(self, replicas: int) -> Layout:
        sizes = self.tensor_parallel, self.pipeline_parallel, replicas, self.data_parallel
        return Layout(*sizes, self.expert_parallel)

    @property
    def gpus_per_replica(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def uses_lmcache(self) -> bool:
        return self.kv_tier in EXTERNAL_TIERS and self.kv_connector == "lmcache"

    @property
    def kv_tier(self) -> str | None:
        """none, gpu, cpu, folder or redis; None where the cache is not under study."""
        if isinstance(self.kv_cache, KvStore):
            return "folder" if self.kv_cache.folder else "redis"
        return self.kv_cache


def with_details(label: str, details: str | None) -> str:
    """Add to a label the comma-separated details that it does not show yet."""

    def words(text: str) -> str:
        return f" {' '.join(re.split('[, ×]+', text))} "

    new = (part for part in (details or "").split(", ") if part and words(part) not in words(label))
    return ", ".join(filter(None, [label, *new]))


def short_model_name(model: str) -> str:
    """The model without its owner or folder."""
    return model.rstrip("/").rpartition("/")[2]
