"""The two sheets that a reader edits: the prices and the traffic."""

from collections.abc import Sequence
from typing import Any

from pertoken.report import notes, text
from pertoken.report.workbook.formulas import PriceCells
from pertoken.report.workbook.sheet import USD, Cell, Heading, Sheet
from pertoken.results import grouped
from pertoken.results.trials import TrialResult
from pertoken.spec.report_settings import ApiPrice
from pertoken.spec.traffic import Traffic

PRICES, TRAFFIC = "Prices", "Traffic"
_PRICE_HEADINGS = (
    *(Heading("Item", 32), Heading("USD: edit these", 18, of_numbers=True)),
    *(Heading("Unit", 26), Heading("Source", 40), Heading("Owned: add electricity", 26)),
)
_TRAFFIC_HEADINGS = (
    Heading("Setting", 24),
    Heading("Edit the shaded cells", 24, of_numbers=True),
    Heading("Meaning", 90),
)
_RATE = "#,##0.00#"
_YES_OR_NO = {"validate": "list", "source": ["yes", "no"]}
_AT_LEAST_ZERO = {
    "validate": "decimal",
    "criteria": ">=",
    "value": 0,
    "error_message": "Enter a number of 0 or more.",
}


class PriceSheet:
    """It has a line for each price that the trials use or lack."""

    def __init__(self, workbook: Any, trials: Sequence[TrialResult]) -> None:
        owned = {notes.price_line(c) for t in trials for c in t.bill.charges if c.is_owned}
        sheet = Sheet(workbook, PRICES, _PRICE_HEADINGS if owned else _PRICE_HEADINGS[:-1])
        self._hardware: dict[notes.PriceLine, PriceCells] = {}
        for line in notes.price_lines(trials):
            usd, row = line.usd_per_hour, sheet.row + 1
            # As with --price, a price that is typed over an owned GPU's is a rent.
            flag = Cell("yes", f'IF(B{row}={usd!r},"yes","no")', accepts=_YES_OR_NO)
            sheet.append([line.name, _price(usd), line.unit, line.note, *[flag] * (line in owned)])
            self._hardware[line] = PriceCells(f"{PRICES}!$B${row}", f"{PRICES}!$E${row}")
        hardware = [trial for trial in trials if not trial.row.hosted]
        self._apis: dict[ApiPrice | None, list[str]] = {}
        for api, same in (apis := grouped(hardware, lambda trial: trial.api_price)).items():
            models = text.some((trial.row.model or "an unknown model" for trial in same), 2)
            name = f"API for {models}" if len(apis) > 1 else "API"
            source = api and api.source and f"{api.source}, {api.date}"
            for tokens in ("input", "output"):
                usd = getattr(api, tokens, None)
                sheet.append([name, _price(usd), f"per million {tokens} tokens", source])
                self._apis.setdefault(api, []).append(f"{PRICES}!$B${sheet.row}")

    def of_charges(self, trial: TrialResult) -> list[PriceCells | None]:
        return [self._hardware.get(notes.price_line(charge)) for charge in trial.bill.charges]

    def of_api(self, trial: TrialResult) -> list[str]:
        """The cells of the API's input and output prices."""
        return self._apis[trial.api_price]


def add_traffic(workbook: Any, traffic: Traffic | None, headroom: float) -> None:
    """The formulas refer to these cells by name. Without traffic, a reader can enter some."""
    sheet = Sheet(workbook, TRAFFIC, _TRAFFIC_HEADINGS)

    def add(name: str, label: str, cell: Cell, meaning: str) -> None:
        sheet.append([label, cell, meaning])
        workbook.define_name(name, f"={TRAFFIC}!$B${sheet.row}")

    peak, mean = (traffic.peak, traffic.mean) if traffic else (None, None)
    scaled_mean = f"PeakRate*{traffic.mean / traffic.peak if traffic else 1!r}"
    add(
        "PeakRate",
        "Peak, requests/s",
        Cell(peak, None, _RATE, _AT_LEAST_ZERO),
        "With a peak, set-ups are ranked by their monthly bill; without, by cost per token.",
    )
    add(
        "MeanRate",
        "Mean, requests/s",
        Cell(mean, f'IF(ISNUMBER(PeakRate),{scaled_mean},"")', _RATE, _AT_LEAST_ZERO),
        "It follows the peak in proportion, until you type your own.",
    )
    add(
        "Headroom",
        "Headroom",
        Cell(headroom, None, "0.0%", _AT_LEAST_ZERO),
        "The share by which the fleet's capacity must exceed the peak.",
    )
    check = (
        'IF(PeakRate="","No traffic",IF(COUNT(PeakRate,MeanRate,Headroom)<3,"Enter three numbers",'
        'IF(OR(MeanRate<=0,Headroom<0),"A value is too low",'
        'IF(ROUND(MeanRate/MAX(PeakRate,1E-99),9)>1,"Mean is above peak","OK"))))'
    )
    state = Cell("OK" if traffic else "No traffic", check)
    add("TrafficCheck", "Check", state, "Fleets are sized only while this says OK.")
    if not (traffic and traffic.hourly):
        return
    add(
        "HourlyApplies",
        "Hourly rates apply",
        Cell(
            "yes",
            f'IF(ROUND(N(MeanRate)-N(PeakRate)*{traffic.mean / traffic.peak!r},9)=0,"yes","no")',
        ),
        "With a mean of your own, the scaled bill takes each hour to be at the peak or idle.",
    )
    first = sheet.row + 1
    for hour, rate in enumerate(traffic.hourly):
        cell = Cell(rate, f"N(PeakRate)*{rate / traffic.peak!r}", _RATE)
        sheet.append([f"{hour:02}:00, requests/s", cell, None if hour else traffic.origin])
    workbook.define_name("HourlyRates", f"={TRAFFIC}!$B${first}:$B${sheet.row}")


def _price(usd: float | None) -> Cell:
    return Cell(usd, None, USD, _AT_LEAST_ZERO)
