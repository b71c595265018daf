"""The report as one HTML file that works offline, in which the reader can edit the settings.

The HTML holds Python's results, so that it can be read where scripts do not run. The scripts in
templates/scripts compute them again from the facts that `facts.py` embeds.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import vl_convert
from markupsafe import Markup, escape

import pertoken
from pertoken.report import charts, notes, run_charts, tables, text, vega
from pertoken.report.page import command, details, facts
from pertoken.report.page.form import Form
from pertoken.report.tables import TextColumn
from pertoken.report.vega import Chart
from pertoken.results import by_model
from pertoken.results.analysis import Results
from pertoken.results.columns import column_for
from pertoken.results.ranking import may_win
from pertoken.results.row import Row
from pertoken.units import counted

# Each script uses only those before it, except inside its functions.
_SCRIPTS = (
    *("format", "slo", "cost", "fleet", "intervals", "ranking"),
    *("answer", "fleet_text", "plain_words", "inputs", "command"),
    *("show", "chart_data", "charts", "saving", "main"),
)
# These are empty until a price is known, and the reader may yet type one.
_LATE_KEYS = ("split_method", "api_usd_per_million_total", "break_even_million_tokens_per_month")


def files(results: Results, path: Path) -> Iterator[tuple[Path, bytes]]:
    form = Form(results)
    ranking_charts = [charts.of_ranking(ranking, results) for ranking in results.rankings]
    model = facts.of_report(results, form, ranking_charts) | {"command": command.of(results, form)}
    model["digest"] = hashlib.sha256(repr(model).encode()).hexdigest()[:16]
    placed = model["charts"] = list[dict[str, Any]]()

    def place(chart: Chart, section: int | None) -> int:
        """Hand a chart to the scripts. They compute the data of one that belongs to a ranking."""
        source = "traffic" if chart.name == "traffic" else "ranking"
        data = {"data": chart.data} if section is None else {"section": section, "source": source}
        placed.append({"spec": chart.spec, **data})
        return len(placed) - 1

    html = _template().render(
        results=results,
        form=form,
        model=model,
        ranking_charts=ranking_charts,
        place=place,
        number_of={trial.folder: number for number, trial in enumerate(results.trials)},
        dates=sorted({row.date[:10] for row in results.rows if row.date}),
        library=_chart_library() if any(ranking_charts) else "",
    )
    yield path, html.encode(errors="replace")


def _bill_columns(rows: Sequence[Row]) -> list[TextColumn]:
    usual = [column for column in tables.bills(rows) if column.key not in _LATE_KEYS]
    return usual + tables.figures(rows, *_LATE_KEYS)


def _fleet_columns(rows: Sequence[Row]) -> list[TextColumn]:
    """The bills come first, where a phone shows them."""
    columns = tables.figures(rows, *tables.fleet_keys(rows), "break_even_peak_rate")
    return sorted(columns, key=lambda column: not column.key.endswith("_per_month"))


def _with_code(sentence: str) -> Markup:
    """Words in backticks are set as code, as show.js sets them."""
    return Markup(re.sub(r"`(.+?)`", r"<code>\1</code>", str(escape(text.safe(sentence)))))


def _with_tokens(workload: str | None) -> str:
    """A workload's label with its unit, like "1,000 tokens in, 200 tokens out"."""
    return re.sub(r"(?<=\d) (in|out)(?=,|$)", r" tokens \1", workload or "")


@cache
def _chart_library() -> Markup:
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    return Markup(bundle.replace("</script", r"<\/script"))


@cache
def _template() -> jinja2.Template:
    folder = resources.files("pertoken.report") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pertoken.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.safe(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"with_code": _with_code, "with_tokens": _with_tokens}
    modules = (by_model, charts, details, facts, notes, run_charts, tables, text, vega)
    environment.globals |= {
        "asset": lambda name: Markup((folder / name).read_text("utf-8")),
        "bill_columns": _bill_columns,
        "fleet_columns": _fleet_columns,
        "counted": counted,
        "may_win": may_win,
        "column_for": column_for,
        "SCRIPTS": _SCRIPTS,
        "version": pertoken.__version__,
        **{module.__name__.rpartition(".")[2]: module for module in modules},
    }
    return environment.get_template("page.html")
