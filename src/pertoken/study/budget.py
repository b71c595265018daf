"""What a study's machine time costs, and the limits on it."""

import math
import time
from typing import NamedTuple

from msgspec.structs import replace

from pertoken import catalog, engines
from pertoken.deploy import placement
from pertoken.errors import HostError, InputError
from pertoken.results import cost
from pertoken.results.row import Row
from pertoken.spec.price_lookup import ANY_STORE, STORES
from pertoken.spec.study import Study
from pertoken.spec.trial import Gpus
from pertoken.study.host_pool import HostPool
from pertoken.study.host_session import HostSession
from pertoken.units import duration_text, usd_text


class Limits(NamedTuple):
    usd: float | None = None
    seconds: float | None = None


NO_LIMITS = Limits()


class Budget:
    def __init__(self, limits: Limits, study: Study) -> None:
        """Refuses what the study alone shows to be wrong, so that no host is contacted in vain."""
        for flag, limit in (("--max-cost", limits.usd), ("--max-time", limits.seconds)):
            if limit is not None and not limit > 0:
                raise InputError(f"{flag} must be above 0")
        if limits.usd is not None:
            for name in study.used_hosts:
                if study.hosts[name].acquire and not _declared_bill(study, name):
                    raise InputError(
                        f'--max-cost needs the price of host "{name}" before it is acquired; '
                        "declare its gpu and gpu_count"
                    )
            _require_prices(
                {name: bill for name in study.used_hosts if (bill := _declared_bill(study, name))}
            )
        self._limits = limits
        self._began = self._shown = time.monotonic()
        self._hourly: dict[str, float | None] = {}
        self._last_spent = 0.0
        # Which limit stopped the study.
        self.reached: str | None = None

    def note_late_checks(self, hosts: list[HostSession]) -> None:
        """Warn, before any host waits in a queue, of those whose price is not known until then."""
        if self._limits.usd is None:
            return
        for host in hosts:
            if host.backend.queued and not _declared_bill(host.study, host.name):
                host.progress.note("it declares no gpu, so its price is checked after its queue")

    def check_prices(self, hosts: list[HostSession]) -> None:
        """Refuse a cost limit if a host whose GPUs are known by now has no price."""
        if self._limits.usd is not None:
            _require_prices({host.name: _bill(host) for host in hosts if host.assignments})

    def look_up_price(self, host: HostSession) -> None:
        """Price the host by its GPUs, or else the declared ones. --max-cost needs a price."""
        if bill := _bill(host) if host.assignments else _declared_bill(host.study, host.name):
            self._hourly[host.name] = bill.usd_per_hour
            if bill.usd_per_hour is None and self._limits.usd is not None:
                raise HostError(_no_price(host.name, bill))

    def enforce(self, pool: HostPool) -> None:
        limits = self._limits
        if pool.stop.is_set():
            return
        self._last_spent = self._spent(pool.hosts)
        if limits.seconds is not None and time.monotonic() - self._began >= limits.seconds:
            self.reached = f"stopped at --max-time {duration_text(limits.seconds)}"
        elif limits.usd is not None and self._last_spent >= limits.usd:
            self.reached = f"stopped at --max-cost {usd_text(limits.usd)}"
        if self.reached:
            pool.stop.set()

    def seconds_left(self) -> float:
        """The time until a limit is reached, if all hosts go on being billed."""
        limits, hourly = self._limits, sum(filter(None, self._hourly.values()))
        left = (limits.seconds or math.inf) - (time.monotonic() - self._began)
        if limits.usd and hourly:
            return min(left, (limits.usd - self._last_spent) / hourly * 3600)
        return left

    def show(self, hosts: list[HostSession]) -> None:
        """Report each host's running load and the money spent on it, about once a second."""
        if time.monotonic() < self._shown + 1:
            return
        self._shown = time.monotonic()
        for host in hosts:
            parts = live.figures() if (live := host.live) else []
            if (spent := self._spent([host])) and not _is_simulated(host):
                parts.append(f"${spent:,.2f} spent")
            host.progress.status(", ".join(parts))

    def summary(self, hosts: list[HostSession]) -> str:
        if all(map(_is_simulated, hosts)):
            return f"The rehearsal took {duration_text(time.monotonic() - self._began)}."
        if not (hosts := [host for host in hosts if host.rental.began or not host.spec.acquire]):
            return "No machine was rented."
        times = ", ".join(f"{duration_text(host.billed_seconds)} on {host.name}" for host in hosts)
        unpriced = [host.name for host in hosts if self._hourly.get(host.name) is None]
        if len(unpriced) == len(hosts):
            return f"Machine time: {times}. Its cost is unknown without a price."
        without = f", without {', '.join(unpriced)} (no price)" if unpriced else ""
        return f"Machine time: {times}. It cost {usd_text(self._spent(hosts))}{without}."

    def _spent(self, hosts: list[HostSession]) -> float:
        return sum(
            (self._hourly.get(host.name) or 0) * host.billed_seconds / 3600 for host in hosts
        )


def _is_simulated(host: HostSession) -> bool:
    """It reads only the study, since the host's thread may be changing its assignments."""
    own = (one for one in host.study.experiments if host.name in one.hosts)
    return all(engines.of(one.deployment).simulated for one in own)


def usd_per_hour(host: HostSession) -> float | None:
    return _bill(host).usd_per_hour


def _bill(host: HostSession) -> cost.Bill:
    devices = host.assignments[0].devices
    gpus = placement.tally((gpu for node in devices for gpu in node), len(devices))
    return _whole_bill(host.study, host.name, cost.Hardware(gpus, machines=len(devices)))


def _declared_bill(study: Study, name: str) -> cost.Bill | None:
    """The bill for one of a host's GPUs, or None if it depends on which GPUs the host has."""
    gpu = study.hosts[name].gpu
    not_gpus = {key.lower() for key in (*study.hosts, *STORES, ANY_STORE)}
    keys = study.report_settings.prices
    if not gpu and any(catalog.find(key) or key.lower() not in not_gpus for key in keys):
        return None
    return _whole_bill(study, name, cost.Hardware((Gpus(gpu and catalog.kind(gpu), 1),)))


def _whole_bill(study: Study, name: str, hardware: cost.Hardware) -> cost.Bill:
    """All of a host is rented, whatever `bill` says."""
    row = Row(id=name, source="measured", host=name)
    return cost.bill_of(row, replace(study.report_settings, bill="host"), hardware)


def _require_prices(bills: dict[str, cost.Bill]) -> None:
    if missing := [_no_price(*each) for each in bills.items() if each[1].usd_per_hour is None]:
        raise InputError("\n".join(missing))


def _no_price(name: str, bill: cost.Bill) -> str:
    unpriced = [charge.item or "its GPU" for charge in bill.charges if not charge.price]
    remedy = "add `watts` to its price, since its electricity is not measured yet"
    if unpriced:
        remedy = f"list {' and '.join(unpriced)} or the host's name under `prices`"
    return f'--max-cost needs a price for host "{name}" in the study; {remedy}'
