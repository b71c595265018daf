"""What a log holds: its lengths, shared prefixes and rate by hour, as figures and in words."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from types import MappingProxyType

from msgspec import Struct

from pertoken.errors import ColumnsError, InputError
from pertoken.files import cached_per_file
from pertoken.request_log.bodies import estimated_tokens
from pertoken.request_log.prefixes import SeenPrefixes, known_blocks
from pertoken.request_log.rates import Arrivals, Rates
from pertoken.request_log.reader import Entry, Log, Options
from pertoken.units import counted, duration_text, number_text

# A published trace that several threads wrote is this many seconds out of order.
DISORDER = 1.0
_DAY = 86_400
_LONGEST_SPAN = 3 * 365 * _DAY
# Shared prefixes are looked for in this many rows, since each row's hashes stay in memory.
_PREFIX_ROWS = 2000
# The tokens that a chat template may add to a prompt's text.
_TEMPLATE_TOKENS = 64
# Skipped rows are worth a warning from this share of the counted ones.
_MANY_SKIPPED = 0.05


class LogSummary(Struct, frozen=True, kw_only=True):
    """A log as traffic. Rates are requests a second."""

    # The mean rate in each hour of the day, from midnight.
    hourly: tuple[float, ...]
    # The rate in the busiest hour of any day. In a log of under an hour, it is the mean.
    peak: float
    # The mean of `hourly`, so that the hours which a log covers twice do not count twice.
    mean: float
    # These are None if the log has neither counts nor text.
    mean_input_tokens: float | None
    mean_output_tokens: float | None
    # The requests that were counted, and the rows that were not.
    rows: int
    skipped: int
    text: str


def summarize(
    path: str | Path, columns: Mapping[str, str] = MappingProxyType({}), model: str | None = None
) -> LogSummary:
    """Read a whole log as traffic. With `model`, only that model's rows count."""
    found = survey(str(path), Options(tuple(columns.items()), model, sent=False), None)
    if "time" not in found.log.fields:
        raise ColumnsError(f"{path}: found no column of times{found.naming('time')}")
    if not (rates := found.rates):
        raise InputError(f"{path}: a rate needs requests at two or more times")
    return LogSummary(
        hourly=rates.hourly,
        peak=rates.peak,
        mean=min(rates.peak, fmean(rates.hourly)),
        mean_input_tokens=found.mean("input"),
        mean_output_tokens=found.mean("output"),
        rows=found.rows,
        skipped=found.log.skipped.total(),
        text=" ".join([found.text(Path(path).name), *_doubts(found)]),
    )


def _doubts(found: "Survey") -> Iterator[str]:
    """What a fleet that is sized from this log may be missing."""
    if unknown := [kind for kind in ("input", "output") if found.mean(kind) is None]:
        yield f"It has no known column of {' or '.join(unknown)} tokens."
    lost = found.log.skipped["failed"] + found.log.skipped["blank"]
    if (share := lost / found.rows) >= _MANY_SKIPPED:
        yield f"If the failed and blank rows must be served too, the traffic is {share:.0%} higher."


@cached_per_file
def survey(path: str, options: Options, published_rows: int | None) -> "Survey":
    """Of a published trace, which may be huge, read only `published_rows` if they are in order."""
    found = Survey(log := Log(path, options))
    for entry in log:
        found.add(entry)
        if (
            found.rows == published_rows
            and log.layout.is_published
            and found.arrivals.disorder <= DISORDER
        ):
            found.whole = False
            break
    found.check()
    return found


