"""Charts of one run's single requests: what each did over time, and how long they were."""

from pertoken.report import images, vega
from pertoken.report.vega import Chart, Spec
from pertoken.results.request_series import Activity, Bar, Lengths
from pertoken.results.row import Row
from pertoken.units import counted

_WIDTH, _ROW_HEIGHT = 900, 8
_STATE_COLOURS = (vega.PALETTE[0], "#5fb394", vega.PALETTE[1], vega.RED, vega.INK)
_SIDE_COLOURS = {"input": vega.PALETTE[0], "output": vega.PALETTE[1], "total": vega.SLATE}
_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Requests over time</title>
<style>svg { display: block; margin: auto; max-width: 100%; height: auto; }</style>
"""


def timeline(row: Row, activity: Activity) -> bytes:
    """A page of HTML that needs no script."""
    low, high = (f"{ms:g}" for ms in activity.thresholds_ms)
    waiting = "Waiting for the reply" if row.input_only else "Waiting for the first token"
    names = [
        waiting,
        f"ITL under {low} ms",
        f"ITL {low} to {high} ms",
        f"ITL from {high} ms",
        "Failed",
    ]
    seen = [state for state, counts in enumerate(activity.in_state) if any(counts)]
    colour = vega.colour({names[state]: _STATE_COLOURS[state] for state in seen})
    colour["legend"] = {"columns": len(names), "symbolType": "square"}
    seconds = vega.position("start", vega.NUMBERS, title="Seconds since the first request")
    seconds["scale"] = {"zero": False, "nice": False}
    encoding = {"x": seconds, "color": colour}
    drawn = [_in_flight(activity, names, seen, encoding), _each_request(activity, names, encoding)]
    return _PAGE.encode() + images.of_run(row, drawn, ".svg", _WIDTH)


def _in_flight(activity: Activity, names: list[str], seen: list[int], encoding: Spec) -> Chart:
    data = [
        {"series": names[state], "state": state, "start": time, "count": count}
        for state in seen
        # The last step is drawn up to the end.
        for time, count in zip(
            activity.seconds, [*activity.in_state[state], activity.in_state[state][-1]], strict=True
        )
    ]
    y = vega.position("count", vega.NUMBERS)
    spec = {
        "height": vega.HEIGHT,
        "mark": {"type": "area", "interpolate": "step-after"},
        "encoding": encoding | {"y": y, "order": {"field": "state"}},
    }
    subtitle = f"Of {counted(activity.requests, 'request')}, by what each was doing."
    return Chart("in-flight", "Requests in flight", subtitle, spec, data)


def _each_request(activity: Activity, names: list[str], encoding: Spec) -> Chart:
    data = [each._asdict() | {"series": names[each.state]} for each in activity.stretches]
    first, last = activity.stretches[0].request, activity.stretches[-1].request
    rows = last - first + 1
    y = {"field": "request", "type": "ordinal", "axis": {"title": "Request"}}
    spec = {
        "height": max(_ROW_HEIGHT * rows, min(20 * rows, vega.HEIGHT)),
        "mark": "bar",
        "encoding": encoding | {"x2": {"field": "end"}, "y": y},
    }
    which = "In the order of sending."
    if rows < activity.requests:
        which = f"Requests {first:,} to {last:,}, from the middle of the run."
    return Chart("requests", "Single requests", which, spec, data)


def lengths(row: Row, found: Lengths) -> bytes:
    """A PNG image."""
    drawn = []
    for side, bars in found.histograms.items():
        spec, data = _bars({side: bars}, "Tokens", "Requests", least_span=10)
        drawn.append(Chart(side, f"{side.capitalize()} tokens", "", spec, data))
    averaged = len(found.in_order["input"]) < found.requests
    subtitle = "Each bar is the mean of consecutive requests." if averaged else ""
    spec, data = _bars(found.in_order, "Request, in the order of sending", "Tokens")
    drawn.append(Chart("in-order", "Tokens per request", subtitle, spec, data))
    return images.of_run(row, drawn, ".png")


def _bars(
    stacked: dict[str, list[Bar]], x_title: str, y_title: str, least_span: int = 0
) -> tuple[Spec, list[Spec]]:
    """`least_span` keeps the one bar of a fixed length from filling the chart."""
    data = []
    for column in zip(*stacked.values(), strict=True):
        below = 0.0
        for side, bar in zip(stacked, column, strict=True):
            data.append(bar._asdict() | {"series": side, "below": below, "top": below + bar.height})
            below += bar.height
    start, end = data[0]["start"], data[-1]["end"]
    margin = max(least_span - (end - start), 0) / 2
    x = vega.position("start", vega.NUMBERS, title=x_title)
    y = vega.position("top", vega.NUMBERS, title=y_title)
    x["scale"] = {"domain": [max(start - margin, -0.5), end + margin], "nice": False, "zero": False}
    x["axis"]["tickMinStep"] = y["axis"]["tickMinStep"] = 1
    colour = vega.colour({side: _SIDE_COLOURS[side] for side in stacked})
    colour |= {} if len(stacked) > 1 else {"legend": None}
    spec = {
        "height": vega.HEIGHT,
        "mark": {"type": "rect", "stroke": "white", "strokeWidth": 0.5},
        "encoding": {
            "x": x,
            "x2": {"field": "end"},
            "y": y,
            "y2": {"field": "below"},
            "color": colour,
        },
    }
    return spec, data
