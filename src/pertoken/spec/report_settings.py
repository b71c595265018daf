"""Prices, the SLO and the other settings of a report. They never change what a run stores."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import asdict, replace

from pertoken.errors import ColumnsError, InputError, did_you_mean
from pertoken.spec import price, price_lookup
from pertoken.spec.document import YamlNode
from pertoken.spec.family import inferred_family
from pertoken.spec.price import Price
from pertoken.spec.price_api import ANY_MODEL, ApiPrice, read_api_prices
from pertoken.spec.price_sheet import read_sheet
from pertoken.spec.traffic import Traffic, parse_traffic, read_traffic
from pertoken.spec.values import Spec, parse_seconds, parse_share
from pertoken.spec.workload import Workload

__all__ = [
    "ANY_MODEL",
    "ApiPrice",
    "Price",
    "ReportSettings",
    "from_flags",
    "parse_slo",
    "read_report_settings",
]

LATENCIES = ("ttft", "tpot", "itl", "e2el")
SPECIAL_LATENCIES = ("visible_ttft", "planned_ttft", "planned_e2el", "first_ttft", "return_ttft")
LATENCY_MEANINGS = {
    "ttft": "The time to first token (TTFT), from sending a request to its first token.",
    "tpot": "The time per output token (TPOT) of a request, after its first token.",
    "itl": "The inter-token latency (ITL), which is the gap between two chunks of a reply.",
    "e2el": "The end-to-end latency (E2EL), from sending a request to its last token.",
    "visible_ttft": "The time to the first text that is not reasoning.",
    "planned_ttft": "The TTFT from when the request was due, so with any wait in the client.",
    "planned_e2el": "The E2EL from when the request was due, so with any wait in the client.",
    "first_ttft": "The TTFT of the first turn of a conversation.",
    "return_ttft": "The TTFT of the later turns of a conversation.",
}
LIMITS = (
    *(f"{stat}_{name}" for name in LATENCIES for stat in ("mean", "median", "p90", "p95", "p99")),
    *(f"{stat}_{name}" for name in SPECIAL_LATENCIES for stat in ("median", "p99")),
)
# The one limit that is a minimum, in tokens a second.
SPEED_LIMIT = "tokens_per_s_per_user"
_NAMES = (*LIMITS, SPEED_LIMIT)
_LEAST_UTILIZATION = 1e-6


class ReportSettings(Spec, frozen=True, kw_only=True):
    """A field that is None inherits its value from the study."""

    prices: dict[str, Price] = {}
    """The price of each GPU, host, `cpu`, `folder` or `redis`, like `{h100: 1.91}`, or the name of
    a price sheet. Type: map or file."""
    # The latencies are in seconds.
    slo: dict[str, float] = {}
    """The limits that a run must meet to win, like `{p99_ttft: 2s}`."""
    bill: Literal["host", "used"] | None = None
    """Whether you pay for every GPU of the host, or only for those that served. Default: `host`."""
    utilization: float | None = None
    """The share of the paid hours that are spent serving at the measured throughput. Type: share.
    Default: 100%."""
    input_price_ratio: float | None = None
    """An input token's price as a share of an output token's. It splits the cost between them where
    the runs cannot. Type: share. Default: 0.25."""
    api_prices: dict[str, ApiPrice] = {}
    """An API's price to compare with, or one under each model's name. A price may also be written
    as `0.15/0.60`, or as `PROVIDER/MODEL` to look it up. Type: map or text."""
    traffic: Traffic | None = None
    """The requests a second that you must serve. Set-ups are then ranked by the monthly bill of the
    fleet that serves them. Type: number, map or file."""
    headroom: float | None = None
    """The share by which a fleet's capacity must exceed the peak traffic. Type: share. Default:
    20%."""

    def __post_init__(self) -> None:
        for name, seconds in self.slo.items():
            if name not in _NAMES:
                raise InputError(f'there is no limit "{name}"{did_you_mean(name, _NAMES)}')
            if not seconds > 0:
                raise InputError(f"the limit on {name} must be above zero")
        if self.utilization is not None and not _LEAST_UTILIZATION <= self.utilization <= 1:
            raise InputError(f"a utilization is above 0 and at most 1, not {self.utilization}")

    def over(self, base: "ReportSettings") -> "ReportSettings":
        """These settings, with the values of `base` for whatever they leave unset."""
        offset = 1 + max((each.layer for each in base.prices.values()), default=-1)
        prices = {key: replace(own, layer=own.layer + offset) for key, own in self.prices.items()}
        api_base = {} if ANY_MODEL in self.api_prices else base.api_prices
        return replace(
            replace(base, **{key: v for key, v in asdict(self).items() if v is not None}),
            prices=base.prices | prices,
            slo=base.slo | self.slo,
            api_prices=api_base | self.api_prices,
        )

    def api_price(self, model: str | None, family: str | None = None) -> ApiPrice | None:
        """A model's own API price, or else that of its family, or else the one for all."""
        wanted = family and family.casefold()
        kin = (key for key in self.api_prices if inferred_family(key).casefold() == wanted)
        keys = (model or ANY_MODEL, *kin, ANY_MODEL)
        return next((self.api_prices[key] for key in keys if key in self.api_prices), None)

    def for_hosts(self, hosts: Iterable[str | None]) -> "ReportSettings":
        """These settings, once it is known which price keys are names of hosts."""
        return replace(self, prices=price_lookup.for_hosts(self.prices, hosts))


