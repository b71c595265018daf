"""Models the limits and the memory of one vLLM server on its GPUs."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pertoken.catalog import GpuModel
from pertoken.engines.launch import SHARED_MEMORY
from pertoken.engines.options import EngineOptions
from pertoken.files import GIB, MIB
from pertoken.planner.attention import Cache
from pertoken.planner.shape import Shape
from pertoken.spec.deployment import Layout

BLOCK_TOKENS = 16
_DEFAULT_MEMORY = 0.92
# CUDA reports this much less memory than nvidia-smi.
_DRIVER_BYTES = 480 * MIB
# These three are from vLLM's logs on Hopper: what it takes outside PyTorch, the least that its
# activations and sampler take, and the CUDA graphs of one layer.
_LIBRARY_BYTES, _LEAST_ACTIVATIONS, _GRAPH_BYTES = 0.22 * GIB, 0.55 * GIB, 24 * MIB
# NCCL's buffers, which are large only for all-reduces over a fabric.
_FABRIC_BYTES, _PEER_BYTES = 1.0 * GIB, 0.1 * GIB
# vLLM refuses to run these in float16.
_NEED_BFLOAT16 = ("gemma2", "gemma3", "glm4")
_AMPERE, _HOPPER = 8.0, 9.0


class _Curve(NamedTuple):
    """A function of a sequence's length. Each bend adds its slope up to its limit."""

    base: float
    slope: float
    bends: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, terms: Iterable[tuple[float, float]], base: float = 0) -> "_Curve":
        slopes: dict[float, float] = defaultdict(float)
        for limit, slope in terms:
            slopes[limit] += slope
        return cls(base, slopes.pop(math.inf, 0), tuple(slopes.items()))

    def at(self, length: float) -> float:
        base, slope, bends = self
        total = base + slope * length
        for limit, slope in bends:
            total += slope * (length if length < limit else limit)
        return total


