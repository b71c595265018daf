"""The sentences around the tables: findings, prices, and what follows from the winner's price."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pertoken.records.finding import GRAVEST_FIRST
from pertoken.report import text
from pertoken.results import fleet_text, grouped, slo
from pertoken.results.analysis import Results
from pertoken.results.columns import column_for
from pertoken.results.cost import Charge, gpu_label
from pertoken.results.fleet import Sizing
from pertoken.results.ranking import Ranking
from pertoken.results.row import Row
from pertoken.results.trials import TrialResult
from pertoken.spec.report_settings import ANY_MODEL, ApiPrice, ReportSettings
from pertoken.units import number_text, usd_text

LOAD_LEGEND = "Load is the concurrency, or the requests per second (/s)."
COST_LEGEND = (
    "Both costs divide the full hourly price: one by output tokens, the other by input plus output."
)
NOISE_LEGEND = "A gain marked ~ is within noise."


class FindingGroup(NamedTuple):
    """The findings of one code and severity."""

    severity: str
    code: str
    # Each message, with the indices of the trials that have it.
    messages: dict[str, list[int]]
    remedies: list[str]


class PriceLine(NamedTuple):
    """A price as the reader of a report sees it, and can edit it in the page or the workbook."""

    name: str
    usd_per_hour: float | None
    unit: str
    note: str


def legends(results: Results) -> list[str]:
    """Only requests with output have two costs."""
    two_costs = any(row.usd_per_million_output and not row.hosted for row in results.rows)
    return [LOAD_LEGEND, COST_LEGEND] if two_costs else [LOAD_LEGEND]


def findings(trials: Sequence[TrialResult]) -> list[FindingGroup]:
    """Group the findings of these trials, the most severe first."""
    found = [(index, each) for index, trial in enumerate(trials) for each in trial.row.findings]
    groups = []
    for (severity, code), pairs in grouped(found, lambda p: (p[1].severity, p[1].code)).items():
        alike = grouped(pairs, lambda pair: pair[1].message)
        messages = {message: [index for index, _ in same] for message, same in alike.items()}
        remedies = list(dict.fromkeys(finding.remedy for _, finding in pairs))
        groups.append(FindingGroup(severity, code, messages, remedies))
    return sorted(groups, key=lambda group: GRAVEST_FIRST.index(group.severity))


def numbers(indices: Sequence[int]) -> str:
    """The row numbers "#1–3, #7" for the indices 0, 1, 2 and 6."""
    spans = grouped(enumerate(sorted(set(indices))), lambda pair: pair[1] - pair[0]).values()
    ends = [(span[0][1] + 1, span[-1][1] + 1) for span in spans]
    return text.some((f"#{low}" if low == high else f"#{low}–{high}" for low, high in ends), 8)


def of_winner(ranking: Ranking) -> Iterator[str]:
    if not ranking.winner:
        return
    row = ranking.winner.row
    if ranking.sizing and row.copies_needed:
        yield " ".join(fleet_text.usage(row, ranking.sizing))
    if row.split_method:
        how = "fitted from several workloads" if row.split_method == "fitted" else "at a set ratio"
        yield (
            f"Split prices, {how}: {text.figure(row, 'split_usd_per_million_input')} per million "
            f"input and {text.figure(row, 'split_usd_per_million_output')} per million output."
        )
    if row.mean_watts and (joules := row.joules_per_output_token):
        yield f"It draws {number_text(row.mean_watts)} W: {number_text(joules)} J per output token."
    yield from against_api(row)
    best_by_hardware = [same[0] for same in grouped(ranking.trials, lambda t: t.hardware).values()]
    if rivals := [t for t in best_by_hardware[1:] if t.row.tie_usd_per_gpu_hour is not None]:
        prices = (f"{t.hardware} {text.figure(t.row, 'tie_usd_per_gpu_hour')}" for t in rivals)
        yield f"The price per GPU-hour that would tie: {', '.join(prices)}."


def against_api(row: Row) -> Iterator[str]:
    """Without traffic, the comparison is of one copy. A fleet has its own, beside the answer."""
    if (
        row.api_usd_per_million_total is not None
        and row.usd_per_hour is not None
        and not row.copies_needed
    ):
        per_million = column_for("usd_per_million_total", [row]).label
        api = f"the API's {usd_text(row.api_usd_per_million_total)} {per_million}"
        if (volume := row.break_even_million_tokens_per_month) is None:
            share = row.utilization or 1
            served = f" that it serves at {share * 100:g}% utilization" if share < 1 else ""
            yield f"It does not beat {api} at any volume{served}."
        else:
            yield f"It beats {api} above {number_text(volume)} million tokens a month."


def of_table(rows: Sequence[Row]) -> Iterator[str]:
    """What the figures of a ranking's table were measured over."""
    if any(row.basis == "steady" for row in rows):
        which = (
            "A steady row describes" if len({row.basis for row in rows}) > 1 else "Rows describe"
        )
        yield f"{which} a window in steady state, without the ramp-up and the drain."
    if any(row.hosted for row in rows):
        yield "An API is priced per token. Its throughput shows the load sent, not its capacity."
    if any(row.search == "probe" for row in rows):
        yield (
            "A search tried the loads marked probe on the way to its answer. A probe can look "
            "cheaper than any load that holds, if it was short or had no bursts of arrivals."
        )
    elif any(row.search for row in rows):
        yield "A load marked answer was found by a search."
    bases = {row.interval_basis for row in rows} - {None}
    if bases == {"across starts"}:
        yield "± is a 95% interval across starts of the servers."
    elif bases:
        mark = (
            "± is a 95% interval across starts, or with *"
            if len(bases) > 1
            else "± is a 95% interval"
        )
        yield f"{mark} within one start of the servers. Another start may differ by more."


