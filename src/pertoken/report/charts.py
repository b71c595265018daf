"""The charts of a ranking, as Vega-Lite specifications.

Those of `of_ranking` all draw one list of data, which the page computes again at each edit.
"""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pertoken.report import text, vega
from pertoken.report.vega import Chart, Spec
from pertoken.results import grouped, slo
from pertoken.results.analysis import Results
from pertoken.results.columns import COLUMNS, Column, column_for
from pertoken.results.cost import THROUGHPUT_OF
from pertoken.results.ranking import Ranking
from pertoken.results.row import Row
from pertoken.results.trials import TrialResult
from pertoken.spec.report_settings import latency_limits

Datum = dict[str, Any]
MOST_BARS = 12
_OTHERS = "Other set-ups"
_LABEL_WIDTH = 44
_BAR_COLOURS = {
    "cheapest": vega.GREEN,
    "tie": "#5fb394",
    "": vega.SLATE,
    "too slow": vega.PALE,
    "overloaded": vega.PALE,
    "invalid": "#eab8b5",
}
# The loads that a curve can have on its x axis, each with its word in a chart's title and name.
_LOADS = {"max_concurrency": "load", "request_rate": "rate"}


class _Words(NamedTuple):
    """What a ranking's charts show, which depends on whether its requests generate tokens."""

    cost: Column
    throughput: Column
    latencies: tuple[str, ...]

    @classmethod
    def of(cls, row: Row) -> "_Words":
        cost, speed = (
            column_for(key, [row]) for key in (row.ranked_key, THROUGHPUT_OF[row.ranked_key])
        )
        return cls(cost, speed, ("e2el",) if row.input_only else ("ttft", "tpot"))

    @property
    def tooltip(self) -> list[Spec]:
        return vega.tooltip(
            label="Set-up",
            usd_text=self.cost.title,
            output_text=self.throughput.title,
            **{f"{name}_text": f"{name.upper()}, median and P99" for name in self.latencies},
            failed_text=COLUMNS["failed"].title,
        )


def of_ranking(ranking: Ranking, results: Results) -> list[Chart]:
    if not any(row.ranked_throughput for row in ranking.rows):
        return []
    limits, legend = latency_limits(results.report_settings.slo), _legend(ranking.trials, results)
    words = _Words.of(next(row for row in ranking.rows if row.ranked_throughput))
    # The curves of latency show the statistic that the SLO limits, or else P99.
    latencies = {
        metric: next((name for name in limits if name.endswith(metric)), f"p99_{metric}")
        for metric in words.latencies
    }
    caption, data = _data(ranking, legend, [*map(slo.row_key, latencies.values())])
    data[0] |= {f"{name}_limit": limit * 1000 for name, limit in limits.items()}
    charts = [*_bar_charts(data, caption, words), *_frontier(data, legend, words)]
    for load in _LOADS:
        if len({datum[load] for datum in data if datum["output"]} - {None}) > 1:
            charts += _curves(data, legend, load, latencies, limits, words)
    return charts


def _legend(trials: Sequence[TrialResult], results: Results) -> dict[str, str]:
    """Each kind of hardware keeps one colour throughout a report, if there are enough colours."""
    hardware = {trial.name: trial.hardware for trial in trials if trial.row.ranked_throughput}
    everywhere = vega.colours(sorted({trial.hardware for trial in results.trials}))
    by_hardware = {name: everywhere[kind] for name, kind in hardware.items()}
    if len(set(by_hardware.values())) == len(by_hardware):
        return by_hardware
    best = vega.colours(list(hardware)[: len(vega.PALETTE)])
    return best | ({_OTHERS: vega.GREY} if len(best) < len(hardware) else {})


