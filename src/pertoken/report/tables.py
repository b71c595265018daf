"""The report's tables as columns of text, which the terminal, Markdown and the page lay out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pertoken.report import text
from pertoken.results import names
from pertoken.results.cache_gains import BASELINES, CacheComparison
from pertoken.results.columns import COLUMNS, Column, are_input_only, column_for
from pertoken.results.cost import THROUGHPUT_OF
from pertoken.results.ranking import Ranking
from pertoken.results.row import Row
from pertoken.results.trials import TrialResult
from pertoken.units import UNKNOWN, number_text

LATENCY_KEYS = tuple(
    f"{statistic}_{name}_ms" for name in ("ttft", "tpot", "itl") for statistic in ("median", "p99")
)
_GAIN_KEYS = (
    "median_ttft_ms",
    "median_return_ttft_ms",
    "request_throughput",
    "usd_per_million_output",
)
# These are shown only if some model uses them.
_RARE_LAYOUT_KEYS = {"pipeline_parallel": 1, "data_parallel": 1, "expert_parallel": False}
_MODEL_KEYS = (
    *("quantization", "weights_gib", "engine", "engine_version", "engine_args"),
    *("tensor_parallel", *_RARE_LAYOUT_KEYS, "replicas"),
    *("max_model_len", "max_concurrency", "request_rate", "burst", "basis"),
    *("completed", "failed", "duration", "total_input_tokens", "total_output_tokens"),
    *("request_throughput", "input_throughput", "output_throughput", "total_token_throughput"),
    *(*LATENCY_KEYS, "acceptance_length", "quality", "mean_watts", "joules_per_output_token"),
)
FLEET_KEYS = (
    *("copies_needed", "gpus_needed", "fleet_utilization"),
    *("usd_per_month", "scaled_usd_per_month", "api_usd_per_month"),
    *("served_usd_per_million_output", "served_usd_per_million_total"),
)
_MAIN_FLEET_KEYS = ("copies_needed", "gpus_needed", "usd_per_month", "api_usd_per_month")


class TextColumn(NamedTuple):
    # Neighbours of one group share it as an upper heading.
    group: str
    heading: str
    cells: list[str]
    # The row key that it shows, if any.
    key: str = ""
    left: bool = False
    # If its cells are ratios of two costs: each row's trial and its baseline, for the page.
    pairs: Sequence[tuple[TrialResult, TrialResult] | None] = ()
    # In a narrow terminal, it moves to a second table.
    minor: bool = False

    @property
    def title(self) -> str:
        """Both headings on one line, like "TTFT median, ms"."""
        what, comma, unit = self.group.partition(", ")
        return f"{what} {self.heading}{comma}{unit}".strip()


def identity(ranking: Ranking, first_number: int | None = None) -> list[TextColumn]:
    """The set-up and load of each trial, after the row numbers if those are wanted."""
    setups = TextColumn("", "Set-up", [trial.name for trial in ranking.trials], left=True)
    loads = TextColumn("", "Load", [load_cell(row) for row in ranking.rows])
    columns = [setups, loads]
    if len({row.basis for row in ranking.rows if row.valid}) > 1:
        columns += figures(ranking.rows, "basis")
    if first_number is None:
        return columns
    numbers = [str(number) for number, _ in enumerate(ranking.trials, first_number)]
    return [TextColumn("", "#", numbers), *columns]


def load_cell(row: Row) -> str:
    """Like "64", or "answer 8/s" for a run of a search."""
    return f"{row.search or ''} {names.short_load(row)}".strip()


def figures(rows: Sequence[Row], *keys: str) -> list[TextColumn]:
    return [
        TextColumn(*_headings(column_for(key, rows)), [text.figure(row, key) for row in rows], key)
        for key in applicable(rows, keys)
    ]


def applicable(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Requests that generate nothing have no figures of output, and their total is their input."""
    if not are_input_only(rows):
        return list(keys)
    absent = ("input_throughput", *LATENCY_KEYS)
    return [key for key in keys if "output" not in key and key not in absent]


def known(columns: Sequence[TextColumn]) -> list[TextColumn]:
    """The columns that have something to show."""
    return [column for column in columns if set(column.cells) - {UNKNOWN, ""}]


def top(count: int, columns: Sequence[TextColumn]) -> list[TextColumn]:
    """The first rows of a table."""
    return [column._replace(cells=column.cells[:count]) for column in columns]


def costs(rows: Sequence[Row]) -> list[TextColumn]:
    return figures(rows, *THROUGHPUT_OF)


def fleet(rows: Sequence[Row]) -> list[TextColumn]:
    """The fleet that each row needs, if any has one. The page fills in unknown prices."""
    if not any(row.sized for row in rows):
        return []
    columns = figures(rows, *fleet_keys(rows))
    return [column._replace(minor=column.key not in _MAIN_FLEET_KEYS) for column in columns]


def fleet_keys(rows: Sequence[Row]) -> list[str]:
    has_gpus = any(row.gpu != "cpu" for row in rows)
    return [key for key in FLEET_KEYS if has_gpus or key != "gpus_needed"]


def qualities(rows: Sequence[Row]) -> list[TextColumn]:
    return known(figures(rows, "quality"))


