"""What a run was set up to measure: as the first keys of its row, and as flat settings."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from pertoken import engines, workloads
from pertoken.records.run import Run
from pertoken.redact import HIDDEN
from pertoken.results.row import Row
from pertoken.spec.trial import NO_EFFECT, Gpus

# Everything that can change a result, under keys like "deployment.tensor_parallel".
FlatSettings = Mapping[str, str]
# The keys that say which workload was sent.
OF_WORKLOAD = ("workload", "workload_digest")
_IMPLIED = (
    ("probe", "False"),
    ("setup", "1"),
    ("load.steady", "False"),
    ("deployment.data_parallel", "1"),
    ("deployment.expert_parallel", "False"),
    # The load generator sends this by itself. Earlier versions of `bench` stored it.
    ("workload.extra_body.repetition_penalty", "1"),
)


def row_of(run: Run, figures: Mapping[str, Any]) -> Row:
    trial, deployment, layout = run.trial, run.trial.deployment, run.trial.deployment.layout
    gpus, window = trial.gpus or run.used_gpus, run.client and run.client.window
    row = Row(
        id=run.id,
        source=run.source,
        date=run.date,
        host=trial.host or None,
        name=_name(run),
        engine=_engine(run),
        engine_version=run.engine.version or run.setup.get("package_version"),
        engine_args=shlex.join(engines.of(deployment).setup_args) or None,
        workload=workloads.kind(trial.workload).label,
        model=deployment.model or None,
        family=deployment.family_name or None,
        quantization=run.model.quantization,
        weights_gib=run.model.weights_gib,
        random_weights=run.model.random_weights if layout and not run.reported else None,
        max_model_len=deployment.max_model_len or run.engine.max_model_len,
        hosted=bool(run.api_price),
        gpu="+".join(each.kind for each in gpus if each.kind) or None,
        gpu_count=_count(gpus),
        gpus_used=_count(run.used_gpus),
        tensor_parallel=layout and layout.tensor_parallel,
        pipeline_parallel=layout and layout.pipeline_parallel,
        data_parallel=layout and layout.data_parallel,
        expert_parallel=layout and layout.expert_parallel,
        replicas=layout and layout.replicas,
        routing=deployment.routing if layout and layout.replicas > 1 and not run.reported else None,
        kv_cache=deployment.kv_tier,
        max_concurrency=trial.load.concurrency,
        request_rate=trial.load.rate,
        burst=_burst(run, figures),
        repeat=trial.repeat,
        start=trial.start,
        search=("answer" if run.search.answer else "probe") if run.search else None,
        basis="steady" if window else "whole-run",
        stopped_early=bool(window and (window.missed or window.overloaded)),
        **figures,
    )
    # An import that does not state its lengths is labelled by those that were measured.
    if run.reported and row.mean_input_tokens and not workloads.kind(trial.workload).mean_lengths():
        return replace(row, workload=lengths_label(row))
    return row


def lengths_label(row: Row, digits: int = 2) -> str:
    """Like "about 220 in, 200 out"."""
    means = (row.mean_input_tokens or 0, row.mean_output_tokens or 0)
    inputs, outputs = (f"{float(f'{mean:.{digits}g}'):,.0f}" for mean in means)
    return f"about {inputs} in, " + ("no output" if row.input_only else f"{outputs} out")


def flat_settings(run: Run) -> FlatSettings:
    deployment = replace(run.trial.deployment, args=engines.of(run.trial.deployment).setup_args)
    settings = msgspec.to_builtins(replace(run.trial.without_paths(), deployment=deployment)) | {
        "gpus": " + ".join(f"{g.count or '?'}×{g.kind or '?'}" for g in run.trial.gpus) or None,
        "engine": {"name": run.engine.name, "version": run.engine.version},
        "image": run.engine.image_digest,
        "model": {"revision": run.model.revision, "quantization": run.model.quantization},
        "api_price": run.api_price and run.api_price.text,
        "driver": run.machines[0].driver if run.machines else None,
    }
    if run.reported:
        settings |= {"label": run.reported.label, "metadata": run.reported.metadata}
    pairs = (pair for pair in _flat(settings) if pair not in _IMPLIED and pair[1] != HIDDEN)
    return {key: value for key, value in pairs if key not in ("repeat", "start", *NO_EFFECT)}


def without(settings: FlatSettings, *keys: str) -> frozenset[tuple[str, str]]:
    """A key that groups the runs which differ only in these settings, or in those below them."""
    prefixes = tuple(f"{key}." for key in keys)
    return frozenset(pair for pair in settings.items() if not f"{pair[0]}.".startswith(prefixes))


def _name(run: Run) -> str | None:
    if not run.reported:
        return run.trial.deployment.name
    settings = (f"{key}={value}" for key, value in run.reported.metadata.items())
    return ", ".join(filter(None, (run.reported.label, *settings))) or None


def _burst(run: Run, figures: Mapping[str, Any]) -> int | None:
    load = run.trial.load
    # An imported file may simply not mention its concurrency.
    if load.concurrency or load.paced or run.reported:
        return None
    return load.requests or sum(figures.get(key) or 0 for key in ("completed", "failed")) or None


def _engine(run: Run) -> str | None:
    """A run whose server never answered has the engine that it was to start."""
    if run.engine.name or run.reported or not run.trial.deployment.layout:
        return run.engine.name
    return engines.of(run.trial.deployment).name


def _count(gpus: tuple[Gpus, ...]) -> int | None:
    counts = [each.count for each in gpus]
    return None if None in counts else sum(filter(None, counts)) or None


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield from _flat({key: " ".join(map(str, value)) or None}, prefix)
        elif isinstance(value, float) and value.is_integer():
            yield f"{prefix}{key}", str(int(value))
        elif value is not None:
            yield f"{prefix}{key}", str(value)
