"""The boxes in which the reader edits the traffic, the SLO and the prices."""

from collections.abc import Iterator
from typing import NamedTuple

from pertoken.report.page import prices
from pertoken.results import slo
from pertoken.results.analysis import Results
from pertoken.results.columns import COLUMNS
from pertoken.results.fleet import headroom_of
from pertoken.spec.limits import LEAST_RATE, MOST_RATE
from pertoken.spec.report_settings import SPEED_LIMIT

# These limits are offered beside the report's own, if its runs have the figure.
_USUAL_LIMITS = ("p99_ttft", "p99_tpot", "p99_e2el", SPEED_LIMIT)
_PLAIN_NAMES = {
    "ttft": "First token within",
    "tpot": "Each token within",
    "itl": "Each chunk within",
    "e2el": "Whole reply within",
}
_LEAST_LIMIT = 1e-6


class Box(NamedTuple):
    name: str
    label: str
    # In the box's unit, which is "$", "%", "s", "ms" or "/s".
    value: float | None
    unit: str
    hint: str
    # Where the report's value came from. It is hidden once the value is edited.
    note: str = ""
    # A time's bound is in seconds.
    least: float = 0
    most: float | None = None

    @property
    def text(self) -> str:
        return (
            ""
            if self.value is None
            else f"{float(f'{self.value:.6g}'):.12f}".rstrip("0").rstrip(".")
        )


class Form:
    def __init__(self, results: Results) -> None:
        self.settings = settings = results.report_settings
        self.headroom = headroom_of(settings)
        self.prices = prices.boxes(results.trials)
        rows = [trial.row for trial in results.trials]
        measured = (n for n in _USUAL_LIMITS if any(getattr(row, slo.row_key(n)) for row in rows))
        self.limits = list(dict.fromkeys([*settings.slo, *measured]))
        apis = {trial.api_price for trial in results.trials if not trial.row.hosted}
        # The API's price, if all the runs are compared with the same one.
        self.api = next(iter(apis)) if len(apis) == 1 else None
        self.groups = {
            "Traffic": list(self._traffic()),
            "Speed target (SLO)": [self._limit(name) for name in self.limits],
            "Hardware prices": [
                Box(p.name, p.label, p.usd, "$", p.unit, p.note) for p in self.prices
            ],
            "API price": list(self._api(differs=len(apis) > 1)),
        }

    def _traffic(self) -> Iterator[Box]:
        traffic, unit = self.settings.traffic, "requests a second"
        for name, label in (("peak", "At peak"), ("mean", "On average")):
            rate = getattr(traffic, name, None)
            yield Box(name, label, rate, "/s", unit, least=LEAST_RATE, most=MOST_RATE)
        yield Box("headroom", "Headroom", self.headroom * 100, "%", "spare capacity")

    def _limit(self, name: str) -> Box:
        limit = self.settings.slo.get(name)
        if name == SPEED_LIMIT:
            return Box(name, "Speed at least", limit, "/s", "tokens per user", least=_LEAST_LIMIT)
        latency = name.rpartition("_")[2]
        unit, scale = ("ms", 1000) if latency in ("tpot", "itl") else ("s", 1)
        hint = COLUMNS[slo.row_key(name)].title
        return Box(
            name, _PLAIN_NAMES[latency], limit and limit * scale, unit, hint, least=_LEAST_LIMIT
        )

    def _api(self, differs: bool) -> Iterator[Box]:
        origin = self.api and self.api.source and f"{self.api.source}, {self.api.date}"
        note = "it differs by model" if differs else origin or ""
        for side in ("input", "output"):
            usd = getattr(self.api, side, None)
            yield Box(f"api_{side}", side.title(), usd, "$", "per million tokens", note)