def throughputs(rows: Sequence[Row]) -> list[TextColumn]:
    ranked, *total = figures(rows, "output_throughput", "total_token_throughput")
    mixed = len({row.interval_basis for row in rows} - {None}) > 1
    margins = [
        _margin(row) + "*" * (mixed and row.interval_basis == "within one start") for row in rows
    ]
    return [ranked, *known([TextColumn(ranked.group, "±", margins)]), *total]


def latencies(rows: Sequence[Row]) -> list[TextColumn]:
    """The median and P99 of a latency share one unit, so that all their cells can be compared."""
    columns, keys = [], ("median_e2el_ms", "p99_e2el_ms") if are_input_only(rows) else LATENCY_KEYS
    for key in keys:
        group, heading = _headings(COLUMNS[key])
        alike = [other for other in keys if _headings(COLUMNS[other])[0] == group]
        longest = max(getattr(row, other) or 0 for row in rows for other in alike)
        unit, per = ("s", 1000) if longest >= 10_000 else ("ms", 1)
        cells = [number_text(ms and ms / per) for ms in (getattr(row, key) for row in rows)]
        columns.append(TextColumn(f"{group}, {unit}", heading, cells, key))
    return known(columns + figures(rows, "acceptance_length"))


def bills(rows: Sequence[Row]) -> list[TextColumn]:
    """What follows from the price besides the two costs. The page fills in unknown prices."""
    has_api = any(row.api_usd_per_million_total for row in rows)
    api = ("api_usd_per_million_total", "break_even_million_tokens_per_month") if has_api else ()
    return [
        *figures(
            rows, "usd_per_hour", "split_usd_per_million_input", "split_usd_per_million_output"
        ),
        *known(figures(rows, "split_method")),
        *figures(rows, "tie_usd_per_gpu_hour", *api),
        *known(figures(rows, "mean_watts", "joules_per_output_token")),
    ]


def standings(rows: Sequence[Row]) -> list[TextColumn]:
    return [TextColumn("", "", [text.standing(row) for row in rows], "verdict", left=True)]


def model_keys(rows: Sequence[Row]) -> list[str]:
    """The lines of a table of models. Unknown costs stay, since the page can be given a price."""
    keys = (
        key
        for key in _MODEL_KEYS
        if any(getattr(row, key) not in (None, _RARE_LAYOUT_KEYS.get(key)) for row in rows)
    )
    columns = known(figures(rows, *keys)) + costs(rows) + known(fleet(rows))
    return [column.key for column in columns]


def cache(comparison: CacheComparison) -> list[list[TextColumn]]:
    """One table of what each tier measured, and one of its gains over each baseline."""
    ttfts = ("median_first_ttft_ms", "median_return_ttft_ms")
    hits = ("local_cache_hit_rate", "external_cache_hit_rate")
    measured = known(figures(comparison.rows, *ttfts, *hits, "request_throughput"))
    baselines = [b for b in BASELINES if any(b in tier.baselines for tier in comparison.tiers)]
    gains = [list(_gains(comparison, baseline)) for baseline in baselines]
    return [measured + figures(comparison.rows, "failed"), *gains]


def tier_names(comparison: CacheComparison) -> TextColumn:
    cells = names.tier_names([tier.trial for tier in comparison.tiers])
    return TextColumn("", "Cache", cells, left=True)


def store_notes(comparison: CacheComparison) -> Iterator[str]:
    for name, tier in zip(tier_names(comparison).cells, comparison.tiers, strict=True):
        row, store, parts = tier.trial.row, tier.trial.runs[0].run.kv_store, []
        if not row.valid or row.has("cache-not-hit"):
            why = "its hits are unproven or did not help" if row.valid else "the run is invalid"
            parts.append(f"{why}, so it claims no gain")
        if store and store.read_bytes_per_s:
            parts.append(f"the store ({store.description}) reads {_speed(store.read_bytes_per_s)}")
        if tier.break_even_bytes_per_s:
            parts.append(f"below {_speed(tier.break_even_bytes_per_s)}, recomputing is faster")
        if parts:
            yield f"{name}: {'; '.join(parts)}."


def _headings(column: Column) -> tuple[str, str]:
    return column.heading or ("", column.title)


def _speed(bytes_per_s: float) -> str:
    unit, size = ("GB/s", 1e9) if bytes_per_s >= 1e9 else ("MB/s", 1e6)
    return f"{number_text(bytes_per_s / size)} {unit}"


def _gains(comparison: CacheComparison, baseline: str) -> Iterator[TextColumn]:
    tiers = comparison.tiers
    pairs = [(t.trial, t.baselines[baseline]) if baseline in t.baselines else None for t in tiers]
    for key in _GAIN_KEYS:
        gains = (tier.gain(baseline, key) for tier in tiers)
        cells = [f"{'' if g[1] else '~'}{number_text(g[0])}×" if g else UNKNOWN for g in gains]
        repriced = pairs if COLUMNS[key].unit == "USD" else ()
        heading = COLUMNS[key].word or COLUMNS[key].label
        yield TextColumn(f"Times better than {baseline}", heading, cells, pairs=repriced)


def _margin(row: Row) -> str:
    if not (row.ranked_throughput and row.ranked_interval):
        return ""
    share = row.ranked_interval[1] / row.ranked_throughput - 1
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
