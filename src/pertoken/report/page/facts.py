"""What the page's scripts need to price, judge, size and rank the trials again."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from pertoken.report import charts, tables, text, vega
from pertoken.report.page import command, details, prices
from pertoken.report.page.form import Form
from pertoken.report.vega import Chart
from pertoken.results import cost, fleet, searches, slo
from pertoken.results.analysis import Results
from pertoken.results.columns import COLUMNS
from pertoken.results.intervals import Z, student_t
from pertoken.results.ranking import own_caveats, rate_margins
from pertoken.results.rivals import Rivals
from pertoken.results.row import Row
from pertoken.results.trials import TrialResult
from pertoken.spec.limits import MOST_RATE, MOST_SECONDS
from pertoken.spec.traffic import Traffic

Data = dict[str, Any]
_FLEET_CARD_KEYS = (
    *("usd_per_month", "scaled_usd_per_month", "api_usd_per_month"),
    "fleet_utilization",
)
# No box changes what a hosted API charges, so the scripts take these from its row.
_API_KEYS = (*cost.THROUGHPUT_OF, "split_usd_per_million_input", "split_usd_per_million_output")
_CARD_KEYS = (*cost.THROUGHPUT_OF, "output_throughput", "p99_ttft_ms", "median_tpot_ms", "failed")
_INPUT_ONLY_KEYS = ("usd_per_million_total", "total_token_throughput", "p99_e2el_ms", "failed")
_T_STEPS = 60


def of_report(results: Results, form: Form, ranking_charts: Sequence[Sequence[Chart]]) -> Data:
    trials, sections = _Trials(results, form), []
    for ranking, drawn in zip(results.rankings, ranking_charts, strict=True):
        data, rivals = (
            drawn[0].data if drawn else [{}] * len(ranking.trials),
            Rivals(ranking.trials),
        )
        given = zip(data, (trials.facts(trial, rivals) for trial in ranking.trials), strict=True)
        sections.append(
            {
                "trials": [{"datum": datum, "facts": facts} for datum, facts in given],
                "answer": {"sentence": ranking.answer, "caveats": ranking.caveats},
            }
        )
    return {
        "sections": sections,
        "caveats": list(trials.caveats),
        "slo": form.settings.slo,
        "traffic": msgspec.to_builtins(form.settings.traffic),
        "headroom": form.headroom,
        "api": msgspec.to_builtins(form.api),
        "prices": [_price(box, form.prices) for box in form.prices],
        "boxes": {box.name: box._asdict() for group in form.groups.values() for box in group},
        "limits": {name: slo.label(name) for name in form.limits},
        "units": {key: column.unit for key, column in COLUMNS.items()},
        "fleetKeys": fleet.KEYS,
        "studentT": [Z, *(student_t(_T_STEPS / step) for step in range(1, _T_STEPS + 1))],
        "config": vega.CONFIG,
        "palette": vega.PALETTE,
        "apiColour": vega.SLATE,
        "mostBars": charts.MOST_BARS,
    }


def card_keys(row: Row) -> tuple[str, ...]:
    """The figures on the card of a ranking's leader."""
    return _INPUT_ONLY_KEYS if row.input_only else _CARD_KEYS


def fleet_card_keys(rows: Sequence[Row]) -> tuple[str, ...]:
    size = "gpus_needed" if "gpus_needed" in tables.fleet_keys(rows) else "copies_needed"
    return (size, *_FLEET_CARD_KEYS, f"served_{rows[0].ranked_key}")


