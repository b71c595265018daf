"""How a flag of `pertoken bench` is declared, and the kinds of value that flags take."""

import argparse
import json
import math
import re
from collections.abc import Callable
from typing import Any

from pertoken.errors import InputError
from pertoken.spec import limits
from pertoken.spec.limits import limit_text

Flag = tuple[tuple[str, ...], dict[str, Any]]


def reader(read: Callable[[str], Any], fits: Callable[[Any], object], what: str) -> Any:
    def convert(text: str) -> Any:
        try:
            if fits(value := read(text)):
                return value
        except (ValueError, TypeError, RecursionError):
            pass
        raise argparse.ArgumentTypeError(f"expected {what}")

    return convert


def whole(low: int, high: int = limits.MOST_COUNT) -> Any:
    return reader(int, lambda n: low <= n <= high, f"a whole number from {low:,} to {high:,}")


def positive(high: float = limits.MOST_COUNT, low: float = limits.LEAST, inf: bool = False) -> Any:
    what = f"a number above 0, from {limit_text(low)} to {limit_text(high)}"
    what += ", or inf" if inf else ""
    return reader(float, lambda x: low <= x <= high or (inf and x == math.inf), what)


def _seconds(text: str) -> float:
    from pertoken.spec.values import parse_seconds

    try:
        return parse_seconds(text if text[-1:].isalpha() else f"{text}s")
    except InputError:
        raise ValueError from None


def split(text: str, at: str) -> tuple[str, str]:
    key, value = text.split(at, 1)
    return key.strip(), value.strip()


COUNT, NATURAL = whole(1), whole(0)
LENGTH, EXTRA_LENGTH = whole(1, limits.MOST_TOKENS), whole(0, limits.MOST_TOKENS)
LENGTH_OR_OWN = whole(-1, limits.MOST_TOKENS)
USERS, WORKERS = whole(1, limits.MOST_CONCURRENCY), whole(1, limits.MOST_WORKERS)
NUMBER = reader(float, math.isfinite, "a number")
POSITIVE, SHAPE = positive(), positive(inf=True)
RATE = positive(limits.MOST_RATE, low=limits.LEAST_RATE)
RATE_OR_INF = positive(limits.MOST_RATE, low=limits.LEAST_RATE, inf=True)
WORKING_SET = positive(limits.MOST_WORKING_SET)
_LONGEST = f"up to {limits.MOST_SECONDS:,} s"
TIME = reader(_seconds, bool, f"a length of time above 0 and {_LONGEST}, like 90, 30s or 5m")
PAUSE = reader(_seconds, math.isfinite, f"a length of time {_LONGEST}, like 0, 500ms or 30s")
PAIR = reader(lambda text: split(text, "="), lambda pair: pair[0], "KEY=VALUE")
OBJECT = reader(json.loads, lambda x: isinstance(x, dict), 'a JSON object, like {"top_k": 5}')


def flag(spelling: str, help: str, kind: Any = str, default: Any = None, **more: Any) -> Flag:
    """`spelling` is like "--name VALUE". VALUE... takes several, and no VALUE makes a switch."""
    names, _, value = spelling.partition(" ")
    options: dict[str, Any] = {"action": "store_true"}
    if value:
        options = {"metavar": value.removesuffix("..."), "default": default}
        options |= {"choices": kind} if isinstance(kind, tuple) else {"type": kind}
        help += f": {', '.join(kind)}" if isinstance(kind, tuple) else ""
        help += "" if default is None else f" [{default}]"
    if value.endswith("..."):
        options |= {"nargs": "*", "action": "extend", "default": []}
    return tuple(names.split("/")), options | {"help": help} | more


def switch(name: str, help: str) -> Flag:
    """On, off with --no-, or None."""
    return (name,), {"action": argparse.BooleanOptionalAction, "help": help}


def urls(words: list[str]) -> tuple[str, ...]:
    """A word may hold several, between commas."""
    return tuple(url for word in words for url in re.split(r",\s*(?=https?://)", word))


def stated(**values: Any) -> dict[str, Any]:
    """The values that are not None."""
    return {key: value for key, value in values.items() if value is not None}
