"""The names of set-ups and loads, for tables, charts, sentences and progress lines alike."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from pertoken.engines import variants
from pertoken.results import grouped
from pertoken.results.row import Row
from pertoken.spec.deployment import Layout, with_details
from pertoken.spec.load import Load
from pertoken.units import number_text

if TYPE_CHECKING:
    from pertoken.results.trials import TrialResult

# This stands for the flags of `args` and of an engine's command.
_FLAGS = "flags"
_COMMAND_LINES = ("deployment.args", "deployment.engine.command")
_METADATA = "metadata."
# These settings are tried first to tell set-ups apart, because they say the most in few words.
_TRIED_FIRST = (
    *("deployment.routing", "engine.name", _FLAGS, "host", "engine.version"),
    *("load.steady", "probe"),
)
# The values of these settings are clear without the setting's name.
_SELF_EXPLANATORY = ("routing", "name", _FLAGS, "engine")
_IN_SECONDS = ("load.duration", "workload.pause", "workload.time_unit", "deployment.roles.handoff")
_OF_LOAD = ("load.", "workload", "probe")


def setup_name(hardware: str | None, *details: object) -> str:
    """Like "8×H100 SXM, 2×TP4, cache cpu". Empty parts are left out."""
    return ", ".join(str(part) for part in (hardware, *details) if part)


def api_name(row: Row) -> str:
    """Like "api.groq.com API", or with bench's label, "groq API"."""
    return f"{(row.host or 'hosted').removesuffix(':443')} API"


def setup_names(trials: Sequence["TrialResult"]) -> list[str]:
    """Name each trial by its hardware, its layout, and whatever else tells it from the others.

    The loads of one set-up share a name.
    """
    show_source = len({trial.row.source for trial in trials}) > 1
    show_layout = any(trial.deployment.layout not in (None, Layout(1, 1, 1)) for trial in trials)
    checkpoints = variants.checkpoint_names([trial.deployment.model for trial in trials])
    show_checkpoint = len(set(checkpoints)) > 1
    names = [
        _base_name(trial, show_checkpoint and checkpoint, show_layout, show_source)
        for trial, checkpoint in zip(trials, checkpoints, strict=True)
    ]
    return _told_apart(trials, names)


def tier_names(trials: Sequence["TrialResult"]) -> list[str]:
    """Like "cpu" or "redis, session". Hardware and layout are left out if all trials share them."""
    if len({(trial.hardware, trial.deployment.layout) for trial in trials}) > 1:
        return setup_names(trials)
    return _told_apart(trials, [setup_name(t.row.kv_cache, t.deployment.roles) for t in trials])


def load_label(load: Load, row: Row | None = None) -> str:
    """Like "8 requests/s, concurrency 64". A row supplies what only the finished run can tell."""
    parts = []
    if load.rate:
        parts.append(f"{load.rate:g} requests/s")
    elif row and row.planned_request_rate:
        parts.append(f"about {float(f'{row.planned_request_rate:.2g}'):g} requests/s")
    elif load.ramp:
        parts.append(f"{load.ramp.start:g} to {load.ramp.end:g} requests/s")
    elif load.paced:
        parts.append("the trace's times")
    if load.concurrency:
        parts.append(f"concurrency {load.concurrency:,}")
    if parts or not row:
        return ", ".join(parts) or "one burst"
    return f"a burst of {row.burst:,}" if row.burst else "an unstated load"


def short_load(row: Row) -> str:
    """The load as a table's cell, like "64", "8/s ≤64" or "burst 200"."""
    if row.burst:
        return f"burst {row.burst:,}"
    if not row.request_rate:
        return number_text(row.max_concurrency)
    cap = f" ≤{row.max_concurrency:,}" if row.max_concurrency else ""
    return f"{row.request_rate:g}/s{cap}"


def _flag_labels(trials: Sequence["TrialResult"], groups: Sequence[object]) -> list[str]:
    """The flags that tell each trial from the others of its group that have the same engine."""
    labels, deployments = [""] * len(trials), [trial.deployment for trial in trials]
    keys = [
        (group, type(one.engine), t.row.engine)
        for group, one, t in zip(groups, deployments, trials, strict=True)
    ]
    for same in grouped(range(len(trials)), keys.__getitem__).values():
        for at, text in zip(
            same, variants.flag_differences([deployments[i] for i in same]), strict=True
        ):
            labels[at] = text
    return labels


