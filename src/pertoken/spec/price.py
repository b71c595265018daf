"""Prices of hardware, and the parsers for the ways in which people write them."""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from pertoken import catalog
from pertoken.catalog.counts import split_count
from pertoken.errors import InputError, did_you_mean
from pertoken.spec.document import YamlNode
from pertoken.spec.values import Spec
from pertoken.units import usd_text

HOURS_PER_MONTH = 730
MOST_PRICES = 1000
_OWNED_FIELDS = {
    "purchase": "What owned hardware cost, in US dollars, in place of `price`. Type: number.",
    "lifetime": "The time over which the purchase is spread, like `3y`. Type: text.",
    "watts": "What the GPUs draw under load, if the run did not measure it. Type: number.",
    "other_watts": (
        "The watts that the rest of the machine draws at all hours. Type: number. Default: 0."
    ),
    "pue": "Power usage effectiveness, which multiplies the electricity. Type: number. Default: 1.",
    "electricity": "The price of a kWh, in US dollars. Type: number.",
}
FIELDS = {
    "price": (
        "The rent in US dollars: `1.91` for a GPU-hour, or with a unit, like `99/month` or "
        "`15.28/machine-hour`. Type: number or text."
    ),
    "per": (
        "The unit, if the amount has none, like `machine-hour`. Type: text. Default: one GPU for "
        "an hour."
    ),
    "source": "Where the price came from. Reports show it. Type: text.",
    "date": "When the price was valid. Reports show it. Type: text.",
    **_OWNED_FIELDS,
}
NO_PRICE = (
    *("", "-", "–", "—", "n/a", "na", "nan", "none", "null", "tbd"),
    *("contact sales", "contact us", "on request", "sold out", "unavailable"),
)
_HOURS = {
    **dict.fromkeys(("s", "sec", "second"), 1 / 3600),
    **dict.fromkeys(("min", "minute"), 1 / 60),
    **dict.fromkeys(("h", "hr", "hour", "hourly"), 1),
    **dict.fromkeys(("d", "day", "daily"), 24),
    **dict.fromkeys(("wk", "week", "weekly"), 168),
    **dict.fromkeys(("mo", "month", "monthly"), HOURS_PER_MONTH),
    **dict.fromkeys(("y", "yr", "year", "yearly"), 12 * HOURS_PER_MONTH),
}
_GPU_WORDS = ("gpu", "card", "accelerator")
_MACHINE_WORDS = ("machine", "node", "host", "server", "instance", "vm")
_IGNORED_WORDS = ("usd", "us", "dollar", "per", "a", "an", "in")
_NUMBER = re.compile(r"(?:us ?\$|usd|\$)?\s*(\.?\d[\d.,' ]*(?:e[-+]?\d{1,2}\b)?)(.*)", re.S)
_OTHER_CURRENCY = re.compile(
    r"[€£¥₹₽₩]|\beuros?\b|\b(?:eur|gbp|jpy|cny|rmb|inr|chf|cad|aud)\b|\b(?:ca?|au?)\$"
)
LONGEST_VALUE = 200
_LARGEST_NUMBER = 1e12


class Power(Spec, frozen=True, kw_only=True):
    """The electricity of owned hardware. Like its price, the watts are per GPU or per machine."""

    usd_per_kwh: float
    pue: float = 1.0
    # What the GPUs draw under load. A run's measured energy is used instead, if it has any.
    watts: float | None = None
    # What the rest of the machine draws, whether it is serving or not.
    other_watts: float = 0.0


