"""Writes the file of --save-result, with the same name and keys as vLLM's."""

import json
import math
import os
import re
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pertoken import redact
from pertoken.errors import InputError, StoreError
from pertoken.measure.bench import Bench
from pertoken.spec.deployment import short_model_name

if TYPE_CHECKING:
    from pertoken.results.vllm_figures import VllmFigures


def check(flags: Namespace) -> None:
    """Refuse a place that cannot be written before the measurement, not after it."""
    plots = flags.plot_timeline or flags.plot_dataset_stats
    if not (flags.save_result or flags.append_result or plots):
        return
    path = _path(flags, "", "")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(path)
        if not path.is_fifo():
            path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        place = path if flags.result_filename else path.parent
        raise InputError(f"cannot save the result to {place}: {error.strerror}") from None


def save(flags: Namespace, bench: Bench, summaries: "list[VllmFigures]") -> Path:
    """Returns the file's path, even if no flag asks for the file. Repeats are lines in it."""
    from pertoken.report import vllm

    date = datetime.now().strftime("%Y%m%d-%H%M%S")
    path = _path(flags, bench.trial.deployment.model, date)
    if not (flags.save_result or flags.append_result) or not summaries:
        return path
    lines = (
        json.dumps(redact.scrubbed(_heading(flags, bench, summary, date)) | vllm.result(summary))
        for summary in summaries
    )
    # Two quick runs can end in one second, and vLLM's name would then lose the first.
    appended = flags.append_result or not flags.result_filename
    try:
        with path.open("a" if appended else "w", encoding="utf-8") as file:
            file.write("\n" * bool(file.seekable() and file.tell()) + "\n".join(lines))
    except OSError as error:
        raise StoreError(f"cannot save the result to {path}: {error.strerror}") from None
    return path


def _path(flags: Namespace, model: str, date: str) -> Path:
    pace = f"{flags.request_rate}qps"
    if flags.ramp_up_strategy:
        ends = f"{flags.ramp_up_start_rps:g}qps-{flags.ramp_up_end_rps:g}qps"
        pace = f"ramp-up-{flags.ramp_up_strategy}-{ends}"
    concurrency = f"-concurrency{flags.max_concurrency}" if flags.max_concurrency else ""
    # The server may have chosen the model's name.
    model = re.sub(r"[^\w.:@+-]", "-", short_model_name(model), flags=re.ASCII)[:100]
    name = f"{flags.label or flags.backend}-{pace}{concurrency}-{model}-{date}.json"
    return Path(flags.result_dir or "", flags.result_filename or name).expanduser()


def _heading(flags: Namespace, bench: Bench, summary: "VllmFigures", date: str) -> dict[str, Any]:
    load, row = bench.trial.load, summary.row
    heading = {
        "date": date,
        "endpoint_type": flags.backend,
        "backend": flags.backend,
        "label": flags.label,
        "model_id": bench.trial.deployment.model,
        "tokenizer_id": bench.tokenizer,
        "num_prompts": load.requests or (row.completed or 0) + (row.failed or 0),
        **redact.without_secrets(dict(flags.metadata)),
        "request_rate": load.rate or "inf",
        "burstiness": "inf" if flags.burstiness == math.inf else flags.burstiness,
    }
    if load.ramp:
        heading["ramp_up_strategy"] = load.ramp.strategy
        heading["ramp_up_start_rps"], heading["ramp_up_end_rps"] = load.ramp.start, load.ramp.end
    return heading
