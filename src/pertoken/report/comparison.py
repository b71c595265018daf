"""The result of `pertoken compare`, in a terminal, as Markdown or as plain data."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict
from rich.console import RenderableType

from pertoken.report import markdown, text
from pertoken.report.layout import Grid, Paragraph, heading, sections
from pertoken.report.tables import TextColumn
from pertoken.results.columns import column_for
from pertoken.results.compare import Comparison, Match
from pertoken.results.row import Row
from pertoken.units import UNKNOWN, counted

_STYLES = {"better": "green", "worse": "red", "same": ""}
_NOISE_NOTES = {
    "assumed": "Where a side has no repeats, its noise is assumed.",
    "repeats": "Repeats within one start do not show how starts differ; several starts would.",
}


def render(comparison: Comparison) -> RenderableType:
    unmatched = (
        [Paragraph(side, "bold"), *(Paragraph(name, indent=2, hang=2) for name in names)]
        for side, names in _unmatched(comparison)
    )
    summary = [Paragraph(words, style, hang=2) for words, style in _summary(comparison)]
    return sections(*map(_match, comparison.matches), *unmatched, summary)


def as_data(comparison: Comparison) -> dict[str, Any]:
    """The comparison with each trial replaced by its row."""
    return asdict(comparison) | {
        "matches": [asdict(m) | {"base": m.base.row, "new": m.new.row} for m in comparison.matches],
        "only_base": [trial.row for trial in comparison.only_base],
        "only_new": [trial.row for trial in comparison.only_new],
    }


def as_markdown(comparison: Comparison) -> bytes:
    """The outcome comes first, so that it is what a pull request shows."""
    title = f"Gate {comparison.outcome}" if comparison.outcome else "Comparison"
    blocks = [f"# {title}", markdown.bullets(words for words, _ in _summary(comparison))]
    for match in comparison.matches:
        blocks += [
            markdown.heading(*_title(match)),
            markdown.bullets(words for words, _ in _notes(match)),
        ]
        blocks += [markdown.table(_table(match))] if match.changes else []
    for side, names in _unmatched(comparison):
        blocks += [f"## {side}", markdown.bullets(names)]
    return markdown.document(blocks)


def _match(match: Match) -> Iterator[RenderableType]:
    yield heading(*_title(match))
    yield from (Paragraph(words, style, 2, 2) for words, style in _notes(match))
    if match.changes:
        titles, *columns = _table(match)
        yield Grid([titles], [columns], [*(_STYLES[c.outcome] for c in match.changes), ""])


def _title(match: Match) -> tuple[str, str, list[Row]]:
    base, new = match.base.row, match.new.row
    searched = " · the search's answer" if new.search else ""
    detail = f"{new.workload} · {match.new.label}{searched}"
    return new.model or "Unknown model", detail, [base, new]


def _notes(match: Match) -> Iterator[tuple[str, str]]:
    """Each line comes with its style in a terminal."""
    for each in match.differences:
        yield f"{each.setting}: {each.base or 'not set'} → {each.new or 'not set'}", "yellow"
    for side, row in (("The base", match.base.row), ("The new run", match.new.row)):
        if not row.valid:
            yield f"{side} is invalid: {row.findings[0].message}", "red"
        elif codes := sorted({each.code for each in row.findings if each.severity == "warning"}):
            yield f"{side} has warnings: {', '.join(codes)}.", "yellow"


def _table(match: Match) -> list[TextColumn]:
    changes = match.changes
    keys = [*(change.key for change in changes), "failed"]
    shares = [UNKNOWN if c.share is None else f"{c.share:+.1%}" for c in changes]
    outcomes = ["within noise" if c.outcome == "same" else c.outcome for c in changes]
    return [
        TextColumn("", "", [column_for(key, [match.new.row]).title for key in keys], left=True),
        TextColumn("", "Base", [text.figure(match.base.row, key) for key in keys]),
        TextColumn("", "New", [text.figure(match.new.row, key) for key in keys]),
        TextColumn("", "Change", [*shares, ""]),
        TextColumn("", "", [*outcomes, ""], left=True),
    ]


def _unmatched(comparison: Comparison) -> Iterator[tuple[str, list[str]]]:
    for side, trials in (("base", comparison.only_base), ("new results", comparison.only_new)):
        names = [(t.row.model, t.row.workload, t.label, *t.row.marks) for t in trials]
        if names:
            yield f"Only in the {side}", [" · ".join(filter(None, words)) for words in names]


def _summary(comparison: Comparison) -> Iterator[tuple[str, str]]:
    changes = [change for match in comparison.matches for change in match.changes]
    better, worse = (sum(c.outcome == way for c in changes) for way in ("better", "worse"))
    trials = counted(len(comparison.matches), "trial")
    yield f"{trials} matched. Beyond noise: {better} better, {worse} worse.", "bold"
    noises = {change.noise for change in changes}
    yield from ((words, "dim") for noise, words in _NOISE_NOTES.items() if noise in noises)
    yield from ((doubt, "yellow") for doubt in comparison.doubts)
    for why in comparison.failures:
        yield f"Gate {'inconclusive' if why in comparison.inconclusive else 'failed'}: {why}", "red"
    if comparison.outcome == "passed":
        yield "Gate passed.", "green"
