"""The report as a workbook, whose costs, fleets and ranks are formulas over prices and traffic."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xlsxwriter
from msgspec.structs import asdict
from xlsxwriter.utility import xl_col_to_name

from pertoken.report import notes, rows, tables, text
from pertoken.report.workbook import columns, formulas, inputs
from pertoken.report.workbook.sheet import Cell, Heading, Sheet
from pertoken.results import grouped
from pertoken.results.analysis import Results
from pertoken.results.columns import COLUMNS
from pertoken.results.fleet import Copy, Sizing, headroom_of
from pertoken.results.fleet_text import rate_caveats
from pertoken.results.ranking import Ranking, may_win, own_caveats
from pertoken.results.rivals import Rivals
from pertoken.results.row import Row
from pertoken.results.slo import Slo
from pertoken.results.trials import TrialResult
from pertoken.spec.deployment import short_model_name

_ANSWERS, _RANKING, _RUNS = "Answers", "Ranking", "Runs"
# Excel keeps the name History for itself.
_RESERVED = (_ANSWERS, _RANKING, inputs.PRICES, inputs.TRAFFIC, _RUNS, "History")
_LONGEST_NAME = 31
_UNRANKED = "Needs a price, or valid traffic"
_ADVICE = (
    "The winners above and the Ranking sheet follow the Prices and Traffic sheets. A rival that is "
    "only a few percent above the cheapest may tie with it; pertoken report judges that."
)


def files(results: Results, path: Path) -> Iterator[tuple[Path, bytes]]:
    sink = io.BytesIO()
    with xlsxwriter.Workbook(sink, {"in_memory": True, "nan_inf_to_errors": True}) as workbook:
        _Book(workbook, results).write()
    yield path, sink.getvalue()


class _Book:
    def __init__(self, workbook: Any, results: Results) -> None:
        self._workbook, self._results = workbook, results
        self._by_title = grouped(results.rankings, lambda ranking: ranking.title)
        self._names = {name.lower() for name in _RESERVED}
        # Each ranking's winner is a column.
        winners = [ranking for same in self._by_title.values() for ranking in same]
        width = max(36, 100 // (len(winners) or 1))
        headings = [Heading("Model", 34), *(Heading(each.title, width) for each in winners)]
        self._answers = Sheet(workbook, _ANSWERS, headings)
        self._ranked = tables.applicable(results.rows, columns.OF_RANKING)
        self._ranking = self._sheet(_RANKING, ["title", "workload", *self._ranked], results.rows)
        self._prices = inputs.PriceSheet(workbook, results.trials)
        self._sizing = Sizing.of(settings := results.report_settings)
        inputs.add_traffic(workbook, settings.traffic, headroom_of(settings))

    def write(self) -> None:
        results, answers = self._results, []
        for title, rankings in self._by_title.items():
            keys = columns.of_model(own := [row for ranking in rankings for row in ranking.rows])
            sheet = self._sheet(self._free_name(title), keys, own)
            answers += [self._add_ranking(ranking, sheet, keys) for ranking in rankings]
        for key in tables.applicable(results.rows, columns.OF_ANSWERS):
            cells = [columns.title(key, results.rows), *(answer.get(key) for answer in answers)]
            self._answers.append(cells, lines={"setup": 2, "caveats": 8}.get(key, 1))
        self._answers.append_notes("How to read this", [_ADVICE])
        verdicts = [
            f"{' · '.join(filter(None, (r.title, r.workload)))}: {' '.join([r.answer, *r.caveats])}"
            for r in results.rankings
        ]
        facts = [*notes.of_settings(results), *(f"Left out: {why}" for why in results.skipped)]
        self._answers.append_notes("As reported, before any edit", verdicts + facts)
        headings = [Heading(key, 18, COLUMNS[key].unit != "text") for key in rows.KEYS]
        runs = Sheet(self._workbook, _RUNS, headings)
        for row in results.rows:
            runs.append(rows.values(row))

    def _add_ranking(
        self, ranking: Ranking, sheet: Sheet, keys: Sequence[str]
    ) -> dict[str, object]:
        """Its trials keep their rows, and are looked up by rank. Returns the winner's cells."""
        trials, limits = ranking.trials, self._results.report_settings.slo
        # The trials that may win come first.
        count, rivals = sum(may_win(trial, limits) for trial in trials), Rivals(trials)
        sizes_fleets = any(row.request_throughput for row in ranking.rows[:count])
        letters = {key: xl_col_to_name(index) for index, key in enumerate(keys)}
        first, last = sheet.row + 1, sheet.row + count
        ranges = {f"{key}_all": f"${x}${first}:${x}${last}" for key, x in letters.items()}
        values = [_values(trial, rivals, limits) for trial in trials]
        ranked = _with_ranks(ranking, values[:count], by_bill=sizes_fleets and bool(self._sizing))
        for index, (trial, own) in enumerate(zip(trials, values, strict=True)):
            cells = ranges | {key: f"{x}{first + index}" for key, x in letters.items()}
            made = self._formulas(trial, index < count, sizes_fleets)
            sheet.append(
                columns.cell(k, own.get(k), made.get(k, "").format_map(cells)) for k in keys
            )

        def look_up(rank: int, key: str) -> Cell:
            if key not in keys:
                return Cell(None)
            where, ranks = (f"'{sheet.name}'!{ranges[f'{each}_all']}" for each in (key, "rank"))
            found = f"INDEX({where},MATCH({rank},{ranks},0))"
            otherwise = _UNRANKED if key == "setup" else ""
            value = ranked[rank - 1].get(key) if rank <= len(ranked) else otherwise
            # A blank cell would be shown as 0.
            return columns.cell(key, value, f'IFERROR(IF({found}="","",{found}),"{otherwise}")')

        title = [ranking.title, ranking.workload]
        for rank in range(1, count + 1):
            self._ranking.append([*title, *(look_up(rank, key) for key in self._ranked)])
        if not count:
            return {"workload": ranking.workload, "setup": "None", "caveats": ranking.answer}
        answer = {key: look_up(1, key) for key in columns.OF_ANSWERS}
        return {**answer, "workload": ranking.workload}

    def _formulas(self, trial: TrialResult, competes: bool, sizes_fleets: bool) -> dict[str, str]:
        made = dict(formulas.rank(trial, sizes_fleets) if competes else ())
        if trial.row.hosted:
            return made | dict(formulas.api_bill() if competes else ())
        made.update(formulas.hourly(trial, self._prices.of_charges(trial)))
        made.update(formulas.costs(trial, *self._prices.of_api(trial)))
        if competes and (copy := Copy.of(trial.row, trial.bill)):
            made.update(formulas.fleet(copy, bool(self._sizing and self._sizing.traffic.hourly)))
        return made

    def _sheet(self, name: str, keys: Sequence[str], shown: Sequence[Row]) -> Sheet:
        return Sheet(self._workbook, name, columns.headings(keys, shown))

    def _free_name(self, model: str) -> str:
        """Excel allows few characters in a sheet's name, and ignores letter case."""
        stem = re.sub(r"[^\w .()+-]+", "-", text.safe(short_model_name(model))).strip() or "Model"
        name, number = stem[:_LONGEST_NAME], 1
        while name.lower() in self._names:
            number += 1
            name = f"{stem[: _LONGEST_NAME - len(str(number)) - 1]} {number}"
        self._names.add(name.lower())
        return name


