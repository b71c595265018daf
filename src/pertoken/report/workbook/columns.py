"""The columns of the workbook's tables: their order, headings, widths and number formats."""

from collections.abc import Iterable, Sequence

from pertoken.report import tables
from pertoken.report.workbook.sheet import USD, Cell, Heading
from pertoken.results.columns import COLUMNS, Column, are_input_only
from pertoken.results.cost import THROUGHPUT_OF
from pertoken.results.row import Row

_COLUMNS = COLUMNS | {
    "title": Column("model"),
    "setup": Column("set-up"),
    "load": Column("load"),
    "may_win": Column("may win"),
    "rank": Column("rank", "count"),
    "standing": Column("standing"),
    "above_cheapest": Column("above the cheapest", "share"),
    "cheaper": Column("fleet or API: the cheaper"),
    "fixed_usd_per_hour": Column("rent and idle electricity per hour", "USD"),
    "busy_usd_per_hour": Column("electricity at full load per hour", "USD"),
    "owned": Column("owned"),
    "rate": Column("requests/s that a copy sustains", "requests/s"),
    "output_tokens": Column("output tokens per request", "tokens"),
    "total_tokens": Column("total tokens per request", "tokens"),
    "ranked_by": Column("ranked by", "USD"),
    "caveats": Column("caveats, as the winner"),
}
_OUTCOME = (*THROUGHPUT_OF, "copies_needed", "gpus_needed", "usd_per_month", "api_usd_per_month")
OF_ANSWERS = (
    *("workload", "setup", "load", "source", *_OUTCOME, "cheaper", "break_even_peak_rate"),
    *("scaled_usd_per_month", "fleet_utilization", "caveats"),
)
OF_RANKING = ("rank", "setup", "load", "source", "above_cheapest", *_OUTCOME)
_OF_MODEL = (
    *("setup", "load", "workload", "source", "basis", "may_win", "rank", "standing"),
    *("above_cheapest", *THROUGHPUT_OF, *tables.FLEET_KEYS, "cheaper", "break_even_peak_rate"),
    *("request_throughput", *THROUGHPUT_OF.values(), "completed", "failed", *tables.LATENCY_KEYS),
    *("median_e2el_ms", "p99_e2el_ms", "acceptance_length", "quality", "joules_per_output_token"),
    *("gpu_count", "usd_per_hour", "utilization", "fixed_usd_per_hour", "busy_usd_per_hour"),
    *("owned", "rate", "output_tokens", "total_tokens", "api_usd_per_million_total"),
    *("ranked_by", "caveats", "findings"),
)
_RARE = ("acceptance_length", "quality", "joules_per_output_token")
_WIDTHS = {"title": 24, "setup": 32, "load": 15, "workload": 18, "caveats": 60, "findings": 60}
_WIDTHS |= dict.fromkeys(("rank", "may_win", "copies_needed", "gpus_needed"), 9)
_NUMBER_FORMATS = {"USD": USD, "share": "0.0%", "count": "#,##0", "J": "0.0###", "text": ""}


def of_model(rows: Sequence[Row]) -> list[str]:
    absent = [key for key in _RARE if all(getattr(row, key) is None for row in rows)]
    return [key for key in tables.applicable(rows, _OF_MODEL) if key not in absent]


def headings(keys: Iterable[str], rows: Sequence[Row]) -> list[Heading]:
    return [
        Heading(title(key, rows), _WIDTHS.get(key, 14), _COLUMNS[key].unit != "text")
        for key in keys
    ]


def title(key: str, rows: Sequence[Row] = ()) -> str:
    """A cell holds a plain number, so the heading names a unit that the label lacks."""
    column = _COLUMNS[key].without_output() if are_input_only(rows) else _COLUMNS[key]
    return f"{column.title}, {column.unit}" if column.unit in ("ms", "s", "USD") else column.title


def cell(key: str, value: object, formula: str) -> Cell:
    code = _NUMBER_FORMATS.get(_COLUMNS[key].unit, "#,##0.0#")
    return Cell(value, formula, "[<100]$0.00;$#,##0" if key.endswith("usd_per_month") else code)
