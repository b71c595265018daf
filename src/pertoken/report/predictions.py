"""The result of `pertoken plan` in a terminal."""

import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace
from rich.console import RenderableType

from pertoken.planner.candidates import cost_range
from pertoken.planner.predict import Prediction
from pertoken.planner.query import PlanQuery
from pertoken.report import notes, tables, text
from pertoken.report.layout import Grid, Paragraph, heading, sections
from pertoken.report.tables import TextColumn
from pertoken.results import fleet_text, grouped, names, slo
from pertoken.results.cost import gpu_label, sustained_rate
from pertoken.results.fleet import Copy, Sizing
from pertoken.spec.load import HIGHEST_SHARE
from pertoken.units import monthly_text, number_text

_INTERVALS = (
    "Four measurements in five fall within the interval, and set-ups tie if their intervals of "
    "cost overlap. "
)
_HEADROOM = f"A set-up keeps up with at most {HIGHEST_SHARE:.0%} of its saturation. "
_MEASURE = "Measure before you decide: --write-study starts the file."
_USAGE_KEYS = ("scaled_usd_per_month", "fleet_utilization", "served_usd_per_million_output")
_Namer = Callable[[Prediction], str]


def render(query: PlanQuery, rows: Sequence[Prediction], *, every_layout: bool) -> RenderableType:
    shown = rows
    if not every_layout and len(query.gpus) > 1:
        shown = [same[0] for same in grouped(rows, lambda row: (row.gpu, row.engine)).values()]
    return sections(*_sections(query, shown, rows))


def _sections(
    query: PlanQuery, rows: Sequence[Prediction], every: Sequence[Prediction]
) -> Iterator[list[RenderableType]]:
    gpu_names, first = {gpu.id: gpu.name for gpu in query.gpus}, rows[0]

    def name(row: Prediction) -> str:
        marks = row.other_engine, row.calibrated and "calibrated"
        return names.setup_name(
            f"{row.gpu_count}×{gpu_names[str(row.gpu)]}", row.full_layout, *marks
        )

    quantized = "" if first.quantization == "none" else f" ({first.quantization})"
    weights = f"{number_text(first.weights_gib)} GiB of weights{quantized}"
    if query.sizing and first.copies_needed:
        answer, *more = _of_fleet(query, query.sizing, rows, name)
    else:
        answer, more = _answer(query, every, rows, name), []
    title = heading(str(first.model), f"{first.workload} · {weights}", rows)
    yield [title, Paragraph(answer, "bold"), *map(Paragraph, more)]
    if fitting := [row for row in rows if row.fits]:
        yield [_grid(query, fitting, [*map(name, fitting)])]
        yield [Paragraph(note) for note in _notes(query, fitting)]
    if lines := [Paragraph(f"{name(r)}: {r.obstacle}", "", 2, 2) for r in rows if not r.fits]:
        yield [Paragraph("Does not fit", "bold"), *lines]
    if given := [Paragraph(line, hang=2) for line in notes.of_traffic(query.report_settings)]:
        yield [*given]
    if fitting:
        yield [Paragraph((_HEADROOM if query.rate else _INTERVALS) + _MEASURE, "dim")]


def _of_fleet(
    query: PlanQuery, sizing: Sizing, rows: Sequence[Prediction], name: _Namer
) -> Iterator[str]:
    """The answer, and then what to bear in mind with it."""
    row, limits = rows[0], query.report_settings.slo
    yield fleet_text.answer(row)
    yield fleet_text.derivation(row, name(row), sizing, limits)
    yield from fleet_text.against_api(row)
    yield from fleet_text.ties([(name(one), one) for one in rows if one.verdict == "tie"])
    rates = (share * (sustained_rate(row) or 0) for share in row.rate_margins)
    most, fewest = (sizing.copies(Copy(rate=rate)) for rate in rates)
    span = f": its 80% interval means {fewest:,} to {most:,} copies" if most > fewest else ""
    least, greatest = cost_range(query, row)
    either = (api := row.api_usd_per_month) is not None and least < api < greatest
    doubt = " Within it, either the fleet or the API may be cheaper." if either else ""
    yield f"That rate is a prediction{span}.{doubt}"
    yield from fleet_text.caveats(row, sizing, limits)
    if row.usd_per_month is None:
        yield "It needs the fewest GPUs. Give --price to rank by the monthly bill."
    elif unpriced := [one for one in rows if one.copies_needed and one.usd_per_month is None]:
        labels = (gpu_label(str(one.gpu)) for one in unpriced)
        yield f"This hardware has no price, and was left out: {text.some(labels, 5)}."


