"""Reads and writes the flags of a command line, in any spelling that an engine accepts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from pertoken.errors import InputError

# These are refused. A flag that only might take a secret is passed on, and hidden when shown.
_SECRET_FLAG = re.compile(r"--.*(api-?key|(hf|access|auth)-token|password|secret)")
USE_FLAGS = "to compare settings, use flags: {max-num-seqs: [128, 256]}"
_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
# A switch's state, a value, several values, or an object to pass as JSON. None leaves the flag out.
FlagValue = bool | str | float | list[str] | dict[str, Any] | None


class Flag(NamedTuple):
    # With dashes in place of underscores.
    name: str
    # Empty if the flag takes none.
    value: str
    # Where its one or two words are in the command line.
    positions: range

    def is_one_of(self, names: Sequence[str]) -> bool:
        return any(self.name == name.replace("_", "-") for name in names)

    def abbreviates(self, name: str) -> bool:
        """vLLM accepts any unambiguous prefix of a long flag."""
        return self.name == name or (len(self.name) > 8 and name.startswith(self.name))


def flags(args: Sequence[str]) -> Iterator[Flag]:
    for at, word in enumerate(args):
        if _is_flag(word):
            name, equals, value = word.partition("=")
            apart = not equals and at + 1 < len(args) and not _is_flag(args[at + 1])
            value = args[at + 1] if apart else value
            yield Flag(name.replace("_", "-"), value, range(at, at + 1 + apart))


def value_of(args: Sequence[str], *names: str) -> str | None:
    """The last value given to a flag: "" if it takes none, None if the flag is absent."""
    values = [flag.value for flag in flags(args) if flag.is_one_of(names)]
    return values[-1] if values else None


def further_values(args: Sequence[str], *names: str) -> list[int]:
    """The positions of the values after the first, for flags that take several."""
    after = (range(flag.positions.stop, len(args)) for flag in flags(args) if flag.is_one_of(names))
    return [at for rest in after for at in takewhile(lambda at: not _is_flag(args[at]), rest)]


def values_by_name(args: Sequence[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """All the words after each flag, by its name without dashes. Those before any are under ""."""
    found, name = dict[str, list[str]](), ""
    for word in args:
        if _is_flag(word):
            typed, _, word = word.partition("=")
            head, dot, key = typed.partition(".")
            name = aliases.get(head, head).replace("_", "-").lstrip("-") + dot + key
        found.setdefault(name, []).extend(filter(None, [word]))
    return {name: " ".join(words) for name, words in found.items()}


def without(args: Sequence[str], *names: str) -> tuple[str, ...]:
    dropped = {at for flag in flags(args) if flag.is_one_of(names) for at in flag.positions}
    dropped.update(further_values(args, *names))
    return tuple(word for at, word in enumerate(args) if at not in dropped)


def words_of(name: str, value: str | float | list[str] | dict[str, Any]) -> tuple[str, ...]:
    if isinstance(value, list):
        return (name, *value)
    text = json.dumps(value) if isinstance(value, dict) else str(value)
    return (f"{name}={text}",) if _is_flag(text) else (name, text)


def refuse_joined(words: Sequence[str]) -> None:
    """The items of a list are the words of one command, and not its variants."""
    for word in words:
        if joined := re.match(r"(--?[A-Za-z][\w.-]*)(\s|=\S*\s+--[A-Za-z])", word):
            raise InputError(
                f"each item of a list in args is one word of one command, but {joined[1]} has more "
                f"words in its item; {USE_FLAGS}"
            )


def refuse_repeated(words: Sequence[str], *names: str) -> None:
    """As in `args: [--max-num-seqs=128, --max-num-seqs=256]`, which would measure only the last."""
    for name in names:
        own = (flag for flag in flags(words) if flag.is_one_of([name]))
        if len({flag.value for flag in own if len(flag.positions) == 1}) > 1:
            raise InputError(f"args is one command, but gives {name} several values; {USE_FLAGS}")


def refuse_secrets(words: Sequence[str]) -> None:
    for flag in flags(words):
        if _SECRET_FLAG.fullmatch(flag.name):
            raise InputError(
                f"{flag.name} would put a secret on a command line, where others can read it; "
                "set it under env instead"
            )


def expanded(text: str) -> str:
    """A count without its suffix. vLLM reads 8k as 8,000 and 8K as 8,192."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text)
    return str(round(float(found[1]) * _SUFFIXES[found[2]])) if found else text


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))
