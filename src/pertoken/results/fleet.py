"""How many copies of a set-up some traffic needs, and what they and an API cost in a month.

The page and the workbook repeat this arithmetic. All are held to tests/data/fleet-vectors.json.
"""

import math
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pertoken.results import cost
from pertoken.results.row import Row
from pertoken.spec.price import HOURS_PER_MONTH
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.traffic import Traffic

HEADROOM = 0.2
SECONDS_PER_MONTH = 3600 * HOURS_PER_MONTH
KEYS = (
    *("copies_needed", "gpus_needed", "usd_per_month", "scaled_usd_per_month", "fleet_utilization"),
    *("served_usd_per_million_output", "served_usd_per_million_total"),
    *("api_usd_per_month", "break_even_peak_rate"),
)
AnyRow = TypeVar("AnyRow", bound=Row)


class Copy(Struct, frozen=True, kw_only=True):
    """One copy of a set-up: all its replicas, and all the hardware that its run is billed for."""

    # The requests a second that it sustains.
    rate: float
    gpus: int | None = None
    # Rent and idle electricity are paid at all hours, and busy electricity in proportion to load.
    fixed_usd_per_hour: float | None = None
    busy_usd_per_hour: float = 0.0
    # Owned hardware cannot be given back for the night.
    owned: bool = False
    # The tokens in a request.
    output_tokens: float | None = None
    total_tokens: float | None = None
    api_usd_per_million_total: float | None = None
    # Only a hosted API has this. It needs no copies, and is paid by the request.
    usd_per_request: float | None = None

    @classmethod
    def of(cls, row: Row, bill: cost.Bill) -> "Copy | None":
        """None if the run's rate is unknown."""
        inputs, total, rate = cost.token_rates(row)
        if not rate:
            return None
        outputs = row.output_throughput if inputs is None or total is None else total - inputs
        usd = row.usd_per_million_total if row.hosted else None
        return cls(
            rate=rate,
            gpus=row.gpu_count,
            fixed_usd_per_hour=bill.fixed_usd_per_hour,
            busy_usd_per_hour=bill.busy_usd_per_hour,
            owned=any(charge.is_owned for charge in bill.charges),
            output_tokens=outputs / rate if outputs else None,
            total_tokens=total and total / rate,
            api_usd_per_million_total=row.api_usd_per_million_total,
            usd_per_request=None if usd is None or not total else usd * total / rate / 1e6,
        )

    @property
    def api_usd_per_request(self) -> float | None:
        if self.api_usd_per_million_total is None or not self.total_tokens:
            return None
        return self.api_usd_per_million_total * self.total_tokens / 1e6


