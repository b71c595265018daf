"""The flags of `pertoken bench`: those of `vllm bench serve`, and some more.

Like vLLM, it uses argparse, so that lists, abbreviations and `--flag=value` are read the same way.
"""

import argparse
import math
import re
from collections.abc import Sequence
from typing import NoReturn

from pertoken.cli.bench import workload_flags
from pertoken.cli.bench.refused import check_supported
from pertoken.cli.bench.values import (
    COUNT,
    NATURAL,
    PAIR,
    PAUSE,
    POSITIVE,
    RATE,
    RATE_OR_INF,
    SHAPE,
    TIME,
    USERS,
    WORKERS,
    Flag,
    flag,
    reader,
    split,
    switch,
    whole,
)
from pertoken.cli.bench.workload_endpoint import BACKENDS
from pertoken.errors import InputError, did_you_mean
from pertoken.spec import limits

LATENCIES = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
_ROUTINGS = ("least_connections", "round_robin", "session")
_PERCENTS = reader(
    lambda text: [float(part) for part in text.split(",")],
    lambda percents: all(0 <= percent <= 100 for percent in percents),
    "percentiles between commas, like 50,99,99.9",
)
_METRICS = reader(
    lambda text: [part.strip().lower() for part in text.split(",") if part.strip()],
    lambda names: set(names) <= set(LATENCIES),
    f"some of {','.join(LATENCIES)}",
)
_THRESHOLDS = reader(
    lambda text: [float(part) for part in text.split(",")],
    lambda ms: len(ms) == 2 and 0 < ms[0] < ms[1] < math.inf,
    "two rising numbers of milliseconds, like 25,50",
)
_LIMIT = reader(
    lambda text: split(text.lower(), ":"),
    lambda pair: pair[0] in ("ttft", "tpot", "e2el") and float(pair[1]) >= 0,
    "ttft:MS, tpot:MS or e2el:MS",
)