@dataclass(frozen=True)
class Replica:
    """One server. Every size in bytes is per GPU.

    Each data-parallel rank has its own scheduler, its own KV cache, and a copy of all weights but
    the routed experts, which the ranks divide. The limits on a batch are those of one rank.
    """

    shape: Shape
    gpu: GpuModel
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    options: EngineOptions = EngineOptions()  # noqa: RUF009
    # The number of replicas on the same GPU, including this one.
    sharing: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False

    @classmethod
    def of(
        cls, shape: Shape, gpu: GpuModel, layout: Layout, options: EngineOptions, gpu_count: int
    ) -> "Replica":
        """One of a layout's replicas, when all of them run on this many GPUs."""
        tensor, pipeline, _, data, experts = layout
        sharing = math.ceil(layout.gpus / gpu_count)
        return cls(shape, gpu, tensor, pipeline, options, sharing, data, experts)

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def max_model_len(self) -> int:
        return self.options.max_model_len or self.shape.max_model_len

    @cached_property
    def max_num_seqs(self) -> int:
        return self.options.max_num_seqs or self.lowered_max_num_seqs or self._default_seqs

    @property
    def lowered_max_num_seqs(self) -> int | None:
        """The --max-num-seqs to pass, where the KV cache cannot hold the default's Mamba states.

        More sequences than this could never run at once, so it costs no throughput.
        """
        if self.options.max_num_seqs or not self.shape.attention.state_bytes:
            return None
        return self._most_sequences if 0 < self._most_sequences < self._default_seqs else None

    @property
    def _most_sequences(self) -> int:
        """How many the KV cache holds, if each has one token."""
        return int(self.kv_bytes / self.sequence_bytes(1))

    @property
    def _default_seqs(self) -> int:
        return 1024 if self._large else 256

    @property
    def max_num_batched_tokens(self) -> int:
        largest = 16_384 if self.gpu.memory_mib >= 160 * 1024 else 8192
        return self.options.max_num_batched_tokens or (largest if self._large else 2048)

    @property
    def _large(self) -> bool:
        """Whether vLLM gives this GPU its higher default limits."""
        return self.gpu.memory_mib >= 70 * 1024 and "a100" not in self.gpu.name.lower()

    @property
    def weight_bytes(self) -> float:
        shape, count = self.shape, self.shape.experts.count
        holders = self.tensor_parallel * self.data_parallel
        # Expert parallelism gives out whole experts, so the fullest GPU may have one more.
        share = math.ceil(count / holders) / count if self.expert_parallel else 1 / holders
        copied = (shape.weight_bytes - shape.expert_bytes) / self.tensor_parallel
        return (copied + shape.expert_bytes * share) / self.pipeline_parallel

    @property
    def graph_bytes(self) -> float:
        """What vLLM sets aside for CUDA graphs. Older releases took it from outside their share."""
        layers = 0 if self.options.enforce_eager else self.shape.layers
        return layers * _GRAPH_BYTES / self.pipeline_parallel

    @cached_property
    def kv_bytes(self) -> float:
        """The memory left for the KV cache. It is negative if not even the weights fit."""
        shape = self.shape
        default_share = _DEFAULT_MEMORY if self.sharing == 1 else SHARED_MEMORY / self.sharing
        share = self.options.gpu_memory_utilization or default_share
        budget = (self.gpu.memory_mib * MIB - _DRIVER_BYTES) * share
        widths = 4 * (1 + shape.experts.per_token / 2) + 16.5 / self.tensor_parallel
        activations = self.max_num_batched_tokens * shape.hidden * widths * 2
        working = _LIBRARY_BYTES + max(_LEAST_ACTIVATIONS, activations)
        if self.gpus > 1:
            fabric = not self.gpu.pcie and self.gpus > self.pipeline_parallel
            working += _FABRIC_BYTES if fabric else _PEER_BYTES
        return budget - self.weight_bytes - working - self.graph_bytes

    def attended(self, length: float) -> float:
        """The pairs of tokens that a new token computes, summed over the layers.

        A narrower layer's pairs, and an indexer's, count by their share of `decode_width`.
        """
        return self._attended.at(length)

    def sequence_bytes(self, length: float) -> float:
        """What a sequence of this length holds of the KV cache."""
        return self._held.at(length)

    def decode_bytes(self, length: float) -> float:
        """What a decode step reads of a sequence's cache. A Mamba state is also written back."""
        return self._read.at(length)

    @cached_property
    def _attended(self) -> _Curve:
        attention = self.shape.attention
        pair = attention.heads * attention.decode_width
        terms = []
        for cache, layers in attention.caches:
            copies = self.tensor_parallel if cache.repeated else 1
            terms.append((cache.reach, layers * copies * cache.multiply_adds / pair / cache.stride))
        return _Curve.of(terms)

    @cached_property
    def _held(self) -> _Curve:
        caches = [(cache, n) for cache, n in self.shape.attention.caches if not cache.shared]
        terms = [(cache.window, n * self._token_bytes(cache)) for cache, n in caches]
        # Beside Mamba layers a block has hundreds of tokens, and a sequence's last is half empty.
        return _Curve.of(terms, self._state_bytes + self._mamba_block_bytes / 2)

    @cached_property
    def _read(self) -> _Curve:
        caches = self.shape.attention.caches
        terms = [(cache.reach, n * self._token_bytes(cache)) for cache, n in caches]
        return _Curve.of(terms, 2 * self._state_bytes)

    def _token_bytes(self, cache: Cache) -> float:
        # With more GPUs than KV heads, each GPU keeps a whole head.
        values = max(1, cache.heads / self.tensor_parallel) * cache.width
        size = cache.value_bytes or self.shape.kv_value_bytes(self.options.kv_cache_dtype)
        return values * size / cache.stride / self.pipeline_parallel

    @property
    def _state_bytes(self) -> float:
        return self.shape.attention.state_bytes / self.tensor_parallel / self.pipeline_parallel

    @property
    def _mamba_block_bytes(self) -> float:
        """A block has one state for each layer of a group. The rarer kind of layer is one group."""
        attention = self.shape.attention
        group = min(attention.layers, attention.recurrent_layers)
        return self._state_bytes * group / attention.recurrent_layers if group else 0

    @property
    def mamba_blocks(self) -> int | None:
        """vLLM cannot capture its CUDA graphs if max-num-seqs is above this."""
        limited = self._mamba_block_bytes and not self.options.enforce_eager
        return int(self.kv_bytes / self._mamba_block_bytes) if limited else None

    @property
    def kv_cache_tokens(self) -> int:
        """The capacity of all ranks in tokens, if every sequence has the maximum length."""
        sequences = max(0, self.kv_bytes) / self.sequence_bytes(self.max_model_len)
        blocks = int(sequences * self.max_model_len) // BLOCK_TOKENS
        return blocks * BLOCK_TOKENS * self.data_parallel

    @cached_property
    def missing_bytes(self) -> float:
        """vLLM starts only if one sequence of the longest length fits."""
        longest = -(-self.max_model_len // BLOCK_TOKENS) * BLOCK_TOKENS
        # A sliding window also keeps the tokens of the steps that are under way.
        in_flight = (self.pipeline_parallel + 1) * self.max_num_batched_tokens
        bends = tuple((window + in_flight, slope) for window, slope in self._held.bends)
        return max(0, self._held._replace(bends=bends).at(longest) - self.kv_bytes)

    @cached_property
    def obstacle(self) -> str | None:
        """Why vLLM would not start."""
        return self._layout_obstacle() or self._gpu_obstacle() or self._memory_obstacle()

    def _layout_obstacle(self) -> str | None:
        shape = self.shape
        if not shape.splits(self.tensor_parallel):
            return (
                f"{shape.attention.heads} attention heads and {shape.attention.kv_heads} KV heads "
                f"cannot be split among {self.tensor_parallel} GPUs"
            )
        if self.pipeline_parallel > shape.layers:
            return f"{shape.layers} layers cannot fill {self.pipeline_parallel} stages"
        if self.expert_parallel and not shape.experts.layers:
            return "expert parallelism needs a mixture of experts"
        if self.gpu.mig_profile and self.gpus > 1:
            return "a replica cannot span MIG slices"
        return None

    def _gpu_obstacle(self) -> str | None:
        shape, capability = self.shape, self.gpu.compute_capability or math.inf
        if capability < _AMPERE and shape.architecture in _NEED_BFLOAT16:
            return "it needs bfloat16, which GPUs before Ampere lack"
        if capability < _AMPERE and shape.quantization.name == "mxfp4":
            return "vLLM runs mxfp4 only on Ampere and later"
        if capability < _HOPPER and any(cache.repeated for cache, _ in shape.attention.caches):
            return "vLLM runs its sparse attention only on Hopper and later"
        return None

    def _memory_obstacle(self) -> str | None:
        if self.missing_bytes:
            # Rounded up, so that a small shortage does not read as none.
            missing_gib = math.ceil(100 * self.missing_bytes / GIB) / 100
            return f"needs {missing_gib:,.2f} GiB more on each GPU"
        if (blocks := self.mamba_blocks) is not None and self.max_num_seqs > blocks:
            held = max(1, self._most_sequences)
            return (
                f"max-num-seqs is {self.max_num_seqs:,}, above its {blocks:,} Mamba cache blocks; "
                f"lower it to {held:,}, the most that can run at once"
            )
        return None
