"""The command that writes this report again. command.js puts the reader's edits into it."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pertoken.report.page.form import Form
from pertoken.report.page.prices import PriceBox
from pertoken.results import grouped
from pertoken.results.analysis import Results
from pertoken.spec.report_settings import ANY_MODEL, SPEED_LIMIT


def of(results: Results, form: Form) -> dict[str, Any]:
    """The flags are keyed by the box that replaces them. A study's settings need no flag."""
    folders = (f"./{path}" if str(path)[0] == "-" else str(path) for path in _folders(results))
    start = shlex.join(["pertoken", "report", *folders])
    return {"start": start, "flags": dict(_flags(results, form))}


def price_flag(box: PriceBox) -> dict[str, str]:
    """What stands before and after the amount in the box's flag."""
    return {"key": shlex.quote(box.key), "per": "/machine-hour" if box.per_machine else ""}


def _folders(results: Results) -> Iterator[Path]:
    """`pertoken run` names each of its runs. Their folder is shorter, if it holds no others."""
    runs = {run.folder for run in results.runs}
    for parent, named in grouped(results.folders, lambda path: path.parent).items():
        stored = (file.parent for file in parent.glob("*/run.json"))
        is_all = set(named) <= runs and {p for p in stored if ".attempt-" not in p.name} <= runs
        yield from [parent] if is_all else named


def _flags(results: Results, form: Form) -> Iterator[tuple[str, str]]:
    given = results.overrides
    for box in form.prices:
        if not any(charge.key in given.prices for charge in box.charges):
            continue
        if box.owned or box.usd is None:
            # Only a file can state such a price, and the settings do not keep its name.
            yield "sheet", "--prices SHEET"
        else:
            yield box.name, "--price {key}={}{per}".format(_number(box.usd), **price_flag(box))
    for name, limit in given.slo.items():
        yield name, f"--slo {name}={_number(limit)}{'s' * (name != SPEED_LIMIT)}"
    if given.traffic:
        yield "traffic", f"--traffic {given.traffic.text}"
    if given.headroom is not None:
        yield "headroom", f"--headroom {_number(given.headroom * 100)}%"
    if api := given.api_prices.get(ANY_MODEL):
        yield "api", f"--api-price {api.text}"
    if given.bill:
        yield "bill", f"--bill {given.bill}"
    for name in ("utilization", "input_price_ratio"):
        if (share := getattr(given, name)) is not None:
            yield name, f"--{name.replace('_', '-')} {_number(share)}"


def _number(value: float) -> str:
    """Without an exponent, which some flags do not read."""
    return f"{value:.12f}".rstrip("0").rstrip(".")
