"""What a run's hardware costs per hour, and what its tokens cost per million.

The page's cost.js and the workbook's formulas repeat this arithmetic. Tests hold them to it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pertoken import catalog
from pertoken.records.finding import Finding
from pertoken.records.run import Run
from pertoken.results.row import Row
from pertoken.spec.price import HOURS_PER_MONTH, Price
from pertoken.spec.price_lookup import ANY_STORE, STORES, find_price
from pertoken.spec.report_settings import ApiPrice, ReportSettings
from pertoken.spec.trial import Gpus

INPUT_PRICE_RATIO = 0.25
# For each cost, the throughput by which the hourly price is divided.
THROUGHPUT_OF = {
    "usd_per_million_output": "output_throughput",
    "usd_per_million_total": "total_token_throughput",
}
gpu_label = lru_cache(1024)(catalog.label)


class Hardware(Struct, frozen=True):
    """What a row does not say about its hardware: the number of machines, and of each GPU kind."""

    gpus: tuple[Gpus, ...]
    used: tuple[Gpus, ...] = ()
    machines: int = 1
    count_assumed: bool = False

    @classmethod
    def of_run(cls, run: Run) -> "Hardware":
        gpus = run.trial.gpus or run.used_gpus
        return cls(gpus, run.used_gpus, len(run.machines) or 1, run.gpu_count_assumed)

    def used_of(self, gpus: Gpus) -> int | None:
        if not self.used:
            return gpus.count
        return sum(used.count or 0 for used in self.used if used.kind == gpus.kind)


class Charge(Struct, frozen=True, kw_only=True):
    """A line of the bill: quantity × price.usd_per_hour, plus electricity."""

    # A kind of GPU, or the tier of a KV store.
    item: str | None
    # The key of ReportSettings.prices that gave the price.
    key: str | None = None
    price: Price | None = None
    # The host, if the price is that host's own.
    host: str | None = None
    # The number of GPUs, machines or stores, whichever the price is for. The default is GPUs.
    quantity: float | None = None
    # The number of GPUs that this line pays for, which is 0 for a store.
    gpus: int | None = None
    # Idle electricity is paid at all hours, and busy electricity only while serving. The latter
    # is None if the power draw of owned hardware is unknown.
    idle_electricity_usd_per_hour: float = 0.0
    busy_electricity_usd_per_hour: float | None = 0.0

    @property
    def is_store(self) -> bool:
        return self.item in STORES

    @property
    def is_owned(self) -> bool:
        return bool(self.price and self.price.power)


class Bill(Struct, frozen=True):
    """What a set-up costs by the hour. A hosted API's has no charges, and so no hourly price."""

    charges: tuple[Charge, ...]
    utilization: float = 1.0
    count_assumed: bool = False

    @property
    def hardware_label(self) -> str:
        """Like "8×H100 SXM". It is empty if the GPUs are unknown."""
        return " + ".join(
            (f"{each.gpus}×" if each.gpus and each.item != "cpu" else "") + gpu_label(each.item)
            for each in self.charges
            if each.item and not each.is_store
        )

    @property
    def electricity_usd_per_hour(self) -> float | None:
        if any(c.busy_electricity_usd_per_hour is None for c in self.charges if c.gpus != 0):
            return None
        idle = sum(charge.idle_electricity_usd_per_hour for charge in self.charges)
        return idle + self.busy_usd_per_hour * self.utilization

    @property
    def busy_usd_per_hour(self) -> float:
        return sum(charge.busy_electricity_usd_per_hour or 0 for charge in self.charges)

    @property
    def rent_usd_per_hour(self) -> float | None:
        """None unless every GPU has a price. A store without one is left out, with a finding."""
        total = 0.0
        for charge in self.charges:
            if charge.price and charge.quantity:
                total += charge.price.usd_per_hour * charge.quantity
            elif not charge.is_store:
                return None
        return total if self.charges else None

    @property
    def fixed_usd_per_hour(self) -> float | None:
        """What is paid whether it serves or not: the rent, and idle electricity."""
        usd = self.usd_per_hour
        return None if usd is None else usd - self.busy_usd_per_hour * self.utilization

    @property
    def usd_per_hour(self) -> float | None:
        rent, electricity = self.rent_usd_per_hour, self.electricity_usd_per_hour
        return None if rent is None or electricity is None else rent + electricity


def bill_of(row: Row, settings: ReportSettings, hardware: Hardware | None = None) -> Bill:
    """Without `hardware`, the row is taken to describe one machine with one kind of GPU."""
    used = (Gpus(row.gpu, row.gpus_used),) if row.gpus_used else ()
    hardware = hardware or Hardware((Gpus(row.gpu, row.gpu_count),), used)
    charges = [
        _gpu_charge(row, settings, hardware, g) for g in hardware.gpus or (Gpus(None, None),)
    ]
    charges = [charge for charge in charges if charge.gpus != 0] or charges
    if row.kv_cache in STORES:
        key, price = find_price(settings.prices, (row.kv_cache, ANY_STORE), None)
        store = Charge(item=row.kv_cache, key=key, price=price, quantity=1, gpus=0)
        charges.append(_with_electricity(store, None, 1))
    return Bill(tuple(charges), settings.utilization or 1.0, hardware.count_assumed)


