"""The traffic that a fleet must serve, in requests a second, and the ways to write it."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pertoken import request_log
from pertoken.errors import InputError, did_you_mean
from pertoken.spec.document import YamlNode
from pertoken.spec.limits import LEAST_RATE, MOST_RATE, limit_text
from pertoken.spec.values import Spec, Unstated

HOURS = 24
KEYS = {
    "peak": "The highest rate, in requests a second. It sizes the fleet. Type: number.",
    "mean": "The mean rate, which decides how busy the fleet is. Type: number. Default: the peak.",
    "night": "The lowest rate of a day that rises and falls as a sine wave. Type: number.",
    "hourly": "The rate in each hour of a day. Type: list of 24 numbers.",
    "path": "A request log to take the rates from, in place of the keys above. Type: file.",
    "columns": (
        "The log's names for its columns, like `{time: received}`. Type: map. Default: detected."
    ),
    "model": "Counts only the log's rows for this model. Type: text. Default: all rows.",
}
_KEY_SETS = (["peak"], ["mean", "peak"], ["night", "peak"], ["hourly"], ["hourly", "peak"])
_FORMS = 'requests a second, like "40", "peak=40,mean=18" or "peak=40,night=8", or a request log'
_RATE = re.compile(
    r"(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?\s*(?:rps|qps|(?:req(?:uests)?)?/s(?:ec)?)?", re.I
)


class Traffic(Spec, frozen=True, kw_only=True):
    peak: float
    mean: float
    # The rate in each hour of a day, if it is known.
    hourly: tuple[float, ...] = ()
    # Sentences on where the rates came from, if the user did not state them all.
    origin: str | None = None
    # The mean lengths of a log's requests, each at least 1.
    input_tokens: float | None = None
    output_tokens: float | None = None

    def __post_init__(self) -> None:
        if not (self.mean >= LEAST_RATE and self.peak <= MOST_RATE):
            span = f"{limit_text(LEAST_RATE)} to {limit_text(MOST_RATE)}"
            raise InputError(f"traffic must be from {span} requests a second")
        if round(self.mean / (self.peak or LEAST_RATE / 2), 9) > 1:
            raise InputError(f"the mean traffic, {self.mean:g}, is above the peak, {self.peak:g}")

    @property
    def text(self) -> str:
        """A value for --traffic that gives the same rates."""
        peak, mean, *hourly = (f"{rate:.12g}" for rate in (self.peak, self.mean, *self.hourly))
        if not hourly:
            return peak if peak == mean else f"peak={peak},mean={mean}"
        if self.hourly == Traffic.of_day_and_night(self.peak, min(self.hourly)).hourly:
            return f"peak={peak},night={hourly[0]}"
        rates = f"hourly={','.join(hourly)}"
        return rates if self.peak == max(self.hourly) else f"peak={peak},{rates}"

    @classmethod
    def of_hours(cls, rates: Sequence[float], peak: float | None = None) -> "Traffic":
        """The peak may be above every hour's rate, as it is on the busiest of several days."""
        if len(rates) != HOURS:
            raise InputError(
                f"hourly traffic needs {HOURS} rates, and this has {len(rates)}; write one rate "
                "without commas, like 1500 or 2.5"
            )
        if peak is not None and peak < max(rates):
            raise InputError(f"an hour's traffic, {max(rates):g}, is above the peak, {peak:g}")
        return cls(peak=peak or max(rates), mean=math.fsum(rates) / HOURS, hourly=tuple(rates))

    @classmethod
    def of_day_and_night(cls, peak: float, night: float) -> "Traffic":
        """A day whose rate rises and falls as a sine wave, so that its mean is halfway."""
        if night > peak:
            raise InputError(f"the traffic at night, {night:g}, is above the peak, {peak:g}")
        shares = (math.sin(math.pi * hour / HOURS) ** 2 for hour in range(HOURS))
        rates = [round(night + (peak - night) * share, 9) for share in shares]
        origin = f"A smooth daily cycle from {night:g} to {peak:g} is assumed."
        return replace(cls.of_hours(rates), origin=origin)


def request_lengths(traffic: Traffic | None, inputs: int, outputs: int) -> tuple[int, int]:
    """The input and output tokens to plan for. A log's mean replaces an `Unstated` length."""
    if traffic and traffic.input_tokens and isinstance(inputs, Unstated):
        inputs = round(traffic.input_tokens)
    if traffic and traffic.output_tokens and isinstance(outputs, Unstated):
        outputs = round(traffic.output_tokens)
    return inputs, outputs


