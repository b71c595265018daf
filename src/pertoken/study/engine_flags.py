"""Expands a deployment's `flags` into its `args`. A list of values is an axis."""

import itertools
import re

from msgspec.structs import replace

from pertoken import engines
from pertoken.engines.args import USE_FLAGS, FlagValue
from pertoken.errors import InputError
from pertoken.spec import axes
from pertoken.spec.deployment import Deployment
from pertoken.spec.document import YamlNode

# One value for each flag, as it was written.
FlagChoice = dict[str, YamlNode]
_NAME = re.compile(r"-{0,2}[A-Za-z][\w.+-]*")


def choices(node: YamlNode | None) -> list[FlagChoice]:
    """Every combination of the flags' values. A list of maps gives the combinations of each."""
    found: list[FlagChoice] = []
    for one in _options(node, "flags") if node else ():
        if not isinstance(one.value, dict | None):
            raise one.error('flags must be "name: value" pairs, like {max-num-seqs: [128, 256]}')
        keys = one.mapping("flags")
        options = [_options(value, name) for name, value in keys.items()]
        axes.check_size(one, *map(len, options))
        found += (dict(zip(keys, row, strict=True)) for row in itertools.product(*options))
        axes.check_size(one, len(found))
    return found or [{}]


def check_args(node: YamlNode | None) -> None:
    """Refuse `args` that are written as a map, or as a list of commands."""
    if node is None:
        return
    items = node.value if isinstance(node.value, list) else []
    nested = any(isinstance(item.value, list | dict | None) for item in items)
    if isinstance(node.value, dict) or nested or (items and not items[0].text):
        raise node.error(
            "args is one command, as text or as a list of words, with quotes around any that "
            f"has brackets or braces; {USE_FLAGS}"
        )


def with_flags(deployment: Deployment, choice: FlagChoice) -> Deployment:
    """The flags follow `args` in their written order, as if they had been typed there."""
    engine, words, seen = engines.of(deployment), list(deployment.args), dict[str, str]()
    for name, node in choice.items():
        if not _NAME.fullmatch(name):
            raise node.error(f'"{name}" is not a flag\'s name; write "name: value" for each flag')
        if engine.has_flag(name):
            raise node.error(f"{name} is in both args and flags; keep only one")
        if (other := seen.setdefault(engine.spellings(name)[0], name)) != name:
            raise node.error(f"{name} and {other} are the same flag; keep only one")
        with node.located():
            words += engine.flag_words(name, _value(node, name))
    return replace(deployment, args=tuple(words))


def located(error: InputError, deployment: Deployment, choice: FlagChoice) -> InputError:
    """An engine's refusal of its `args`, with the line of the flag that it names, if any."""
    named = set(re.findall(r"(?<![\w-])--?[\w.-]*\w", str(error).replace("_", "-")))
    for name, node in choice.items():
        if named.intersection(engines.of(deployment).spellings(name)):
            return node.error(str(error).replace(" in args", " in flags"))
    return error


def _options(node: YamlNode, name: str) -> list[YamlNode]:
    if node.value == []:
        raise node.error(f"{name} is an empty list; give it a value or leave it out")
    return node.value if isinstance(node.value, list) else [node]


def _value(node: YamlNode, name: str) -> FlagValue:
    if isinstance(node.value, dict):
        return dict(node.plain())
    if isinstance(node.value, list):
        return [axes.build_one(item, str, name) for item in _options(node, name)]
    if node.value is None and not node.text:
        raise node.error(f"{name} has no value; write true for a switch, or null to leave it out")
    if node.value is None or isinstance(node.value, bool):
        return node.value
    if re.fullmatch(r"[\d.]+(,? [\d.]+)+", node.text):
        raise node.error(
            f"{name} has several numbers; write [1, 2] to compare them, or [[1, 2]] to pass both"
        )
    return {"yes": True, "no": False}.get(node.text.lower(), str(axes.build_one(node, str, name)))
