"""Charts as PNG or SVG: the main ones on one sheet, or each in a file of its own."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import vl_convert

from pertoken.errors import InputError
from pertoken.files import file_name
from pertoken.report import charts, run_charts, text, vega
from pertoken.report.vega import Chart, Spec
from pertoken.results.analysis import Results
from pertoken.results.row import Row
from pertoken.spec.deployment import short_model_name

EACH = "{chart}"
_LINE_LENGTH = 74
_MOST_ON_A_SHEET = 40
_ON_THE_SHEET = (
    *("bill", "cost", "throughput", "frontier", "cache"),
    *("ttft-by-load", "ttft-by-rate", "e2el-by-load", "e2el-by-rate"),
)


class ChartGroup(NamedTuple):
    """Charts under one title. The name is part of a file's name."""

    name: str
    title: str
    subtitle: str
    charts: Sequence[Chart]


def files(results: Results, path: Path) -> Iterator[tuple[Path, bytes]]:
    if EACH not in path.name:
        yield path, _image(_sheet(results, path), path.suffix)
        return
    seen = Counter[str]()
    for group in _each(results):
        name = file_name(group.charts[0].name) + f"-{group.name}".lower()
        seen[name] += 1
        name += f"-{seen[name]}" if seen[name] > 1 else ""
        yield path.with_name(path.name.replace(EACH, name)), _image(_drawn(group), path.suffix)
    if not seen:
        raise _nothing(path)


def of_run(row: Row, drawn: Sequence[Chart], suffix: str, width: int = vega.IMAGE_WIDTH) -> bytes:
    """Some charts of one run in one image. Wider ones than usual stand below each other."""
    return _image(_drawn(_group(row.id, row.model or row.id, [row], drawn), width), suffix)


def _sheet(results: Results, path: Path) -> Spec:
    groups = [
        group._replace(charts=shown)
        for group in _groups(results)
        if (shown := [chart for chart in group.charts if chart.name in _ON_THE_SHEET])
    ]
    if not groups:
        raise _nothing(path)
    if sum(len(group.charts) for group in groups) > _MOST_ON_A_SHEET:
        raise InputError(
            f"{path}: one image is limited to {_MOST_ON_A_SHEET} charts; give each its own file "
            f"with -o 'charts/{EACH}{path.suffix}'"
        )
    return {"vconcat": [_drawn(group) for group in groups], "spacing": 44}


def _each(results: Results) -> Iterator[ChartGroup]:
    for group in _groups(results):
        yield from (group._replace(charts=[chart]) for chart in group.charts)
    for run, row in zip(results.runs, results.rows, strict=True):
        if panels := list(run_charts.of_timeline(run.details.timeline)):
            yield _group(row.id, row.id, [row], panels)


def _groups(results: Results) -> Iterator[ChartGroup]:
    for ranking in results.rankings:
        drawn = [chart for chart in charts.of_ranking(ranking, results) if not chart.is_empty]
        yield _group(short_model_name(ranking.title), ranking.title, ranking.rows, drawn)
    for cache in results.cache_comparisons:
        name = short_model_name(str(cache.rows[0].model))
        yield _group(name, cache.title, cache.rows, list(run_charts.of_cache(cache)))


def _group(name: str, title: str, rows: Sequence[Row], drawn: Sequence[Chart]) -> ChartGroup:
    marks = [mark.upper() if mark != "imported" else mark for mark in text.marks(rows)]
    warnings = sorted({f.code for row in rows for f in row.findings if f.severity != "info"})
    found = f"findings: {', '.join(warnings)}" if warnings else None
    subtitle = " · ".join(filter(None, [*marks, rows[0].workload, found]))
    words = filter(None, map(file_name, name.split("_")))
    return ChartGroup("-".join(words), title, subtitle, drawn)


def _drawn(group: ChartGroup, width: int = vega.IMAGE_WIDTH) -> Spec:
    columns = min(len(group.charts), 2 if width <= vega.IMAGE_WIDTH else 1)
    title = _title(group.title, group.subtitle, _LINE_LENGTH * columns)
    return {
        "title": title | {"fontSize": 17, "offset": 22},
        "concat": [_view(chart, width) for chart in group.charts],
        "columns": columns,
        "spacing": 36,
        "resolve": {"scale": dict.fromkeys(("color", "fill", "stroke"), "independent")},
    }


def _view(chart: Chart, width: int) -> Spec:
    title = _title(chart.title, chart.subtitle, _LINE_LENGTH) | {"fontSize": 13}
    return chart.spec | {"data": {"values": chart.data}, "width": width, "title": title}


def _title(title: str, subtitle: str, length: int) -> Spec:
    lines = textwrap.wrap(subtitle, length)
    return {"text": textwrap.wrap(title, length * 2 // 3)} | ({"subtitle": lines} if lines else {})


def _image(spec: Spec, suffix: str) -> bytes:
    whole = text.safe_within(spec) | {"config": vega.CONFIG, "padding": 20, "background": "white"}
    source = msgspec.json.encode(whole).decode()
    if suffix.lower() == ".svg":
        return vl_convert.vegalite_to_svg(source, allowed_base_urls=[]).encode()
    return vl_convert.vegalite_to_png(source, scale=2, allowed_base_urls=[])


def _nothing(path: Path) -> InputError:
    return InputError(f"{path}: there is nothing to chart, as no run has a throughput")
