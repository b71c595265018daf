"""Makes a variant of a deployment, and says in few words how variants differ."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from pertoken import engines
from pertoken.engines.args import FlagValue, without
from pertoken.engines.base import Engine
from pertoken.engines.simulator import Simulator
from pertoken.redact import without_secrets
from pertoken.spec.deployment import Deployment, short_model_name
from pertoken.spec.trial import NO_EFFECT

# A deployment's settings. Each key is a heading, like "speculative-config", and a name below it.
_Settings = Mapping[tuple[str, str], str]
# A longer value, such as a template, is given a number in its place.
_LONGEST_VALUE = 40
_APART = (
    *("model", "engine", "args", "kv_cache", "roles", "replicas"),
    *("tensor_parallel", "pipeline_parallel", "data_parallel", "expert_parallel"),
    *(key.partition(".")[2] for key in NO_EFFECT),
)


def flag_owner(deployment: Deployment) -> Engine:
    """The engine in whose spelling its flags are. In a rehearsal, that is the real one."""
    engine = engines.of(deployment)
    if isinstance(engine, Simulator) and engine.rehearses_another_engine:
        return engines.of(engines.real(deployment))
    return engine


def with_flag(deployment: Deployment, name: str, value: FlagValue) -> Deployment:
    """Set a flag as `flags` in a study would, in place of any other spelling. None removes it."""
    engine = engines.of(deployment)
    if (real := flag_owner(deployment)).deployment != deployment:
        changed = engines.of(with_flag(real.deployment, name, value))
        return Simulator.standing_in_for(changed, float(engine.arg("--speed-up") or 1))
    kept = without(deployment.args, *engine.spellings(name))
    return replace(deployment, args=(*kept, *engine.flag_words(name, value)))


def difference(base: Deployment, other: Deployment) -> str:
    """What `other` changes, like "2×TP4, max-num-seqs 256, default kv-cache-dtype"."""
    before, after = _settings(base), _settings(other)
    dropped = {heading: None for heading, _ in before if heading not in dict(after.keys())}
    parts = [_labels([before, after])[1], *(f"default {heading}" for heading in dropped)]
    return ", ".join(filter(None, parts))


def differences(deployments: Sequence[Deployment]) -> list[str]:
    """For each deployment, the settings that it does not share with all the others."""
    return _labels([_settings(one) for one in deployments])


def flag_differences(deployments: Sequence[Deployment]) -> list[str]:
    """The same, for the engines' flags alone."""
    return _labels([_flags(without_secrets(one)) for one in deployments])


def checkpoint_names(models: Sequence[str]) -> list[str]:
    """Each model's short name, with its owner or folder only if another has the same."""
    uses = Counter(map(short_model_name, set(models)))
    return [m if uses[short_model_name(m)] > 1 else short_model_name(m) for m in models]


def _labels(settings: Sequence[_Settings]) -> list[str]:
    parts: list[dict[str, list[str]]] = [{} for _ in settings]
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [own.get(key) for own in settings]
        if len(set(values)) > 1:
            for own, value in zip(parts, _shortened(key, values), strict=True):
                if value is not None:
                    own.setdefault(key[0], []).append(f"{key[1]}={value}" if key[1] else value)
    return [", ".join(_text(*part) for part in own.items()) for own in parts]


def _shortened(key: tuple[str, str], values: list[str | None]) -> list[str | None]:
    if key == ("model", ""):
        return [*checkpoint_names([value or "" for value in values])]
    long = sorted({v for v in values if v and (len(v) > _LONGEST_VALUE or not v.isprintable())})
    numbers = {value: f"#{number}" for number, value in enumerate(long, 1)}
    return [value and numbers.get(value, value) for value in values]


def _text(heading: str, values: list[str]) -> str:
    clear = heading in ("model", "engine", "layout", "roles", "env")
    return " ".join(filter(None, values if clear else [heading, *values]))


def _settings(deployment: Deployment) -> _Settings:
    deployment = without_secrets(deployment)
    keys = msgspec.to_builtins(deployment)
    usual = msgspec.to_builtins(Deployment(model=""))
    stated = {
        "model": deployment.model,
        "engine": engines.of(deployment).display_name,
        "layout": deployment.layout_text,
        "cache": deployment.kv_tier,
        "roles": deployment.roles and str(deployment.roles),
        **{key: value for key, value in keys.items() if key not in _APART and value != usual[key]},
    }
    return {**dict(_flat(stated)), **_flags(deployment)}


def _flags(deployment: Deployment) -> _Settings:
    values: dict[str, Any] = engines.of(deployment).stated_flags
    for name, text in values.items():
        with suppress(ValueError, RecursionError):
            values[name] = (text.startswith("{") and json.loads(text)) or text
    return dict(_flat(values))


def _flat(values: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], str]]:
    for heading, value in values.items():
        for name, inner in (value if isinstance(value, dict) else {"": value}).items():
            if inner is not None:
                text = inner if isinstance(inner, str) else json.dumps(inner, separators=(",", ":"))
                yield (heading, name), text