def _values(trial: TrialResult, rivals: Rivals, limits: Slo) -> dict[str, Any]:
    """The trial's cells as reported, by their keys."""
    row, bill, competes = trial.row, trial.bill, may_win(trial, limits)
    usd, api, copy = row.usd_per_month, row.api_usd_per_month, Copy.of(row, bill)
    caveats = [*own_caveats(trial, rivals, limits), *rate_caveats(row)] if competes else []
    return asdict(row) | {
        "setup": trial.name,
        "load": tables.load_cell(row),
        "source": ", ".join(dict.fromkeys([row.source, *row.marks])),
        "may_win": "yes" if competes else "no",
        "standing": None if competes else text.standing(row),
        "cheaper": None if usd is None or api is None else "API" if api < usd else "fleet",
        "fixed_usd_per_hour": bill.fixed_usd_per_hour,
        "busy_usd_per_hour": None if row.hosted else bill.busy_usd_per_hour,
        "owned": "yes" if any(charge.is_owned for charge in bill.charges) else "no",
        "rate": copy.rate if copy and not row.hosted else None,
        "output_tokens": copy and copy.output_tokens,
        "total_tokens": copy and copy.total_tokens,
        "caveats": " ".join(caveats),
        "findings": rows.findings_text(row),
    }


def _with_ranks(
    ranking: Ranking, values: Sequence[dict[str, Any]], by_bill: bool
) -> list[dict[str, Any]]:
    """Add the rank to the values of each trial that has a price, and return those."""
    for own, row in zip(values, ranking.rows, strict=False):
        own["ranked_by"] = row.usd_per_month if by_bill else row.ranked_cost
    ranked = [own for own in values if own["ranked_by"] is not None]
    for rank, own in enumerate(ranked, 1):
        above = own["ranked_by"] / least - 1 if (least := ranked[0]["ranked_by"]) else None
        own |= {"rank": rank, "standing": "cheapest" * (rank == 1), "above_cheapest": above}
    return ranked