def _data(ranking: Ranking, legend: dict[str, str], keys: list[str]) -> tuple[str, list[Datum]]:
    """Return the bars' caption and the data. Bars use the coarsest grouping that has two groups."""
    trials = ranking.trials
    groupings = {
        "The best run on each kind of hardware.": [trial.hardware for trial in trials],
        "The best load of each set-up.": [trial.name for trial in trials],
        "At each load.": [trial.label for trial in trials],
    }
    caption = next((text for text, of in groupings.items() if len(set(of)) > 1), "At each load.")
    groups, frontier = groupings[caption], {trial.folder for trial in ranking.frontier}
    best = [same[0] for same in grouped(range(len(trials)), groups.__getitem__).values()]
    return caption + (f" The first {MOST_BARS}." if len(best) > MOST_BARS else ""), [
        _datum(trial)
        | {key: getattr(trial.row, key) for key in keys}
        | {
            "rank": rank,
            "series": trial.name if trial.name in legend else _OTHERS,
            "colour": legend.get(trial.name),
            "group": groups[rank],
            "bar": rank in best[:MOST_BARS],
            "frontier": trial.folder in frontier,
        }
        for rank, trial in enumerate(trials)
    ]


def _datum(trial: TrialResult) -> Datum:
    row, label, failed = trial.row, text.safe(trial.label), text.figure(trial.row, "failed")
    cost = row.ranked_key
    return {
        "label": label,
        "lines": textwrap.wrap(label, _LABEL_WIDTH, max_lines=3, placeholder="…"),
        "setup": trial.name,
        "max_concurrency": None if row.request_rate else row.max_concurrency or row.burst,
        "request_rate": row.request_rate,
        "usd": row.ranked_cost,
        "usd_text": text.figure(row, cost),
        "monthly": row.usd_per_month,
        "monthly_text": text.figure(row, "usd_per_month"),
        "output": row.ranked_throughput,
        "output_text": text.figure(row, THROUGHPUT_OF[cost]),
        **{
            f"{name}_text": ", ".join(
                text.figure(row, f"{of}_{name}_ms") for of in ("median", "p99")
            )
            for name in _Words.of(row).latencies
        },
        "speed": row.tokens_per_s_per_user,
        "standing": text.standing(row),
        "competes": trial.competes,
        "failed_text": failed,
        "lost": f"{failed} failed" if row.failed else "",
    }


def _bar_charts(data: list[Datum], caption: str, words: _Words) -> Iterator[Chart]:
    title = f"Cost {words.cost.label}"
    subtitle, bills = f"{caption} Lower is better.", _bars(data, "monthly", words)
    yield Chart("bill", "Monthly bill for the traffic", subtitle, bills, data, needs="monthly")
    yield Chart("cost", title, subtitle, _bars(data, "usd", words), data, needs="usd")
    title, subtitle = words.throughput.title, "Of the same runs. Higher is better."
    yield Chart("throughput", title, subtitle, _bars(data, "output", words), data)


def _bars(data: list[Datum], field: str, words: _Words) -> Spec:
    """Each name stands above its bar, so that a long name fits on a narrow screen."""
    above = 14 * max(len(datum["lines"]) for datum in data)
    step, room = above + 32, 125 + 6 * max(len(datum["lost"]) for datum in data)
    # A probe's bar may be shorter than the winner's, and must say why it did not win.
    word = "(datum.standing || (datum.competes ? '' : 'probe'))"
    # Only the bars of the figure that decides the ranking say which is cheapest.
    decides = {"monthly": "true", "usd": "datum.monthly == null"}.get(field, "false")
    standing = f"(datum.rank_word && !({decides}) ? '' : {word})"
    # A run without the figure has only the word that says why.
    figure = f"datum.{field} == null && datum.word ? '' : datum.{field}_text"
    x: Spec = {"field": "length", "type": "quantitative", "axis": None}
    # Beside other charts in an image, a view cannot read its own width.
    longest = {"expr": f"max((width || {vega.IMAGE_WIDTH}) - {room}, 40)"}
    x["scale"] = {"nice": False, "range": [0, longest]}
    label = {"type": "text", "align": "left"}
    return {
        "height": step * sum(datum["bar"] for datum in data),
        "transform": [
            *vega.where("datum.bar"),
            {"calculate": f"datum.{field} || 0", "as": "length"},
            {"calculate": "indexof(['cheapest', 'tie'], datum.standing) >= 0", "as": "rank_word"},
            {"calculate": standing, "as": "word"},
            {"calculate": figure, "as": "figure"},
            {
                "calculate": "datum.figure + (datum.figure && datum.word ? ' · ' : '') + datum.word"
                " + (datum.lost ? ' · ' + datum.lost : '')",
                "as": "value",
            },
        ],
        "encoding": {
            "y": {"field": "rank", "type": "ordinal", "axis": None},
            "tooltip": words.tooltip,
        },
        "layer": [
            {
                "mark": {"type": "bar", "height": 16, "cornerRadius": 3, "yOffset": above / 2 - 2},
                "encoding": {
                    "x": x,
                    "color": vega.colour(_BAR_COLOURS, "standing") | {"legend": None},
                },
            },
            {
                "mark": label | {"dx": 6, "yOffset": above / 2 - 1, "fontWeight": 600},
                "encoding": {"x": x, "text": {"field": "value"}},
            },
            {
                "mark": label
                | {"x": 0, "lineHeight": 14, "baseline": "alphabetic"}
                | {"dy": {"expr": f"{above / 2} - 14 * length(datum.lines) - 1"}},
                "encoding": {"text": {"field": "lines"}},
            },
        ],
    }


