"""Reads a log's cells: counts of tokens, and times."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from pertoken.errors import ColumnsError, InputError

_BLANK = frozenset(["", "-", "null", "none", "nan", "n/a", "na", "#n/a", "\\n", "{}", "[]"])
_COUNT = re.compile(r"(\d{1,9}|\d{1,3}(?:[,'\u2019\s]\d{3}){1,2})(?:[.,]00?)?", re.ASCII)
# A value like 1,250 is refused, since its comma could be a decimal mark or a thousands separator.
_NUMBER = re.compile(r"\d{1,19}(\.\d*|,\d{1,2}|,\d{4,})?|\d{4,19},\d{3}", re.ASCII)
# numpy.savetxt writes every number like 1.25e+03.
_EXPONENT = re.compile(r"\d(\.\d{1,30})?[eE][-+]?[01]?\d", re.ASCII)
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_NAMED_UNITS = {"s": "s|secs?|seconds", "ms": "ms|millis(econds)?", "us": "us|micros", "ns": "ns"}
# The Unix times of the years 2001 to 2049. In another unit, they are a thousand times as large.
_UNIX_TIMES = (1e9, 2.5e9)
# The same years, as a spreadsheet counts days.
_SPREADSHEET_DAYS = (36_892, 54_789)
_DATE = re.compile(r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})(?:,? +|T|$)(.*)", re.ASCII)
_CLOCK = re.compile(r"(\d\d?)(:[\d:.,]+)\s*(?:([AP])M)?\s*(.*)", re.ASCII | re.IGNORECASE)
# Formats with the month's name: NGINX's, HTTP's, and those of spreadsheets and dashboards.
_NAMED_MONTHS = (
    *("%d/%b/%Y:%H:%M:%S %z", "%a, %d %b %Y %H:%M:%S GMT"),
    *("%d %b %Y %H:%M:%S", "%b %d, %Y %H:%M:%S", "%b %d, %Y @ %H:%M:%S"),
)
_PATTERNS = [named + fraction for named in _NAMED_MONTHS for fraction in ("", ".%f")]


def is_blank(cell: Any) -> bool:
    return cell.strip().lower() in _BLANK if isinstance(cell, str) else cell is None or cell != cell


def count(cell: Any) -> int:
    text = str(cell).strip()
    if len(text) < 10 and text.isascii() and text.isdigit():
        return int(text)
    if _EXPONENT.fullmatch(text) and float(text).is_integer():
        text = f"{float(text):.0f}"
    if not (match := _COUNT.fullmatch(text.replace("\u00a0", " ").replace("\u202f", " "))):
        raise InputError(f'"{text[:40]}" is not a number of tokens')
    return int(re.sub(r"\D", "", match[1]))


class Clock:
    """Reads the times of one log as seconds. What a row settles, later rows must agree with.

    `options` are the user's `time_format` and `time_zone`, and `unit` is the seconds per unit.
    """

    def __init__(self, options: Mapping[str, str], unit: float | None = None) -> None:
        format = options.get("time_format", "")
        if format and format not in _UNITS and "%" not in format:
            raise InputError(
                f'time_format is s, ms, us, ns or a pattern like "%d/%m/%Y %H:%M", not "{format}"'
            )
        self._pattern = format if "%" in format else None
        self._unit = _UNITS.get(format, unit)
        self._day_first: bool | None = None
        self._zone = _zone(options["time_zone"]) if "time_zone" in options else None
        self._last = 0.0
        # How the first time was written: "number", "zoned" or "naive".
        self._style: str | None = None
        # The zone in which hours of the day are counted. None if the times are not dates.
        self.zone: tzinfo | None = self._zone

    @property
    def zone_name(self) -> str:
        return "as written" if self._style == "naive" else str(self.zone)

    def seconds(self, cell: Any, column: str, usual_unit: float | None = None) -> float:
        """`usual_unit` is that of a published trace with such columns."""
        text = str(cell).strip()
        if not self._pattern and (_NUMBER.fullmatch(text) or _EXPONENT.fullmatch(text)):
            number = float(text.replace(",", "."))
            self._unit = self._unit or _unit_of(number, column, usual_unit)
            seconds, style = number * self._unit, "number"
            zone: tzinfo | None = UTC if _UNIX_TIMES[0] < seconds < _UNIX_TIMES[1] else None
        else:
            moment = self._moment(text)
            if not (self._style or self._pattern) and len(text) <= len("2023-11-16"):
                raise InputError(f'"{text}" has no time of day; name a column that has, in columns')
            style = "zoned" if moment.tzinfo or self._zone else "naive"
            # Read in this machine's zone, an hour of the log could be lost to daylight saving.
            zone = moment.tzinfo or self._zone or UTC
            seconds = self._in_order(moment.replace(tzinfo=zone))
        if not self._style:
            self._style, self.zone = style, self._zone or zone
        elif style != self._style and "naive" in (style, self._style):
            raise ColumnsError(
                f'only some of the times have a zone, as "{text[:40]}" shows. Which zone are the '
                "others in? Say so with columns: {time_zone: Europe/Paris}"
            )
        self._last = seconds
        return seconds

    def _in_order(self, moment: datetime) -> float:
        """The hour in which daylight saving ends comes twice. Take the one by the row above."""
        if not isinstance(self._zone, ZoneInfo):
            return moment.timestamp()
        readings = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
        return min(readings, key=lambda seconds: abs(seconds - self._last))

    def _moment(self, text: str) -> datetime:
        if not self._pattern:
            with suppress(ValueError):
                return datetime.fromisoformat(text)
            with suppress(ValueError):
                return datetime.fromisoformat(self._as_iso(text))
        for pattern in [self._pattern] if self._pattern else _PATTERNS:
            with suppress(ValueError, re.error):
                return datetime.strptime(text, pattern)
        like = self._pattern or "2023-11-16 18:15:46.68, or give columns: {time_format: PATTERN}"
        raise ColumnsError(f'"{text[:40]}" is not a time; write it like {like}')

    def _as_iso(self, text: str) -> str:
        if not (date := _DATE.fullmatch(text)) or not (clock := _CLOCK.fullmatch(date[5])):
            return text
        year, month, day = int(date[1]), int(date[3]), int(date[4])
        hour, rest, half, zone = clock.groups()
        if len(date[1]) < 4:
            if len(date[4]) < 4:
                return text
            year, day = day, year
            if not self._is_day_first(day, month, date[2], text):
                month, day = day, month
        zone = re.sub(r"^(UTC|GMT)|(?<=\d) [A-Z]+$", "", zone) or zone[:3].replace("UTC", "Z")
        if zone.isalpha() and zone not in ("Z", "GMT"):
            # CST, IST and others each name several zones.
            if not self._zone:
                raise ColumnsError(
                    f'which zone is "{zone}"? Say so with columns: {{time_zone: NAME}}'
                )
            zone = ""
        hour = int(hour) % 12 + 12 * (half in "pP") if half else int(hour)
        return f"{year:04}-{month:02}-{day:02} {hour:02}{rest}{zone.replace('GMT', 'Z')}"

    def _is_day_first(self, first: int, second: int, separator: str, text: str) -> bool:
        if self._day_first is None and (separator == "." or max(first, second) > 12):
            self._day_first = second <= 12
        if self._day_first is None and first != second:
            raise ColumnsError(
                f'does "{text[:40]}" begin with the day or the month? Say so with columns: '
                '{time_format: "%d/%m/%Y %H:%M:%S"}, or write dates like 2023-11-16'
            )
        return bool(self._day_first)


def _unit_of(number: float, column: str, usual_unit: float | None) -> float:
    for unit in _UNITS.values():
        if _UNIX_TIMES[0] < number * unit < _UNIX_TIMES[1]:
            return unit
    last_word = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|^", column)[-1].lower()
    for name, pattern in _NAMED_UNITS.items():
        if re.fullmatch(pattern, last_word):
            return _UNITS[name]
    if not usual_unit:
        as_days = ". If these are a spreadsheet's day numbers, format them as dates and save again"
        may_be_days = _SPREADSHEET_DAYS[0] < number < _SPREADSHEET_DAYS[1]
        raise ColumnsError(
            f'is "{column}" in seconds or milliseconds? Say so with columns: {{time_format: s}} '
            f'or ms, or name the column "{column}_s" or "{column}_ms"'
            + (as_days if may_be_days else "")
        )
    return usual_unit


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f'"{name}" is not a time zone; write it like Europe/Paris') from None
