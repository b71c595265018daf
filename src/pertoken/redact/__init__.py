"""Keeps tokens, keys and passwords out of everything that is stored or shown.

`without_secrets` finds them in settings. `remember` collects those values as settings enter a
process. `scrub` then hides them in any text, whoever quotes them.
"""

import html
import json
import os
import re
import shlex
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote, unquote

from msgspec import Struct, structs

from pertoken.redact.settings import (
    HIDDEN,
    KEY_SHAPE,
    LOGIN_SHAPE,
    Hide,
    holds_secret,
    is_secret,
    with_fields,
    without_secrets,
)

__all__ = [
    "HIDDEN",
    "holds_secret",
    "is_secret",
    "remember",
    "scrub",
    "scrubbed",
    "shown",
    "without_secrets",
]

T = TypeVar("T")
# A shorter value turns up in other text by chance, so it is hidden only in its own setting.
_SHORTEST_SCRUBBED = 6
# These fields say which run it is. They stay whole, even if a password is a word like "ubuntu".
_NAMING_FIELDS = ("id", "host", "model", "path")
# Terminal control codes, characters that XML forbids, and those that reverse the text's direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")

_remembered: frozenset[str] = frozenset()


def remember(*settings: object) -> None:
    """From now on, this process scrubs the secrets of these settings and of its environment."""
    global _remembered
    found: list[str] = []

    def collect(secret: str) -> str:
        found.extend(_parts(secret))
        return secret

    for each in (*settings, dict(os.environ)):
        without_secrets(each, collect)
    _remembered |= set(found)


def scrub(text: str, *also: str, hide: Hide | None = None) -> str:
    """Hide the remembered secrets, those in `also`, and any text that looks like a key."""
    pattern = _pattern(_remembered.union(*map(_parts, also)) if also else _remembered)
    return pattern.sub((lambda found: hide(found[0])) if hide else HIDDEN, text)


def scrubbed(data: T) -> T:
    """A copy of structs and plain data, with all its free text scrubbed."""
    value: Any = data
    if isinstance(value, str):
        value = scrub(value)
    elif isinstance(value, dict):
        value = {key: scrubbed(inner) for key, inner in value.items()}
    elif type(value) in (list, tuple) and set(map(type, value)) != {int}:  # Such as a reply's gaps.
        value = type(value)(map(scrubbed, value))
    elif isinstance(value, Struct):
        # A choice like "docker" must stay one, or the struct could not be read again.
        choices = _choices(type(value))
        free = {
            key: scrubbed(inner)
            for key, inner in structs.asdict(value).items()
            if inner
            and not (isinstance(inner, str) and (key in _NAMING_FIELDS or inner in choices))
        }
        value = with_fields(value, free)
    return value  # type: ignore[no-any-return]


def shown(text: str) -> str:
    """Text without secrets, and without control characters."""
    return _CONTROL.sub("\ufffd", scrub(text))


def _parts(secret: str) -> Iterator[str]:
    """A server may quote only the password of a login, or the token after "Bearer"."""
    yield from (secret, secret.strip(), secret.partition(":")[2], secret.rpartition(" ")[2])
    # Several keys or cookies in one value, or a token in the place of a user's name.
    yield from (part for part in re.split(r"[\s,;:=]", secret) if len(part) >= 16)


@lru_cache(maxsize=8)
def _pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    spellings = {
        spelling
        for secret in secrets - {HIDDEN}
        if len(secret) >= _SHORTEST_SCRUBBED
        for spelling in _spellings(secret)
    }
    longest_first = map(re.escape, sorted(spellings, key=len, reverse=True))
    return re.compile("|".join([KEY_SHAPE.pattern, LOGIN_SHAPE.pattern, *longest_first]))


def _spellings(secret: str) -> Iterator[str]:
    """As JSON, Python, a URL, HTML and a shell quote it."""
    in_json = json.dumps(secret)[1:-1]
    yield from (secret, in_json, in_json.replace("/", "\\/"), repr(secret)[1:-1])
    yield from (quote(secret, safe="", errors="replace"), html.escape(secret))
    yield shlex.quote(f" {secret}")[2:-1]
    if len(decoded := unquote(secret)) >= _SHORTEST_SCRUBBED:
        yield decoded


@cache
def _choices(kind: type[Struct]) -> tuple[str, ...]:
    def within(annotation: Any) -> Iterator[str]:
        for inner in get_args(annotation):
            yield from [inner] if get_origin(annotation) is Literal else within(inner)

    return tuple(choice for field in structs.fields(kind) for choice in within(field.type))


remember()