class _Trials:
    """Gives each trial's facts. They refer to what trials share by its number."""

    def __init__(self, results: Results, form: Form) -> None:
        self._form = form
        self._numbers = {trial.folder: number for number, trial in enumerate(results.trials)}
        self._read_order = {run.folder: number for number, run in enumerate(results.runs)}
        self._boxes = {pair: n for n, box in enumerate(form.prices) for pair in box.hardware}
        self._searches: dict[Hashable, int] = {}
        self.caveats: dict[str, int] = {}

    def facts(self, trial: TrialResult, rivals: Rivals) -> Data:
        row = trial.row
        warnings = (each for each in row.findings if each.severity == "warning")
        texts = {"label": trial.label, "quality": details.QUALITY.get(row.quality, "")}
        return {
            "number": self._numbers[trial.folder],
            "readOrder": self._read_order[trial.folder],
            "name": trial.name,
            "label": trial.label,
            "hardware": trial.hardware,
            "source": row.source,
            "valid": row.valid,
            "failed": row.failed,
            "sustained": row.sustained,
            "overloaded": row.has("overloaded"),
            "limited": dict(_limited(trial, self._form.limits)),
            "searched": trial.searched,
            "isAnswer": row.search == "answer",
            "search": self._searches.setdefault(searches.search_of(trial), len(self._searches)),
            "level": searches.level(trial),
            "charges": [self._charge(trial, charge) for charge in trial.bill.charges],
            **_of_cost(trial),
            **_of_fleet(trial),
            "caveats": self._caveats(trial, rivals),
            "firstFinding": row.findings[0].code if row.findings else None,
            "warnings": {f.code: f.message.partition(". ")[0].rstrip(".") for f in warnings},
            "texts": texts | {key: text.figure(row, key) for key in _CARD_KEYS + _INPUT_ONLY_KEYS},
        }

    def _charge(self, trial: TrialResult, charge: cost.Charge) -> Data:
        box, price = self._boxes.get(prices.hardware_of(trial, charge)), charge.price
        whole = charge.is_store or (box is not None and self._form.prices[box].per_machine)
        return {
            "box": box,
            # A typed price is multiplied by this.
            "quantity": charge.quantity if whole else charge.gpus,
            "gpus": charge.gpus,
            "store": charge.is_store,
            "rent": price.usd_per_hour * charge.quantity if price and charge.quantity else None,
            "idle": charge.idle_electricity_usd_per_hour,
            "busy": charge.busy_electricity_usd_per_hour,
            "owned": charge.is_owned,
            "origin": price and price.origin,
            "date": price and price.date,
        }

    def _caveats(self, trial: TrialResult, rivals: Rivals) -> list[list[list[int]]]:
        """Its own caveats without and with traffic, each without and with an SLO.

        The scripts add those that depend on how much traffic there is or how strict the SLO is.
        The values here are too large to raise them.
        """
        traffic = self._form.settings.traffic or Traffic(peak=1, mean=1)
        sizings = (None, fleet.Sizing(replace(traffic, peak=MOST_RATE)))
        slos: tuple[slo.Slo, ...] = ({}, {"p99_ttft": MOST_SECONDS})

        def numbered(caveats: Iterator[str]) -> list[int]:
            return [self.caveats.setdefault(each, len(self.caveats)) for each in caveats]

        return [[numbered(own_caveats(trial, rivals, s, size)) for s in slos] for size in sizings]


def _limited(trial: TrialResult, limits: Sequence[str]) -> Iterator[tuple[str, Data]]:
    """Each figure that has a box, as an SLO sees it, with the ends of its interval."""
    row = trial.slo_row
    for name in limits:
        key, scale = slo.row_key(name), slo.scale(name)
        if (value := getattr(row, key)) is not None:
            ends = [span.lowest, span.highest] if (span := trial.estimate(key)) else []
            yield name, {"value": value / scale, "ends": [max(end, 0) / scale for end in ends]}


def _of_cost(trial: TrialResult) -> Data:
    row, settings = trial.row, trial.runs[0].report_settings
    speed = None if row.hosted else trial.estimate(cost.THROUGHPUT_OF[row.ranked_key])
    ratios = (trial.fitted_ratio, settings.input_price_ratio, cost.INPUT_PRICE_RATIO)
    return {
        "tokens": row.ranked_tokens,
        "costKey": row.ranked_key,
        "hosted": row.hosted
        and {
            "costs": {key: getattr(row, key) for key in _API_KEYS},
            "origin": row.price_source or "",
            "date": row.price_date or "",
        },
        "speed": row.ranked_throughput or 0,
        "output": row.output_throughput,
        "total": row.total_token_throughput,
        "inputs": cost.billed_input_throughput(row),
        "tokenRates": cost.token_rates(row),
        "utilization": trial.bill.utilization,
        "ratio": next(ratio for ratio in ratios if ratio is not None),
        "splitMethod": "ratio" if trial.fitted_ratio is None else "fitted",
        "api": msgspec.to_builtins(trial.api_price),
        # With a price, a finding says this.
        "countAssumed": trial.bill.count_assumed and row.usd_per_hour is None,
        "margin": speed.high / speed.value - 1 if speed and speed.value else 0,
        "repeats": speed.count if speed and speed.is_across_runs else 1,
        "floor": speed.floor if speed else 0,
    }


def _of_fleet(trial: TrialResult) -> Data:
    row, replicas = trial.row, trial.row.replicas or 1
    kinds = row.gpu.split("+") if row.gpu and row.gpu != "cpu" else ()
    return {
        "rateMargins": rate_margins(trial),
        "gpus": row.gpu_count,
        "gpuNames": " and ".join(map(cost.gpu_label, kinds)),
        # Replicas that share a GPU cannot be rented apart.
        "wholeReplicas": replicas if (row.gpus_used or 0) >= replicas else 1,
    }


def _price(box: prices.PriceBox, boxes: Sequence[prices.PriceBox]) -> Data:
    return command.price_flag(box) | {
        "name": box.name,
        # The amount of a flag that would leave its price as it is, if a flag can.
        "usd": None if box.owned else box.usd,
        "coveredBy": [number for number, other in enumerate(boxes) if box.is_covered_by(other)],
    }