class Price(Spec, frozen=True, kw_only=True):
    # The rent, or the purchase price spread over the lifetime.
    usd_per_hour: float
    per: Literal["gpu", "machine"] = "gpu"
    source: str | None = None
    date: str | None = None
    power: Power | None = None
    # The precedence: a flag's price has a higher layer than a study's, and wins even if the
    # study's key matches the GPU more closely.
    layer: int = 0
    # How many GPUs the amount pays for, if the key states a count, as "8x H100" does.
    gpus: float | None = None
    # How pertoken arrived at the amount, if it chose among offers or divided a machine's price.
    note: str | None = None

    @property
    def origin(self) -> str:
        return ", ".join(filter(None, (self.source, self.note)))

    def per_gpu(self) -> "Price":
        """One GPU's share of a price for a stated number of GPUs."""
        if not (count := self.gpus):
            return self
        share = f"{usd_text(self.usd_per_hour)} an hour for {count:g} GPUs" if count > 1 else None
        if power := self.power:
            watts = power.watts and power.watts / count
            power = replace(power, watts=watts, other_watts=power.other_watts / count)
        return replace(
            self,
            usd_per_hour=self.usd_per_hour / count,
            per="gpu",
            power=power,
            gpus=None,
            note=", ".join(filter(None, (self.note, share))) or None,
        )


def read_prices(node: YamlNode) -> dict[str, Price]:
    prices: dict[str, Price] = {}
    for key, value in node.mapping("prices").items():
        with value.located():
            fields = value.value if isinstance(value.value, dict) else {"price": value}
            texts = {re.sub("[ -]", "_", k.lower()): v.scalar(k) for k, v in fields.items()}
            add_price(prices, key, price_of(texts, count=count_in(key)))
    return prices


def add_price(prices: dict[str, Price], key: str, price: Price) -> None:
    """Add a price, unless the same GPU already has a different one under any spelling."""
    check_key(key := key.strip(), len(prices))
    for other, theirs in prices.items():
        if catalog.coverage(other) == catalog.coverage(key) and theirs != price:
            raise InputError(f'"{key}" already has another price, as "{other}"; keep one of them')
    prices[key] = price


def check_key(key: str, others: int = 0) -> None:
    if not key.strip():
        raise InputError("this price names no GPU")
    if len(key) > LONGEST_VALUE or others >= MOST_PRICES:
        raise InputError(
            f"prices are limited to {MOST_PRICES:,}, and a name to {LONGEST_VALUE} characters"
        )


def count_in(key: str) -> float | None:
    """The number of GPUs that a key like "8x H100" states."""
    check_key(key)
    if (count := split_count(key.strip())[1]) is not None and count < 1:
        raise InputError(f'"{key}" is less than one GPU; give the price of a whole one')
    return count


def parse_price(text: str, count: float | None = None) -> Price:
    """Read "1.91", "$99/month" or "15.28 per machine-hour"."""
    return price_of({"price": text}, count=count)


def price_of(
    given: Mapping[str, str], mark: str | None = None, count: float | None = None
) -> Price:
    """Parse a price from the text of its FIELDS. `mark` is the decimal mark, if that is known.

    With a `count`, the amount is for that many GPUs together, unless its unit says "per GPU".
    """
    if unknown := [name for name in given if name not in FIELDS]:
        raise InputError(f'a price has no "{unknown[0]}"{did_you_mean(unknown[0], FIELDS)}')
    fields = {name: text.strip() for name, text in given.items() if text.strip()}
    if ("price" in fields) == ("purchase" in fields):
        raise InputError("give either a price, like 1.91 or 99/month, or a purchase and a lifetime")
    owned = "purchase" in fields
    amount, words = _quantity(fields["purchase" if owned else "price"], mark)
    hours, per = _unit(f"{words} {fields.get('per', '')}")
    if owned and hours:
        raise InputError("a purchase is paid once; give its period as a lifetime, like 3y")
    if not owned and (extra := [name for name in _OWNED_FIELDS if name in fields]):
        raise InputError(f"{extra[0]} belongs to owned hardware; give a purchase, not a price")
    hours = _lifetime(fields.get("lifetime", ""), mark) if owned else hours or 1
    return Price(
        usd_per_hour=amount / hours,
        per=per or "gpu",
        gpus=1 if count and per == "gpu" else count,
        source=fields.get("source"),
        date=fields.get("date"),
        power=_power(fields, mark) if owned else None,
    )


def is_unit_word(word: str) -> bool:
    return word in (*_HOURS, *_GPU_WORDS, *_MACHINE_WORDS, *_IGNORED_WORDS)