def priced(row: Row, settings: ReportSettings, bill: Bill | None = None) -> Row:
    """The row with its costs, or with a finding that says what is missing."""
    bill = bill or bill_of(row, settings)
    prices = [charge.price for charge in bill.charges if charge.price]
    counts, usd = [charge.gpus for charge in bill.charges], bill.usd_per_hour
    per_million = {
        key: usd / _millions_per_hour(speed * bill.utilization)
        for key, throughput in THROUGHPUT_OF.items()
        if usd is not None and (speed := getattr(row, throughput))
    }
    row = replace(
        row,
        gpu_count=None if None in counts else sum(count or 0 for count in counts),
        usd_per_hour=usd,
        utilization=bill.utilization,
        price_source="; ".join(dict.fromkeys(p.origin for p in prices if p.origin)) or None,
        price_date="; ".join(dict.fromkeys(p.date for p in prices if p.date)) or None,
        **per_million,
    )
    ratio = INPUT_PRICE_RATIO if settings.input_price_ratio is None else settings.input_price_ratio
    row = _against_api(split(row, ratio, "ratio"), settings, bill)
    return row.with_findings(_findings(row, bill))


def priced_per_token(row: Row, api: ApiPrice) -> Row:
    """The row of a hosted API. As for hardware, each of the two costs divides the whole bill."""
    row = replace(row, price_source=api.source, price_date=api.date)
    inputs, total, _ = token_rates(row)
    if inputs is None or not total:
        return row
    cached = row.local_cache_hit_rate or 0
    usd, outputs = api.per_million(inputs, total, cached), total - inputs
    return replace(
        row,
        usd_per_million_total=usd,
        usd_per_million_output=usd * total / outputs if outputs else None,
        split_usd_per_million_input=api.per_million(1, 1, cached),
        split_usd_per_million_output=api.output if outputs else None,
    )


def split(row: Row, ratio: float | None, method: Literal["fitted", "ratio"]) -> Row:
    """Split the bill so that an input token costs `ratio` times as much as an output token."""
    if row.hosted:
        return row
    if row.input_only:
        return replace(row, split_usd_per_million_input=row.usd_per_million_total)
    usd, inputs = row.usd_per_million_output, billed_input_throughput(row)
    if ratio is None or usd is None or inputs is None or not row.output_throughput:
        return row
    output = usd / (1 + ratio * inputs / row.output_throughput)
    return replace(
        row,
        split_usd_per_million_input=output * ratio,
        split_usd_per_million_output=output,
        split_method=method,
    )


def billed_input_throughput(row: Row) -> float | None:
    """Total less output, so that split prices add up even if an import's figures are rounded."""
    if row.input_only:
        return row.total_token_throughput
    if row.total_token_throughput is None or row.output_throughput is None:
        return None
    return max(row.total_token_throughput - row.output_throughput, 0)


def sustained_rate(row: Row) -> float | None:
    """The requests a second that a run has shown it can serve.

    More requests may end in a steady window than arrive in it, which shows no more capacity.
    """
    if row.basis == "steady" and row.request_rate and row.request_throughput:
        return min(row.request_throughput, row.request_rate)
    return row.request_throughput


def token_rates(row: Row) -> tuple[float | None, float | None, float | None]:
    """The input and total tokens a second, as an API would bill them, and the requests they are of.

    A steady window's throughput includes parts of requests, so it is not quite in proportion.
    """
    lengths = (row.mean_input_tokens or 0, 0) if row.input_only else row.mean_lengths
    if (rate := sustained_rate(row)) and row.basis == "steady" and lengths:
        return rate * lengths[0], rate * sum(lengths), rate
    return billed_input_throughput(row), row.total_token_throughput, rate


def tie_price(row: Row, bill: Bill, usd_per_million: float) -> float | None:
    """The price per GPU-hour that gives this cost."""
    if not row.ranked_throughput:
        return None
    budget = usd_per_million * _millions_per_hour(row.ranked_throughput * bill.utilization)
    return gpu_price_within(bill, budget - bill.busy_usd_per_hour * bill.utilization)


def gpu_price_within(bill: Bill, fixed_usd_per_hour: float) -> float | None:
    """The price per GPU-hour that gives this fixed cost. Electricity and a store keep theirs."""
    gpus = [charge.gpus for charge in bill.charges if not charge.is_store]
    if len(gpus) != 1 or not gpus[0] or bill.electricity_usd_per_hour is None:
        return None
    stores = Bill(tuple(charge for charge in bill.charges if charge.is_store)).rent_usd_per_hour
    idle = sum(charge.idle_electricity_usd_per_hour for charge in bill.charges)
    left = fixed_usd_per_hour - (stores or 0) - idle
    return left / gpus[0] if left >= 0 else None