class Sizing(Struct, frozen=True):
    """What a fleet is sized for."""

    traffic: Traffic
    # The share by which its capacity must exceed the traffic.
    headroom: float = HEADROOM

    @classmethod
    def of(cls, settings: ReportSettings) -> "Sizing | None":
        return cls(settings.traffic, headroom_of(settings)) if settings.traffic else None

    @property
    def capacity(self) -> float:
        """The requests a second that the fleet must sustain."""
        return self.traffic.peak * (1 + self.headroom)

    def sized(self, row: AnyRow, bill: cost.Bill) -> AnyRow:
        """The row with its fleet. The caller decides whether its load is one to run at."""
        return replace(row, **self.figures(copy)) if (copy := Copy.of(row, bill)) else row

    def figures(self, copy: Copy) -> dict[str, Any]:
        """The values of the fleet's row keys."""
        copies, requests = self.copies(copy), self.traffic.mean * SECONDS_PER_MONTH
        usd, api = self.usd_per_month(copy), copy.api_usd_per_request

        def per_million(tokens: float | None) -> float | None:
            return usd * 1e6 / (requests * tokens) if usd is not None and tokens else None

        bill = {
            "usd_per_month": usd,
            "served_usd_per_million_output": per_million(copy.output_tokens),
            "served_usd_per_million_total": per_million(copy.total_tokens),
        }
        if copy.usd_per_request is not None:
            return bill
        scaled = self.usd_per_month(copy, self._mean_copies(copy))
        return bill | {
            "copies_needed": copies,
            "gpus_needed": copy.gpus and copies * copy.gpus,
            "scaled_usd_per_month": None if copy.owned else scaled,
            "fleet_utilization": self.traffic.mean / (copies * copy.rate),
            "api_usd_per_month": None if api is None else api * requests,
            "break_even_peak_rate": self._break_even(copy),
        }

    def copies(self, copy: Copy, rate: float | None = None) -> int:
        """The copies that a rate needs, by default the peak. One is always running."""
        rate = self.traffic.peak if rate is None else rate
        return _rounded_up(rate * (1 + self.headroom) / copy.rate)

    def usd_per_month(self, copy: Copy, copies: float | None = None) -> float | None:
        """The bill for this many copies, by default those that the peak needs."""
        if copy.usd_per_request is not None:
            return copy.usd_per_request * self.traffic.mean * SECONDS_PER_MONTH
        if copy.fixed_usd_per_hour is None:
            return None
        fixed = (copies or self.copies(copy)) * copy.fixed_usd_per_hour
        return HOURS_PER_MONTH * (fixed + self._busy_usd_per_hour(copy))

    def tie_price(self, copy: Copy, bill: cost.Bill, usd_per_month: float) -> float | None:
        """The price per GPU-hour that gives this bill."""
        fixed = usd_per_month / HOURS_PER_MONTH - self._busy_usd_per_hour(copy)
        return cost.gpu_price_within(bill, fixed / self.copies(copy))

    def bill_range(self, copy: Copy, low: float, high: float) -> tuple[float, float]:
        """The least and the most that it costs, if its rate is between these multiples."""
        counts = (self.copies(replace(copy, rate=copy.rate * max(x, 0.01))) for x in (high, low))
        least, most = (self.usd_per_month(copy, count) for count in counts)
        return (
            (math.inf, math.inf)
            if least is None or most is None
            else (round(least, 6), round(most, 6))
        )

    def _busy_usd_per_hour(self, copy: Copy) -> float:
        return copy.busy_usd_per_hour * self.traffic.mean / copy.rate

    def _mean_copies(self, copy: Copy) -> float:
        """Without hourly rates, the traffic is taken to be at its peak or at nothing."""
        if hourly := self.traffic.hourly:
            return sum(self.copies(copy, rate) for rate in hourly) / len(hourly)
        return 1 + (self.copies(copy) - 1) * self.traffic.mean / self.traffic.peak

    def _break_even(self, copy: Copy) -> float | None:
        """The peak above which the fleet always beats the API, if the mean grows in proportion.

        Each new copy starts nearly idle, so the API can win again just after a step. That ends
        with the first copy whose predecessors' gains pay for it.
        """
        fixed, api = copy.fixed_usd_per_hour, copy.api_usd_per_request
        if fixed is None or api is None:
            return None
        peak = copy.rate / (1 + self.headroom)
        mean = peak * self.traffic.mean / self.traffic.peak
        saved = mean * (api * 3600 - copy.busy_usd_per_hour / copy.rate)
        if round(saved - fixed, 9) <= 0:
            return None
        return _rounded_up(fixed / (saved - fixed)) * peak * fixed / saved


def headroom_of(settings: ReportSettings) -> float:
    return HEADROOM if settings.headroom is None else settings.headroom


def unsized(row: AnyRow) -> AnyRow:
    return replace(row, **dict.fromkeys(KEYS))


def fleet_rank(row: Row) -> tuple[float, float]:
    """Orders rows by monthly bill, or else by GPUs needed. Those without a fleet come last."""
    if row.usd_per_month is None:
        return math.inf, row.gpus_needed or row.copies_needed or math.inf
    return round(row.usd_per_month, 6), 0


def _rounded_up(copies: float) -> int:
    # Floating-point error must not turn an exact multiple into one more copy.
    return max(1, math.ceil(round(copies, 9)))