class Survey:
    """The totals of a log's requests."""

    def __init__(self, log: Log) -> None:
        self.log, self.arrivals = log, Arrivals()
        self.rows, self.whole = 0, True
        # The tokens of each kind, like "input", and the rows that had them or some other trait.
        self._tokens: Counter[str] = Counter()
        self.rows_with: Counter[str] = Counter()
        # The input plus output tokens of the shortest and longest request.
        self.shortest, self.longest = 1 << 62, 0
        self._prefixes, self._blocks = SeenPrefixes(steps=32), set[str]()

    def add(self, entry: Entry) -> None:
        self.rows += 1
        if entry.time is not None:
            self.arrivals.add(entry.time)
        inputs, outputs = lengths(entry)
        self._count("input", inputs)
        self._count("output", outputs)
        total = (inputs or 0) + (outputs or 0)
        self.shortest, self.longest = min(self.shortest, total), max(self.longest, total)
        if inputs and (shared := self._shared(entry, inputs)) is not None:
            self._tokens.update(shared=min(inputs, shared), compared=inputs)
        for trait in _traits(entry, outputs):
            self.rows_with[trait] += 1

    def check(self) -> None:
        log = self.log
        if not log.names:
            raise InputError(f"{log.path}: found no row: no JSON object, and no CSV under a header")
        if not log.fields.keys() & {"time", "input_tokens", "prompt", "body"}:
            raise ColumnsError(
                f"{log.path}: not a trace, a log or a file of prompts: found no time, prompt or "
                f"count of tokens{self.naming('input_tokens')}"
            )
        if not self.rows:
            model = f" for the model {log.options.model}" if log.options.model else ""
            raise InputError(f"{log.path}: found no row{model} to use. {self._skipped()}".strip())
        if self.arrivals.seconds > _LONGEST_SPAN:
            raise InputError(
                f"{log.path}: its times span {_span(self.arrivals.seconds)}; check their unit, "
                "and look for a row with a wrong date"
            )

    def naming(self, field: str) -> str:
        """The end of an error about a column that was not found."""
        among = f" among {_listed(self.log.names, 20)}" if self.log.names else ""
        return f"{among}; name yours with columns: {{{field}: NAME}}"

    def mean(self, kind: str) -> float | None:
        return self._tokens[kind] / self.rows_with[kind] if self.rows_with[kind] else None

    @property
    def needs_sorting(self) -> bool:
        return self.whole and self.arrivals.disorder > 0

    @property
    def rates(self) -> Rates | None:
        return self.arrivals.rates(self.log.clock.zone) if self.arrivals.seconds else None

    def text(self, name: str) -> str:
        seconds = self.arrivals.seconds
        requests = counted(self.rows, "request")
        means = [(self.mean(kind), kind) for kind in ("input", "output")]
        tokens = " and ".join(f"{mean:,.0f} {kind}" for mean, kind in means if mean)
        about = "about " * bool(self.rows_with["estimate"])
        opening = [
            f"{name} {'has' if self.whole else 'begins with'} {requests}",
            f" over {_span(seconds)}" * bool(seconds),
            f", with a mean of {about}{tokens} tokens" * bool(tokens),
        ]
        return " ".join(filter(None, ["".join(opening) + ".", *self._rate(), *self._remarks()]))

    def _rate(self) -> Iterator[str]:
        if not (rates := self.rates):
            return
        clock, mean = self.log.clock, number_text(fmean(rates.hourly))
        if not rates.peak_hour:
            yield f"The rate is {mean} a second. So short a log cannot show the day's peak."
            return
        when = f" ({rates.peak_hour:%Y-%m-%d %H:%M} {clock.zone_name})" if clock.zone else ""
        yield (
            f"The rate is {mean} a second on average, {number_text(rates.peak)} in the busiest "
            f"hour{when} and {number_text(max(self.arrivals.minutes.values()) / 60)} in the "
            "busiest minute."
        )
        if rates.hours < 24:
            yield f"It covers {rates.hours} of the day's 24 hours; the others get their mean rate."
        if (pause := self.arrivals.longest_pause) >= _DAY:
            yield f"A gap of {_span(pause)} counts as time without requests."

    def _remarks(self) -> Iterator[str]:
        if share := round(100 * self._tokens["shared"] / (self._tokens["compared"] or 1)):
            yield f"About {share}% of the input repeats an earlier prompt's prefix."
        if len(self.log.models) > 1:
            names = _listed([name for name, _ in self.log.models.most_common()], 3)
            yield f"The rows of all its models are used: {names}."
        if self.needs_sorting:
            yield "The rows were out of order, and are sorted by time."
        yield self._skipped()
        if ignored := self.log.ignored:
            yield f"Ignored columns: {_listed(ignored, 8)}."

    def _skipped(self) -> str:
        counts = ", ".join(f"{n:,} {reason}" for reason, n in self.log.skipped.most_common())
        return counts and f"Skipped rows: {counts}."

    def _count(self, kind: str, tokens: int | None) -> None:
        if tokens is not None:
            self._tokens[kind] += tokens
            self.rows_with[kind] += 1

    def _shared(self, entry: Entry, inputs: int) -> int | None:
        """The tokens of the request's prefix that an earlier one had, or None if unknown."""
        if entry.hash_ids and self.rows <= _PREFIX_ROWS:
            known = known_blocks(entry.hash_ids, self._blocks)
            self._blocks.update(entry.hash_ids)
            return known * self.log.layout.block_tokens
        if entry.body and self.rows <= _PREFIX_ROWS:
            return round(inputs * self._prefixes.add(entry.body.text))
        return (entry.cached_tokens or 0) if "cached_tokens" in self.log.fields else None


def _traits(entry: Entry, outputs: int | None) -> list[str]:
    if not (body := entry.body):
        traits = {
            "lengths_only": True,
            "without_input": entry.input_tokens is None,
            "without_output": outputs is None,
        }
    else:
        # No token is shorter than a byte, so a text with more tokens was cut or redacted.
        most = len(body.text.encode(errors="replace")) + _TEMPLATE_TOKENS
        traits = {
            "text": True,
            "chat": body.endpoint == "chat",
            "request": bool(body.endpoint or body.settings or body.answer or entry.input_tokens),
            "estimate": not entry.input_tokens,
            "cut_text": (entry.input_tokens or 0) > most and not body.has_media,
            "own_end": body.constrained or bool(body.max_tokens and not outputs),
            "no_length": not (body.max_tokens or outputs),
        }
    return [trait for trait, holds in traits.items() if holds]


def lengths(entry: Entry) -> tuple[int | None, int | None]:
    """A request's recorded input and output tokens, or else estimates from its text."""
    if not (body := entry.body):
        return entry.input_tokens, entry.output_tokens
    answer = estimated_tokens(body.answer) if body.answer else None
    return entry.input_tokens or estimated_tokens(body.text), entry.output_tokens or answer


def _span(seconds: float) -> str:
    if seconds >= 2 * _DAY:
        return f"{number_text(seconds / _DAY)} days"
    return duration_text(seconds) if seconds >= 10 else f"{seconds:.3g} s"


def _listed(names: Iterable[str], most: int) -> str:
    shown = [name[:60] for name in itertools.islice(names, most + 1)]
    return ", ".join(shown[:most]) + (" and more" if len(shown) > most else "")
