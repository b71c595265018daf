"""What the flags of `pertoken bench` mean, as a target, a load and report settings."""

import math
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from pertoken.cli.bench.values import stated, urls
from pertoken.cli.bench.workload import WHOLE, requests_for, workload
from pertoken.cli.bench.workload_flags import ROWS, TRACES
from pertoken.errors import InputError
from pertoken.load.job import Target
from pertoken.measure.bench import BenchOptions, gpus_of
from pertoken.spec import report_settings
from pertoken.spec.load import Load, Ramp
from pertoken.spec.trial import Gpus

_VLLM_PROMPTS = 1000


def options(flags: Namespace) -> BenchOptions:
    servers = target(flags)
    gpus = _gpus(flags, servers)
    counted = flags.gpu_count and (flags.prefill_gpu_count or not servers.prefill_urls)
    return BenchOptions(
        target=servers,
        workload=workload(flags),
        load=load(flags),
        model=flags.model,
        tokenizer=flags.tokenizer,
        reads_tokenizer=not flags.skip_tokenizer_init,
        max_model_len=flags.max_model_len,
        kv_cache_tokens=flags.kv_cache_tokens,
        gpus=gpus,
        gpu_count_assumed=bool(gpus) and not counted,
        label=flags.label,
        ready_limit=flags.ready_check_timeout_sec,
        keep_text=flags.save_detailed,
        profile=flags.profile,
    )


def target(flags: Namespace) -> Target:
    host = f"[{flags.host}]" if re.fullmatch(r"[^\[/]*:.*:.*", flags.host) else flags.host
    return Target(
        urls=urls(flags.base_url) or (f"http://{host}:{flags.port}",),
        prefill_urls=urls(flags.prefill_url),
        model=flags.served_model_name or flags.model or "",
        headers=dict(flags.header),
        api_key=os.environ.get("OPENAI_API_KEY") or None,
        insecure=flags.insecure,
        ca_file=flags.ca_file,
        endpoint=flags.endpoint,
        request_id_prefix=flags.request_id_prefix,
        **stated(routing=flags.routing, handoff=flags.handoff),
    )


def load(flags: Namespace) -> Load:
    rate = None if flags.request_rate == math.inf else flags.request_rate
    ramp, timed = _ramp(flags), _self_timed(flags)
    if rate and ramp:
        raise InputError("a ramp sets the rate; leave out --request-rate")
    arrivals: dict[str, Any] = {}
    if timed:
        arrivals = {"arrivals": "trace", "time_scale": flags.time_scale}
    elif flags.time_scale != 1:
        raise InputError("--time-scale applies to a trace sent at its own times (--self-timed)")
    elif flags.burstiness == math.inf and (rate or ramp):
        arrivals = {"arrivals": "constant"}
    elif flags.burstiness != 1 and (rate or ramp):
        arrivals = {"arrivals": "gamma", "burstiness": flags.burstiness}
    return Load(
        concurrency=flags.max_concurrency,
        rate=None if timed else rate,
        ramp=None if timed else ramp,
        requests=_requests(flags),
        duration=flags.duration,
        steady=flags.steady,
        warmup=flags.num_warmups,
        repeats=flags.repeats,
        workers=flags.workers,
        **arrivals,
        **stated(stall_limit=flags.stall_limit),
    )


def settings(flags: Namespace) -> report_settings.ReportSettings:
    prices = [
        text if "=" in text or not flags.gpu else f"{flags.gpu}={text}" for text in flags.price
    ]
    sheet = flags.prices and Path(flags.prices)
    return report_settings.from_flags(prices, sheet, flags.slo, api_price=flags.api_price)


def _gpus(flags: Namespace, target: Target) -> tuple[Gpus, ...]:
    if not target.prefill_urls and (flags.prefill_gpu or flags.prefill_gpu_count):
        raise InputError("--prefill-gpu and --prefill-gpu-count need a --prefill-url")
    if not (flags.gpu or flags.gpu_count or flags.prefill_gpu or flags.prefill_gpu_count):
        return ()
    return gpus_of(
        (flags.gpu, flags.gpu_count or len(target.urls)),
        (flags.prefill_gpu or flags.gpu, flags.prefill_gpu_count or len(target.prefill_urls)),
    )


def _self_timed(flags: Namespace) -> bool:
    if flags.self_timed is not None:
        return bool(flags.self_timed)
    paced = flags.request_rate != math.inf or flags.ramp_up_strategy
    return flags.dataset_name == "timed_trace" or (
        flags.dataset_name in TRACES and flags.dataset_name != "burstgpt" and not paced
    )


def _ramp(flags: Namespace) -> Ramp | None:
    given = (flags.ramp_up_strategy, flags.ramp_up_start_rps, flags.ramp_up_end_rps)
    if any(given) and not all(given):
        raise InputError(
            "a ramp needs --ramp-up-strategy, --ramp-up-start-rps and --ramp-up-end-rps"
        )
    return Ramp(strategy=given[0], start=given[1], end=given[2]) if all(given) else None


def _requests(flags: Namespace) -> int | None:
    if flags.num_prompts is None:
        unlimited = flags.duration or flags.steady or flags.dataset_name in WHOLE
        return None if unlimited else requests_for(flags, _VLLM_PROMPTS)
    if flags.num_prompts < 1 and flags.dataset_name not in ROWS:
        raise InputError(
            f"--num-prompts must be at least 1; -1 sends each row once, for {', '.join(ROWS)}"
        )
    return requests_for(flags, flags.num_prompts) if flags.num_prompts > 0 else None