def of_settings(results: Results) -> Iterator[str]:
    """The prices, the utilization, the traffic and the SLO behind the report."""
    for name, usd, unit, note in price_lines(results.trials):
        if usd is not None:
            yield f"{name}: {usd_text(usd)} {unit}" + (f" ({note})" if note else "")
    yield from _of_apis(results)
    for share in sorted({row.utilization or 1 for row in results.rows} - {1}):
        yield f"Utilization: {share * 100:g}% of the paid hours"
    yield from of_traffic(results.report_settings)
    if results.report_settings.slo:
        yield f"SLO: {slo.describe(results.report_settings.slo)}"


def _of_apis(results: Results) -> Iterator[str]:
    """The price of each hosted API, and why one stands apart from the hardware."""
    prices = ((t.hardware, api) for t in results.trials if (api := t.own_api_price))
    yield from dict.fromkeys(f"{name}: {api_price_text(api)}" for name, api in prices)
    apart = [one for one in results.rankings if all(row.hosted for row in one.rows)]
    for ranking in apart if len(apart) < len(results.rankings) else ():
        yield (
            f"{ranking.trials[0].hardware}: no hardware was measured with its model and workload. "
            "To rank them together, give bench the same lengths and --model, and the API's name "
            "for the model as --served-model-name"
        )


def api_price_text(api: ApiPrice) -> str:
    origin = f" ({api.source}, looked up on {api.date})" if api.source else ""
    cached = "" if api.cached_input is None else f" ({usd_text(api.cached_input)} if cached)"
    outputs = f" and {usd_text(api.output)} per million output" if api.output else ""
    return f"{usd_text(api.input)} per million input{cached}{outputs}{origin}"


def of_traffic(settings: ReportSettings) -> Iterator[str]:
    """The APIs' prices and the traffic, with where each came from."""
    for model, api in settings.api_prices.items():
        name = "API" if model == ANY_MODEL else f"API for {model}"
        uncached = "" if api.cached_input is None else ". The comparison counts no input as cached"
        yield f"{name}: {api_price_text(api)}{uncached}"
    if sizing := Sizing.of(settings):
        origin = f". {sizing.traffic.origin}" if sizing.traffic.origin else ""
        yield f"Traffic: {fleet_text.traffic_text(sizing.traffic)}{origin}"
    elif settings.headroom is not None:
        yield "Headroom: it has no effect, because no traffic was given"


def price_lines(trials: Iterable[TrialResult]) -> list[PriceLine]:
    """Each price that these trials use or lack, once."""
    charges = (charge for trial in trials for charge in trial.bill.charges)
    found = {price_line(charge) for charge in charges if charge.item or charge.price}
    return sorted(found, key=lambda line: (line.name.lower(), str(line)))


def price_line(charge: Charge) -> PriceLine:
    if charge.is_store:
        name, unit = f"{charge.item} store", "per hour"
    else:
        name = gpu_label(charge.item) if charge.item else str(charge.key)
        whole = charge.item == "cpu" or (charge.price and charge.price.per == "machine")
        unit = "per machine-hour" if whole else "per GPU-hour"
    if not (price := charge.price):
        return PriceLine(name, None, unit, "")
    host = charge.item and charge.host and f"on {charge.host}"
    notes = [host, price.origin, price.date, "owned, plus electricity" if price.power else None]
    return PriceLine(name, price.usd_per_hour, unit, ", ".join(filter(None, notes)))
