"""Figures and lists as every format prints them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pertoken.redact import shown
from pertoken.results.columns import COLUMNS
from pertoken.results.row import Row
from pertoken.units import UNKNOWN, monthly_text, number_text, time_text, usd_text

# This removes secrets and control characters. A page asks for the same texts thousands of times.
safe = lru_cache(maxsize=1 << 14)(shown)


def safe_within(data: Any) -> Any:
    """Plain data with every text in it made safe."""
    if isinstance(data, dict):
        return {key: safe_within(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [safe_within(value) for value in data]
    return safe(data) if isinstance(data, str) else data


def figure(row: Row, key: str) -> str:
    """A row's value in the unit of its column. Failures are shown out of all requests."""
    value = getattr(row, key)
    if value is None:
        return UNKNOWN
    if key == "failed" and value and row.completed is not None:
        return f"{value:,}/{value + row.completed:,}"
    match COLUMNS[key].unit:
        case "text":
            return str(value)
        case "USD":
            return monthly_text(value) if key.endswith("_per_month") else usd_text(value)
        case "share":
            return f"{value:.0%}"
        case "s":
            return time_text(value)
        case "ms":
            return time_text(value / 1000)
    return number_text(value)


def standing(row: Row) -> str:
    """The word that stands beside a row in a ranking."""
    if not row.valid:
        return "invalid"
    if row.verdict:
        return "cheapest" if row.verdict == "winner" else "tie"
    return shortfall(row)


def shortfall(row: Row) -> str:
    """Why a valid row cannot win at any price, if its own figures rule it out."""
    if row.has("overloaded"):
        return "overloaded"
    return "too slow" if row.meets_slo is False or row.stopped_early else ""


def marks(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(mark for row in rows for mark in row.marks))


def some(names: Iterable[str], most: int) -> str:
    """Like "a, b and 5 more"."""
    listed = list(dict.fromkeys(names))
    if len(listed) <= most + 1:
        return ", ".join(listed)
    return f"{', '.join(listed[:most])} and {len(listed) - most:,} more"