def stated_per(text: str) -> Literal["gpu", "machine"] | None:
    """Whether a unit says that a price is per GPU or per machine."""
    words = {word.removesuffix("s") for word in re.findall("[a-z]+", text.lower())}
    if words.intersection(_MACHINE_WORDS):
        return "machine"
    return "gpu" if words.intersection(_GPU_WORDS) else None


def names_period(text: str) -> bool:
    return any(word.removesuffix("s") in _HOURS for word in re.findall("[a-z]+", text.lower()))


def refuse_other_currency(text: str) -> None:
    if _OTHER_CURRENCY.search(text.lower()):
        raise InputError(f'"{text.strip()}" is not in US dollars; convert it')


def _lifetime(text: str, mark: str | None) -> float:
    amount, words = _quantity(text, mark) if text else (0, "")
    hours, _ = _unit(words)
    if not hours or amount * hours < 1:
        raise InputError("a purchase needs a lifetime with its unit, like 3y or 36 months")
    return amount * hours


def _power(fields: Mapping[str, str], mark: str | None) -> Power | None:
    units = {"electricity": "kwh", "watts": "w", "other_watts": "w", "pue": ""}
    given = {k: plain_number(fields[k], unit, mark) for k, unit in units.items() if k in fields}
    if not given:
        return None
    if "electricity" not in given:
        raise InputError(f"{next(iter(given))} needs electricity, in dollars per kWh")
    if given.get("pue", 1) < 1:
        raise InputError("a PUE is at least 1")
    return Power(usd_per_kwh=given.pop("electricity"), **given)


def plain_number(text: str, unit: str = "", mark: str | None = None) -> float:
    amount, rest = _quantity(text, mark)
    if set(re.findall(r"[^\s/$]+", rest)) - {unit, *_IGNORED_WORDS}:
        raise InputError(f'"{text}" should be a plain number')
    return amount


def _quantity(text: str, mark: str | None) -> tuple[float, str]:
    """The number at the start of a text, and the words after it."""
    if len(text) > LONGEST_VALUE:
        raise InputError(f"a value is limited to {LONGEST_VALUE} characters")
    refuse_other_currency(text)
    match = _NUMBER.fullmatch(" ".join(text.lower().replace("\u2019", "'").split()).lstrip("+'"))
    if not match:
        raise InputError(f'"{text}" is not an amount; write a number of zero or more, like 1.91')
    amount = _number(match[1].strip(), mark)
    if amount > _LARGEST_NUMBER:
        raise InputError(f'"{text}" is too large')
    return amount, match[2]


def _number(text: str, mark: str | None) -> float:
    """Read a number with either decimal mark, and refuse an ambiguous one like 1,460."""
    readings = {}
    for decimal, group in (".,", ",."):
        whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+)"
        if re.fullmatch(rf"{whole}(?:[{decimal}]\d*)?(?:e[-+]?\d+)?", text):
            readings[decimal] = float(re.sub(f"[{group}' ]", "", text).replace(decimal, "."))
    if not readings:
        raise InputError(f'"{text}" is not a number')
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    # Where nothing else is known, a point is a decimal point; a comma could be either.
    if mark in readings or (mark is None and "." in text):
        return readings[mark or "."]
    low, high = sorted(readings.values())
    raise InputError(f'"{text}" could be {low:g} or {high:g}; write {high:g}, or {low:.4f}')


def _unit(text: str) -> tuple[float | None, Literal["gpu", "machine"] | None]:
    """The hours that a price covers and whether it is per GPU or per machine, where stated."""
    typed = re.findall(r"[^\s/$()_-]+", text.lower())
    words = {word if is_unit_word(word) else word.removesuffix("s") for word in typed}
    if unknown := [word for word in words if not is_unit_word(word)]:
        raise InputError(
            f'"{unknown[0]}" is not a unit of a price; write it like 1.91, 99/month or '
            "15.28/machine-hour"
        )
    hours = {_HOURS[word] for word in words if word in _HOURS}
    per = stated_per(" ".join(words))
    if len(hours) > 1 or (per == "machine" and not words.isdisjoint(_GPU_WORDS)):
        raise InputError(f"this price has units that disagree: {', '.join(typed)}")
    return next(iter(hours), None), per
