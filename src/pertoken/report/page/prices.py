"""The page's boxes for prices. Each stands for one key of --price, which can repeat its edit."""

from collections.abc import Sequence
from typing import NamedTuple

from pertoken.report import notes, text
from pertoken.results import grouped
from pertoken.results.cost import Charge
from pertoken.results.trials import TrialResult
from pertoken.spec.price import Price
from pertoken.spec.price_lookup import HostGpu, find_price
from pertoken.units import usd_text


class PriceBox(NamedTuple):
    key: str
    label: str
    # The hosts and kinds of GPU whose price it sets, and their lines of the bills.
    hardware: list[HostGpu]
    charges: list[Charge]

    @property
    def name(self) -> str:
        return text.safe(f"price of {self.key}")

    @property
    def usd(self) -> float | None:
        """None if its runs have no price, or different ones."""
        prices = {c.price and (c.price.usd_per_hour, c.price.per) for c in self.charges}
        return only[0] if len(prices) == 1 and (only := prices.pop()) else None

    @property
    def owned(self) -> bool:
        return any(charge.is_owned for charge in self.charges)

    @property
    def per_machine(self) -> bool:
        return all(charge.price and charge.price.per == "machine" for charge in self.charges)

    @property
    def unit(self) -> str:
        """The unit of a typed price."""
        first = next((c for c in self.charges if not c.price or c.price.per == "gpu"), None)
        return notes.price_line(first or self.charges[0]).unit

    @property
    def note(self) -> str:
        lines = list(dict.fromkeys(map(notes.price_line, self.charges)))
        if self.usd is not None or len(lines) == 1:
            return lines[0].note
        amounts = (usd_text(usd) if (usd := line.usd_per_hour) else "none" for line in lines)
        return f"its runs have {' or '.join(dict.fromkeys(amounts))}"

    def is_covered_by(self, other: "PriceBox") -> bool:
        """Whether the other's flag alone would set this price too, as h100 does for h100-sxm."""
        return other is not self and any(_key_for(pair, [other.key]) for pair in self.hardware)


def boxes(trials: Sequence[TrialResult]) -> list[PriceBox]:
    """A box for each kind of GPU, or for each of its hosts where several have it."""
    charges = [(hardware_of(t, c), c) for t in trials for c in t.bill.charges if c.item or c.price]
    pairs = dict.fromkeys(pair for pair, _ in charges)
    kinds_on, hosts_with = grouped(pairs, lambda p: p[0]), grouped(pairs, lambda p: p[1])

    def is_own_host(host: str | None, kind: str | None) -> bool:
        """A host's key prices every GPU in it, and --price cannot take a key with "=" in it."""
        alone = host and len(kinds_on[host]) == 1 and "=" not in host
        return bool(alone and len(hosts_with[kind]) > 1) or kind is None

    keys = [str(host if is_own_host(host, kind) else kind) for host, kind in pairs]
    owners = {pair: _key_for(pair, keys) or key for pair, key in zip(pairs, keys, strict=True)}
    found = []
    for key, own in grouped(charges, lambda item: owners[item[0]]).items():
        hardware = list(dict.fromkeys(pair for pair, _ in own))
        label, hosts = notes.price_line(own[0][1]).name, [host for host, _ in hardware if host]
        if hosts and hardware[0][1] and len(hosts_with[hardware[0][1]]) > len(hardware):
            label += f" on {', '.join(hosts)}"
        found.append(PriceBox(key, label, hardware, [charge for _, charge in own]))
    return sorted(found, key=lambda box: box.label.lower())


def hardware_of(trial: TrialResult, charge: Charge) -> HostGpu:
    """A store's price does not depend on the host."""
    return None if charge.is_store else trial.row.host, charge.item


def _key_for(pair: HostGpu, keys: Sequence[str]) -> str | None:
    host, kind = pair
    return find_price(dict.fromkeys(keys, Price(usd_per_hour=0)), (host,), kind)[0]
