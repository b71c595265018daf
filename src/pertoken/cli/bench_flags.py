"""The flags of `pertoken bench`: those of `vllm bench serve`, and some more.

Like vLLM, it uses argparse, so that lists, abbreviations and `--flag=value` are read the same way.
"""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pertoken.errors import InputError, did_you_mean
from pertoken.spec import limits
from pertoken.spec.limits import limit_text

Flag = tuple[tuple[str, ...], dict[str, Any]]

SAMPLING = ("temperature", "top_p", "min_p", "top_k") + tuple(  # noqa: RUF005
    f"{name}_penalty" for name in ("frequency", "presence", "repetition")
)
LATENCIES = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
_DATASETS = (
    *("random", "prefix_repetition", "sharegpt", "custom", "burstgpt", "timed_trace"),
    *("mooncake", "azure", "trace", "sessions"),
)
_ROUTINGS = ("least_connections", "round_robin", "session")
_ONLY_IN_VLLM = re.compile(
    r"--(asr|bfcl|blazedit|hf|lora|plot|random-mm|sonnet|spec-bench|speed-bench|timed-trace-label)-"
    r"|--(chat-template-kwargs|config|custom-ensure-client-side-data|enable-multimodal-chat"
    r"|no-reranker|no-stream|probe-request-rate|profile|random-batch-size|request-id-prefix"
    r"|timeline-itl-thresholds|use-beam-search)$"
)


class Unstated(int):
    """A flag's default, as opposed to the same number when the user gives it."""


def _reader(read: Callable[[str], Any], fits: Callable[[Any], object], what: str) -> Any:
    def convert(text: str) -> Any:
        try:
            if fits(value := read(text)):
                return value
        except (ValueError, TypeError, RecursionError):
            pass
        raise argparse.ArgumentTypeError(f"expected {what}")

    return convert


def _whole(low: int, high: int = limits.MOST_COUNT) -> Any:
    return _reader(int, lambda n: low <= n <= high, f"a whole number from {low:,} to {high:,}")


def _positive(high: float = limits.MOST_COUNT, low: float = limits.LEAST, inf: bool = False) -> Any:
    what = f"a number above 0, from {limit_text(low)} to {limit_text(high)}"
    what += ", or inf" if inf else ""
    return _reader(float, lambda x: low <= x <= high or (inf and x == math.inf), what)


def _seconds(text: str) -> float:
    from pertoken.spec.values import parse_seconds

    try:
        return parse_seconds(text if text[-1:].isalpha() else f"{text}s")
    except InputError:
        raise ValueError from None


def _split(text: str, at: str) -> tuple[str, str]:
    key, value = text.split(at, 1)
    return key.strip(), value.strip()


def _ratios(text: str) -> tuple[float, float]:
    given = json.loads(text) if text.lstrip().startswith("{") else {"input": text, "output": text}
    return float(given.get("input", "")), float(given.get("output", ""))


