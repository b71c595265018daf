"""Reads a study file, and reports every mistake that can be found without contacting a host."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from pertoken import engines, workloads
from pertoken.deploy import kv_cache, placement
from pertoken.engines import variants
from pertoken.engines.simulator import Simulator
from pertoken.errors import InputError, did_you_mean
from pertoken.redact import without_secrets
from pertoken.results import grouped
from pertoken.spec import axes
from pertoken.spec.deployment import Deployment
from pertoken.spec.document import YamlNode, read_document
from pertoken.spec.host import Host, check_one_command
from pertoken.spec.load import Load
from pertoken.spec.quality import read_quality
from pertoken.spec.report_settings import ReportSettings, read_report_settings
from pertoken.spec.study import (
    DEPLOYMENT_KEYS,
    LOCAL,
    STUDY_KEYS,
    Experiment,
    Scenario,
    Searched,
    Study,
)
from pertoken.spec.workload import Workload
from pertoken.study import engine_flags, rehearsal, server_benchmark

_TWINS = "trials that differ only in {} are measured once"
_SEARCHED: tuple[Searched, ...] = ("concurrency", "rate")


def read_study(path: Path) -> Study:
    if not path.exists():
        raise InputError(f'{path}: no such file; "pertoken init" writes a study to start from')
    root = read_document(path)
    keys = root.mapping("a study")
    results = server_benchmark.results_folder(keys) or "results"
    if server_benchmark.is_config(keys):
        keys = server_benchmark.as_study(keys)
    axes.check_keys(keys, [*STUDY_KEYS, *ReportSettings.__struct_fields__])
    if "deployments" not in keys or not keys["deployments"].value:
        raise root.error('a study needs "deployments:", a list with at least one "- model: NAME"')
    hosts = _hosts(keys.get("hosts"))
    experiments: list[Experiment] = []
    for entry in _items(keys["deployments"]):
        experiments += _experiments(entry, keys, hosts)
        axes.check_size(entry, sum(map(_trial_count, experiments)))
    return Study(
        name=axes.build_one(keys["name"], str, "name") if "name" in keys else path.stem,
        folder=path.parent.absolute(),
        results=results,
        hosts=hosts,
        experiments=tuple(_with_variants([*_with_files_noted(_with_twins_noted(experiments))])),
        report_settings=read_report_settings(
            {key: keys[key] for key in ReportSettings.__struct_fields__ if key in keys}
        ).for_hosts(hosts),
        quality=read_quality(keys.get("quality")),
    )


def _with_twins_noted(experiments: list[Experiment]) -> Iterator[Experiment]:
    """Secrets and labels are no part of a trial, so they cannot tell two trials apart."""
    seen: dict[object, Experiment] = {}
    for one in experiments:
        plain, notes = replace(one.deployment, name=None, family=None), dict.fromkeys(one.notes)
        for scenario in one.scenarios:
            own = replace(one, scenarios=(scenario,))
            first = seen.setdefault((one.hosts, repr(without_secrets((plain, scenario)))), own)
            labels = {(each.deployment.name, each.deployment.family) for each in (first, one)}
            if len(labels) > 1:
                notes[_TWINS.format("name or family") + ", under the last one"] = None
            elif (first.deployment, first.scenarios) != (one.deployment, own.scenarios):
                notes[_TWINS.format("a value with a secret's name")] = None
        yield replace(one, notes=tuple(notes))


def _with_files_noted(experiments: Iterable[Experiment]) -> Iterator[Experiment]:
    """The first experiment that sends a file says what was found in it."""
    seen = set[str]()
    for one in experiments:
        kinds = (workloads.kind(scenario.workload) for scenario in one.scenarios)
        notes = (
            f"{Path(kind.path).name}: {kind.note}" for kind in kinds if kind.path and kind.note
        )
        new = [note for note in dict.fromkeys(notes) if note not in seen]
        seen.update(new)
        yield replace(one, notes=(*one.notes, *new))


def _with_variants(experiments: list[Experiment]) -> list[Experiment]:
    for alike in grouped(range(len(experiments)), lambda at: experiments[at].label).values():
        texts = variants.differences([experiments[at].deployment for at in alike])
        for at, text in zip(alike, texts, strict=True):
            experiments[at] = replace(experiments[at], variant=text)
    return experiments


def _hosts(node: YamlNode | None) -> dict[str, Host]:
    entries = node.mapping("hosts") if node else {}
    hosts = {
        name: axes.build_one(_with(entry, entry.mapping(f"host {name}")), Host, f"host {name}")
        for name, entry in entries.items()
    }
    for entry in entries.values():
        for key, command in entry.mapping("a host").items():
            if key in ("acquire", "release") and isinstance(command.value, str):
                with command.located():
                    check_one_command(key, command.text)
    return hosts or {LOCAL: Host()}


def _experiments(
    entry: YamlNode, study: dict[str, YamlNode], hosts: dict[str, Host]
) -> list[Experiment]:
    keys = {"model": entry} if isinstance(entry.value, str) else entry.mapping("a deployment")
    axes.check_keys(keys, [*Deployment.__struct_fields__, *DEPLOYMENT_KEYS])
    names = _host_names(keys.pop("hosts", None), hosts)
    workload = keys.pop("workload", study.get("workload", _with(entry, {})))
    load = keys.pop("load", study.get("load", _with(entry, {})))
    scenarios = _scenarios(workload, load)
    search_layout = _take_auto(keys, "tensor_parallel")
    engine_flags.check_args(keys.get("args"))
    choices = engine_flags.choices(keys.pop("flags", None))
    for key in keys.keys() & {"name", "family"}:
        keys[key].scalar(key)
    stated = axes.build(_with(entry, keys), Deployment, "a deployment")
    axes.check_size(entry, len(stated), len(choices))
    deployments, notes = [], set[str]()
    for plain, choice in itertools.product(stated, choices):
        deployment = engine_flags.with_flags(plain, choice)
        with next((keys[key] for key in ("args", "env", "engine") if key in keys), entry).located():
            try:
                deployments.append(engines.of(deployment).validated())
            except InputError as error:
                raise engine_flags.located(error, deployment, choice) from None
        notes.update(engines.of(deployment).unused_args)
        with keys.get("image", entry).located():
            engines.check_image(deployment)
        with keys.get("roles", entry).located():
            placement.check_replicas(deployment.roles.replicas if deployment.roles else 1)
    _check_keys_hold(keys, deployments)
    axes.check_size(entry, len(deployments), len(scenarios))
    for deployment, scenario in itertools.product(deployments, scenarios):
        with keys.get("max_model_len", entry).located():
            workloads.kind(scenario.workload).check(deployment.max_model_len)
        if isinstance(engines.of(deployment), Simulator):
            with workload.located():
                rehearsal.check_modelled(scenario)
        with keys.get("kv_cache", entry).located():
            kv_cache.check(deployment, scenario.workload)
    return [
        Experiment(
            deployment=deployment,
            hosts=names,
            scenarios=scenarios,
            search_layout=search_layout,
            notes=tuple(notes),
            place=f"{entry.path}:{entry.line}",
        )
        for deployment in _named_apart(kv_cache.with_baselines(deployments))
    ]


def _named_apart(deployments: list[Deployment]) -> list[Deployment]:
    """The variants of one entry have its name, followed by what differs among them."""
    if not (name := " ".join((deployments[0].name or "").split())):
        return deployments
    return [
        replace(one, name=f"{name}, {own}" if own else name)
        for one, own in zip(deployments, variants.differences(deployments), strict=True)
    ]


def _check_keys_hold(keys: dict[str, YamlNode], deployments: list[Deployment]) -> None:
    """A flag in args may set these keys, and must not overrule a value that the study gives."""
    for key, kind in (("data_parallel", int), ("expert_parallel", bool)):
        found = {getattr(deployment, key) for deployment in deployments}
        if key in keys and found != set(axes.build(keys[key], kind, key)):
            raise keys[key].error(f"a flag in args contradicts {key}; keep only the key")


def _host_names(node: YamlNode | None, hosts: dict[str, Host]) -> tuple[str, ...]:
    if node is None:
        return tuple(hosts)
    names: list[str] = axes.build(node, str, "hosts")
    for name in names:
        if name not in hosts:
            raise node.error(f'unknown host "{name}"{did_you_mean(name, hosts)}')
    return tuple(names)


def _scenarios(workload_node: YamlNode, load_node: YamlNode) -> tuple[Scenario, ...]:
    for node in _items(workload_node):
        if isinstance(node.value, dict) and "path" in node.value and "kind" not in node.value:
            raise node.error(
                "a workload with a path needs a kind: trace for a log, custom for prompts, "
                "or sharegpt"
            )
    sent = axes.build(workload_node, Workload, "workload")
    with workload_node.located():
        for workload in sent:
            if not workload.generates:
                raise InputError(
                    f"a study measures generated tokens, and the {workload.endpoint} endpoint has "
                    'none; start the server with "pertoken serve", and measure it with '
                    '"pertoken bench"'
                )
            workloads.kind(workload).check()
        sent = [workloads.kind(workload).settled() for workload in sent]
    scenarios: list[Scenario] = []
    for workload, node in itertools.product(sent, _items(load_node)):
        scenarios += _with_loads(workload, node)
        axes.check_size(load_node, len(scenarios))
    return tuple(scenarios)


def _with_loads(workload: Workload, node: YamlNode) -> list[Scenario]:
    kind = workloads.kind(workload)
    if node.text.lower() == "auto":
        return [Scenario.searching(workload, endless=kind.endless)]
    keys = node.mapping("load")
    searched = [key for key in _SEARCHED if _take_auto(keys, key)]
    _take_auto(keys, "workers")
    if len(searched) > 1:
        raise node.error("only one of concurrency and rate can be auto")
    if "rate" in keys and keys["rate"].text.lower() in ("inf", ".inf"):
        del keys["rate"]
    # A stand-in for the searched value lets the other keys be checked against it.
    keys |= {key: dataclasses.replace(node, value=1, text="1") for key in searched}
    loads = axes.build(_with(node, keys), Load, "load")
    if "steady" not in keys and kind.endless and (searched or kind.steady_by_default):
        loads = [replace(load, steady=load.needs_steady_state) for load in loads]
    with node.located():
        for load in loads:
            load.check_in_flight()
        if any(load.steady for load in loads):
            kind.check_endless()
        if any(load.arrivals == "trace" for load in loads):
            kind.check_timed()
    search = searched[0] if searched else None
    return [Scenario(workload, load, search, "workers" in keys) for load in loads]


def _take_auto(keys: dict[str, YamlNode], key: str) -> bool:
    return key in keys and keys[key].text.lower() == "auto" and bool(keys.pop(key))


def _items(node: YamlNode) -> list[YamlNode]:
    return node.value if isinstance(node.value, list) and node.value else [node]


def _with(node: YamlNode, keys: dict[str, YamlNode]) -> YamlNode:
    return dataclasses.replace(node, value=keys)


def _trial_count(experiment: Experiment) -> int:
    repeats = sum(scenario.load.repeats for scenario in experiment.scenarios)
    return len(experiment.hosts) * experiment.deployment.starts * repeats
