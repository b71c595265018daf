"""The report as Markdown, for a ticket, a pull request or a wiki."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pertoken.report import notes, tables, text
from pertoken.report.tables import TextColumn
from pertoken.results import by_model
from pertoken.results.analysis import Results
from pertoken.results.cache_gains import CacheComparison
from pertoken.results.columns import column_for
from pertoken.results.ranking import Ranking
from pertoken.results.row import Row

# These characters would become markup, HTML, mathematics, a link or a mention.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|~$&@]|^#(?= )|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )")


def files(results: Results, path: Path) -> Iterator[tuple[Path, bytes]]:
    # Findings refer to a trial by its number in the whole document.
    number_of = {trial.folder: number for number, trial in enumerate(results.trials, 1)}
    model_tables = list(by_model.comparisons(results))
    shown = {advice.trial.folder for models in model_tables for advice in models}
    # A ranking of one trial would only repeat its column in a table of models.
    single = {r.trials[0].folder: r for r in results.rankings if len(r.trials) == 1}
    blocks = ["# What a token costs"]
    for ranking in results.rankings:
        if (first := ranking.trials[0].folder) not in shown or first not in single:
            blocks += _ranking(ranking, number_of[first])
    for models in model_tables:
        folders = [advice.trial.folder for advice in models]
        blocks += _models(models, [number_of[folder] for folder in folders])
        blocks += [bullets(_verdict(single[folder]) for folder in folders if folder in single)]
    for comparison in results.cache_comparisons:
        blocks += _cache(comparison) if len(comparison.tiers) > 1 else ()
    if findings := notes.findings(results.trials):
        blocks += ["## Findings", "\n".join(map(_finding, findings))]
    facts = [*notes.of_settings(results), *(f"Left out: {reason}" for reason in results.skipped)]
    facts += notes.legends(results) + ([by_model.rule(results)] if model_tables else [])
    blocks += ["## Prices and notes", bullets(facts)]
    yield path, document(blocks)


def document(blocks: Iterable[str]) -> bytes:
    return ("\n\n".join(filter(None, blocks)) + "\n").encode(errors="replace")


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)


def escaped(words: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text.safe(" ".join(words.split())))


def table(columns: Sequence[TextColumn]) -> str:
    lines = [
        [escaped(column.title) for column in columns],
        ["---" if column.left else "--:" for column in columns],
        *zip(*(map(escaped, column.cells) for column in columns), strict=True),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def heading(title: str, detail: str | None, rows: Sequence[Row]) -> str:
    marks = [f"**{mark}**" for mark in text.marks(rows)]
    return "## " + " · ".join(filter(None, [escaped(title), escaped(detail or ""), *marks]))


def _ranking(ranking: Ranking, first_number: int) -> Iterator[str]:
    rows = ranking.rows
    yield heading(ranking.title, ranking.workload, rows)
    yield f"**{escaped(ranking.answer)}**"
    yield bullets(ranking.caveats)
    costs = tables.costs(rows) + tables.throughputs(rows)
    costs = tables.known(costs + tables.figures(rows, "request_throughput", "duration"))
    keys, standings = tables.identity(ranking, first_number), tables.known(tables.standings(rows))
    # The rows that have a fleet come first.
    if sized := sum(row.sized for row in rows):
        yield table(tables.known(tables.top(sized, keys + tables.fleet(rows) + standings)))
    yield table(keys + costs + tables.figures(rows, "failed") + tables.qualities(rows) + standings)
    if latencies := tables.latencies(rows):
        yield table(keys + latencies)
    yield escaped(" ".join(notes.of_table(rows)))
    yield escaped(" ".join(notes.of_winner(ranking)))


def _verdict(ranking: Ranking) -> str:
    sentences = [ranking.answer, *ranking.caveats, *notes.of_winner(ranking)]
    return f"{ranking.title}: {' '.join(sentences)}"


def _finding(group: notes.FindingGroup) -> str:
    messages = (f"{notes.numbers(indices)}: {words}" for words, indices in group.messages.items())
    title = f"- **{group.severity}: {group.code}.** {escaped(' '.join(group.remedies))}"
    return "\n".join([title, *(f"  - {escaped(message)}" for message in messages)])


def _cache(comparison: CacheComparison) -> Iterator[str]:
    yield heading("KV cache", comparison.title, comparison.rows)
    yield from (table([tables.tier_names(comparison), *part]) for part in tables.cache(comparison))
    yield from map(escaped, [*tables.store_notes(comparison), notes.NOISE_LEGEND])


def _models(models: Sequence[by_model.ModelAdvice], numbers: Sequence[int]) -> Iterator[str]:
    """One column for each model."""
    rows = [advice.trial.row for advice in models]
    yield heading(f"Models on {models[0].trial.hardware}", rows[0].workload, rows)
    keys = [key for key in tables.model_keys(rows) if tables.known(tables.figures(rows, key))]
    titles = ["#", *(column_for(key, rows).title for key in keys), "Advice"]
    columns = [TextColumn("", "", titles, left=True)]
    for advice, row, number in zip(models, rows, numbers, strict=True):
        cells = [str(number), *(text.figure(row, key) for key in keys), advice.text]
        columns.append(TextColumn("", row.model or "Unknown model", cells))
    yield table(columns)
