"""Names the flags that have no effect beside the others, so that none is dropped silently."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from pertoken.cli.bench.flags import parse
from pertoken.cli.bench.workload_flags import RANDOM, ROWS, TRACES
from pertoken.measure.bench import BenchOptions

# How the keys of some flags begin, and the datasets that read those flags.
_READ_BY: dict[tuple[str, ...], tuple[str, ...]] = {
    ("random_input", "random_output", "random_range", "random_prefix"): RANDOM,
    ("random_mm",): ("random-mm",),
    ("input_len",): (*RANDOM, "sonnet", "sessions"),
    ("output_len",): (*RANDOM, *ROWS, "prefix_repetition", "sonnet", "sessions"),
    ("skip_chat_template",): ("custom", "spec_bench", "hf"),
    ("disable_shuffle", "no_oversample"): ROWS,
    ("timed_trace",): TRACES,
    ("kv_cache_tokens",): ("sessions",),
    **{(name,): (name,) for name in (*ROWS, "prefix_repetition", "sonnet")},
}


def note_unused(flags: Namespace, options: BenchOptions) -> None:
    defaults = vars(parse([]))
    given = [key for key, value in vars(flags).items() if value != defaults[key]]
    for beginnings, reason in _without_effect(flags, options):
        ignore([key for key in given if key.startswith(beginnings)], reason)


def ignore(keys: list[str], reason: str) -> None:
    """vLLM ignores these flags too, so a script that has them must still run."""
    if keys:
        print(f"Ignoring {spelled(keys)}, because {reason}.", file=sys.stderr)


def spelled(keys: list[str]) -> str:
    return ", ".join(f"--{key.replace('_', '-')}" for key in keys)


def _without_effect(
    flags: Namespace, options: BenchOptions
) -> Iterator[tuple[tuple[str, ...], str]]:
    name, load, workload = flags.dataset_name, options.load, options.workload
    unread = (key for keys, readers in _READ_BY.items() if name not in readers for key in keys)
    yield tuple(unread), f"--dataset-name is {name}"
    if load.arrivals == "trace":
        yield ("request_rate", "ramp_up", "burstiness"), "the trace is sent at its own times"
    elif not load.paced:
        yield ("burstiness",), "there is no --request-rate"
    if workload.sends_messages:
        yield ("logprobs",), "only the completions endpoint takes it"
    if not flags.lora_modules:
        yield ("lora_assignment",), "there are no --lora-modules"
    if flags.base_url:
        yield ("host", "port"), "--base-url names the server"
    if not flags.prefill_url:
        yield ("handoff",), "there is no --prefill-url"
    if not (flags.save_result or flags.append_result):
        # A stored run keeps the text of --save-detailed, and charts are named after the file.
        detailed = () if flags.output else ("save_detailed",)
        place = () if flags.plot_timeline or flags.plot_dataset_stats else ("result_",)
        yield ("metadata", *detailed, *place), "there is no --save-result"