def parse_traffic(text: str, folder: Path = Path()) -> Traffic:
    """Read one line of text, as --traffic takes it. A log's path counts from `folder`."""
    # A log's columns and model follow its name, as in "log.csv,time=received,model=m".
    for name, *options in ([text], re.split(r",\s*(\w+)=", text.removeprefix("path="))):
        if _is_file(path := folder / os.path.expanduser(name)):  # noqa: PTH111
            columns = dict(zip(options[::2], options[1::2], strict=True))
            model = columns.pop("model", None)
            return _of_log(path, columns, model)
    line = text.lower().strip(" {}")
    if re.fullmatch(rf"[\s\[]*{_RATE.pattern}\s*(?:[,;].*)?", line):
        line = ("hourly=" if re.search("[,;]", line) else "peak=") + line
    before, *pairs = re.split(r"[\s,;]*\b([a-z_]+)\s*[=:]\s*", line)
    if before or not pairs:
        raise InputError(f'"{text}" is neither a file nor a rate; give {_FORMS}')
    if len(texts := dict(zip(pairs[::2], pairs[1::2], strict=True))) < len(pairs) / 2:
        raise InputError(f'"{text}" gives a rate twice')
    hourly = texts.pop("hourly", None)
    return _of_rates(texts, None if hourly is None else re.split("[,;]", hourly.strip(" []")))


def read_traffic(node: YamlNode) -> Traffic:
    """Read a study's `traffic`. A path counts from the study's folder."""
    if not isinstance(node.value, dict | list):
        return parse_traffic(node.text, node.path.parent)
    keys = {"hourly": node} if isinstance(node.value, list) else node.mapping("traffic")
    if set(keys) - {"columns", "model"} == {"path"}:
        columns = keys["columns"].mapping("columns") if "columns" in keys else {}
        path = node.path.parent / Path(keys["path"].scalar("path")).expanduser()
        model = keys["model"].scalar("model") if "model" in keys else None
        return _of_log(path, {field: name.scalar(field) for field, name in columns.items()}, model)
    hours = keys.pop("hourly").plain(as_typed=True) if "hourly" in keys else None
    if not isinstance(hours, list | None):
        raise InputError(f"hourly takes a list of {HOURS} rates")
    texts = {key: str(value.plain(as_typed=True)) for key, value in keys.items()}
    return _of_rates(texts, hours and [*map(str, hours)])


def _of_rates(texts: dict[str, str], hourly: list[str] | None) -> Traffic:
    if unknown := next((key for key in texts if key not in KEYS), None):
        raise InputError(f'traffic has no key "{unknown}"{did_you_mean(unknown, KEYS)}')
    if sorted([*texts, *(() if hourly is None else ["hourly"])]) not in _KEY_SETS:
        raise InputError(
            "traffic takes a peak, alone or with one of mean, night and hourly; or only hourly; "
            "or in a study a path, alone or with columns and model"
        )
    rates = {key: _rate(text) for key, text in texts.items()}
    if hourly is not None:
        return Traffic.of_hours([*map(_rate, hourly)], rates.get("peak"))
    if "night" in rates:
        return Traffic.of_day_and_night(rates["peak"], rates["night"])
    return Traffic(peak=rates["peak"], mean=rates.get("mean", rates["peak"]))


def _of_log(path: Path, columns: dict[str, str], model: str | None = None) -> Traffic:
    """Only the figures are kept, so a later report does not need the log."""
    log = request_log.summarize(path, columns, model)
    means = log.mean_input_tokens, log.mean_output_tokens
    inputs, outputs = (None if mean is None else max(mean, 1) for mean in means)
    return Traffic(
        peak=log.peak,
        mean=log.mean,
        hourly=log.hourly,
        origin=log.text,
        input_tokens=inputs,
        output_tokens=outputs,
    )


def _is_file(path: Path) -> bool:
    """Unlike Path.is_file, this does not fail on a list of rates that is too long for a name."""
    return os.path.isfile(path)  # noqa: PTH113


def _rate(text: str) -> float:
    if not (match := _RATE.fullmatch(text.strip())):
        raise InputError(f'"{text:.40}" is not a number of requests a second, like 40 or 0.5')
    return float(match[1] + (match[2] or ""))
