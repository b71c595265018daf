"""What the flags of `pertoken bench` mean as a workload."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from pertoken import workloads
from pertoken.cli.bench.unused import ignore, spelled
from pertoken.cli.bench.values import stated
from pertoken.cli.bench.workload_endpoint import stated_endpoint
from pertoken.cli.bench.workload_flags import RANDOM, ROWS, TRACES
from pertoken.cli.bench.workload_images import image_keys
from pertoken.errors import InputError
from pertoken.spec.values import Unstated
from pertoken.spec.workload import (
    SAMPLING,
    WITHOUT_OUTPUT,
    Custom,
    Endpoint,
    Hf,
    Random,
    RandomMm,
    Sessions,
    ShareGpt,
    Sonnet,
    SpecBench,
    Trace,
    Workload,
)
from pertoken.workloads import traces
from pertoken.workloads.datasets import CustomKind

_VLLM_BLOCK_TOKENS = 16
_SYNTHETIC = (*RANDOM, "prefix_repetition")
# These are sent whole unless a count is given. vLLM has none of them.
WHOLE = ("mooncake", "azure", "trace", "sessions")
_SESSION_FLAGS = (
    *("users", "working_set", "turns", "system_tokens", "history_tokens"),
    *("pause", "pause_distribution"),
)


def workload(flags: Namespace) -> Workload:
    _check_dataset(flags)
    endpoint = stated_endpoint(flags)
    flags = _for_endpoint(flags, endpoint)
    usual: Endpoint = "chat" if flags.dataset_name == "random-mm" else "completions"
    given = _workload(flags, endpoint or usual)
    if isinstance(given, Hf):
        return workloads.kind(given).settled()
    # A file that is missing is reported later, with the workload's other faults.
    if not (flags.dataset_path and Path(flags.dataset_path).is_file()):
        return given
    if isinstance(given, Custom) and CustomKind(given).has_whole_requests:
        # vLLM's client reads only prompts, so its defaults give way to what the rows say.
        flags = Namespace(**vars(flags) | {"ignore_eos": flags.ignore_eos or False})
        if isinstance(flags.custom_output_len, Unstated):
            flags.custom_output_len = -1
    needed = workloads.kind(given).settled().endpoint
    if endpoint and endpoint != needed:
        raise InputError(
            "the rows are chat requests; give --endpoint /v1/chat/completions, or none"
        )
    return workloads.kind(_workload(flags, needed)).settled()


def requests_for(flags: Namespace, prompts: int) -> int:
    """As in vLLM, --num-prompts counts the texts of all batches. Here the last batch is full."""
    query = flags.no_reranker and flags.random_batch_size > 1
    return max(1, math.ceil((prompts - query) / (flags.random_batch_size - query)))


def _for_endpoint(flags: Namespace, endpoint: Endpoint | None) -> Namespace:
    """The flags without those about replies, if the endpoint generates none."""
    if flags.dataset_name == "random-rerank" and endpoint != "rerank":
        raise InputError("--dataset-name random-rerank needs --backend vllm-rerank")
    if endpoint not in WITHOUT_OUTPUT:
        if zero := [key for key in ("output_len", "random_output_len") if vars(flags)[key] == 0]:
            raise InputError(f"{spelled(zero[:1])} must be at least 1, but for embeddings")
        return flags
    about_replies = [key for key in vars(flags) if key.endswith("output_len")]
    unused = _given(flags, *about_replies, "ignore_eos", "logprobs", *SAMPLING)
    ignore(unused, f"the {endpoint} endpoint generates no tokens")
    return Namespace(**vars(flags) | dict.fromkeys([*about_replies, *unused]))


def _given(flags: Namespace, *keys: str) -> list[str]:
    return [key for key in keys if not isinstance(getattr(flags, key), Unstated | None)]


def _workload(flags: Namespace, endpoint: Endpoint) -> Workload:
    name, path, common = flags.dataset_name, flags.dataset_path, _common(flags, endpoint)
    if name in _SYNTHETIC:
        lengths = _random(flags) if name in RANDOM else _repetition(flags)
        lengths |= {"batch_size": flags.random_batch_size, "reranker": not flags.no_reranker}
        if name == "random-mm":
            return RandomMm(text=flags.random_text, **lengths, **image_keys(flags), **common)
        return Random(text=flags.random_text, **lengths, **common)
    if name in ("custom", *TRACES):
        common["columns"] = dict(flags.dataset_columns)
    if name == "sonnet":
        return Sonnet(path=path, **_sonnet(flags), **common)
    if name in ROWS:
        common |= {"shuffle": not flags.disable_shuffle, "oversample": _oversamples(flags)}
    if name == "sharegpt":
        output = flags.output_len or flags.sharegpt_output_len
        return ShareGpt(path=path, output_tokens=output, **common)
    if name in ROWS:
        common["chat_template"] = not flags.skip_chat_template
    if name == "custom":
        output = flags.output_len or max(int(flags.custom_output_len or 0), 0) or None
        return Custom(path=path, output_tokens=output, **common)
    if name == "spec_bench":
        output = flags.output_len or flags.spec_bench_output_len
        category = flags.spec_bench_category
        return SpecBench(path=path, output_tokens=output, category=category, **common)
    if name == "hf":
        return Hf(**_hf(flags), **common)
    if name == "sessions":
        own = stated(**{key: getattr(flags, key) for key in _SESSION_FLAGS})
        lengths = stated(input_tokens=flags.input_len, output_tokens=flags.output_len)
        return Sessions(path=path, **own, **lengths, **common)
    return Trace(path=path, **_trace(flags), **common)


def _check_dataset(flags: Namespace) -> None:
    name = flags.dataset_name
    if name in _SYNTHETIC and flags.dataset_path:
        raise InputError(f"{name} prompts need no --dataset-path; name its kind in --dataset-name")
    if name not in (*_SYNTHETIC, "sessions") and not flags.dataset_path:
        raise InputError(f"--dataset-name {name} needs a --dataset-path")
    if name not in _SYNTHETIC and flags.random_text:
        raise InputError("--random-text needs --dataset-name random")
    if name not in _SYNTHETIC and (flags.random_batch_size > 1 or flags.no_reranker):
        raise InputError("--random-batch-size and --no-reranker need random prompts")
    if name not in ("custom", *TRACES) and flags.dataset_columns:
        raise InputError("--dataset-columns needs --dataset-name trace or custom")
    if name not in TRACES and flags.self_timed is not None:
        raise InputError(f"--self-timed needs a trace: --dataset-name {', '.join(TRACES)}")
    if name != "sessions" and (stray := [key for key in _SESSION_FLAGS if getattr(flags, key)]):
        raise InputError(f"{spelled(stray[:1])} needs --dataset-name sessions")
    if flags.users and flags.working_set:
        raise InputError("--working-set decides the number of users; leave out --users")


def _common(flags: Namespace, endpoint: Endpoint) -> dict[str, Any]:
    name = flags.dataset_name
    full_length = name not in ("prefix_repetition", "sonnet", "burstgpt", *ROWS)
    ignore_eos = full_length if flags.ignore_eos is None else flags.ignore_eos
    ids = name == "timed_trace" and endpoint == "completions"
    return {
        "endpoint": endpoint,
        "seed": flags.seed,
        "ignore_eos": ignore_eos and endpoint not in WITHOUT_OUTPUT,
        "prompt_format": flags.prompt_format or ("token_ids" if ids else "text"),
        "reuse_prompts": flags.reuse_prompts,
        "legacy_max_tokens": flags.legacy_max_tokens,
        "lora_modules": tuple(flags.lora_modules),
        "lora_assignment": flags.lora_assignment,
        "extra_body": _body(flags, endpoint == "completions", ignore_eos),
    }


def _body(flags: Namespace, completions: bool, ignore_eos: bool) -> dict[str, Any]:
    body = stated(logprobs=flags.logprobs) if completions else {}
    # vLLM's client always sends this. The load generator adds it only together with ignore_eos.
    if completions and not ignore_eos and flags.ignore_eos is None:
        body["repetition_penalty"] = 1.0
    body |= stated(**{key: getattr(flags, key) for key in SAMPLING})
    return body | (flags.extra_body or {})


def _random(flags: Namespace) -> dict[str, Any]:
    ratio, output_ratio = flags.random_range_ratio
    return {
        "input_tokens": flags.input_len or flags.random_input_len,
        **_output(flags.output_len or flags.random_output_len),
        "range_ratio": ratio,
        "output_range_ratio": None if output_ratio == ratio else output_ratio,
        "prefix_tokens": flags.random_prefix_len,
    }


def _repetition(flags: Namespace) -> dict[str, Any]:
    return {
        "input_tokens": flags.prefix_repetition_suffix_len,
        **_output(flags.output_len or flags.prefix_repetition_output_len),
        "prefix_tokens": flags.prefix_repetition_prefix_len,
        "prefixes": flags.prefix_repetition_num_prefixes,
    }


def _sonnet(flags: Namespace) -> dict[str, Any]:
    return stated(
        input_tokens=flags.input_len or flags.sonnet_input_len,
        output_tokens=flags.output_len or flags.sonnet_output_len,
        prefix_tokens=flags.sonnet_prefix_len,
    )


def _hf(flags: Namespace) -> dict[str, Any]:
    source = flags.dataset_path
    # A file that is missing must not be taken for a name on the hub.
    file_like = source.count("/") < 2 and source.endswith((".json", ".jsonl", ".csv", ".parquet"))
    on_disk = file_like or source.startswith(("/", ".")) or Path(source).exists()
    if not on_disk:
        ignore(_given(flags, "hf_name"), "--dataset-path already names a dataset on the hub")
    return {
        **({"path": source, "dataset": flags.hf_name} if on_disk else {"dataset": source}),
        "subset": flags.hf_subset,
        "split": flags.hf_split,
        "output_tokens": flags.output_len or flags.hf_output_len,
    }


def _output(tokens: int | None) -> dict[str, Any]:
    return {"output_tokens": int(tokens)} if tokens else {}


def _trace(flags: Namespace) -> dict[str, Any]:
    name = flags.dataset_name
    if name == "burstgpt" and not flags.self_timed:
        return {"format": "burstgpt", "model": "GPT-4", "shuffle": True}
    given = stated(
        block_tokens=flags.timed_trace_chunk_hash_size, time_unit=flags.timed_trace_sec_multiplier
    )
    if given.get("time_unit") == 0.001:
        given["format"] = "mooncake"  # Without this, the default unit counts as not stated.
    # vLLM's defaults would cut Mooncake's prompts to a 32nd, and take its milliseconds as seconds.
    if name == "timed_trace" and (
        "block_tokens" in given or traces.blocks_fit(flags.dataset_path, _VLLM_BLOCK_TOKENS)
    ):
        return {"block_tokens": _VLLM_BLOCK_TOKENS, "time_unit": 1.0} | given
    return given if name in ("trace", "timed_trace") else given | {"format": name}


def _oversamples(flags: Namespace) -> bool:
    every_row_once = flags.num_prompts is not None and flags.num_prompts < 1
    return not flags.no_oversample and not every_row_once