def latency_limits(slo: Mapping[str, float]) -> dict[str, float]:
    """An SLO with only limits in seconds. A speed per user is a limit on the median TPOT."""
    limits = {name: limit for name, limit in slo.items() if name != SPEED_LIMIT}
    if speed := slo.get(SPEED_LIMIT):
        limits["median_tpot"] = min(limits.get("median_tpot", 1 / speed), 1 / speed)
    return limits


def check_slo(slo: Mapping[str, float], workload: Workload) -> None:
    """Refuse a limit that no run of this workload could be judged by."""
    if not workload.generates and (names := [name for name in slo if not name.endswith("e2el")]):
        raise InputError(
            f"the SLO limits {', '.join(names)}, but {workload.endpoint} requests generate no "
            "tokens; limit their whole latency instead, like p99_e2el=500ms"
        )


def allowed_share(name: str) -> float:
    """The share of requests that a limit like p99_ttft lets exceed it. A mean lets half."""
    statistic = name.partition("_")[0]
    return 1 - int(statistic[1:]) / 100 if statistic.startswith("p") else 0.5


def read_report_settings(keys: dict[str, YamlNode]) -> ReportSettings:
    """Read the keys of a study that are fields of ReportSettings."""
    settings = ReportSettings()
    for key, node in keys.items():
        if key in ReportSettings.__struct_fields__ and node.value is not None:
            with node.located():
                settings = replace(settings, **{key: _read_setting(key, node)})
    return settings


def from_flags(
    prices: Sequence[str] = (),
    sheet: Path | None = None,
    slo: Sequence[str] = (),
    *,
    utilization: str | None = None,
    bill: str | None = None,
    api_price: str | None = None,
    input_price_ratio: str | None = None,
    traffic: str | None = None,
    headroom: str | None = None,
) -> ReportSettings:
    """Parse the report flags. A --price overrides the sheet given with --prices."""
    settings = ReportSettings(
        prices=_price_flags(prices),
        slo=parse_slo(slo),
        bill=None if bill is None else _bill(bill),
        utilization=None if utilization is None else _utilization(utilization),
        input_price_ratio=None if input_price_ratio is None else _ratio(input_price_ratio),
        api_prices={} if api_price is None else {ANY_MODEL: ApiPrice.parse(api_price)},
        traffic=None if traffic is None else _traffic_flag(traffic),
        headroom=None if headroom is None else _headroom(headroom),
    )
    return settings.over(ReportSettings(prices=read_sheet(sheet))) if sheet else settings


