"""llama.cpp: `llama-server`, or the same server from the xllamacpp library."""

from collections.abc import Mapping, Sequence
from typing import Any

from pertoken.engines.base import Image, TunedFlag
from pertoken.engines.gguf import GgufEngine
from pertoken.engines.launch import Launch
from pertoken.engines.reported import GetJson, Metric, token_count, version_text
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts

_DEFAULT_SLOTS = 4
_DEFAULT_CONTEXT = 4096


class LlamaCpp(GgufEngine):
    name = "llama.cpp"
    programs = ("llama-server",)
    libraries = ("xllamacpp",)
    title, package = "llama.cpp", "xllamacpp"
    install_hint = "install it, or pertoken's `cpu` extra"
    images = (Image("ghcr.io/ggml-org/llama.cpp:server-cuda-b9014", (12, 8), 5),)
    cpu_image_edit = ("server-cuda-", "server-")
    compile_caches = {"CUDA_CACHE_PATH": "cuda"}
    key_variable = "LLAMA_API_KEY"
    aliases = {
        "-np": "--parallel",
        "-t": "--threads",
        "-tb": "--threads-batch",
        "-s": "--seed",
        "-b": "--batch-size",
        "-ub": "--ubatch-size",
        "-fa": "--flash-attn",
        "-ctk": "--cache-type-k",
        "-ctv": "--cache-type-v",
        "-cram": "--cache-ram",
        "-ngl": "--n-gpu-layers",
        "--gpu-layers": "--n-gpu-layers",
        "-ot": "--override-tensor",
        "-sm": "--split-mode",
        "-ts": "--tensor-split",
        "-md": "--model-draft",
        "-cmoe": "--cpu-moe",
        "-ncmoe": "--n-cpu-moe",
        "-kvu": "--kv-unified",
        "-cb": "--cont-batching",
        "-nocb": "--no-cont-batching",
        "-nkvo": "--no-kv-offload",
        "-hf": "--hf-repo",
        "-hft": "--hf-token",
    }
    on_by_default = (
        *("--cont-batching", "--cache-prompt", "--cache-idle-slots", "--kv-offload"),
        *("--op-offload", "--kv-unified", "--mmap", "--repack", "--warmup", "--jinja"),
        *("--slots", "--webui", "--ui"),
        *("--mmproj-auto", "--mmproj-offload", "--prefill-assistant", "--escape"),
    )
    on_or_off_flags = ("--flash-attn", "--fit", "-fit", "--reasoning", "-rea", "--log-colors")
    reserved_flags = {
        ("--ctx-size", "-c"): "the key max_model_len sets the context of each request",
        ("--host", "--port"): "pertoken picks the address and the ports",
        ("--model", "-m", "--hf-repo", "-hf", "--alias", "-a"): "the key model sets it",
    }
    speculative_flags = (
        *("--spec-type", "--spec-default", "--model-draft", "--spec-draft-model"),
        *("--spec-draft-hf", "--hf-repo-draft", "-hfd", "-hfrd"),
    )
    tunables = {
        "kv_cache": TunedFlag("--cache-type-k", ("q8_0",)),
        "sequences": TunedFlag("--parallel", ("8", "16", "32")),
        "chunk": TunedFlag("--ubatch-size", ("128", "2048")),
    }
    owner = "llamacpp"
    metrics = {
        "running": ("llamacpp:requests_processing",),
        "waiting": ("llamacpp:requests_deferred",),
        "kv_usage": ("llamacpp:kv_cache_usage_ratio",),
        "drafts": ("llamacpp:spec_decode_num_drafts_total",),
        "accepted_tokens": ("llamacpp:spec_decode_num_accepted_tokens_total",),
        # Its count of prompt tokens leaves out those that it found in its cache.
        "computed_tokens": ("llamacpp:prompt_tokens_total",),
    }
    log_errors = (r"^[\d.]+ E +(.*)",)
    log_advice = {r"SPLIT_MODE_TENSOR": "Use pipeline_parallel in place of tensor_parallel."}
    log_phases = {r"load_model: loading model": "loading the weights", "warming up": "warming up"}

    def command(self, launch: Launch) -> list[str]:
        deployment, node = self.deployment, launch.node
        if deployment.data_parallel > 1 or deployment.expert_parallel:
            raise InputError("llama.cpp has no data_parallel or expert_parallel; use replicas")
        if deployment.gpus_per_replica > 1 and not launch.gpus:
            raise InputError("llama.cpp has no tensor or pipeline parallel on a CPU; use replicas")
        slots = self.arg("-np", "--parallel") or str(_DEFAULT_SLOTS)
        if not slots.isdecimal():
            raise InputError(f'--parallel in args must be a number of slots, not "{slots}"')
        in_library = "llama-server" not in node.programs and "xllamacpp" in node.programs
        words = [node.python, "-m", "pertoken.deploy.xllama"] if in_library else ["llama-server"]
        words += ["--model", launch.model, "--alias", deployment.model, *launch.listen_args]
        # llama.cpp divides its context among the slots.
        words += ["--metrics", "--ctx-size", str(self.context_length() * int(slots))]
        if self.arg("-np", "--parallel") is None:
            words += ["--parallel", slots]
        if self.arg("-t", "--threads") is None:
            words += ["--threads", str(max(1, (node.machine.cores or 1) // launch.sharers))]
        if deployment.tensor_parallel > 1 and self.arg("-sm", "--split-mode") is None:
            words += ["--split-mode", "tensor"]
        return [*words, *deployment.args]

    def entrypoint(self, program: str) -> str:
        official = self.image.startswith("ghcr.io/ggml-org/llama.cpp:")
        return "/app/llama-server" if official else program

    @property
    def kv_cache_dtype(self) -> str:
        types = (self.arg(*self.spellings(name)) for name in ("-ctk", "-ctv"))
        return (
            next((one for one in types if one not in (None, "", "f32", "f16", "bf16")), None)
            or "auto"
        )

    def context_length(self, config: Mapping[str, Any] | None = None) -> int:
        return self.deployment.max_model_len or _DEFAULT_CONTEXT

    @classmethod
    def describe(cls, page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
        props, tokens = page("/props"), None
        match props:
            case {"total_slots": int(slots), "default_generation_settings": {"n_ctx": int(each)}}:
                tokens = token_count(slots * each)
        return EngineFacts(version=version_text(props.get("build_info")), kv_cache_tokens=tokens)