def _answer(
    query: PlanQuery, rows: Sequence[Prediction], shown: Sequence[Prediction], name: _Namer
) -> str:
    row, limits = rows[0], query.report_settings.slo
    if not row.fits:
        advice = " Try more GPUs, a quantization, or a shorter --max-model-len."
        return "No layout fits." + advice * any(one.missing_gib for one in rows)
    if not row.sustained:
        return _too_high(query, [one for one in rows if one.fits], name)
    label, within = f"{name(row)} at {_load_text(row)}", slo.within(limits)
    if (check := slo.judge(row, limits)).missed:
        known = filter(_has_latencies, rows)
        nearest = min(known, key=lambda one: slo.judge(one, limits).worst_ratio)
        return (
            f"No layout is predicted to meet {slo.describe(limits)}. The nearest is "
            f"{name(nearest)} at {_load_text(nearest)}, with {slo.judge(nearest, limits).missed}."
        )
    if check.unknown:
        return (
            f"No layout is known to meet {slo.describe(limits)}. "
            f"{label} may, but its {check.unknown} is not predicted."
        )
    best = f"{label} is predicted to be"
    if row.usd_per_million_output is None:
        aim = "the smallest that keeps up" if query.rate else "fastest for each GPU"
        return f"{best} {aim}{within}.{_doubt(query, rows, name)} Give --price to rank by cost."
    usd = text.figure(row, "usd_per_million_output")
    ties = [name(one) for one in shown if one.verdict == "tie"]
    others = ties[0] if len(ties) == 1 else f"{len(ties)} others"
    tied = f" It ties with {others}." if ties else ""
    cheapest = f"{best} cheapest{within}: {usd} per million output tokens."
    return cheapest + tied + _doubt(query, rows, name)


def _too_high(query: PlanQuery, rows: Sequence[Prediction], name: _Namer) -> str:
    key = "request_throughput" if query.concurrency else "saturation_rate"
    fastest = max(rows, key=lambda one: getattr(one, key))
    advice = "Raise --concurrency." if query.concurrency else "Give a larger --gpu-count."
    return (
        f"{_load_text(fastest)} is too high for every layout. The most is about "
        f"{number_text(HIGHEST_SHARE * getattr(fastest, key))}, on {name(fastest)}. {advice}"
    )


def _doubt(query: PlanQuery, rows: Sequence[Prediction], name: _Namer) -> str:
    """A warning if the best set-up would not keep up at the slow end of its interval."""

    def has_room(row: Prediction) -> bool:
        low, usual = row.output_throughput_low or 0, row.output_throughput or 0
        return row.fits and query.holds(row) and math.isclose(low, usual)

    if not query.rate or has_room(rows[0]):
        return ""
    safer = next((f"; {name(row)} has more" for row in rows if has_room(row)), "")
    return f" It has little to spare, and may not keep up{safer}."


def _has_latencies(row: Prediction) -> bool:
    return row.mean_ttft_ms is not None


def _load_text(row: Prediction) -> str:
    rate = row.request_rate
    if not rate:
        return f"concurrency {row.max_concurrency:,}"
    return f"{rate:g} request{'s' * (rate != 1)} a second"


def _grid(query: PlanQuery, rows: Sequence[Prediction], setups: list[str]) -> Grid:
    ends = ("output_throughput_low", "output_throughput_high")
    spans = ["–".join(text.figure(row, end) for end in ends) for row in rows]
    [output] = tables.figures(rows, "output_throughput")
    speed = [output, TextColumn(output.group, "80% interval", spans)]
    if query.rate:
        # Every set-up that keeps up gives the same throughput, so its room to spare is shown.
        most = [number_text(row.saturation_rate) for row in rows]
        speed = [output, TextColumn("Requests/s", "saturation", most)]
    # Under Poisson arrivals the tail decides, and an SLO usually limits it.
    statistic = "p99" if query.rate or query.seeks_rate else "median"
    *limits, limited_by = tables.figures(
        rows, f"{statistic}_ttft_ms", f"{statistic}_tpot_ms", "kv_cache_tokens", "limited_by"
    )
    costs = [*tables.costs(rows), *speed, *tables.standings(rows)]
    parts = [costs, [*limits, limited_by._replace(left=True)]]
    if any(row.copies_needed for row in rows):
        bills = TextColumn("Per month", "80% interval", [_bill_span(query, row) for row in rows])
        fleet = [*tables.figures(rows, "gpus_needed", "usd_per_month"), bills]
        usage = tables.figures(rows, *_USAGE_KEYS)
        parts = [fleet + tables.standings(rows), usage + limits[:2]]
    # A searched rate's max_concurrency is a result, and not a cap on the load.
    cap = {"max_concurrency": query.concurrency}
    cells = [names.short_load(replace(row, **cap) if row.request_rate else row) for row in rows]
    leading = [TextColumn("", "Set-up", setups, left=True), TextColumn("", "Load", cells)]
    return Grid(leading, [*map(tables.known, parts)])


def _bill_span(query: PlanQuery, row: Prediction) -> str:
    ends = () if row.usd_per_month is None else map(monthly_text, cost_range(query, row))
    return "–".join(dict.fromkeys(ends))


def _notes(query: PlanQuery, rows: Sequence[Prediction]) -> Iterator[str]:
    row = rows[0]
    if query.sizing and row.copies_needed:
        yield " ".join(fleet_text.usage(row, query.sizing))
    else:
        yield from notes.against_api(row)
    yield (
        f"A token's KV takes {row.kv_bytes_per_token:,} bytes. On the first set-up, a store needs "
        f"{number_text(row.kv_storage_gib)} GiB for the conversations in flight, and must read "
        f"above {number_text(row.kv_break_even_gb_per_s)} GB/s to beat recomputing."
    )
    if any(one.sustained and not _has_latencies(one) for one in rows):
        yield (
            "A row without latencies was only estimated, not simulated, to save time. "
            "Ask for fewer set-ups or a smaller load to have it simulated."
        )
    if any(one.other_engine for one in rows):
        yield "Other engines are simulated with vLLM's scheduler, at the speed of your runs."