def _millions_per_hour(tokens_per_s: float) -> float:
    return tokens_per_s * 3600 / 1e6


def _gpu_charge(row: Row, settings: ReportSettings, hardware: Hardware, gpus: Gpus) -> Charge:
    used = hardware.used_of(gpus)
    count = used if settings.bill == "used" else gpus.count
    key, price = find_price(settings.prices, (row.host,), gpus.kind)
    quantity: float | None = count
    if price and price.per == "machine":
        on_host = sum(other.count or 0 for other in hardware.gpus)
        quantity = hardware.machines * (count / on_host if count is not None and on_host else 1)
    by_kind = find_price(settings.prices, (), gpus.kind)[0]
    host = row.host if key != by_kind else None
    charge = Charge(item=gpus.kind, key=key, price=price, host=host, quantity=quantity, gpus=count)
    all_used = sum(hardware.used_of(other) or 0 for other in hardware.gpus)
    share = used / all_used if used is not None and all_used else 1
    measured = None if row.mean_watts is None else row.mean_watts * share
    return _with_electricity(charge, measured, used / count if used is not None and count else 1)


def _with_electricity(charge: Charge, measured_watts: float | None, busy_share: float) -> Charge:
    if not charge.price or not (power := charge.price.power) or not charge.quantity:
        return charge
    usd_per_watt_hour = power.usd_per_kwh * power.pue / 1000
    stated = None if power.watts is None else power.watts * charge.quantity * busy_share
    watts = stated if measured_watts is None else measured_watts
    return replace(
        charge,
        idle_electricity_usd_per_hour=power.other_watts * charge.quantity * usd_per_watt_hour,
        busy_electricity_usd_per_hour=None if watts is None else watts * usd_per_watt_hour,
    )


def _against_api(row: Row, settings: ReportSettings, bill: Bill) -> Row:
    api = settings.api_price(row.model, row.family)
    inputs, total, _ = token_rates(row)
    if not api or inputs is None or not total:
        return row
    theirs = api.per_million(inputs, total)
    volume = _break_even(bill, _millions_per_hour(total), theirs)
    return replace(
        row, api_usd_per_million_total=theirs, break_even_million_tokens_per_month=volume
    )


def _break_even(bill: Bill, millions_per_hour: float, api_usd_per_million: float) -> float | None:
    if (fixed := bill.fixed_usd_per_hour) is None:
        return None
    saved = api_usd_per_million - bill.busy_usd_per_hour / millions_per_hour
    # More hardware brings more cost, so a volume beyond what it serves never breaks even.
    if saved <= 0 or fixed / saved > millions_per_hour * bill.utilization:
        return None
    return fixed * HOURS_PER_MONTH / saved


def _findings(row: Row, bill: Bill) -> Iterator[Finding]:
    for charge in bill.charges:
        if missing := _missing(charge):
            yield Finding("unpriced", "info", *missing)
    per_gpu = [c for c in bill.charges if c.price and c.price.per == "gpu" and c.item != "cpu"]
    if bill.count_assumed and per_gpu and row.usd_per_hour:
        yield Finding(
            "gpu-count-assumed",
            "warning",
            f"The cost is for {bill.hardware_label}, because one GPU was assumed behind each URL "
            "that was given no count. If the server uses more, the cost is too low.",
            "Give bench --gpu-count (and --prefill-gpu-count for prefill servers), or price the "
            f"whole server: --price {per_gpu[0].item}=USD/machine-hour.",
        )
    if row.usd_per_hour and row.gpus_used and row.gpus_used < (row.gpu_count or 0):
        yield Finding(
            "gpus-unused",
            "info",
            f"The cost covers all {row.gpu_count} GPUs of the host; the run used {row.gpus_used}.",
            "Add replicas, or set `bill: used` to pay only for the GPUs that served.",
        )


def _missing(charge: Charge) -> tuple[str, str] | None:
    """What this line lacks to have a cost, and how to supply it."""
    if charge.is_store and not charge.price:
        return (
            f"The {charge.item} store has no price, so the cost leaves it out.",
            f"Give one, like --price {charge.item}=50/month, or 0 if it is free.",
        )
    if charge.item is None and not charge.price:
        return (
            "The GPU is unknown, so the run has no cost.",
            "Name it with --gpu and --gpu-count when you measure or import the run.",
        )
    name = gpu_label(charge.item) if charge.item else "the GPU"
    if not charge.price:
        return (
            f"There is no price for {name}.",
            f"Give one with --price {charge.item}=USD_PER_HOUR, or under `prices` in the study.",
        )
    if not charge.quantity:
        return (
            "The number of GPUs is unknown, so the run has no cost.",
            f"Give it with --gpu-count, or price the host: --price {charge.key}=USD/machine-hour.",
        )
    if charge.busy_electricity_usd_per_hour is None:
        return (
            f"The power that {name} drew was not measured, so its electricity is unknown.",
            f'Add `watts` to the price of "{charge.key}".',
        )
    return None
