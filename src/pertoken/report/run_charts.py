"""Charts of how runs went, as Vega-Lite specifications: over time, and turn by turn."""

from collections.abc import Iterator

from pertoken.report import tables, text, vega
from pertoken.report.vega import Chart, Spec
from pertoken.results.cache_gains import CacheComparison
from pertoken.results.columns import COLUMNS
from pertoken.results.timeline import Timeline

# Each panel of a timeline has a title, a format for its axis, and fields with their names.
_PANELS = (
    (COLUMNS["output_throughput"].title, vega.NUMBERS, {"output_tokens_per_s": "Output"}),
    (COLUMNS["input_throughput"].title, vega.NUMBERS, {"input_tokens_per_s": "Input"}),
    (
        "Requests",
        vega.NUMBERS,
        {"in_flight": "In flight", "running": "Running in the engine", "waiting": "Waiting"},
    ),
    ("In use", vega.SHARES, {"gpu_utilization": "GPU", "kv_usage": "KV cache"}),
    ("GPU power, W", vega.NUMBERS, {"watts": "Power"}),
)
_PANEL_HEIGHT = 110


def of_timeline(timeline: Timeline) -> Iterator[Chart]:
    """One panel for each group of fields that was sampled, all on the same time axis."""
    for title, labels, columns in _PANELS:
        data = [
            {"series": name, "seconds": timeline.seconds, "value": getattr(timeline, column)}
            for column, name in columns.items()
            if set(getattr(timeline, column)) - {None}
        ]
        if not data:
            continue
        legend = vega.colours(str(datum["series"]) for datum in data)
        x = vega.position("seconds", vega.NUMBERS, title="Seconds")
        y = vega.position("value", labels)
        x["scale"]["nice"], y["axis"]["tickCount"] = False, 3
        if labels == vega.SHARES:
            y["scale"]["domain"] = [0, 1]
        colour = vega.colour(legend) | ({} if len(columns) > 1 else {"legend": None})
        lines = {
            "transform": [{"flatten": ["seconds", "value"]}],
            "mark": {"type": "line", "strokeWidth": 1.5, "point": len(timeline.seconds) < 4},
            "encoding": {"x": x, "y": y, "color": colour},
        }
        spec: Spec = {"height": _PANEL_HEIGHT, "layer": [*_shaded(timeline.window), lines]}
        subtitle = "The shaded window was measured." if timeline.window else ""
        yield Chart("timeline", title, subtitle, spec, data, legend if len(columns) > 1 else {})


def _shaded(window: tuple[float, float] | None) -> Iterator[Spec]:
    if window:
        yield {
            "data": {"values": [{"seconds": window[0], "end": window[1]}]},
            "mark": {"type": "rect", "color": vega.GREEN, "opacity": 0.12},
            "encoding": {"x": {"field": "seconds", "type": "quantitative"}, "x2": {"field": "end"}},
        }


def of_cache(comparison: CacheComparison) -> Iterator[Chart]:
    data: list[Spec] = []
    for name, tier in zip(tables.tier_names(comparison).cells, comparison.tiers, strict=True):
        row = tier.trial.row
        series = name + ("" if row.valid else " (invalid)")
        series += f" ({text.figure(row, 'failed')} failed)" if row.failed else ""
        for turn, ms in tier.ttft_ms_by_turn.items():
            data.append({"series": series, "turn": turn, "ms": ms, "text": f"{ms:,.0f} ms"})
    if not data:
        return
    legend = vega.colours(str(datum["series"]) for datum in data)
    x = {"field": "turn", "type": "ordinal", "scale": {"padding": 0.2}}
    x["axis"] = {"title": "Turn of the conversation", "labelAngle": 0}
    y = vega.position("ms", vega.TIMES, (datum["ms"] for datum in data))
    tooltip = vega.tooltip(series="Cache", turn="Turn", text="Median TTFT")
    spec = {
        "height": vega.HEIGHT,
        "mark": {"type": "line", "strokeWidth": 2, "point": {"size": 55}},
        "encoding": {"x": x, "y": y, "color": vega.colour(legend), "tooltip": tooltip},
    }
    subtitle = "Turn 1 is a first visit; the others are returns." + vega.scale_note(y)
    yield Chart("cache", "Median TTFT by turn and cache", subtitle, spec, data, legend)
