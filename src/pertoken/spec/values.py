"""The base of every spec, and the kinds of value that specs share."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from pertoken.errors import InputError
from pertoken.redact import is_secret
from pertoken.spec import limits


class Spec(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Unstated(int):
    """A default, as opposed to the same number when the user gives it."""


Count = Annotated[int, Meta(ge=1, le=limits.MOST_COUNT)]
Natural = Annotated[int, Meta(ge=0, le=limits.MOST_COUNT)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
# The study reader acts on `extra`: it takes "50ms" for seconds, and a path from the file's folder.
Seconds = Annotated[float, Meta(ge=0, le=limits.MOST_SECONDS, extra={"kind": "seconds"})]
FilePath = Annotated[str, Meta(min_length=1, extra={"kind": "path"})]
# A "range" holds only for what a user asks for, so that any run that was ever stored still opens.
Replicas = Annotated[Count, Meta(extra={"range": (1, limits.MOST_REPLICAS)})]
Repeats = Annotated[Count, Meta(extra={"range": (1, limits.MOST_TRIALS)})]
Users = Annotated[Count, Meta(extra={"range": (1, limits.MOST_CONCURRENCY)})]
Rate = Annotated[Positive, Meta(extra={"range": (limits.LEAST_RATE, limits.MOST_RATE)})]

_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_TIME_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def check_variable_names(env: dict[str, str]) -> None:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f'"{name}" in env is not the name of a variable')


def without_tokens(env: dict[str, str]) -> dict[str, str]:
    """The variables that are not secrets. A secret gives access, and changes no result."""
    return {name: value for name, value in env.items() if not is_secret(name, value)}


def parse_seconds(text: str) -> float:
    """Read "50ms", "1.5h" or "1 h 30 min". A bare number is refused: its unit would be a guess."""
    typed = text.strip().lower()
    parts = re.findall(_TIME_PART, typed) if re.fullmatch(f"({_TIME_PART})+", typed) else []
    units = [_UNITS.get(unit, 0) for _, unit in parts]
    if not (units and all(units) and units == sorted(set(units), reverse=True)):
        raise InputError(f'"{text}" is not a length of time; write it like 50ms, 2s, 10m or 1h30m')
    seconds = sum(float(number) * unit for (number, _), unit in zip(parts, units, strict=True))
    if seconds > limits.MOST_SECONDS:
        raise InputError(f'"{text}" is too long; the limit is {limits.MOST_SECONDS:,} s')
    return seconds


def parse_share(text: str) -> float | None:
    """Read "20%" or "0.2". Any other text gives None."""
    match = re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)\s*(%?)", text.strip())
    return float(match[1]) / (100 if match[2] else 1) if match else None
