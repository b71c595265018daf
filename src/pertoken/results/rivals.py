"""Which trials did the same work, and what else a verdict must say about a winner's rivals."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from pertoken import engines
from pertoken.engines import variants
from pertoken.results import grouped
from pertoken.results.trials import TrialResult
from pertoken.spec.deployment import EXTERNAL_TIERS, Deployment

# Trials that differ in one of these did different work, even if their workloads share a label.
_WORK = ("workload_digest", "workload.endpoint", "workload.ignore_eos", "workload.extra_body.")
_USUAL = {"workload.endpoint": "completions", "workload.ignore_eos": "True"}
# A ranking is meant to compare the first of these. The others follow from them, or change nothing.
_EXPECTED = (
    *("gpus", "host", "driver", "runtime", "image", "setup", "probe", "load.", "deployment.engine"),
    *("deployment.tensor_parallel", "deployment.pipeline_parallel", "deployment.replicas"),
    *(
        "deployment.data_parallel",
        "deployment.expert_parallel",
        "deployment.args",
        "deployment.model",
    ),
    *("deployment.balancer", "deployment.kv_cache.", "workload.seed", *_WORK),
    *("workload.path", "workload.text", "workload.legacy_max_tokens", "api_price"),
)
# A set-up's name shows these. They confuse a verdict only if some hardware lacks the winner's.
_VARIED = ("checkpoint", "flags")
_LABELS = {"engine.name": "engine", "engine.version": "engine version"}
# These findings mean that something other than the set-up itself held a run back.
_HANDICAPS = (
    *("client-bound", "server-stall", "host-bound", "replica-imbalance"),
    *("gpu-throttled", "gpu-shared", "gpu-link-degraded"),
)
_MOST_NAMED = 3
_SIMILAR_LENGTHS = 0.1


def with_distinct_workloads(trials: Sequence[TrialResult]) -> list[TrialResult]:
    """Extend a workload's label wherever trials that did different work would share it."""
    labelled = {}
    for label, same in grouped(trials, lambda trial: trial.row.workload).items():
        keys = sorted({key for trial in same for key in trial.settings if key.startswith(_WORK)})
        keys = [k for k in keys if len({t.settings.get(k) for t in same if _states(t, k)}) > 1]
        for trial in same if keys else ():
            parts = [label, *(_work_text(key, trial.settings.get(key)) for key in keys)]
            row = replace(trial.row, workload=", ".join(filter(None, parts)))
            labelled[trial.folder] = replace(trial, row=row)
    return [labelled.get(trial.folder, trial) for trial in trials]


def _states(trial: TrialResult, key: str) -> bool:
    """An imported file may simply not mention a setting."""
    value = trial.settings.get(key)
    if key == "workload_digest" or trial.row.source == "imported":
        return value not in (None, _USUAL.get(key))
    # An API dictates its endpoint and fields. The verdict names them, if they differ.
    return not trial.row.hosted


def _work_text(key: str, value: str | None) -> str:
    if value is None or value == _USUAL.get(key):
        return ""
    texts = {
        "workload_digest": f"file {value[:8]}",
        "workload.endpoint": f"{value} endpoint",
        "workload.ignore_eos": "without ignore_eos",
    }
    return texts.get(key) or f"{key.removeprefix('workload.extra_body.')} {value}"


class Rivals:
    """The trials of a ranking, in its order. Any of them may win at some price."""

    def __init__(self, trials: Sequence[TrialResult]) -> None:
        trials = [trial for trial in trials if trial.row.valid]
        self._handicapped = [
            trial
            for own in grouped(trials, lambda trial: trial.name).values()
            for trial in own
            if _handicaps(trial) and not trial.row.hosted and _could_beat(trial, own[0])
        ]
        self._trials = trials
        self.has_api = any(trial.row.hosted for trial in trials)
        self._varied = _varied(trials)
        by_flag = any(engines.of(trial.deployment).quantization for trial in trials)
        self._labelled = (*_VARIED, "model.quantization") if by_flag else _VARIED
        conditions = [(trial, self._conditions(trial)) for trial in trials if trial.competes]
        # For each setting, the hardware that ran with each of its values.
        self._values: dict[str, dict[str, dict[str, None]]] = {}
        for key in dict.fromkeys(key for _, own in conditions for key in own):
            for trial, own in conditions:
                if value := _value(trial, own, key):
                    self._values.setdefault(key, {}).setdefault(value, {})[trial.hardware] = None

    def caveats(self, winner: TrialResult) -> Iterator[str]:
        if differences := "; ".join(self._differences(winner)):
            yield f"Its rivals differ in more than hardware, layout and load: {differences}."
        yield from self._other_lengths(winner)
        # A handicap that the winner shares decided nothing.
        behind = (t for t in self._handicapped if set(_handicaps(t)) - set(_handicaps(winner)))
        losers = grouped((t for t in behind if t.name != winner.name), lambda t: t.name)
        for trial, *_ in list(losers.values())[:_MOST_NAMED]:
            codes = ", ".join(_handicaps(trial))
            yield f"{trial.label} lost while handicapped ({codes}), and may do better."
        if len(losers) > _MOST_NAMED:
            yield f"So did {len(losers) - _MOST_NAMED} more of its rivals."

    def _other_lengths(self, winner: TrialResult) -> Iterator[str]:
        """An API may end its replies early, and each side is priced for its own tokens."""
        if not (self.has_api and (ours := winner.row.mean_lengths)):
            return
        others = (t for t in self._trials if t.row.hosted or winner.row.hosted)
        for name, (trial, *_) in grouped(others, lambda trial: trial.name).items():
            theirs = trial.row.mean_lengths or ours
            if any(abs(a / b - 1) > _SIMILAR_LENGTHS for a, b in zip(theirs, ours, strict=True)):
                yield (
                    f"Its requests had {ours[0]:,.0f} tokens in and {ours[1]:,.0f} out, and those "
                    f"of {name} {theirs[0]:,.0f} and {theirs[1]:,.0f}. Each is priced for its own."
                )
                return

    def _conditions(self, trial: TrialResult) -> dict[str, str]:
        return self._varied.get(trial.folder, {}) | _conditions(trial)

    def _differences(self, winner: TrialResult) -> Iterator[str]:
        own = self._conditions(winner)
        for key, values in self._values.items():
            ours = _value(winner, own, key)
            name = key.partition(" ")[0]
            alike = values.get(ours, {}) if name in self._labelled else {}
            others = [
                f"{value} on {_some(names)}"
                for value, hardware in values.items()
                if (names := [_beside(winner, each) for each in hardware if each not in alike])
                if value != ours
            ]
            if ours and others and len(values) > 1:
                label = _LABELS.get(name, name.partition(".")[2] or name)
                yield f"{label} ({ours} here, {_some(others)})"


