"""Writes the reference pages beside this file from the descriptions in the source: `make docs`."""

import argparse
import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer
from msgspec import inspect as types

from pertoken.cli import EXIT_STATUSES, VERBS
from pertoken.cli.app import build_app
from pertoken.cli.bench.flags import GROUPS
from pertoken.cli.bench.refused import REFUSED
from pertoken.planner.predict import Prediction
from pertoken.records.finding import Code
from pertoken.results.columns import COLUMNS, POOLING_RULES
from pertoken.results.finding_definitions import DEFINITIONS
from pertoken.results.row import Row
from pertoken.spec import price, traffic
from pertoken.spec.deployment import Deployment
from pertoken.spec.host import Host
from pertoken.spec.load import Load
from pertoken.spec.price_api import ApiPrice
from pertoken.spec.quality import Quality
from pertoken.spec.report_settings import LATENCY_MEANINGS, LIMITS, SPEED_LIMIT, ReportSettings
from pertoken.spec.study import DEPLOYMENT_KEYS, STUDY_KEYS
from pertoken.spec.workload import Workload

FOLDER = Path(__file__).parent
NOTICE = "<!-- `make docs` writes this page from the source. Edit the descriptions there. -->"
Cells = tuple[str, ...]


class Undescribed(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has no description; add one in the source, and run `make docs`")


def described(name: str, text: str | None) -> str:
    """The text as a sentence on one line, with any flag in it marked as code."""
    if not (text := " ".join((text or "").split())):
        raise Undescribed(name)
    capitalized = re.sub(r"^[a-z](?![A-Z])", lambda first: first[0].upper(), text)
    return with_code(capitalized).rstrip(".") + "."


def with_code(text: str) -> str:
    """Mark flags, and words such as `p99_ttft=2s`, as code."""
    flag = r"--(?:backend|dataset-name) [\w-]+|(?<![\w-])--[a-z][\w-]*"
    word = r"\w[\w.,]*=[\w.,=/%]*[\w%]|\b\w+_\w+"
    return re.sub(rf"(`.*?`)|{flag}|{word}", lambda match: match[1] or f"`{match[0]}`", text)


def table(headings: Cells, rows: Iterable[Cells]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in row] for row in (headings, *rows)]
    first, *rest = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def code(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def links(names: Iterable[str], anchor_prefix: str = "") -> str:
    return ", ".join(f"[`{name}`](#{anchor_prefix}{name})" for name in names)


def literal(value: object) -> str:
    """A default, as a user would write it. An empty one is left blank."""
    if value is None or value in ((), [], {}):
        return ""
    if isinstance(value, bool):
        return f"`{value}`".lower()
    return f"`{value:g}`" if isinstance(value, float) else f"`{value}`"


def stated(text: str, label: str) -> tuple[str, str | None]:
    """Split a last sentence like "Default: all rows." from a description."""
    rest, found, value = text.rpartition(f"{label}: ")
    return (rest, value.removesuffix(".")) if found else (text, None)


# Commands


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`pertoken COMMAND --help` prints the same descriptions, and `pertoken --version` the "
        "version. `pertoken --install-completion` sets up completion for your shell. The "
        "[glossary](../glossary.md) explains the terms."
    )
    app = build_app(VERBS)
    parsers = typer.main.get_command(app).commands
    functions = {command.name: command.callback for command in app.registered_commands}
    docs = {verb: (inspect.getdoc(functions[verb]) or "").partition("\n\n") for verb in VERBS}
    yield table(
        ("Command", "What it does"),
        ((links([verb], "pertoken-"), described(verb, docs[verb][0])) for verb in VERBS),
    )
    yield "## Exit status"
    yield table(("Status", "Meaning"), ((str(n), text) for n, text in EXIT_STATUSES.items()))
    yield "A reader that closes the pipe, as `head` does, changes neither the work nor the status."
    for verb in VERBS:
        yield f"## pertoken {verb}"
        yield described(verb, "".join(docs[verb]))
        yield from bench_flags() if verb == "bench" else typer_flags(parsers[verb], functions[verb])


