"""vLLM: `vllm serve`."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

from msgspec.structs import replace

from pertoken.engines.args import FlagValue, expanded
from pertoken.engines.base import NO_TELEMETRY, Engine, Image, TunedFlag
from pertoken.engines.launch import Launch
from pertoken.engines.options import EngineOptions
from pertoken.engines.reported import GetJson, Metric, token_count
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import EXTERNAL_TIERS

_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", **NO_TELEMETRY}
_DATA_PARALLEL_PLACEMENT = (
    *("--data-parallel-size-local", "--data-parallel-rank", "--data-parallel-start-rank"),
    *("--data-parallel-address", "--data-parallel-hybrid-lb", "--data-parallel-external-lb"),
    *("--data-parallel-multi-port-external-lb", "-dpl", "-dpn", "-dpr", "-dpa", "-dph", "-dpe"),
)
# A list inside a JSON flag is an array. Under these keys, it can only have been meant as an axis.
_LIKELY_AXES = ("method", "model", "num_speculative_tokens", "prompt_lookup_max", "mode", "backend")
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_CACHE_CONFIG = "vllm:cache_config_info"
_LOG_PREFIX = re.compile(
    r"^(\(\w+ pid=\d+\) )?(\[rank\d+\]:)? ?((ERROR|CRITICAL) [\d: -]+\[\S+\] ?)?"
)


class Vllm(Engine):
    name = "vllm"
    programs: ClassVar[tuple[str, ...]] = ("vllm",)
    title, package = "vLLM", "vllm"
    install_hint = "run `pip install vllm`, or set runtime: docker for the host"
    images = (
        Image("docker.io/vllm/vllm-openai:v0.32.0", (13, 0), 25),
        Image("docker.io/vllm/vllm-openai:v0.32.0-cu129", (12, 9), 30),
    )
    cpu_image_edit = ("vllm-openai:", "vllm-openai-cpu:")
    compatibility_env = {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}
    compile_caches = {
        "VLLM_CACHE_ROOT": "vllm",
        "TRITON_CACHE_DIR": "triton",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
        "CUDA_CACHE_PATH": "cuda",
    }
    key_variable = "VLLM_API_KEY"
    aliases = {
        "-q": "--quantization",
        "-asc": "--api-server-count",
        "-ep": "--enable-expert-parallel",
        "-ac": "--attention-config",
        "-sc": "--speculative-config",
        "-cc": "--compilation-config",
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "-dcp": "--decode-context-parallel-size",
    }
    on_by_default = (
        *("--enable-prefix-caching", "--enable-chunked-prefill", "--async-scheduling"),
        *("--enable-flashinfer-autotune", "--enable-batch-sharded-sampling", "--dcp-q-replicate"),
        *("--scheduler-reserve-full-isl", "--swa-bounded-replay", "--mm-device-do-normalize"),
        *("--disable-cascade-attn", "--disable-hybrid-kv-cache-manager", "--use-tqdm-on-load"),
        *("--disable-nccl-for-dp-synchronization", "--enable-log-deltas"),
    )
    reserved_flags = {
        ("--tensor-parallel-size", "-tp"): "the key tensor_parallel sets it",
        ("--pipeline-parallel-size", "-pp"): "the key pipeline_parallel sets it",
        ("--data-parallel-size", "-dp"): "the key data_parallel sets it",
        ("--prefill-context-parallel-size", "-pcp"): "it takes GPUs that no layout counts",
        ("--nnodes", "-n", "--node-rank", "-r", "--headless", *_DATA_PARALLEL_PLACEMENT): (
            "pertoken spreads a replica over nodes itself"
        ),
        ("--host", "--port", "--uds"): "pertoken picks the address and the ports",
        ("--model", "--served-model-name"): "the key model sets it",
    }
    cache_flags = (
        *("--enable-prefix-caching", "--no-enable-prefix-caching"),
        *("--kv-transfer-config", "--kv-offloading-size"),
    )
    key_flags = {**Engine.key_flags, "data_parallel": ("--data-parallel-size", "-dp")}
    planner_flags = {
        "max_num_seqs": "--max-num-seqs",
        "max_num_batched_tokens": "--max-num-batched-tokens",
        "gpu_memory_utilization": "--gpu-memory-utilization",
    }
    speculative_flags = ("--speculative-config", "--spec-method", "--spec-model")
    tunables = {
        "weights": TunedFlag("--quantization", ("fp8",)),
        "kv_cache": TunedFlag("--kv-cache-dtype", ("fp8",)),
        # It refuses more sequences than tokens in a step.
        "sequences": TunedFlag("--max-num-seqs", ("128", "512", "1024")),
        "chunk": TunedFlag("--max-num-batched-tokens", ("1024", "4096", "16384")),
        "api_servers": TunedFlag("--api-server-count", ("4",)),
    }
    eager_flags = ("--enforce-eager",)
    length_flags: ClassVar[tuple[str, ...]] = (
        *("--max-model-len", "--hf-overrides", "--rope-scaling", "--config"),
    )
    long_length_variable: ClassVar[str | None] = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    memory_flags = (
        *("--cpu-offload-gb", "--offload-group-size", "--kv-cache-memory-bytes"),
        *("--num-gpu-blocks-override", "--hf-overrides", "--config", "--enable-lora"),
        *("--speculative-config", "-sc", "--decode-context-parallel-size", "-dcp"),
        *("--mamba-ssm-cache-dtype", "--mamba-cache-dtype", "--language-model-only"),
    )
    kv_tiers: ClassVar[tuple[str, ...]] = ("none", "gpu", *EXTERNAL_TIERS)
    spans_nodes = splits_heads = keeps_connections = True
    owner = "vllm"
    metrics = {
        "info": (_CACHE_CONFIG,),
        "running": ("vllm:num_requests_running",),
        "waiting": ("vllm:num_requests_waiting",),
        "kv_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        "preemptions": ("vllm:num_preemptions_total",),
        "prompt_tokens": ("vllm:prompt_tokens_total",),
        "drafts": ("vllm:spec_decode_num_drafts_total",),
        "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens_total",),
        "computed_tokens": (f"{_BY_SOURCE}/local_compute",),
        "local_hit_tokens": (f"{_BY_SOURCE}/local_cache_hit", "vllm:prefix_cache_hits_total"),
        "external_hit_tokens": (
            f"{_BY_SOURCE}/external_kv_transfer",
            "vllm:external_prefix_cache_hits_total",
        ),
    }
    log_errors = (r"(Worker proc .* died unexpectedly.*)",)
    log_advice = {
        r"Free memory on device|Available memory on node": (
            "Another process holds memory, or the cache asks too much: free it, or lower "
            "--gpu-memory-utilization in args (VLLM_CPU_KVCACHE_SPACE in env, on a CPU)."
        ),
        r"KV cache is needed|No available memory for the cache": (
            "Lower max_model_len, or raise tensor_parallel, or use fewer replicas on a GPU."
        ),
        r"(?i)out of memory": "Raise tensor_parallel, or lower max_model_len or --max-num-seqs.",
        r"greater than the derived max_model_len": "Lower max_model_len.",
        r"divisible by tensor parallel": "Choose another tensor_parallel.",
        r"trust_remote_code": "If you trust the model's own code, set trust_remote_code: true.",
        r"NVMLError_InvalidArgument": "On a MIG slice, set runtime: docker or podman for the host.",
    }
    log_phases = {
        r"Initializing a V1 LLM engine": "starting the workers",
        r"Starting to load model|Loading model from scratch": "loading the weights",
        r"Model loading took|Dynamo bytecode transform": "compiling",
        r"Available KV cache memory|KV cache size: ": "warming up",
        r"Capturing CUDA graphs": "capturing CUDA graphs",
        r"init engine \(.*\) took": "starting the API server",
    }

    def command(self, launch: Launch) -> list[str]:
        deployment = self.deployment
        self._check_gpus(launch)
        words = [
            *["vllm", "serve", launch.model, f"--served-model-name={deployment.model}"],
            *launch.listen_args,
            *["--tensor-parallel-size", str(deployment.tensor_parallel)],
            *["--pipeline-parallel-size", str(deployment.pipeline_parallel)],
            *self._data_and_expert_args,
            *self._memory_args(launch),
            "--enable-prompt-tokens-details",
            *(["--trust-remote-code"] if deployment.trust_remote_code else []),
            *deployment.args,
        ]
        if launch.kv_transfer:
            words += ["--kv-transfer-config", json.dumps(launch.kv_transfer)]
        if launch.rendezvous:
            address, port = launch.rendezvous
            words += ["--distributed-executor-backend", "mp", "--nnodes", str(launch.nodes)]
            words += ["--master-addr", address, "--master-port", str(port)]
            words += ["--node-rank", str(launch.rank), *(["--headless"] if launch.rank else [])]
        return words

    def environment(self, launch: Launch) -> dict[str, str]:
        own = _NO_TELEMETRY | {"VLLM_HOST_IP": launch.node.address}
        return super().environment(launch) | own | launch.gloo_env

    def flag_words(self, name: str, value: FlagValue) -> tuple[str, ...]:
        for key, inner in value.items() if isinstance(value, dict) else ():
            if key in _LIKELY_AXES and isinstance(inner, list):
                raise InputError(
                    f"{key} takes one value; to compare several, give {name} a list of maps"
                )
        return super().flag_words(name, value)

    def planner_options(self) -> EngineOptions:
        options, length = super().planner_options(), expanded(self.arg("--max-model-len") or "")
        given = int(length) if length.isdecimal() else None
        return replace(options, max_model_len=options.max_model_len or given or None)

    @property
    def reserves_length(self) -> bool:
        return self.arg("--max-model-len") not in ("auto", "-1")

    @property
    def sequences_flag(self) -> str | None:
        return "--max-num-seqs" if self.arg(*self.eager_flags) is None else None

    @classmethod
    def describe(cls, page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
        return replace(super().describe(page, metrics), kv_cache_tokens=_kv_cache_tokens(metrics))

    @classmethod
    def relevant_log(cls, log: str) -> str:
        # Once vLLM is up, its API server logs the errors of bad requests, which are not fatal.
        starting, _, serving = log.partition("Application startup complete")
        own = [line for line in serving.splitlines() if not line.startswith("(APIServer")]
        return "\n".join(_LOG_PREFIX.sub("", line) for line in [*starting.splitlines(), *own])

    @property
    def _data_and_expert_args(self) -> list[str]:
        deployment, size = self.deployment, self.deployment.data_parallel
        words = ["--data-parallel-size", str(size)] if size > 1 else []
        if deployment.expert_parallel and self.arg("--no-enable-expert-parallel") is not None:
            raise InputError("--no-enable-expert-parallel in args contradicts expert_parallel")
        if deployment.expert_parallel and not deployment.has_expert_flag:
            words += ["--enable-expert-parallel"]
        return words

    def _check_gpus(self, launch: Launch) -> None:
        here = len(launch.gpus)
        of_rank = self.deployment.tensor_parallel * self.deployment.pipeline_parallel
        if launch.nodes > 1 and here % of_rank and of_rank % here:
            raise InputError(
                f"vLLM cannot spread data parallel ranks of {of_rank} GPUs over nodes of {here}; "
                "choose a tensor_parallel that divides a node's GPUs"
            )
        if launch.node.runtime is None and _takes_slice_for_absent_card(launch):
            raise InputError(
                "vLLM takes a MIG slice's number for a card's, and this host has no such card; "
                "set runtime: docker or podman, so that each replica sees only its own slice"
            )

    def _memory_args(self, launch: Launch) -> list[str]:
        deployment, words = self.deployment, []
        if deployment.max_model_len:
            words += ["--max-model-len", str(deployment.max_model_len)]
        if deployment.kv_cache:
            words += [f"--{'no-' if deployment.kv_cache == 'none' else ''}enable-prefix-caching"]
        if not launch.gpus or launch.sharers == 1:
            return words
        given = self.arg("--gpu-memory-utilization")
        if given is None:
            return [*words, "--gpu-memory-utilization", f"{launch.memory_share:g}"]
        if re.fullmatch(r"\d*\.?\d+", given) and float(given) * launch.sharers > 1:
            raise InputError(
                f"--gpu-memory-utilization {given} is too much, because {launch.sharers} replicas "
                "share a GPU; leave it out, and pertoken divides the memory among them"
            )
        return words


def _takes_slice_for_absent_card(launch: Launch) -> bool:
    gpus = launch.node.machine.gpus
    cards = 1 + max((gpu.index or 0 for gpu in gpus), default=0)
    return any(
        own.id in [gpu.id for gpu in gpus if gpu.card == own.card][cards:] for own in launch.gpus
    )


def _kv_cache_tokens(metrics: Sequence[Metric]) -> int | None:
    """With data parallelism, a server has one series for each of its engine cores."""
    with suppress(KeyError, ValueError):
        tokens = sum(
            int(labels["kv_cache_size_tokens"])
            if labels.get("kv_cache_size_tokens", "None") != "None"
            else int(labels["num_gpu_blocks"]) * int(labels["block_size"])
            for name, labels, _ in metrics
            if name == _CACHE_CONFIG
        )
        return token_count(tokens)
    return None
