"""The report in a terminal."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType

from pertoken.report import notes, tables, text
from pertoken.report.layout import Grid, Paragraph, heading, sections
from pertoken.results.analysis import Results
from pertoken.results.cache_gains import CacheComparison
from pertoken.results.ranking import Ranking

_STYLES = {
    "invalid": "red",
    "warning": "yellow",
    "info": "cyan",
    "cheapest": "green",
    "tie": "green",
}
_MOST_MESSAGES = {"invalid": 10, "warning": 3, "info": 2}


def render(results: Results) -> RenderableType:
    if not results.runs:
        return Paragraph("There are no runs to show.")
    parts: list[Iterable[RenderableType]] = []
    first_number = 1
    for ranking in results.rankings:
        parts += _ranking(ranking, first_number)
        first_number += len(ranking.trials)
    for comparison in results.cache_comparisons:
        parts += _cache(comparison) if len(comparison.tiers) > 1 else ()
    return sections(*parts, _findings(results), *_footer(results))


def _ranking(ranking: Ranking, first_number: int) -> Iterator[Iterable[RenderableType]]:
    rows = ranking.rows
    answer = Paragraph(ranking.answer, "bold green" if ranking.winner else "bold")
    caveats = map(Paragraph, ranking.caveats)
    yield heading(ranking.title, ranking.workload, rows), answer, *caveats
    speeds = tables.known(tables.throughputs(rows)) + tables.figures(rows, "failed")
    main = tables.known(tables.costs(rows)) + [column._replace(minor=True) for column in speeds]
    main += tables.qualities(rows)
    standings = tables.known(tables.standings(rows)) if len(rows) > 1 or not rows[0].valid else []
    keys = tables.identity(ranking, first_number)
    styles = [_STYLES.get(text.standing(row), "") for row in rows]
    # The rows that have a fleet come first.
    if sized := sum(row.sized for row in rows):
        fleet = tables.known(tables.top(sized, tables.fleet(rows) + standings))
        yield [Grid(tables.top(sized, keys), [fleet], styles)]
    yield [Grid(keys, [main + standings, tables.latencies(rows)], styles)]
    yield [Paragraph(note, "dim") for note in notes.of_table(rows)]
    yield map(Paragraph, notes.of_winner(ranking))


def _cache(comparison: CacheComparison) -> Iterator[Iterable[RenderableType]]:
    parts, more = tables.cache(comparison), list(tables.store_notes(comparison))
    if any("~" in cell for part in parts for column in part for cell in column.cells):
        more.append(notes.NOISE_LEGEND)
    yield [heading("KV cache", comparison.title, comparison.rows)]
    yield [Grid([tables.tier_names(comparison)], parts)]
    yield [Paragraph(note, hang=2) for note in more]


def _findings(results: Results) -> Iterator[RenderableType]:
    trials = results.trials
    if groups := notes.findings(trials):
        yield Paragraph("Findings", "bold")
    for group in groups:
        yield Paragraph(f"{group.severity}: {group.code}", _STYLES[group.severity], 2)
        messages, most = list(group.messages.items()), _MOST_MESSAGES[group.severity]
        for message, indices in messages[:most]:
            about = f"{notes.numbers(indices)}: " if len(trials) > 1 else ""
            yield Paragraph(about + message, indent=4)
        if rest := [index for _, indices in messages[most:] for index in indices]:
            yield Paragraph(f"Also {notes.numbers(rest)}; --json has every message.", indent=4)
        yield from (Paragraph(f"→ {remedy}", "dim", 4, 2) for remedy in group.remedies[:most])
        if group.code == "run-failed":
            for index in [index for _, indices in messages for index in indices][:most]:
                yield Paragraph(f"#{index + 1} is in {trials[index].folder}", "dim", 4)


def _footer(results: Results) -> Iterator[Iterable[RenderableType]]:
    if lines := [Paragraph(line, indent=2, hang=2) for line in notes.of_settings(results)]:
        title = "Prices and limits" if results.report_settings.slo else "Prices"
        yield Paragraph(title, "bold"), *lines
    yield [Paragraph(" ".join(notes.legends(results)), "dim")]
