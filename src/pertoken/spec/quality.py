"""How the answers of a deployment are checked against those of its family's baseline."""

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from pertoken.spec import axes
from pertoken.spec.document import YamlNode
from pertoken.spec.values import Count, FilePath, Natural, Spec, parse_share

TOLERANCE = 0.02
TASK_FILE = ".yaml"
# The interval of a divergence needs this many texts.
FEWEST_TEXTS = 8


class Quality(Spec, frozen=True, kw_only=True):
    """How each deployment's answers are compared with those of its family's first deployment."""

    tolerance: float = TOLERANCE
    """The share of tasks that a variant may lose, and by which its perplexity may rise. It may be
    written as a percentage, like `1%`."""
    prompts: FilePath | None = None
    """At least 8 prompts, written as for a `custom` workload, on which token probabilities are
    compared. Default: built-in text."""
    samples: Annotated[int, Meta(ge=4, le=1000)] | None = None
    """How many tasks of each kind are asked. Default: 64, or 8 on a host without GPUs."""
    seed: Natural = 0
    """Another seed picks other questions."""
    lm_eval: tuple[str, ...] = ()
    """Tasks of lm-evaluation-harness, by name or as `.yaml` files."""
    lm_eval_limit: Count | None = None
    """The most examples of each of those tasks. Default: all."""


def read_quality(node: YamlNode | None) -> Quality | None:
    if node is None or node.value is None or node.value is False or node.text.lower() == "off":
        return None
    if node.value is True or node.text.lower() == "auto":
        return Quality()
    if not isinstance(node.value, dict):
        raise node.error("quality must be auto, off, or keys like {tolerance: 1%}")
    keys = node.mapping("quality")
    tolerance = _tolerance(keys.pop("tolerance")) if "tolerance" in keys else TOLERANCE
    quality: Quality = axes.build_one(YamlNode(keys, node.path, node.line), Quality, "quality")
    if quality.lm_eval_limit and not quality.lm_eval:
        raise keys["lm_eval_limit"].error("lm_eval_limit needs tasks, like lm_eval: [gsm8k]")
    names = (name.strip() for word in quality.lm_eval for name in word.split(","))
    tasks = (_task(name, keys["lm_eval"]) for name in names if name)
    return replace(quality, tolerance=tolerance, lm_eval=tuple(dict.fromkeys(tasks)))


def _tolerance(node: YamlNode) -> float:
    text = node.scalar("tolerance").strip()
    share = parse_share(text)
    # A bare 0.5 or 1 could be meant as a percentage.
    if share is None or share >= (1 if "%" in text else 0.5):
        raise node.error(f'tolerance is a percentage below 100, like 1% or 0.5%; not "{text}"')
    return share


def _task(name: str, node: YamlNode) -> str:
    if name.endswith(TASK_FILE):
        if not (file := (node.path.parent / Path(name).expanduser()).absolute()).is_file():
            raise node.error(f"{file}: no such task file")
        return str(file)
    if not re.fullmatch(r"\w[\w*+:.-]*", name) or name.endswith(".yml"):
        raise node.error(f'"{name}" in lm_eval is neither a task\'s name nor a {TASK_FILE} file')
    return name