_COUNT, _NATURAL = _whole(1), _whole(0)
_LENGTH, _EXTRA_LENGTH = _whole(1, limits.MOST_TOKENS), _whole(0, limits.MOST_TOKENS)
_LENGTH_OR_OWN = _whole(-1, limits.MOST_TOKENS)
_USERS, _WORKERS = _whole(1, limits.MOST_CONCURRENCY), _whole(1, limits.MOST_WORKERS)
_NUMBER = _reader(float, math.isfinite, "a number")
_POSITIVE, _SHAPE = _positive(), _positive(inf=True)
_RATE = _positive(limits.MOST_RATE, low=limits.LEAST_RATE)
_RATE_OR_INF = _positive(limits.MOST_RATE, low=limits.LEAST_RATE, inf=True)
_WORKING_SET = _positive(limits.MOST_WORKING_SET)
_LONGEST = f"up to {limits.MOST_SECONDS:,} s"
_TIME = _reader(_seconds, bool, f"a length of time above 0 and {_LONGEST}, like 90, 30s or 5m")
_PAUSE = _reader(_seconds, math.isfinite, f"a length of time {_LONGEST}, like 0, 500ms or 30s")
_PAIR = _reader(lambda text: _split(text, "="), lambda pair: pair[0], "KEY=VALUE")
_OBJECT = _reader(json.loads, lambda x: isinstance(x, dict), 'a JSON object, like {"top_k": 5}')
_RATIOS = _reader(
    _ratios,
    lambda pair: all(0 <= ratio < 1 for ratio in pair),
    'a ratio from 0 to under 1, or two like {"input": 0.3, "output": 0.5}',
)
_PERCENTS = _reader(
    lambda text: [float(part) for part in text.split(",")],
    lambda percents: all(0 <= percent <= 100 for percent in percents),
    "percentiles between commas, like 50,99,99.9",
)
_METRICS = _reader(
    lambda text: [part.strip().lower() for part in text.split(",") if part.strip()],
    lambda names: set(names) <= set(LATENCIES),
    f"some of {','.join(LATENCIES)}",
)
_LIMIT = _reader(
    lambda text: _split(text.lower(), ":"),
    lambda pair: pair[0] in ("ttft", "tpot", "e2el") and float(pair[1]) >= 0,
    "ttft:MS, tpot:MS or e2el:MS",
)


def _flag(spelling: str, help: str, kind: Any = str, default: Any = None, **more: Any) -> Flag:
    """`spelling` is like "--name VALUE". VALUE... takes several, and no VALUE makes a switch."""
    names, _, value = spelling.partition(" ")
    options: dict[str, Any] = {"action": "store_true"}
    if value:
        options = {"metavar": value.removesuffix("..."), "default": default}
        options |= {"choices": kind} if isinstance(kind, tuple) else {"type": kind}
        help += f": {', '.join(kind)}" if isinstance(kind, tuple) else ""
        help += "" if default is None else f" [{default}]"
    if value.endswith("..."):
        options |= {"nargs": "*", "action": "extend", "default": []}
    return tuple(names.split("/")), options | {"help": help} | more


def _switch(name: str, help: str) -> Flag:
    """On, off with --no-, or None."""
    return (name,), {"action": argparse.BooleanOptionalAction, "help": help}