def parse_slo(texts: Sequence[str]) -> dict[str, float]:
    """Read limits like "p99_ttft=2s". One text may hold several, separated by commas."""
    limits = {}
    for text in (part for whole in texts for part in re.split(r",\s*(?=[A-Za-z])", whole)):
        name, *limit = re.split(r"([<>]=?|[=:])", text, maxsplit=1)
        if not limit:
            raise InputError(f'--slo "{text}" has no limit; write it like p99_ttft=2s')
        try:
            is_minimum = _limit_name(name) == SPEED_LIMIT
            if limit[0][0] == ("<" if is_minimum else ">"):
                raise InputError(f"this limit is a {'minimum' if is_minimum else 'maximum'}; use =")
            limits[_limit_name(name)] = _limit(name, limit[1])
        except InputError as error:
            raise InputError(f"--slo {text}: {error}") from None
    return limits


def _read_setting(key: str, node: YamlNode) -> object:
    if key == "prices":
        if isinstance(node.value, str):
            return read_sheet(node.path.parent / Path(node.text).expanduser())
        return price.read_prices(node)
    if key == "api_prices":
        return read_api_prices(node)
    if key == "slo":
        return _read_slo(node)
    if key == "traffic":
        return read_traffic(node)
    parsers = {
        "bill": _bill,
        "utilization": _utilization,
        "input_price_ratio": _ratio,
        "headroom": _headroom,
    }
    return parsers[key](node.scalar(key))


def _read_slo(node: YamlNode) -> dict[str, float]:
    limits = {}
    for name, limit in node.mapping("slo").items():
        with limit.located():
            limits[_limit_name(name)] = _limit(name, limit.text)
    return limits


def _limit_name(text: str) -> str:
    name = re.sub(r"[\s-]+", "_", text.strip().lower()).removesuffix("_ms").replace("p50", "median")
    if name not in _NAMES:
        likely = f"p99_{name}" if f"p99_{name}" in LIMITS else name
        raise InputError(f'there is no limit "{text}"{did_you_mean(likely, _NAMES)}')
    return name


def _limit(name: str, text: str) -> float:
    if _limit_name(name) == SPEED_LIMIT:
        match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*((tok|tokens)?/s)?", text.strip())
        if not match or not float(match[1]):
            raise InputError(f'a speed is a number of tokens a second above zero, not "{text}"')
        return float(match[1])
    unit_in_name = name.strip().lower().endswith("_ms") and text.strip()[-1:].isdigit()
    seconds = parse_seconds(f"{text}ms" if unit_in_name else text)
    if not seconds:
        raise InputError("a latency limit must be above zero")
    return seconds


def _price_flags(texts: Sequence[str]) -> dict[str, Price]:
    prices: dict[str, Price] = {}
    for text in texts:
        if text.count("=") != 1:
            raise InputError(f'--price "{text}": give one GPU and its price, like h100=1.91')
        key, amount = text.split("=")
        try:
            price.add_price(prices, key, price.parse_price(amount, price.count_in(key)))
        except InputError as error:
            raise InputError(f"--price {text}: {error}") from None
    return prices


def _traffic_flag(text: str) -> Traffic:
    try:
        return parse_traffic(text)
    except ColumnsError as error:
        how = "In the flag, columns follow the file, like log.csv,time=NAME,time_format=ms"
        raise InputError(f"--traffic: {error}. {how}") from None
    except InputError as error:
        raise InputError(f"--traffic: {error}") from None


def _bill(text: str) -> Literal["host", "used"]:
    if text.lower() not in ("host", "used"):
        raise InputError(f'bill cannot be "{text}"{did_you_mean(text, ["host", "used"])}')
    return "host" if text.lower() == "host" else "used"


def _utilization(text: str) -> float:
    share = parse_share(text)
    if share is None or not _LEAST_UTILIZATION <= share <= 1:
        raise InputError(
            f'a utilization is above 0 and at most 100%, like 60% or 0.6; not "{text}"'
        )
    return share


def _headroom(text: str) -> float:
    share = parse_share(text)
    # A bare 20 or 1.2 probably means 20%, and would multiply the fleet.
    if share is None or (share >= 1 and "%" not in text):
        raise InputError(f'headroom is written like 20% or 0.2; not "{text}"')
    return share


def _ratio(text: str) -> float:
    if (share := parse_share(text)) is None:
        raise InputError(f'an input price ratio is written like 0.25 or 25%; not "{text}"')
    return share
