"""Which column of a log holds what: by its usual name, or as the user's `columns` says."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pertoken.errors import InputError, did_you_mean
from pertoken.files import column_name

# The objects in which logs nest their fields, as in response.body.usage.prompt_tokens.
_PARENTS = (
    "request|response|body|usage|metadata|attributes|data|metrics|http|genai|llm|tokens"
    "|ai|proxy|source|jsonpayload"
)
_IN = f"(?:{_PARENTS})*"
_UNIT = (
    "(?:utc|unix|epoch|local|iso8601)?"
    "(?:s|sec|secs|seconds|ms|millis|milliseconds|us|micros|ns|nano|nanos)?"
)
_STARTS = "(?:request)?start(?:time|edat|timestamp)?|arriv(?:al|edat|altime)|receivedat|requestedat"
# For each field, the patterns of its usual names as `column_name` spells them, the best first.
_USUAL = {
    "time": [
        f"(?:{names}){_UNIT}"
        for names in (
            _STARTS,
            "(?:request)?(?:timestamp|createdat|created|createtime|datetime)",
            "ts|eventtime|timegenerated",
            "time|unixtime|epoch",
            f"date|{_IN}(?:created|timestamp)",
        )
    ],
    # A proxy's request_length and response_length are bytes, and context_length is a model's limit.
    "input_tokens": [
        f"{_IN}(?:num|n)?(?:input|prompt|context|request|prefill)tokens?(?:count)?",
        f"{_IN}(?:tokens(?:in|input|prompt)|promptevalcount|usage(?:details)?input)",
        f"{_IN}(?:input|prompt|prefill)(?:length|len)",
    ],
    "output_tokens": [
        f"{_IN}(?:num|n)?(?:output|completion|generated|response|decode|candidates)"
        "tokens?(?:count)?",
        f"{_IN}(?:tokens(?:out|output|completion)|evalcount|usage(?:details)?output)",
        f"{_IN}(?:output|completion|generated|decode)(?:length|len)",
    ],
    # Gemini counts these apart from the reply, and bills them as output.
    "thought_tokens": [f"{_IN}thoughtstokencount"],
    "cached_tokens": [
        f"{_IN}(?:(?:prompt|input)tokensdetails)?cached(?:input|prompt)?tokens",
        f"{_IN}(?:promptcachehittokens|cacheread(?:input)?tokens|cachedcontenttokencount)",
    ],
    "cache_write_tokens": [f"{_IN}cache(?:creation|write)(?:input)?tokens"],
    # Providers also export usage as sums by the hour or day, which must not pass for requests.
    "requests": ["(?:num|n|total)?(?:model|api)?requests|requestcount"],
    "hash_ids": ["hashids"],
    "model": [f"{_IN}model(?:name|id)?"],
    "status": [f"{_IN}(?:status(?:code)?|responsecode)"],
    "success": ["(?:is)?success(?:ful)?|ok"],
    "error": [f"{_IN}(?:error(?:message|code|type)?|exception|failed)"],
    "url": [f"{_IN}(?:url|uri|path|endpoint)", "request"],
    "body": [
        "(?:proxyserver)?request(?:body|json|payload)",
        "body|payload|(?:proxyserver)?request",
    ],
    "prompt": ["messages|conversations", "prompt|textinput|instruction"],
}
_PATTERNS = {field: [re.compile(one) for one in usual] for field, usual in _USUAL.items()}
_NESTED = re.compile(f"(?:{_PARENTS}|proxyserver|(?:(?:prompt|input)tokens|usage)details)+")
# These keys of `columns` name no column. They say how to read the time.
TIME_OPTIONS = ("time_format", "time_zone")
_DEEPEST = 5
_RARE = ("error", "cached_tokens", "cache_write_tokens", "thought_tokens")


class Columns:
    """`given` maps a field to its column, or to "" if no column is to be taken for it."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = {_field(key): name for key, name in given.items() if key not in TIME_OPTIONS}
        self._wanted = [column_name(name) for name in self.given.values()]
        # The rows of a log have few different sets of keys.
        self.match = lru_cache(maxsize=256)(self._match)
        self._parents = lru_cache(maxsize=256)(self._may_hold_fields)

    def flattened(self, row: dict[str, Any]) -> dict[str, Any]:
        """Add the fields of the row's nested objects, under names like "usage.prompt_tokens"."""
        for name in self._parents(tuple(row)):
            if isinstance(inner := decoded(row[name]), dict):
                row[name] = inner
                row |= self.flattened({f"{name}.{key}": cell for key, cell in inner.items()})
        return row

    def _may_hold_fields(self, names: tuple[str, ...]) -> list[str]:
        return [
            name
            for name in names
            if name.count(".") < _DEEPEST and (spelled := column_name(name))
            if _NESTED.fullmatch(spelled) or any(one.startswith(spelled) for one in self._wanted)
        ]

    def _match(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """For each field that a row with these names has, its columns, the best first."""
        spelled = {name: column_name(name) for name in sorted(names, key=lambda n: n.count("."))}
        free = [name for name in spelled if spelled[name] not in self._wanted]
        found = {
            field: [name for usual in patterns for name in free if usual.fullmatch(spelled[name])]
            for field, patterns in _PATTERNS.items()
        }
        for field, wanted in self.given.items():
            found[field] = [n for n in spelled if wanted and spelled[n] == column_name(wanted)]
        return {field: columns for field, columns in found.items() if columns}

    def check_found(self, names: Iterable[str], *, rare_too: bool) -> None:
        """A rare field may be missing from the first rows of a JSON file."""
        known = {column_name(name): name for name in names}
        for field, wanted in self.given.items():
            if wanted and column_name(wanted) not in known and (rare_too or field not in _RARE):
                hint = did_you_mean(wanted, list(known.values())[:30])
                raise InputError(f'found no column "{wanted}" for {field}{hint}')


def decoded(cell: Any) -> Any:
    """A cell that holds a JSON object or array as text, as that object or array."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _field(key: str) -> str:
    """The field that a key of `columns` means. It may be one of the field's usual names."""
    for field, patterns in _PATTERNS.items():
        if any(pattern.fullmatch(column_name(key)) for pattern in patterns):
            return field
    hint = did_you_mean(key, [*_USUAL, *TIME_OPTIONS])
    raise InputError(f'columns maps a field to your column, and "{key}" is not a field{hint}')