GROUPS: dict[str, list[Flag]] = {
    "server": [
        _flag("--base-url URL...", "one or several, with or without a path or /v1", nargs="+"),
        _flag("--host HOST", "without --base-url", str, "127.0.0.1"),
        _flag("--port PORT", "without --base-url", _whole(1, 65535), 8000),
        _flag("--backend NAME", "the API", ("openai", "vllm", "openai-chat"), "openai"),
        _flag("--endpoint PATH", "[/v1/completions, or /v1/chat/completions for openai-chat]"),
        _flag("--header KEY=VALUE...", "for every request; the key is OPENAI_API_KEY", _PAIR),
        _flag("--insecure", "accept any certificate"),
        _flag("--ca-file FILE", "trust this certificate authority"),
        _flag("--routing HOW", "how to balance several URLs", _ROUTINGS),
        _flag("--prefill-url URL...", "prefill servers, which get each prompt first", nargs="+"),
        _flag("--handoff TIME", "the wait for its KV to reach the store [500ms]", _PAUSE),
        _flag("--model NAME", "[the first that the server lists]"),
        _flag("--served-model-name NAME", "the name in requests, if it is not --model"),
        _flag("--tokenizer NAME", "a hub name or a folder [the model's, or the server's own]"),
        _flag("--skip-tokenizer-init", "read no tokenizer's files"),
        _flag("--tokenizer-mode MODE", "accepted, and without effect"),
        _flag("--trust-remote-code", "accepted; no model's code is ever run"),
        _flag("--max-model-len N", "skip requests longer than this [the server's]", _COUNT),
        _flag("--ready-check-timeout-sec S", "wait this long for a first reply", _NATURAL, 0),
    ],
    "load": [
        _flag("--num-prompts N", "[1000; no limit with --duration, sessions, trace]", _whole(-1)),
        _flag("--duration TIME", "send for this long, like 90s or 5m", _TIME),
        _flag("--steady", "ramp up, and measure only a window in steady state"),
        _flag("--max-concurrency N", "the most requests in flight", _USERS),
        _flag("--request-rate RPS", "requests a second", _RATE_OR_INF, math.inf),
        _flag("--burstiness SHAPE", "of the gamma gaps: 1 is Poisson, inf is even", _SHAPE, 1.0),
        _flag("--ramp-up-strategy HOW", "raise the rate", ("linear", "exponential")),
        _flag("--ramp-up-start-rps RPS", "the first request's rate", _RATE),
        _flag("--ramp-up-end-rps RPS", "the last request's rate", _RATE),
        _switch("--self-timed", "send at the trace's own times [on, but not for burstgpt]"),
        _flag("--time-scale F", "multiplies a trace's times: 0.5 is twice as fast", _POSITIVE, 1.0),
        _flag("--num-warmups N", "requests sent first, and not measured", _NATURAL, 0),
        _flag("--repeats N", "measure this many times", _whole(1, limits.MOST_TRIALS), 1),
        _flag("--workers N", "processes, for when one core is not enough", _WORKERS, 1),
        _flag("--stall-limit TIME", "fail a request after this long without a token [1h]", _TIME),
    ],
    "workload": [
        _flag("--dataset-name KIND", "what to send", _DATASETS, "random"),
        _flag("--dataset-path FILE", "its file"),
        _flag("--dataset-columns FIELD=NAME...", "a log's columns, like time=created", _PAIR),
        _flag("--seed N", "decides lengths, rows and arrivals", _NATURAL, 0),
        _flag("--reuse-prompts", "send identical prompts in every run, which a cache may know"),
        _flag("--prompt-format FORM", "ids are timed_trace's default", ("text", "token_ids")),
        _flag(
            "--prompt-token-ids",
            "the same as --prompt-format token_ids",
            action="store_const",
            const="token_ids",
            dest="prompt_format",
        ),
        _flag("--input-len N", "for random and sessions; wins over their own flags", _LENGTH),
        _flag("--output-len N", "for all but traces; wins over their own flags", _LENGTH),
        _flag("--random-input-len N", "tokens in", _LENGTH, 1024),
        _flag("--random-output-len N", "tokens out", _LENGTH, 128),
        _flag("--random-range-ratio R", "draw each length L from L × (1 ± R)", _RATIOS, "0"),
        _flag("--random-prefix-len N", "shared tokens, on top of the input", _EXTRA_LENGTH, 0),
        _flag("--random-text FILE", "cut the prompts from this text"),
        _flag("--prefix-repetition-prefix-len N", "shared tokens", _EXTRA_LENGTH, 256),
        _flag("--prefix-repetition-suffix-len N", "own tokens", _LENGTH, 256),
        _flag("--prefix-repetition-num-prefixes N", "prefixes", _whole(1, 10**6), 10),
        _flag("--prefix-repetition-output-len N", "tokens out", _LENGTH, 128),
        _flag("--sharegpt-output-len N", "tokens out [as many as the recorded reply]", _LENGTH),
        _flag(
            "--custom-output-len N",
            "tokens out; -1 for each row's own",
            _LENGTH_OR_OWN,
            Unstated(256),
        ),
        _flag("--skip-chat-template", "send custom prompts to /v1/completions without it"),
        _flag("--disable-shuffle", "keep the file's order"),
        _flag("--no-oversample", "stop when the file's rows run out"),
        _flag("--timed-trace-chunk-hash-size N", "tokens per hash id [16; Mooncake 512]", _LENGTH),
        _flag("--timed-trace-sec-multiplier F", "seconds per unit [1; Mooncake 0.001]", _POSITIVE),
    ],
    "conversations (--dataset-name sessions)": [
        _flag("--users N", "[16]", _USERS),
        _flag("--working-set F", "as many users as fill F times the KV capacity", _WORKING_SET),
        _flag("--kv-cache-tokens N", "that capacity, of all replicas [as they report it]", _COUNT),
        _flag("--turns N", "for each user [3]", _whole(1, 1000)),
        _flag("--system-tokens N", "shared by all users [256]", _EXTRA_LENGTH),
        _flag("--history-tokens N", "each user's own [2048]", _EXTRA_LENGTH),
        _flag("--pause TIME", "the mean wait between turns [0]", _PAUSE),
        _flag("--pause-distribution NAME", "of pauses", ("exponential", "constant", "lognormal")),
    ],
    "request body": [
        _switch("--ignore-eos", "generate the full length [on for random, traces and sessions]"),
        *(
            _flag(f"--{name.replace('_', '-')} X", "", _whole(-1) if name == "top_k" else _NUMBER)
            for name in SAMPLING
        ),
        _flag("--logprobs N", "ask for this many with each token, on completions", _NATURAL),
        _flag("--extra-body JSON", "more keys, which win over all others", _OBJECT),
    ],
    "results": [
        _flag("-o/--output DIR", 'store the run here, for "pertoken report"'),
        _flag("--json", "print one row of JSON and nothing else"),
        _flag("--percentile-metrics NAMES", "latencies to show", _METRICS, "ttft,tpot,itl"),
        _flag("--metric-percentiles P,P", "percentiles to show", _PERCENTS, "99"),
        _flag("--goodput NAME:MS...", "count requests within these limits", _LIMIT, nargs="+"),
        _flag("--save-result", "write vLLM's result file"),
        _flag("--save-detailed", "with each request's figures and text"),
        _flag("--append-result", "add a line to that file"),
        _flag("--result-dir DIR", "its folder"),
        _flag("--result-filename NAME", "its name [from the label, rate, model and date]"),
        _flag("--metadata KEY=VALUE...", "more keys for it", _PAIR),
        _flag("--label NAME", "names the file, and is stored as the run's host"),
        _flag("--disable-tqdm", "show no progress"),
    ],
    "cost": [
        _flag("--gpu NAME", "what the server runs on, like h100"),
        _flag("--gpu-count N", "how many [one for each URL]", _whole(1, 10**6)),
        _flag("--prefill-gpu NAME", "what the prefill servers run on [--gpu]"),
        _flag("--prefill-gpu-count N", "how many [one for each URL]", _whole(1, 10**6)),
        _flag("--price GPU=USD...", "for a GPU-hour, or with a unit like 99/month", nargs="+"),
        _flag("--prices FILE", "a price sheet"),
        _flag("--slo LIMIT...", "like p99_ttft=2s", nargs="+"),
    ],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="pertoken bench",
        usage="%(prog)s --base-url URL [flags]",
        description="Benchmark a running server. Takes the flags of `vllm bench serve`.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=36),
    )
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for names, options in flags:
            group.add_argument(*names, **options)
    words = words[1:] if words and words[0] == "serve" else words
    parsed, unknown = parser.parse_known_args([_with_dashes(word) for word in words])
    if unknown:
        raise _refusal(unknown)
    return parsed


def _with_dashes(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)


def _refusal(unknown: list[str]) -> InputError:
    names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if lacking := [name for name in names if _ONLY_IN_VLLM.match(name)]:
        return InputError(f"pertoken lacks vLLM's {', '.join(lacking)}; see --help")
    if "--api-key" in names:
        return InputError("a flag would show the key to other users; set OPENAI_API_KEY instead")
    if not names:
        return InputError(f'no flag comes before "{unknown[0]}"; see "pertoken bench --help"')
    known = [name for flags in GROUPS.values() for spellings, _ in flags for name in spellings]
    hint = did_you_mean(names[0], known)
    return InputError(f"unknown flag {names[0]}{hint if '?' in hint else '; see --help'}")