def typer_flags(parser: Any, function: Any) -> Iterator[str]:
    """Only the spellings come from Typer's parser, since the rest varies with its version."""
    hints = get_type_hints(function, include_extras=True)
    defaults, usage, rows = inspect.signature(function).parameters, [], []
    for param in parser.params:
        kind, info = get_args(hints[param.name])
        default = defaults[param.name].default
        required = default is inspect.Parameter.empty
        if param.param_type_name == "argument":
            name = info.metavar or f"[{param.name.upper()}]"
            usage.append(name)
            spelling = f"`{name.strip('[]')}`"
        else:
            *others, last = sorted([*param.opts, *param.secondary_opts], key=len)
            last += "" if param.is_flag else f" {info.metavar or placeholder(kind)}"
            usage += [last] * required
            spelling = code([*others, last])
        text, own = stated(info.help or "", "Default")
        text = described(f"pertoken {parser.name} {spelling}", text)
        shown = "required" if required else "" if default is False else literal(default)
        text += " May be repeated." if param.multiple else ""
        rows.append((spelling, with_code(own or shown), text))
    yield f"    pertoken {' '.join([parser.name, *usage])} [flags]"
    yield table(("Argument or flag", "Default", "Meaning"), rows)


def placeholder(kind: Any) -> str:
    while get_args(kind):
        kind = get_args(kind)[0]
    if issubclass(kind, Enum):
        return "|".join(kind)
    return {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")


def bench_flags() -> Iterator[str]:
    yield "    pertoken bench --base-url URL [flags]"
    for title, flags in GROUPS.items():
        yield f"### {described(title, title).removesuffix('.')}"
        yield table(("Flag", "Default", "Meaning"), (bench_flag(*flag) for flag in flags))
    yield "### What bench refuses"
    yield "These flags, backends and datasets of `vllm bench serve` are refused by name."
    reasons = dict.fromkeys(REFUSED.values())
    yield table(
        ("Refused", "Why, or what to do instead"),
        ((code(n for n in REFUSED if REFUSED[n] == why), described(why, why)) for why in reasons),
    )


def bench_flag(names: Sequence[str], options: dict[str, Any]) -> Cells:
    *others, last = names
    if options.get("action") is argparse.BooleanOptionalAction:
        others, last = [last], f"--no-{last[2:]}"
    last += f" {options['metavar']}" if "metavar" in options else ""
    last += "..." if "nargs" in options else ""
    # The help ends with the choices, and then with the default in brackets.
    text, default = re.fullmatch(r"(.*?)(?:\[([^[]*)\])?", options["help"]).groups()
    if choices := options.get("choices"):
        text = text.replace(f": {', '.join(choices)}", "")
    text = described(f"pertoken bench {names[0]}", text.replace("%%", "%"))
    text += f" One of {code(choices)}." if choices else ""
    return code([*others, last]), literal(options.get("default")) or with_code(default or ""), text


# Study keys


def study_keys() -> Iterator[str]:
    yield "# Study keys"
    yield (
        "These are all the keys of a study file. [Studies](../studies.md) shows how to write one, "
        "and the [glossary](../glossary.md) explains the terms."
    )
    yield (
        "- In a deployment, a workload or a load, each value in a list is measured.\n"
        "- A **time** needs a unit: `50ms`, `2s`, `10m` or `1h30m`.\n"
        "- A **share** is written as `20%` or `0.2`.\n"
        "- A **file** is found from the study's folder.\n"
        "- **Words** are a list, or one text that is split as a shell would split it.\n"
        "- The lengths of prompts and replies are in tokens.\n"
        "- A key with a blank default is not set unless you give it."
    )
    yield "## Top level"
    yield key_table([*plain_keys(STUDY_KEYS), *struct_keys(ReportSettings)])
    yield from section("deployments", Deployment, plain_keys(DEPLOYMENT_KEYS))
    yield from section("hosts.NAME", Host)
    kinds = get_args(Workload)
    common = docstrings(kinds[0].__base__)
    tags = [kind.__struct_config__.tag for kind in kinds]
    choices = links(tags, "workload-kind-")
    kind_key = key_row("kind", "Where the prompts come from.", choices, literal(tags[0]))
    yield from section("workload", kinds[0].__base__, [kind_key])
    for tag, kind in zip(tags, kinds, strict=True):
        yield from section(f"workload, kind: {tag}", kind, without=common)
    yield from section("load", Load)
    yield from section("quality", Quality)
    for title, rows in {
        "slo": slo_keys(),
        "prices.NAME": plain_keys(price.FIELDS),
        # The other two fields record where a price was looked up.
        "api_prices": struct_keys(ApiPrice, without=("source", "date")),
        "traffic": plain_keys(traffic.KEYS),
    }.items():
        yield f"## {title}"
        yield key_table(rows)


def slo_keys() -> Iterator[Cells]:
    latencies: dict[str, list[str]] = {}
    for key in LIMITS:
        latencies.setdefault(key.partition("_")[2], []).append(key)
    for latency, keys in latencies.items():
        meaning = described(latency, LATENCY_MEANINGS.get(latency))
        yield code(keys), "time", "", f"A maximum for t{meaning[1:]}"
    yield f"`{SPEED_LIMIT}`", "number", "", "A minimum for 1 / median TPOT."


def section(
    title: str, struct: Any, more: Iterable[Cells] = (), without: Iterable[str] = ()
) -> Iterator[str]:
    """The keys of a struct, and then those of each struct within it."""
    yield f"## {title}"
    yield described(title, struct.__doc__)
    yield key_table([*struct_keys(struct, without), *more])
    inner: dict[type, list[str]] = {}
    for field in types.type_info(struct).fields:
        for option in getattr(field.type, "types", [field.type]):
            if isinstance(option, types.StructType) and field.name not in without:
                inner.setdefault(option.cls, []).append(f"{title}.{field.name}")
    for cls, titles in inner.items():
        yield from section(" and ".join(titles), cls)


def key_table(rows: Iterable[Cells]) -> str:
    return table(("Key", "Type", "Default", "Meaning"), rows)


def key_row(key: str, text: str, kind: str = "", default: str = "") -> Cells:
    """A description may end with "Type: ..." and "Default: ...", which replace the code's."""
    text, own_default = stated(" ".join(text.split()), "Default")
    text, own_kind = stated(text.strip(), "Type")
    meaning = described(f'the study key "{key}"', text)
    return f"`{key}`", own_kind or kind, own_default or default, meaning


def plain_keys(texts: dict[str, str]) -> Iterator[Cells]:
    return (key_row(key, text) for key, text in texts.items())


def struct_keys(struct: Any, without: Iterable[str] = ()) -> Iterator[Cells]:
    specs = (cls for cls in reversed(struct.__mro__) if cls.__module__ == struct.__module__)
    texts = {name: text for cls in specs for name, text in docstrings(cls).items()}
    for field in types.type_info(struct).fields:
        if field.name not in without:
            kind = type_text(field.type)
            default = "required" if field.required else default_text(field.default, kind)
            yield key_row(field.name, texts.get(field.name, ""), kind, default)


def docstrings(cls: type) -> dict[str, str]:
    """The string that follows each field in a class's source. Python does not keep these."""
    body = ast.parse(inspect.getsource(cls)).body[0].body
    return {
        field.target.id: text.value.value
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def default_text(value: Any, kind: str) -> str:
    if value is types.NODEFAULT:
        return ""
    if kind == "time" and value:
        size, unit = next(pair for pair in TIME_UNITS if value >= pair[0])
        return f"`{value / size:g}{unit}`"
    return literal(value)


TIME_UNITS = ((3600, "h"), (60, "m"), (1, "s"), (0.001, "ms"))
MARKED_TYPES = {"seconds": "time", "path": "file"}
PLAIN_TYPES = {
    types.BoolType: "boolean",
    types.IntType: "integer",
    types.FloatType: "number",
    types.StrType: "text",
    types.VarTupleType: "words",
    types.DictType: "map",
    types.StructType: "map",
}


def type_text(kind: types.Type) -> str:
    match kind:
        case types.Metadata():
            return MARKED_TYPES.get((kind.extra or {}).get("kind")) or type_text(kind.type)
        case types.UnionType():
            options = (one for one in kind.types if not isinstance(one, types.NoneType))
            return " or ".join(sorted(map(type_text, options)))
        case types.VarTupleType(item_type=types.StructType()):
            return "list"
        case types.LiteralType():
            return code(sorted(kind.values))
    return PLAIN_TYPES[type(kind)]


# Row keys

# The key with which each section begins.
ROW_SECTIONS = {
    "id": "What was measured",
    "completed": "Requests and throughput",
    "mean_ttft_ms": "Latency",
    "output_throughput_low": "Intervals",
    "local_cache_hit_rate": "Cache and energy",
    "usd_per_hour": "Cost",
    "copies_needed": "The fleet for your traffic",
    "tie_usd_per_gpu_hour": "The verdict",
    "fits": "Only in predictions",
}


def row_keys() -> Iterator[str]:
    yield "# Row keys"
    yield (
        "A row holds the figures of one run. `--json`, CSV files and the [Python API]"
        "(../results.md#python) give one for each run. A key has vLLM's name where vLLM has one, "
        "and is `null` if its value is unknown. The [glossary](../glossary.md) explains the terms."
    )
    yield (
        "A key that has a **better** direction can be a gate of `pertoken compare --fail-on`. "
        "**Pooling** is the [rule](#pooling) by which a report combines the repeats of a trial."
    )
    texts = docstrings(Row) | docstrings(Prediction)
    sections: dict[str, list[Cells]] = {}
    for field in types.type_info(Prediction).fields:
        if field.name in ROW_SECTIONS:
            rows = sections[ROW_SECTIONS[field.name]] = []
        rows.append(column_row(field, texts.get(field.name) or latency_meaning(field.name)))
    for title, rows in sections.items():
        yield f"## {title}"
        yield table(("Key", "Type or unit", "Better", "Pooling", "Meaning"), merged(rows))
    yield "## Pooling"
    yield table(("Rule", "Meaning"), POOLING_RULES.items())


def column_row(field: types.Field, text: str | None) -> Cells:
    column, meaning = COLUMNS[field.name], described(f'the row key "{field.name}"', text)
    kind = type_text(field.type) if column.unit == "text" else column.unit
    return f"`{field.name}`", kind, column.better or "", column.pooling, meaning


def latency_meaning(key: str) -> str | None:
    statistic, _, latency = key.removesuffix("_ms").partition("_")
    if (meaning := LATENCY_MEANINGS.get(latency)) and statistic in ("mean", "std"):
        return f"The {'mean' if statistic == 'mean' else 'standard deviation'} of {latency.upper()}"
    return meaning


def merged(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Keys that differ in nothing else, as the percentiles of a latency do, share a line."""
    keys: dict[Cells, list[str]] = {}
    for key, *rest in rows:
        keys.setdefault(tuple(rest), []).append(key)
    return ((", ".join(names), *rest) for rest, names in keys.items())


# Findings


def findings() -> Iterator[str]:
    yield "# Findings"
    yield (
        "A finding is a reason to doubt a run, or to act on it. Reports show each one with its "
        "evidence and a remedy, and `pertoken doctor` reports some for a host. In a steady run, "
        "findings cover the measured window and not the ramp. The [glossary](../glossary.md) "
        "explains the terms."
    )
    yield (
        "- An **invalid** run is shown and priced, but never wins. "
        "It makes `run` and `bench` exit 1.\n"
        "- A **warning** says that a figure may mislead you.\n"
        "- An **info** finding gives context."
    )
    defined = {name for group in DEFINITIONS.values() for name in group}
    if missing := sorted(set(get_args(Code)) - defined):
        raise Undescribed(f'the finding "{missing[0]}"')
    yield table(("About", "Findings"), ((t, links(group)) for t, group in DEFINITIONS.items()))
    for title, group in DEFINITIONS.items():
        yield f"## {title}"
        for name, (severities, meaning, advice) in group.items():
            described(f'the finding "{name}"', meaning and advice)
            yield f"### {name}"
            yield f"**{' or '.join(severities).capitalize()}.** {meaning}"
            yield f"*What to do:* {advice}"


PAGES = {
    "commands.md": commands,
    "study-keys.md": study_keys,
    "row-keys.md": row_keys,
    "findings.md": findings,
}


def page(name: str) -> str:
    return "\n\n".join([NOTICE, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (FOLDER / name).write_text(page(name), "utf-8")
