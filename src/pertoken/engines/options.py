"""The settings of an engine that the planner models."""

from typing import Annotated

from msgspec import Meta, Struct

from pertoken.spec.values import Count

KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")


class EngineOptions(Struct, frozen=True, kw_only=True):
    """They have vLLM's names. None means vLLM's default."""

    max_model_len: Count | None = None
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = None
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
