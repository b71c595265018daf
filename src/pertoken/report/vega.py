"""The look of every chart, and the parts of Vega-Lite specifications that they share."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

Spec = dict[str, Any]

INK, MUTED, FAINT, GREY = "#1c2430", "#5d6878", "#e7e9ed", "#b4bbc6"
GREEN, RED, SLATE, PALE = "#12805c", "#c93c37", "#7c8ba1", "#d3d8e0"
# The palette follows Okabe and Ito's, whose colours colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6f5bb5", "#8a7a2a")
# On the page, these colours follow the theme. Each has the name of a variable in page.css.
THEMED = {INK: "ink", MUTED: "muted", FAINT: "line", GREY: "faint", "white": "card"}
THEMED |= {GREEN: "green", RED: "red", PALE: "pale"}
HEIGHT, IMAGE_WIDTH = 230, 420
CONFIG: Spec = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None},
    "text": {"color": INK, "fontSize": 12},
    "axis": {
        "labelColor": MUTED,
        "labelFontSize": 11,
        "labelPadding": 6,
        "titleColor": MUTED,
        "titleFontSize": 11,
        "titleFontWeight": 400,
        "titlePadding": 8,
        "gridColor": FAINT,
        "domainColor": GREY,
        "tickColor": GREY,
        "tickCount": 5,
        "labelOverlap": "greedy",
        "labelSeparation": 6,
    },
    "axisX": {"grid": False, "labelFlush": True},
    "axisY": {"domain": False, "ticks": False},
    "legend": {
        "orient": "bottom",
        "columns": 2,
        "labelLimit": 420,
        "columnPadding": 16,
        "labelColor": INK,
        "labelFontSize": 11,
        "symbolOpacity": 1,
    },
    "title": {
        "anchor": "start",
        "frame": "bounds",
        "offset": 14,
        "color": INK,
        "fontSize": 15,
        "subtitleColor": MUTED,
        "subtitleFontSize": 12,
        "subtitlePadding": 5,
    },
}
NUMBERS = "format(datum.value, ',~r')"
SHARES = "format(datum.value, '.0%')"
TIMES = (
    "datum.value < 1000 ? format(datum.value, '~r') + ' ms'"
    " : format(datum.value / 1000, ',~r') + ' s'"
)
DOLLARS = (
    "format(datum.value, datum.value >= 10 && datum.value % 1 == 0 || !datum.value ? '$,.0f'"
    " : abs(datum.value * 100 - round(datum.value * 100)) < 1e-6 ? '$,.2f' : '$~r')"
)
_ROUND = [float(f"{digit}e{power}") for power in range(-6, 9) for digit in (1, 2, 5)]
_WIDE_RANGE = 12


class Chart(Struct, frozen=True):
    # The name is part of an image's file name.
    name: str
    title: str
    subtitle: str
    # The specification has no data, width, title or theme. The page and the images add those.
    spec: Spec
    data: list[dict[str, Any]]
    # The colour of each series.
    legend: dict[str, str] = {}
    # It shows nothing unless some datum has this field.
    needs: str | None = None

    @property
    def is_empty(self) -> bool:
        return bool(self.needs) and all(datum[str(self.needs)] is None for datum in self.data)


def position(field: str, labels: str, values: Iterable[float | None] = (), title: str = "") -> Spec:
    """An axis from zero, or a logarithmic one where the values span a wide range."""
    known = [value for value in values if value is not None]
    axis: Spec = {"title": title or None, "labelExpr": labels}
    scale: Spec = {"zero": True}
    if known and 0 < _WIDE_RANGE * min(known) < max(known):
        scale = {"type": "log", "nice": False, "padding": 14}
        axis["values"] = _ROUND[:: 3 if max(known) > 3000 * min(known) else 1]
        axis["tickCount"] = len(_ROUND)
    return {"field": field, "type": "quantitative", "axis": axis, "scale": scale}


def scale_note(axis: Spec) -> str:
    return " Logarithmic scale." if axis["scale"].get("type") == "log" else ""


def colour(legend: Mapping[str, str], field: str = "series") -> Spec:
    scale = {"domain": list(legend), "range": list(legend.values())}
    return {"field": field, "type": "nominal", "scale": scale, "title": None}


def colours(names: Iterable[str]) -> dict[str, str]:
    listed = dict.fromkeys(names)
    return {name: PALETTE[number % len(PALETTE)] for number, name in enumerate(listed)}


def where(condition: str) -> list[Spec]:
    return [{"filter": condition}]


def tooltip(**titles: str) -> list[Spec]:
    return [{"field": field, "title": title, "type": "nominal"} for field, title in titles.items()]
