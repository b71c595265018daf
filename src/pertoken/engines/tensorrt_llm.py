"""TensorRT-LLM: `trtllm-serve`, with its PyTorch backend."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pertoken.engines.args import without
from pertoken.engines.base import NO_TELEMETRY, Engine, Image, TunedFlag
from pertoken.engines.config_file import with_config
from pertoken.engines.launch import Launch
from pertoken.engines.options import EngineOptions
from pertoken.engines.reported import GetJson, Metric, token_count
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import Deployment

_BLOCKS, _BLOCK_TOKENS = "trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"
_MEMORY_FLAGS = ("--free_gpu_memory_fraction", "--kv_cache_free_gpu_memory_fraction")
_CONFIG_FLAGS = ("--config", "--extra_llm_api_options")
_DEFAULT_BATCH, _DEFAULT_BATCH_TOKENS = 2048, 8192
# pertoken reads these with dashes too, and TensorRT-LLM does not.
_WITH_UNDERSCORES = (
    *("--max_batch_size", "--max_num_tokens", "--kv_cache_dtype", "--trust_remote_code"),
    *("--enable_chunked_prefill", "--hf_revision", *_MEMORY_FLAGS, *_CONFIG_FLAGS),
)


class TensorRtLlm(Engine):
    name = "tensorrt-llm"
    programs = ("trtllm-serve",)
    title, package = "TensorRT-LLM", "tensorrt_llm"
    install_hint = "install TensorRT-LLM, or set runtime: docker for the host"
    images = (Image("nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc29", (13, 0), 60),)
    compile_caches = {
        "TRITON_CACHE_DIR": "triton",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
        "CUDA_CACHE_PATH": "cuda",
    }
    takes_key = False
    reserved_flags = {
        ("--tp-size", "--tensor-parallel-size"): "the key tensor_parallel sets it",
        ("--pp-size", "--pipeline-parallel-size"): "the key pipeline_parallel sets it",
        ("--enable-attention-dp", "--data-parallel-size"): "the key data_parallel sets it",
        ("--ep-size", "--moe-expert-parallel-size", "--enable-expert-parallel"): (
            "the key expert_parallel sets it"
        ),
        ("--cp-size", "--context-parallel-size"): "it takes GPUs that no layout counts",
        ("--host", "--port", "--grpc"): "pertoken picks the address and the ports",
        ("--served-model-name",): "the key model sets it",
        ("--quantization",): "TensorRT-LLM takes that from the checkpoint; name a quantized model",
        ("--max-num-seqs",): "it is vLLM's; use --max_batch_size",
        ("--max-num-batched-tokens",): "it is vLLM's; use --max_num_tokens",
        ("--gpu-memory-utilization",): f"it is vLLM's; use {_MEMORY_FLAGS[0]}",
        ("--enforce-eager", "--dtype"): "it is vLLM's; TensorRT-LLM takes that in a --config",
        ("--enable-prefix-caching", "--no-enable-prefix-caching"): "it is vLLM's; use kv_cache",
    }
    key_flags = {"max_model_len": ("--max_seq_len", "--max-model-len")}
    planner_flags = {
        "max_num_seqs": "--max_batch_size",
        "max_num_batched_tokens": "--max_num_tokens",
    }
    tunables = {
        "sequences": TunedFlag("--max_batch_size", ("128", "512")),
        "chunk": TunedFlag("--max_num_tokens", ("16384",)),
    }
    length_flags = ("--max_seq_len", "--set", *_CONFIG_FLAGS)
    memory_flags = ("--set", *_CONFIG_FLAGS, *_MEMORY_FLAGS)
    kv_tiers = ("none", "gpu")
    splits_heads = keeps_connections = True
    owner = "tensorrt_llm"
    # Its /metrics is JSON, and reading that empties it.
    metrics_path = "/prometheus/metrics"
    metrics = {
        "info": (_BLOCKS, _BLOCK_TOKENS),
        "running": ("trtllm_num_requests_running",),
        "waiting": ("trtllm_num_requests_waiting",),
        "kv_usage": ("trtllm_kv_cache_utilization",),
        "acceptance_length": ("trtllm_spec_decode_acceptance_length",),
        "prompt_tokens": ("trtllm_prompt_tokens_total",),
        "local_hit_tokens": ("trtllm_prompt_cached_tokens_total",),
    }
    log_errors = (r"\[TRT-LLM\] (?:\[\w[\w ]+\] )*\[E\] ?(.*)", r"\[TensorRT-LLM\]\[ERROR\] (.*)")
    log_advice = {
        r"insufficient GPU memory": (
            f"Raise tensor_parallel, or lower --max_batch_size or {_MEMORY_FLAGS[0]}."
        ),
        r"No such option": "Correct args. TensorRT-LLM's flags have underscores.",
    }
    log_phases = {
        r"Prefetching .* checkpoint files|Loading \w+ weights in parallel": "loading the weights",
        r"Running autotuner warmup|Autotuning process starts": "tuning kernels",
        r"Creating CUDA graph instances|Running CUDA graph capture": "capturing CUDA graphs",
    }

    def command(self, launch: Launch) -> list[str]:
        deployment, length = self.deployment, self.deployment.max_model_len
        words = [
            *["trtllm-serve", launch.model, f"--served_model_name={deployment.model}"],
            *launch.listen_args,
            *self._layout_args(),
            *self._free_memory_args(launch, *_MEMORY_FLAGS),
            *(["--max_seq_len", str(length)] if length else []),
            *(["--trust_remote_code"] if deployment.trust_remote_code else []),
        ]
        # Without chunked prefill, it refuses a prompt that is longer than a batch.
        batch = self.arg("--max_num_tokens") or str(_DEFAULT_BATCH_TOKENS)
        if not (length and batch.isdecimal() and length <= int(batch)):
            words += ["--enable_chunked_prefill"]
        words += without(deployment.args, "--load-format")
        if self._has_own_config:
            # Its image sets up the paths of its libraries only in bash.
            return ["bash", "-c", 'exec "$0" "$@"', *words]
        return with_config(self, launch, json.dumps(self._config), words)

    def environment(self, launch: Launch) -> dict[str, str]:
        return super().environment(launch) | NO_TELEMETRY | {"TRTLLM_NO_USAGE_STATS": "1"}

    def planner_options(self) -> EngineOptions:
        options = super().planner_options()
        return replace(
            options,
            max_num_seqs=options.max_num_seqs or _DEFAULT_BATCH,
            max_num_batched_tokens=options.max_num_batched_tokens or _DEFAULT_BATCH_TOKENS,
        )

    @property
    def notes(self) -> list[str]:
        note = "TensorRT-LLM has metrics only if its --config sets return_perf_metrics and "
        return [f"{note}enable_iter_perf_stats"] if self._has_own_config else []

    @property
    def revision(self) -> str | None:
        return self.arg("--hf_revision", "--revision")

    @classmethod
    def describe(cls, page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
        blocks = sum(metric.value for metric in metrics if metric.name == _BLOCKS)
        each = max((metric.value for metric in metrics if metric.name == _BLOCK_TOKENS), default=0)
        return replace(super().describe(page, metrics), kv_cache_tokens=token_count(blocks * each))

    def _with_checked_args(self) -> Deployment:
        deployment = super()._with_checked_args()
        if self.key_variable in deployment.env:
            raise InputError(
                "TensorRT-LLM takes no API key, so it would answer anyone; leave the key out, "
                "or choose another engine"
            )
        for name in (word.partition("=")[0] for word in deployment.args):
            if name != (own := f"--{name[2:].replace('-', '_')}") and own in _WITH_UNDERSCORES:
                raise InputError(f"TensorRT-LLM has no {name}; write {own}")
        if self.arg("--load-format") not in (None, "dummy"):
            raise InputError("TensorRT-LLM takes no --load-format but dummy")
        if self._has_own_config and (deployment.kv_cache or self.random_weights):
            raise InputError(
                "TensorRT-LLM reads one --config, and kv_cache and --load-format need it; "
                "set kv_cache_config or load_format in your file instead"
            )
        return deployment

    @property
    def _has_own_config(self) -> bool:
        return self.arg(*_CONFIG_FLAGS) is not None

    @property
    def _config(self) -> dict[str, Any]:
        """The settings that have no flag."""
        config: dict[str, Any] = {"return_perf_metrics": True, "enable_iter_perf_stats": True}
        if tier := self.deployment.kv_tier:
            config["kv_cache_config"] = {"enable_block_reuse": tier != "none"}
        return config | {"load_format": "dummy"} if self.random_weights else config

    def _layout_args(self) -> list[str]:
        """Its attention is either tensor parallel or data parallel, over all of --tp_size."""
        deployment, ranks = self.deployment, self.deployment.data_parallel
        if ranks > 1 and deployment.tensor_parallel > 1:
            raise InputError(
                "TensorRT-LLM cannot have both tensor_parallel and data_parallel above 1"
            )
        size = str(deployment.tensor_parallel * ranks)
        return [
            *["--tp_size", size, "--pp_size", str(deployment.pipeline_parallel)],
            *(["--enable_attention_dp"] if ranks > 1 else []),
            *(["--ep_size", size] if deployment.expert_parallel else []),
        ]