def _varied(trials: Sequence[TrialResult]) -> dict[Path, dict[str, str]]:
    # A custom command is an engine of its own, and only its `args` count as flags.
    plain = [
        t.deployment
        if isinstance(t.deployment.engine, str)
        else Deployment(model="", args=t.deployment.args)
        for t in trials
    ]
    checkpoints = variants.checkpoint_names([trial.deployment.model for trial in trials])
    rows = zip(trials, checkpoints, variants.flag_differences(plain), strict=True)
    return {t.folder: {"checkpoint": one, "flags": flags or "none"} for t, one, flags in rows}


def _conditions(trial: TrialResult) -> dict[str, str]:
    row, workload = trial.row, trial.runs[0].run.trial.workload
    # A revision or a quantization is compared only with that of the same checkpoint.
    found = {
        f"{key} {row.model}" if key.startswith("model.") else key: value
        for key, value in trial.settings.items()
        if not key.startswith(_EXPECTED)
    }
    more = {
        "basis": row.basis,
        # Within a ranking, these differ only where an API is among the rivals.
        "workload.endpoint": workload.endpoint,
        "workload.ignore_eos": workload.generates and str(workload.ignore_eos).lower(),
        "workload.extra_body": ", ".join(
            _work_text(key, value) for key, value in trial.settings.items() if "extra_body." in key
        )
        or "none",
        "deployment.kv_cache": row.kv_cache,
        "deployment.routing": row.routing,
        "deployment.kv_connector": row.kv_cache in EXTERNAL_TIERS and trial.deployment.kv_connector,
        "weights": row.random_weights is not None and ("random" if row.random_weights else "real"),
        "arrivals": row.request_rate and trial.settings.get("load.arrivals"),
        "burstiness": row.request_rate and trial.settings.get("load.burstiness"),
    }
    return found | {key: value or "" for key, value in more.items()}


def _value(trial: TrialResult, conditions: dict[str, str], key: str) -> str:
    """It is empty if the setting does not apply to this trial, or if an import does not say."""
    if trial.row.source == "imported" and not key.startswith(
        ("basis", "engine.", "model.", "checkpoint")
    ):
        return ""
    if trial.row.hosted and not key.startswith(("basis", "workload.", "arrivals", "burstiness")):
        return ""
    if key.startswith("model.") and key.partition(" ")[2] != str(trial.row.model):
        return ""
    unknown = trial.row.source == "imported" or key.startswith(("engine.", "model.revision"))
    return conditions.get(key, "" if unknown else "none")


def _beside(winner: TrialResult, hardware: str) -> str:
    return f"another {hardware}" if hardware == winner.hardware else hardware


def _handicaps(trial: TrialResult) -> list[str]:
    return [code for code in _HANDICAPS if trial.row.has(code)]


def _could_beat(trial: TrialResult, best: TrialResult) -> bool:
    """Whether it might have been its set-up's best run, had it not been handicapped."""
    own, other = trial.row, best.row
    # A search for a rate only steers by its closed-loop probes.
    if bool(own.request_rate) != bool(other.request_rate) and not trial.competes:
        return False
    # The handicap may be why a higher load gave no more throughput.
    keys = ("ranked_throughput", "request_rate" if other.request_rate else "max_concurrency")
    pairs = ((getattr(own, key), getattr(other, key)) for key in keys)
    return any(ours and theirs and ours >= theirs for ours, theirs in pairs)


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return " and ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
