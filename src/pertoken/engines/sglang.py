"""SGLang: `sglang serve`."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from pertoken.engines.base import NO_TELEMETRY, Engine, Image, TunedFlag
from pertoken.engines.config_file import with_config
from pertoken.engines.launch import Launch
from pertoken.engines.options import EngineOptions
from pertoken.engines.reported import GetJson, Metric, token_count, version_text
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import Deployment

_KV_TOKENS = "sglang:max_total_num_tokens"
_CACHED = "sglang:cached_tokens_total"
_MEMORY_FLAG = "--mem-fraction-static"
# vLLM's share of memory includes the activations and graphs, which take about this much.
_WORKING_MEMORY = 0.04
# The oldest release in which --attn-dp-size was seen. The image for CUDA 12 lacks it.
_HAS_ATTN_DP_SIZE = (0, 5, 23)
# It reads no key from its environment. Without the space before the colon, pertoken would hide
# this text as a secret.
_KEY_FILE = r"api-key : |-\n %s\n"
_LOG_PREFIX = re.compile(r"(?m)^\[\d{4}-[\d: .-]+(?: \w+\d)*\] ")


class Sglang(Engine):
    name = owner = package = "sglang"
    programs = ("sglang",)
    title = "SGLang"
    install_hint = "run `pip install sglang`, or set runtime: docker for the host"
    images = (
        Image("docker.io/lmsysorg/sglang:v0.5.23", (13, 0), 45),
        Image("docker.io/lmsysorg/sglang:v0.5.19-cu129", (12, 9), 45),
    )
    compile_caches = {
        "SGLANG_CACHE_DIR": "sglang",
        "SGLANG_DG_CACHE_DIR": "deep-gemm",
        "TRITON_CACHE_DIR": "triton",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    }
    key_variable = "SGLANG_API_KEY"
    reserved_flags = {
        ("--tp-size", "--tp", "--tensor-parallel-size"): "the key tensor_parallel sets it",
        ("--pp-size", "--pp", "--pipeline-parallel-size"): "the key pipeline_parallel sets it",
        (
            *("--dp-size", "--dp", "--data-parallel-size", "--enable-dp-attention"),
            *("--attn-dp-size", "--attention-data-parallel-size"),
        ): "the keys data_parallel and replicas set it",
        ("--ep-size", "--ep", "--expert-parallel-size", "--enable-expert-parallel"): (
            "the key expert_parallel sets it"
        ),
        ("--nnodes", "--node-rank", "--dist-init-addr", "--base-gpu-id", "--gpu-id-step"): (
            "pertoken gives each replica its nodes and GPUs"
        ),
        ("--host", "--port"): "pertoken picks the address and the ports",
        ("--model-path", "--model", "--served-model-name"): "the key model sets it",
        ("--config",): "SGLang reads one such file, which holds the API key; give flags instead",
        ("--max-num-seqs",): "it is vLLM's; use --max-running-requests",
        ("--max-num-batched-tokens",): "it is vLLM's; use --chunked-prefill-size",
        ("--gpu-memory-utilization",): f"it is vLLM's; use {_MEMORY_FLAG}",
        ("--enforce-eager",): "it is vLLM's; use --disable-cuda-graph",
        ("--enable-prefix-caching", "--no-enable-prefix-caching"): "it is vLLM's; use kv_cache",
    }
    cache_flags = ("--disable-radix-cache", "--enable-hierarchical-cache", "--enable-lmcache")
    key_flags = {"max_model_len": ("--context-length", "--max-model-len")}
    planner_flags = {
        "max_num_seqs": "--max-running-requests",
        "max_num_batched_tokens": "--chunked-prefill-size",
        "gpu_memory_utilization": _MEMORY_FLAG,
    }
    speculative_flags = ("--speculative-algorithm", "--speculative-algo")
    tunables = {
        "weights": TunedFlag("--quantization", ("fp8",)),
        "kv_cache": TunedFlag("--kv-cache-dtype", ("fp8_e4m3",)),
        "sequences": TunedFlag("--max-running-requests", ("128", "512")),
        "chunk": TunedFlag("--chunked-prefill-size", ("1024", "4096", "16384")),
        "api_servers": TunedFlag("--tokenizer-worker-num", ("4",)),
    }
    eager_flags = ("--disable-cuda-graph", "--disable-decode-cuda-graph")
    length_flags = ("--context-length", "--json-model-override-args")
    long_length_variable = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    memory_flags = (
        *("--cpu-offload-gb", "--offload-group-size", "--max-total-tokens", "--enable-lora"),
        *("--json-model-override-args", "--speculative-algorithm", "--dcp-size"),
    )
    kv_tiers = ("none", "gpu")
    spans_nodes = splits_heads = keeps_connections = True
    metrics = {
        "info": (_KV_TOKENS,),
        "running": ("sglang:num_running_reqs",),
        "waiting": ("sglang:num_queue_reqs",),
        "kv_usage": ("sglang:token_usage",),
        "acceptance_length": ("sglang:spec_accept_length",),
        "preemptions": ("sglang:num_retracted_requests_total",),
        "prompt_tokens": ("sglang:prompt_tokens_total",),
        "local_hit_tokens": (f"{_CACHED}/device", f"{_CACHED}/total"),
    }
    log_advice = {
        r"Not enough memory|leave no GPU memory": (
            f"Raise tensor_parallel or {_MEMORY_FLAG}, or use fewer replicas on a GPU."
        ),
        r"memory capacity is unbalanced": "Another process holds memory on a GPU; free it.",
        r"greater than the derived context_length": "Lower max_model_len.",
        r"unrecognized arguments: --attn-dp-size": "data_parallel needs SGLang 0.5.23 or later.",
    }
    log_phases = {
        r"Init (torch distributed|parallel) begin": "starting the workers",
        r"Load weight begin": "loading the weights",
        r"Load weight end": "warming up",
        r"Entering DeepGEMM JIT": "compiling",
        r"(?i)Capture .*graph begin": "capturing CUDA graphs",
        r"\] max_total_num_tokens=": "starting the API server",
    }

    def command(self, launch: Launch) -> list[str]:
        deployment = self.deployment
        words = [
            *["sglang", "serve", "--model-path", launch.model],
            f"--served-model-name={deployment.model}",
            *launch.listen_args,
            *self._layout_args(),
            *self._free_memory_args(launch, _MEMORY_FLAG),
            *["--enable-metrics", "--enable-cache-report"],
        ]
        if deployment.max_model_len:
            words += ["--context-length", str(deployment.max_model_len)]
        if deployment.kv_cache == "none":
            words += ["--disable-radix-cache"]
        if deployment.trust_remote_code:
            words += ["--trust-remote-code"]
        if launch.rendezvous:
            words += ["--dist-init-addr", "{}:{}".format(*launch.rendezvous)]
            words += ["--nnodes", str(launch.nodes), "--node-rank", str(launch.rank)]
        return with_config(self, launch, _KEY_FILE, [*words, *deployment.args])

    def environment(self, launch: Launch) -> dict[str, str]:
        own = NO_TELEMETRY | {"SGLANG_HOST_IP": launch.node.address}
        return super().environment(launch) | own | launch.gloo_env

    def planner_options(self) -> EngineOptions:
        """SGLang divides its limits among the data parallel ranks, where vLLM's are for each."""
        options, ranks = super().planner_options(), self.deployment.data_parallel
        seqs, tokens = options.max_num_seqs, options.max_num_batched_tokens
        share = options.gpu_memory_utilization
        return replace(
            options,
            max_num_seqs=seqs and max(1, seqs // ranks),
            max_num_batched_tokens=tokens and max(1, tokens // ranks),
            gpu_memory_utilization=share and min(1.0, round(share + _WORKING_MEMORY, 3)),
        )

    @property
    def kv_cache_dtype(self) -> str:
        return super().kv_cache_dtype.replace("bf16", "bfloat16")

    @classmethod
    def describe(cls, page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
        # Every GPU reports the size of the cache that it has a part of.
        sizes = {m.labels.get("dp_rank"): m.value for m in metrics if m.name == _KV_TOKENS}
        version = (page("/server_info") or page("/get_server_info")).get("version")
        tokens = token_count(sum(sizes.values()))
        return EngineFacts(version=version_text(version), kv_cache_tokens=tokens)

    @classmethod
    def relevant_log(cls, log: str) -> str:
        return _LOG_PREFIX.sub("", log)

    def _with_checked_args(self) -> Deployment:
        deployment = super()._with_checked_args()
        if deployment.env.get(self.key_variable, "").startswith("-"):
            raise InputError("SGLang would read an API key that starts with - as a flag")
        if self.kv_cache_dtype == "fp8":
            raise InputError("SGLang has no --kv-cache-dtype fp8; use fp8_e4m3")
        return deployment

    def _layout_args(self) -> list[str]:
        """SGLang's tensor parallel size counts the GPUs of all the data parallel ranks."""
        deployment, ranks = self.deployment, self.deployment.data_parallel
        size = str(deployment.tensor_parallel * ranks)
        words = ["--tp-size", size, "--pp-size", str(deployment.pipeline_parallel)]
        tag = re.search(r"sglang:v(\d+)\.(\d+)\.(\d+)", deployment.image or "")
        if ranks > 1 and tag and tuple(map(int, tag.groups())) < _HAS_ATTN_DP_SIZE:
            words += ["--dp-size", str(ranks), "--enable-dp-attention"]
        elif ranks > 1:
            words += ["--attn-dp-size", str(ranks)]
        return [*words, "--ep-size", size] if deployment.expert_parallel else words
