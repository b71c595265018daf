"""The flags of `pertoken bench` that say what is sent."""

import json

from pertoken.cli.bench import workload_images
from pertoken.cli.bench.values import (
    COUNT,
    EXTRA_LENGTH,
    LENGTH,
    LENGTH_OR_OWN,
    NATURAL,
    NUMBER,
    OBJECT,
    PAIR,
    PAUSE,
    POSITIVE,
    USERS,
    WORKING_SET,
    Flag,
    flag,
    reader,
    switch,
    whole,
)
from pertoken.spec.values import Unstated
from pertoken.spec.workload import MOST_BATCH, SAMPLING

# Scripts for embeddings ask for 0 tokens out.
LENGTH_OR_NONE = EXTRA_LENGTH
RANDOM = ("random", "random-mm", "random-rerank")
ROWS = ("sharegpt", "custom", "spec_bench", "hf")
TRACES = ("burstgpt", "timed_trace", "mooncake", "azure", "trace")
_DATASETS = (
    *("random", "prefix_repetition", "sharegpt", "custom", "burstgpt", "timed_trace"),
    *("random-mm", "random-rerank", "sonnet", "spec_bench", "hf"),
    *("mooncake", "azure", "trace", "sessions"),
)


def _ratios(text: str) -> tuple[float, float]:
    given = json.loads(text) if text.lstrip().startswith("{") else {"input": text, "output": text}
    return float(given.get("input", "")), float(given.get("output", ""))


_RATIOS = reader(
    _ratios,
    lambda pair: all(0 <= ratio <= 1 for ratio in pair),
    'a ratio from 0 to under 1, or two like {"input": 0.3, "output": 0.5}',
)

GROUPS: dict[str, list[Flag]] = {
    "workload": [
        flag("--dataset-name KIND", "what to send", _DATASETS, "random"),
        flag(
            "--dataset-path FILE", "the dataset's file; for hf, also a folder or a name on the hub"
        ),
        flag("--dataset-columns FIELD=NAME...", "a log's columns, like time=created", PAIR),
        flag("--seed N", "decides lengths, rows and arrivals", NATURAL, 0),
        flag("--reuse-prompts", "send identical prompts in every run, which a cache may know"),
        flag(
            "--prompt-format FORM",
            "how to send prompts; timed_trace sends ids",
            ("text", "token_ids"),
        ),
        flag(
            "--prompt-token-ids",
            "the same as --prompt-format token_ids",
            action="store_const",
            const="token_ids",
            dest="prompt_format",
        ),
        flag(
            "--input-len N",
            "the tokens in a prompt of random, sonnet or sessions; wins over their own flags",
            LENGTH,
        ),
        flag(
            "--output-len N",
            "the tokens in a reply, except for traces; wins over a dataset's own flag",
            LENGTH_OR_NONE,
        ),
        flag("--random-input-len N", "the tokens in a prompt", LENGTH, 1024),
        flag("--random-output-len N", "the tokens in a reply", LENGTH_OR_NONE, Unstated(128)),
        flag("--random-range-ratio R", "draw each length L from L × (1 ± R)", _RATIOS, "0"),
        flag("--random-prefix-len N", "shared tokens, on top of the input", EXTRA_LENGTH, 0),
        flag("--random-text FILE", "cut the prompts from this text"),
        flag(
            "--random-batch-size N",
            "texts to embed, or documents to rerank, in a request; --num-prompts counts these",
            whole(1, MOST_BATCH),
            1,
        ),
        flag("--no-reranker", "the model embeds the query and the documents apart"),
        flag(
            "--prefix-repetition-prefix-len N", "the tokens in a shared prefix", EXTRA_LENGTH, 256
        ),
        flag("--prefix-repetition-suffix-len N", "the tokens after the prefix", LENGTH, 256),
        flag(
            "--prefix-repetition-num-prefixes N", "how many prefixes there are", whole(1, 10**6), 10
        ),
        flag("--prefix-repetition-output-len N", "the tokens in a reply", LENGTH, Unstated(128)),
        flag("--sharegpt-output-len N", "the tokens in a reply [the recorded reply's]", LENGTH),
        flag(
            "--custom-output-len N",
            "the tokens in a reply; -1 for each row's own",
            LENGTH_OR_OWN,
            Unstated(256),
        ),
        flag("--skip-chat-template", "send a file's prompts without the model's chat template"),
        flag("--disable-shuffle", "keep the file's order"),
        flag("--no-oversample", "stop when the file's rows run out"),
        flag("--timed-trace-chunk-hash-size N", "tokens per hash id [16; Mooncake 512]", LENGTH),
        flag(
            "--timed-trace-sec-multiplier F",
            "seconds per unit of the trace's times [1; Mooncake 0.001]",
            POSITIVE,
        ),
    ],
    "images (--dataset-name random-mm)": workload_images.FLAGS,
    "public datasets": [
        flag("--sonnet-input-len N", "the tokens in a prompt, with the prefix [550]", LENGTH),
        flag("--sonnet-output-len N", "the tokens in a reply [150]", LENGTH),
        flag("--sonnet-prefix-len N", "the tokens that all prompts share [200]", EXTRA_LENGTH),
        flag("--spec-bench-output-len N", "the tokens in a reply [256]", LENGTH),
        flag("--spec-bench-category NAME", "keep only these rows, like translation"),
        flag("--hf-subset NAME", "of several files, take the one with this in its path"),
        flag("--hf-split NAME", "the same for a split [train]"),
        flag("--hf-name NAME", "a label for a dataset on disk"),
        flag("--hf-output-len N", "the tokens in a reply [as in vLLM for that dataset]", LENGTH),
        flag("--no-stream", "accepted; a dataset is always read from disk"),
    ],
    "conversations (--dataset-name sessions)": [
        flag("--users N", "how many users each hold one conversation [16]", USERS),
        flag("--working-set F", "as many users as fill F times the KV capacity", WORKING_SET),
        flag("--kv-cache-tokens N", "that capacity, of all replicas [as they report it]", COUNT),
        flag("--turns N", "how many messages each user sends [3]", whole(1, 1000)),
        flag("--system-tokens N", "the system prompt that all users share [256]", EXTRA_LENGTH),
        flag("--history-tokens N", "each user's own history [2048]", EXTRA_LENGTH),
        flag("--pause TIME", "the mean wait between turns [0]", PAUSE),
        flag(
            "--pause-distribution NAME",
            "how the pauses are drawn",
            ("exponential", "constant", "lognormal"),
        ),
    ],
    "request body": [
        switch("--ignore-eos", "generate the full length [on for random, traces and sessions]"),
        *(
            flag(
                f"--{name.replace('_', '-')} X",
                f"the sampling parameter {name} [the server's]",
                whole(-1) if name == "top_k" else NUMBER,
            )
            for name in SAMPLING
        ),
        flag(
            "--logprobs N", "ask for this many log probabilities per token, on completions", NATURAL
        ),
        flag(
            "--extra-body JSON",
            "more keys for the body, which replace pertoken's; null removes one",
            OBJECT,
        ),
        flag("--legacy-max-tokens", "send max_tokens on chat, not max_completion_tokens"),
        flag("--lora-modules NAME...", "LoRA adapters, one of which each request names", nargs="+"),
        flag(
            "--lora-assignment HOW", "how an adapter is picked", ("random", "round-robin"), "random"
        ),
    ],
}
