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
    """Any OpenAI-compatible server. Words of the command may hold {model}, {port} and the like."""

    command: tuple[str, ...]


class KvStore(Spec, frozen=True, kw_only=True):
    """Where replicas share KV blocks: a folder on the host, or a Redis that the host can reach."""

    folder: str | None = None
    redis: str | None = None


class RolePool(Spec, frozen=True, kw_only=True):
    replicas: Replicas = 1
    gpu: str | None = None


class Roles(Spec, frozen=True, kw_only=True):
    prefill: RolePool = RolePool()
    decode: RolePool = RolePool()
    # The wait between prefill and decode. A prefill replica answers before its KV is stored.
    handoff: Seconds = HANDOFF

    @property
    def replicas(self) -> int:
        return self.prefill.replicas + self.decode.replicas

    def __str__(self) -> str:
        return f"{self.prefill.replicas} prefill + {self.decode.replicas} decode"


class Deployment(Spec, frozen=True, kw_only=True):
    model: str
    # A label for reports, and the family within which its model is ranked. See NO_EFFECT.
    name: str | None = None
    family: str | None = None
    engine: Literal["vllm", "sglang", "tensorrt-llm", "llama.cpp", "sim"] | CommandEngine = "vllm"
    # For a host that runs containers. Left out: a pinned image of the engine.
    image: str | None = None
    tensor_parallel: Replicas = 1
    pipeline_parallel: Replicas = 1
    # Copies of the attention layers inside one replica, each on its own GPUs.
    data_parallel: Replicas = 1
    # Each GPU of a replica holds whole experts, and not a slice of every expert.
    expert_parallel: bool = False
    # In a study, None fills the host. In a stored run, None means that the layout is unknown.
    replicas: Replicas | None = None
    max_model_len: Count | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    trust_remote_code: bool = False
    balancer: Literal["nginx", "direct"] = "nginx"
    routing: Routing = "least_connections"
    kv_cache: Literal["none", "gpu", "cpu"] | KvStore | None = None
    kv_connector: Literal["lmcache", "vllm"] = "lmcache"
    kv_memory_gib: Positive = 8.0
    roles: Roles | None = None
    start_limit: Seconds = 1800.0
    # False starts it even where the planner says that it cannot fit.
    check_fit: bool = True
    # How many times the servers are started. Every trial is measured on each start.
    starts: Repeats = 1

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
