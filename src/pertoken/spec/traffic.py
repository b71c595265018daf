"""The traffic that a fleet must serve, in requests a second, and the ways to write it."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pertoken.errors import InputError, did_you_mean
from pertoken.spec.document import YamlNode
from pertoken.spec.limits import LEAST_RATE, MOST_RATE, limit_text
from pertoken.spec.values import Spec

HOURS = 24
_KEYS = ("peak", "mean", "night", "hourly", "path", "columns")
_FORMS = "40, peak=40,mean=18, peak=40,night=8, 24 hourly rates, or a request log"
_RATE = re.compile(
    r"(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?\s*(?:rps|qps|(?:req(?:uests)?)?/s(?:ec)?)?", re.I
)


class Traffic(Spec, frozen=True, kw_only=True):
    peak: float
    mean: float
    # The rate in each hour of a day, if it is known.
    hourly: tuple[float, ...] = ()
    # Where the rates came from, if the user did not state them all.
    origin: str | None = None
    # The mean lengths of a log's requests.
    input_tokens: float | None = None
    output_tokens: float | None = None

    def __post_init__(self) -> None:
        if not (self.mean >= LEAST_RATE and self.peak <= MOST_RATE):
            span = f"{limit_text(LEAST_RATE)} to {limit_text(MOST_RATE)}"
            raise InputError(f"traffic must be from {span} requests a second")
        if round(self.mean / (self.peak or LEAST_RATE / 2), 9) > 1:
            raise InputError(f"the mean traffic, {self.mean:g}, is above the peak, {self.peak:g}")

    @classmethod
    def of_hours(cls, rates: Sequence[float], origin: str | None = None) -> "Traffic":
        if len(rates) != HOURS:
            raise InputError(f"hourly traffic needs {HOURS} rates, and this has {len(rates)}")
        mean = math.fsum(rates) / HOURS
        return cls(peak=max(rates), mean=mean, hourly=tuple(rates), origin=origin)

    @classmethod
    def of_day_and_night(cls, peak: float, night: float) -> "Traffic":
        """A day whose rate rises and falls as a sine wave, so that its mean is halfway."""
        if night > peak:
            raise InputError(f"the traffic at night, {night:g}, is above the peak, {peak:g}")
        shares = (math.sin(math.pi * hour / HOURS) ** 2 for hour in range(HOURS))
        rates = [round(night + (peak - night) * share, 9) for share in shares]
        return cls.of_hours(rates, f"a smooth daily cycle from {night:g} to {peak:g} is assumed")


def parse_traffic(text: str) -> Traffic:
    """Read the value of --traffic."""
    if text.strip() and _is_file(path := Path(text).expanduser()):
        return _of_log(path, {})
    parts = re.split(r"\s*[,;]\s*|\s+(?=[a-z]+\s*[=:])", text.lower().strip(" {}[]"))
    try:
        if hourly := re.fullmatch(r"hourly\s*[=:][\s\[]*(.*)", parts[0]):
            return Traffic.of_hours([*map(_rate, (hourly[1], *parts[1:]))])
        if all(_RATE.fullmatch(part) for part in parts):
            rates = [*map(_rate, parts)]
            return Traffic.of_hours(rates) if rates[1:] else Traffic(peak=rates[0], mean=rates[0])
        pairs = [re.split(r"\s*[=:]\s*", part, maxsplit=1) for part in parts]
        if any(len(pair) != 2 for pair in pairs):
            raise InputError(f"this is neither a file nor a rate; give {_FORMS}")
        if len(dict(pairs)) < len(pairs):
            raise InputError("a rate is given twice")
        return _of_levels(dict(pairs))
    except InputError as error:
        raise InputError(f"--traffic {text}: {error}") from None


def read_traffic(node: YamlNode) -> Traffic:
    """Read a study's `traffic`. A path counts from the study's folder."""
    if isinstance(node.value, list):
        return Traffic.of_hours([_rate(each.scalar("an hourly rate")) for each in node.value])
    if not isinstance(node.value, dict):
        path = node.path.parent / Path(node.text).expanduser()
        return _of_log(path, {}) if node.text and _is_file(path) else parse_traffic(node.text)
    keys = node.mapping("traffic")
    if set(keys) == {"hourly"}:
        if not isinstance(keys["hourly"].value, list):
            raise InputError(f"hourly takes a list of {HOURS} rates")
        return read_traffic(keys["hourly"])
    if set(keys) - {"columns"} == {"path"}:
        columns = keys["columns"].mapping("columns") if "columns" in keys else {}
        path = node.path.parent / Path(keys["path"].scalar("path")).expanduser()
        return _of_log(path, {field: name.scalar(field) for field, name in columns.items()})
    return _of_levels({key: str(value.plain(as_typed=True)) for key, value in keys.items()})


def _of_levels(texts: dict[str, str]) -> Traffic:
    if unknown := next((key for key in texts if key not in _KEYS), None):
        raise InputError(f'traffic has no key "{unknown}"{did_you_mean(unknown, _KEYS)}')
    if set(texts) not in ({"peak"}, {"peak", "mean"}, {"peak", "night"}):
        raise InputError(
            "traffic takes one of these: peak, alone or with mean or night; hourly; or path, "
            "alone or with columns"
        )
    rates = {key: _rate(text) for key, text in texts.items()}
    if "night" in rates:
        return Traffic.of_day_and_night(rates["peak"], rates["night"])
    return Traffic(peak=rates["peak"], mean=rates.get("mean", rates["peak"]))


def _of_log(path: Path, columns: dict[str, str]) -> Traffic:
    raise InputError(f"{path}: traffic cannot be read from a log yet")


def _is_file(path: Path) -> bool:
    """Unlike Path.is_file, this does not fail on a list of rates that is too long for a name."""
    return os.path.isfile(path)  # noqa: PTH113


def _rate(text: str) -> float:
    if not (match := _RATE.fullmatch(text.strip())):
        raise InputError(f'"{text}" is not a number of requests a second')
    return float(match[1] + (match[2] or ""))