def _frontier(data: list[Datum], legend: dict[str, str], words: _Words) -> Iterator[Chart]:
    if sum(bool(datum["speed"]) for datum in data) < 2:
        return
    x = vega.position("speed", vega.NUMBERS, title=COLUMNS["tokens_per_s_per_user"].title)
    # The scale follows from throughput, so that it still fits once a price is edited.
    y = vega.position("usd", vega.DOLLARS, (datum["output"] for datum in data))
    x["scale"]["padding"] = y["scale"]["padding"] = 14
    x["scale"]["domainMin"] = 0
    y["scale"] |= {} if vega.scale_note(y) else {"domainMin": 0}
    band = {"type": "line", "color": vega.GREEN, "opacity": 0.2, "strokeWidth": 9}
    ring = {"type": "point", "color": vega.INK, "size": 300, "strokeWidth": 1.5, "opacity": 1}
    layers = [
        {
            "transform": vega.where("datum.frontier"),
            "mark": band | {"strokeCap": "round", "strokeJoin": "round"},
        },
        *_series(legend, words, thin=True),
        {"transform": vega.where("datum.standing == 'cheapest'"), "mark": ring},
    ]
    spec = {
        "height": vega.HEIGHT,
        "transform": vega.where("datum.usd > 0 && datum.speed > 0"),
        "encoding": {"x": x, "y": y},
        "layer": layers,
    }
    subtitle = "Per million output tokens. The band is the frontier, the ring the cheapest."
    subtitle += vega.scale_note(y) + _hollow_note(data)
    yield Chart("frontier", "Cost against speed", subtitle, spec, data, legend, needs="usd")


def _curves(
    data: list[Datum],
    legend: dict[str, str],
    load: str,
    latencies: dict[str, str],
    limits: slo.Slo,
    words: _Words,
) -> Iterator[Chart]:
    """Throughput and latencies against the load."""
    x = vega.position(load, vega.NUMBERS, title=COLUMNS[load].title)
    loads = sorted({datum[load] for datum in data if datum[load] and datum["output"]})
    x["scale"] = {"type": "log", "nice": False, "padding": 14}
    x["axis"] |= {"values": loads, "tickCount": 100, "labelFlush": False}
    drawn = {datum["series"] for datum in data if datum[load] and datum["output"]}
    legend = {name: colour for name, colour in legend.items() if name in drawn}
    for metric, name in {"output": "", **latencies}.items():
        field, limit = slo.row_key(name) if name else metric, limits.get(name)
        if not (values := [datum[field] for datum in data if datum[load] and datum[field]]):
            continue
        times = [*values, limit and limit * 1000]
        y = vega.position(field, vega.TIMES, times) if name else vega.position(field, vega.NUMBERS)
        shown = vega.where(f"datum.{load} > 0 && datum.{field} > 0")
        layers = [
            {"transform": shown, "encoding": {"x": x, "y": y}, "layer": _series(legend, words)}
        ]
        note = vega.scale_note(y) + _hollow_note(data)
        layers += [_limit_line(f"{name}_limit")] if name else []
        title = f"{(COLUMNS[field] if name else words.throughput).title} against {_LOADS[load]}"
        spec = {"height": vega.HEIGHT, "layer": layers}
        yield Chart(f"{metric}-by-{_LOADS[load]}", title, note.strip(), spec, data, legend)