def _base_name(
    trial: "TrialResult", checkpoint: object, show_layout: bool, show_source: bool
) -> str:
    row, deployment = trial.row, trial.deployment
    cache = row.kv_cache and f"cache {row.kv_cache}"
    layout, label = show_layout and deployment.layout, trial.settings.get("label")
    name = setup_name(trial.hardware, layout, checkpoint, cache, deployment.roles, label)
    name = with_details(name, deployment.name)
    return f"{name} ({row.source})" if show_source and row.source != "measured" else name


def _told_apart(trials: Sequence["TrialResult"], names: list[str]) -> list[str]:
    """Extend the names that several set-ups would share."""
    # Flags are named even where the layout alone tells two set-ups on the same hardware apart.
    labels = _flag_labels(trials, [trial.hardware for trial in trials])
    flags = {t.folder: "" if t.row.name else text for t, text in zip(trials, labels, strict=True)}
    # Settings of the load and the workload are added only where two table rows would still match.
    for by_load, suffixes_of in (
        (False, partial(_setting_suffixes, of_load=False, flags=flags)),
        (True, partial(_setting_suffixes, of_load=True, flags={})),
        (False, _folder_suffixes),
    ):
        shown = [
            (name, by_load and short_load(t.row)) for name, t in zip(names, trials, strict=True)
        ]
        for same in grouped(range(len(trials)), shown.__getitem__).values():
            for index, suffix in zip(same, suffixes_of([trials[i] for i in same]), strict=True):
                names[index] += suffix
    return names


def _folder_suffixes(trials: Sequence["TrialResult"]) -> list[str]:
    """If one load was measured in several folders, the shortest end of each folder's path."""
    by_load = grouped(trials, lambda trial: short_load(trial.row)).values()
    if all(len({trial.folder.parent for trial in same}) == 1 for same in by_load):
        return [""] * len(trials)
    paths = [trial.folder.absolute().parent.parts for trial in trials]
    depth = next(n for n in count(1) if len({path[-n:] for path in paths}) == len(set(paths)))
    return [f" in {'/'.join(path[-depth:])}" for path in paths]


def _setting_suffixes(
    trials: Sequence["TrialResult"], *, of_load: bool, flags: Mapping[Path, str]
) -> list[str]:
    """For each of these trials, its `flags`, and as few settings as tell it from the others."""
    suffixes, settings = [""] * len(trials), [trial.settings for trial in trials]
    keys = {k for each in settings for k in each if k.startswith(_OF_LOAD) == of_load}
    keys |= set() if of_load else {_FLAGS}
    rest = sorted(keys - set(_TRIED_FIRST), key=lambda key: (not key.startswith(_METADATA), key))
    for key in [*(key for key in _TRIED_FIRST if key in keys), *rest]:
        values = [each.get(key, "") for each in settings]
        required = key == _FLAGS and any(flags[trial.folder] for trial in trials)
        if required:
            values = [flags[trial.folder] for trial in trials]
        elif key == _FLAGS:
            values = _flag_labels(trials, suffixes)
        elif key in _COMMAND_LINES:
            # These differ in nothing that a label could show, such as the order of their flags.
            numbers = {line: str(n) for n, line in enumerate(sorted(set(values) - {""}), 1)}
            values = [numbers.get(line, "") for line in values]
        pairs = list(zip(suffixes, values, strict=True))
        if required or len(set(pairs)) > len(set(suffixes)):
            suffixes = [suffix + _setting_text(key, value) for suffix, value in pairs]
    return suffixes


def _setting_text(key: str, value: str) -> str:
    name = key.rpartition(".")[2]
    if not value:
        return ""
    if key.startswith(_METADATA):
        return f", {key.removeprefix(_METADATA)}={value}"
    if key in ("probe", "load.steady"):
        return ", searched" if key == "probe" else ", steady"
    if name == "host":
        return f" on {value}"
    if key == "api_price":
        return f" for ${value}"
    if name == "routing":
        value = value.replace("_", " ")
    if key in _IN_SECONDS:
        value += " s"
    return f", {value}" if name in _SELF_EXPLANATORY else f", {name} {value}"