GROUPS: dict[str, list[Flag]] = {
    "server": [
        flag(
            "--base-url URL...",
            "one or more servers, each as a host, a base like /v1, or an endpoint",
            nargs="+",
        ),
        flag("--host HOST", "the server's address, without --base-url", str, "127.0.0.1"),
        flag("--port PORT", "the server's port, without --base-url", whole(1, 65535), 8000),
        flag("--backend NAME", "the API to call", tuple(BACKENDS), "openai"),
        flag("--endpoint PATH", "the path after that URL [the backend's own]"),
        flag(
            "--header KEY=VALUE...", "headers to send; the API key comes from OPENAI_API_KEY", PAIR
        ),
        flag("--request-id-prefix TEXT", "send this and the request's number as x-request-id"),
        flag("--profile", "run the server's profiler during the load"),
        flag("--insecure", "accept any certificate"),
        flag("--ca-file FILE", "trust this certificate authority"),
        flag("--routing HOW", "how to balance several URLs", _ROUTINGS),
        flag("--prefill-url URL...", "prefill servers, which get each prompt first", nargs="+"),
        flag(
            "--handoff TIME", "the wait for a prompt's KV cache to reach the store [500ms]", PAUSE
        ),
        flag("--model NAME", "the model to ask for [the first that the server lists]"),
        flag("--served-model-name NAME", "the name in requests, if it is not --model"),
        flag("--tokenizer NAME", "a hub name or a folder [the model's, or the server's own]"),
        flag("--skip-tokenizer-init", "read no tokenizer's files"),
        flag("--tokenizer-mode MODE", "accepted for vLLM's scripts, and has no effect"),
        flag("--trust-remote-code", "accepted; no model's code is ever run"),
        flag("--max-model-len N", "skip requests longer than this [the server's]", COUNT),
        flag("--ready-check-timeout-sec S", "seconds to wait for a first reply", NATURAL, 0),
    ],
    "load": [
        flag(
            "--num-prompts N",
            "requests to send, or -1 for each row of a dataset once "
            "[1000; no limit with --duration, --steady, sessions or trace]",
            whole(-1),
        ),
        flag("--duration TIME", "send for this long, like 90s or 5m", TIME),
        flag("--steady", "ramp up, and measure only a window in steady state"),
        flag("--max-concurrency N", "the most requests in flight", USERS),
        flag("--request-rate RPS", "requests a second", RATE_OR_INF, math.inf),
        flag("--burstiness SHAPE", "how even arrivals are: 1 is Poisson, inf is even", SHAPE, 1.0),
        flag("--ramp-up-strategy HOW", "raise the rate during the run", ("linear", "exponential")),
        flag("--ramp-up-start-rps RPS", "the first request's rate", RATE),
        flag("--ramp-up-end-rps RPS", "the last request's rate", RATE),
        switch("--self-timed", "send at the trace's own times [on, but not for burstgpt]"),
        flag("--time-scale F", "multiplies a trace's times: 0.5 is twice as fast", POSITIVE, 1.0),
        flag("--num-warmups N", "requests sent first, and not measured", NATURAL, 0),
        flag("--repeats N", "measure this many times", whole(1, limits.MOST_TRIALS), 1),
        flag("--workers N", "the processes that send the load", WORKERS, 1),
        flag("--stall-limit TIME", "fail a request after this long without a token [1h]", TIME),
    ],
    **workload_flags.GROUPS,
    "results": [
        flag("-o/--output DIR", 'store the run here, for "pertoken report"'),
        flag("--json", "print one row of JSON and nothing else"),
        flag("--percentile-metrics NAMES", "latencies to show", _METRICS, "ttft,tpot,itl"),
        flag("--metric-percentiles P,P", "percentiles to show", _PERCENTS, "99"),
        flag("--goodput NAME:MS...", "count requests within these limits", _LIMIT, nargs="+"),
        flag("--save-result", "write vLLM's result file"),
        flag("--save-detailed", "add each request's figures and text to that file"),
        flag("--append-result", "add a line to that file"),
        flag("--result-dir DIR", "the result file's folder"),
        flag("--result-filename NAME", "the file's name [from the label, rate, model and date]"),
        flag("--plot-timeline", "draw the requests over time, as a page beside that file"),
        flag(
            "--timeline-itl-thresholds MS,MS",
            "the ITLs at which its colours change [25,50]",
            _THRESHOLDS,
        ),
        flag("--plot-dataset-stats", "draw their lengths, as an image beside that file"),
        flag("--metadata KEY=VALUE...", "more keys for the result file", PAIR),
        flag("--label NAME", "names the result file, and is stored as the run's host"),
        flag("--disable-tqdm", "show no progress"),
    ],
    "cost": [
        flag("--gpu NAME", "what the server runs on, like h100"),
        flag("--gpu-count N", "how many GPUs it uses [one for each URL]", whole(1, 10**6)),
        flag("--prefill-gpu NAME", "what the prefill servers run on [--gpu]"),
        flag("--prefill-gpu-count N", "how many GPUs they use [one for each URL]", whole(1, 10**6)),
        flag(
            "--price GPU=USD...", "a GPU-hour's price, or one with a unit like 99/month", nargs="+"
        ),
        flag("--prices FILE", "a price sheet, in YAML or CSV"),
        flag(
            "--api-price IN/OUT",
            "an API's USD per million tokens; without --gpu, the URL is that API",
        ),
        flag("--slo LIMIT...", "limits to meet, like p99_ttft=2s", nargs="+"),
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
    words = [_with_dashes(word) for word in words]
    check_supported(words)
    parsed, unknown = parser.parse_known_args(words)
    if unknown:
        raise _refusal(unknown)
    return parsed


def _with_dashes(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)


def _refusal(unknown: list[str]) -> InputError:
    names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if "--api-key" in names:
        return InputError("a flag would show the key to other users; set OPENAI_API_KEY instead")
    if not names:
        return InputError(f'no flag comes before "{unknown[0]}"; see "pertoken bench --help"')
    known = [name for flags in GROUPS.values() for spellings, _ in flags for name in spellings]
    hint = did_you_mean(names[0], known)
    return InputError(f"unknown flag {names[0]}{hint if '?' in hint else '; see --help'}")