def _limit_line(field: str) -> Spec:
    """The first datum holds the SLO's limit, if there is one, so that the line follows an edit."""
    words = {"type": "text", "align": "left", "x": 4, "dy": -8, "color": vega.RED}
    label = f"'SLO ' + ({vega.TIMES.replace('datum.value', f'datum.{field}')})"
    return {
        "transform": [*vega.where(f"datum.{field} > 0"), {"calculate": label, "as": "limit"}],
        "encoding": {"y": {"field": field, "type": "quantitative"}},
        "layer": [
            {"mark": {"type": "rule", "color": vega.RED, "strokeDash": [5, 4]}},
            {"mark": words, "encoding": {"text": {"field": "limit"}}},
        ],
    }


def _series(legend: dict[str, str], words: _Words, thin: bool = False) -> list[Spec]:
    """A line through each set-up's valid loads, and a dot for every run."""
    colour = vega.colour(legend)
    others = f"datum.series == '{_OTHERS}'"
    eligible = (
        "datum.competes && indexof(['invalid', 'too slow', 'overloaded'], datum.standing) < 0"
    )
    line = {
        "transform": vega.where("datum.standing != 'invalid'"),
        "mark": {"type": "line", "strokeWidth": 1 if thin else 2},
        "encoding": {
            "color": colour,
            "detail": {"field": "setup"},
            "opacity": {"condition": {"test": others, "value": 0.35}, "value": 0.8},
        },
    }
    dots = {
        "color": colour,
        "size": {"condition": {"test": others, "value": 20}, "value": 55},
        "opacity": {"condition": {"test": others, "value": 0.5}, "value": 1},
        "shape": {
            "condition": {"test": "datum.standing == 'invalid'", "value": "diamond"},
            "value": "circle",
        },
        "order": {"field": "rank", "sort": "descending"},
        "tooltip": words.tooltip,
    }
    hollow = {"type": "point", "strokeWidth": 1.5, "fill": "white"}
    filled = {"type": "point", "filled": True}
    return [
        line,
        {"transform": vega.where(f"!({eligible})"), "mark": hollow, "encoding": dots},
        {"transform": vega.where(eligible), "mark": filled, "encoding": dots},
    ]


def _hollow_note(data: list[Datum]) -> str:
    """The page's reader may type an SLO, so any dot may come to miss one."""
    found = {datum["standing"] for datum in data if datum["output"]}
    reasons = ["miss the SLO"]
    if "overloaded" in found:
        reasons.append("are overloaded")
    if not all(datum["competes"] for datum in data):
        reasons.append("are probes")
    diamonds = " Diamonds are invalid." if "invalid" in found else ""
    return f" Hollow dots {' or '.join(reasons)}.{diamonds}"


def of_traffic() -> Chart:
    """The monthly bill against the traffic. Only the page has it, and computes its data."""
    x = vega.position("peak", vega.NUMBERS, title="Requests a second at peak")
    y = vega.position("usd", vega.DOLLARS)
    x["scale"]["nice"] = False
    colour = {"field": "colour", "type": "nominal", "scale": None}
    line = {
        "y": y,
        "color": colour,
        "order": {"field": "order"},
        "strokeWidth": {"condition": {"test": "datum.kind == 'best'", "value": 3}, "value": 1.5},
        "strokeDash": {"condition": {"test": "datum.kind == 'api'", "value": [6, 4]}, "value": []},
    }
    dot = {"y": y, "color": colour, "tooltip": vega.tooltip(series="Option", usd_text="Per month")}
    yours, winner = vega.where("datum.isYours"), vega.where("datum.isYours && datum.kind == 'best'")
    label = {"type": "text", "text": "Your traffic", "y": 0, "dy": -8, "color": vega.MUTED}
    layers = [
        {"transform": winner, "mark": {"type": "rule", "color": vega.GREY}},
        {"transform": winner, "mark": label},
        {"transform": vega.where("!datum.isYours"), "mark": "line", "encoding": line},
        {"transform": yours, "mark": {"type": "circle", "size": 80, "opacity": 1}, "encoding": dot},
    ]
    spec = {"height": vega.HEIGHT + 40, "encoding": {"x": x}, "layer": layers}
    subtitle = "Each step adds hardware. The average traffic grows with the peak."
    return Chart("traffic", "Monthly cost against traffic", subtitle, spec, [])
