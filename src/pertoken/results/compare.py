"""Compares two sets of results: what changed beyond noise, and whether each gate passes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pertoken.errors import InputError, did_you_mean
from pertoken.results import slo
from pertoken.results.analysis import Results
from pertoken.results.columns import COLUMNS
from pertoken.results.intervals import differ
from pertoken.results.pairing import pair
from pertoken.results.trials import TrialResult
from pertoken.spec.report_settings import LIMITS, SPEED_LIMIT

# The share by which each figure may get worse, by row key.
Gates = Mapping[str, float]
# These figures are compared even if no gate names them.
HEADLINES = (
    *("output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms"),
    "usd_per_million_output",
)
# These take their place where requests generate no tokens, as with embeddings.
_INPUT_ONLY_HEADLINES = (
    *("total_token_throughput", "median_e2el_ms", "p99_e2el_ms", "usd_per_million_total"),
)


class Change(Struct, frozen=True, kw_only=True):
    key: str
    base: float
    new: float
    # 0.1 is a rise of 10%. It is None if the base is 0.
    share: float | None
    # "same" is within noise.
    outcome: Literal["better", "worse", "same"]
    # What both sides have to measure it by: several starts, repeats within one start, or neither.
    noise: Literal["starts", "repeats", "assumed"]

    def worse_by_more_than(self, allowed: float) -> bool:
        loss = (self.base - self.new) * (1 if COLUMNS[self.key].better == "higher" else -1)
        return loss > self.base * (allowed + 1e-9)


class Difference(Struct, frozen=True):
    """A setting that differs, like "deployment.args". None means that it is unset or unknown."""

    setting: str
    base: str | None
    new: str | None


class Match(Struct, frozen=True, kw_only=True):
    base: TrialResult
    new: TrialResult
    # There are no changes if either side is invalid.
    changes: tuple[Change, ...]
    differences: tuple[Difference, ...]
    # The latencies that a search spent on a higher load. No gate judges them.
    exempt: tuple[str, ...] = ()


class Comparison(Struct, frozen=True, kw_only=True):
    matches: tuple[Match, ...]
    only_base: tuple[TrialResult, ...]
    only_new: tuple[TrialResult, ...]
    # None without gates. Only "passed" passes.
    outcome: Literal["passed", "failed", "inconclusive"] | None = None
    # These sentences say why the gates do not pass, which of those reasons are within noise, and
    # what else to bear in mind.
    failures: tuple[str, ...] = ()
    inconclusive: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()


def parse_gates(texts: Sequence[str]) -> dict[str, float]:
    """Read gates like "output_throughput=5%". One text may hold several, between commas."""
    gates, keys = {}, [key for key, column in COLUMNS.items() if column.better]
    for text in (part for whole in texts for part in re.split(r",\s*(?=[A-Za-z])", whole)):
        if not (match := re.fullmatch(r"([^=]+)=\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*%\s*", text)):
            raise InputError(
                f'--fail-on "{text}": give a figure and the percentage by which it may get worse, '
                "like output_throughput=5%"
            )
        name = re.sub(r"[\s-]+", "_", match[1].strip().lower()).replace("p50", "median")
        key = slo.row_key(name) if name in LIMITS else name
        if key not in keys:
            raise InputError(f'--fail-on cannot judge "{match[1]}"{did_you_mean(name, keys)}')
        gates[key] = float(match[2]) / 100
    return gates


def compare(base: Results, new: Results, gates: Gates | None = None) -> Comparison:
    gates, pairing = gates or {}, pair(base, new)
    matches = tuple(_match(*both, gates, base.report_settings.slo) for both in pairing.pairs)
    doubts = [
        f"{_name(trial)} and its other loads look like a search of an earlier version, so the "
        "best load of each side was compared."
        for trial in pairing.presumed_answers
    ]
    comparison = Comparison(
        matches=matches,
        only_base=tuple(pairing.only_base),
        only_new=tuple(pairing.only_new),
        doubts=tuple(doubts),
    )
    if not gates:
        return comparison
    failures = [
        *(f"Could not be read: {reason}" for reason in (*base.skipped, *new.skipped)),
        *(f"{_name(trial)} is not among the new results." for trial in pairing.only_base),
        *_failures(matches, gates),
    ]
    inconclusive = [
        f"{text} Noise could explain that, so it is inconclusive; more starts or repeats would "
        "settle it."
        for match in matches
        for change, text in _past(match, gates)
        if change.outcome == "same"
    ]
    return replace(
        comparison,
        outcome="failed" if failures else "inconclusive" if inconclusive else "passed",
        failures=(*failures, *inconclusive),
        inconclusive=tuple(inconclusive),
        doubts=(*doubts, *_doubts(matches, gates)),
    )


def _match(base: TrialResult, new: TrialResult, gates: Gates, limits: slo.Slo) -> Match:
    headlines = _INPUT_ONLY_HEADLINES if base.row.input_only else HEADLINES
    keys = tuple(dict.fromkeys([*headlines, *gates]))
    changes = (_change(base, new, key) for key in keys if base.row.valid and new.row.valid)
    ours, theirs = _settings_and_price(base), _settings_and_price(new)
    differences = (Difference(key, ours.get(key), theirs.get(key)) for key in sorted(ours | theirs))
    return Match(
        base=base,
        new=new,
        changes=tuple(filter(None, changes)),
        differences=tuple(each for each in differences if each.base != each.new),
        exempt=tuple(_exempt(base, new, keys, limits)),
    )


def _exempt(base: TrialResult, new: TrialResult, keys: Sequence[str], limits: slo.Slo) -> list[str]:
    """A search spends the latency that its SLO leaves on more load, which is no regression.

    That holds only for the latencies that the base's SLO limits, and only while it is still met.
    """
    higher = (new.row.ranked_throughput or 0) > (base.row.ranked_throughput or 0)
    moved = new.row.search == "answer" and base.load_label != new.load_label
    if not (moved and higher and new.judge(limits).met):
        return []
    limited = {_latency_of(slo.row_key(name)) for name in limits}
    return [key for key in keys if _latency_of(key) in limited]


def _latency_of(key: str) -> str:
    """Like "ttft_ms", for any statistic of TTFT."""
    return "tpot_ms" if key == SPEED_LIMIT else key.partition("_")[2]


def _settings_and_price(trial: TrialResult) -> dict[str, str]:
    price = {"usd_per_hour": trial.bill.rent_usd_per_hour, "utilization": trial.row.utilization}
    return {**trial.settings, **{key: f"{v:g}" for key, v in price.items() if v is not None}}


def _change(base: TrialResult, new: TrialResult, key: str) -> Change | None:
    if not (before := base.estimate(key)) or not (after := new.estimate(key)):
        return None
    better = (after.value > before.value) == (COLUMNS[key].better == "higher")
    measured = before.is_across_runs and after.is_across_runs
    starts = before.based_on == after.based_on == "starts"
    return Change(
        key=key,
        base=before.value,
        new=after.value,
        share=after.value / before.value - 1 if before.value else None,
        outcome=("better" if better else "worse") if differ(before, after) else "same",
        noise="starts" if starts else "repeats" if measured else "assumed",
    )


def _failures(matches: Sequence[Match], gates: Gates) -> Iterator[str]:
    for match in matches:
        if not match.new.row.valid:
            yield f"{_name(match.new)} is invalid: {match.new.row.findings[0].message}"
        elif match.base.row.valid:
            if match.base.row.sustained and not match.new.row.sustained:
                yield f"{_name(match.new)} is overloaded, and the base was not."
            yield from (text for change, text in _past(match, gates) if change.outcome == "worse")
            for key in gates:
                if getattr(match.new.row, key) is None and getattr(match.base.row, key) is not None:
                    yield f"{_name(match.new)}: {key} is no longer known."
    judged = {change.key for match in matches for change in match.changes}
    for key in gates:
        if key not in judged:
            yield f"No trial has a valid {key} on both sides, so that gate cannot pass."


def _doubts(matches: Sequence[Match], gates: Gates) -> Iterator[str]:
    for match in matches:
        if not match.base.row.valid:
            yield f"{_name(match.base)} is invalid in the base, so it was not judged."
        for side, trial in (("base", match.base), ("new", match.new)):
            if trial.row.search == "answer" and trial.row.meets_slo is False:
                yield f"{_name(trial)}: the {side} answer misses its SLO over all of its runs."
        for finding in match.new.row.findings:
            if finding.code == "noisy-repeats":
                yield f"{_name(match.new)}: {finding.message}"
        if exempt := [key for key in gates if key in match.exempt]:
            yield (
                f"{_name(match.new)}: the search answered with a higher load than the base's, so "
                f"{', '.join(exempt)} was not judged."
            )


def _past(match: Match, gates: Gates) -> Iterator[tuple[Change, str]]:
    """The changes that exceed their gates, each with a sentence that says so."""
    for change in match.changes:
        if change.key not in gates or change.key in match.exempt:
            continue
        if change.worse_by_more_than(gates[change.key]):
            moved = "rose from 0" if change.share is None else f"changed by {change.share:+.1%}"
            gate = f"past the gate of {gates[change.key] * 100:g}%"
            yield change, f"{_name(match.new)}: {change.key} {moved}, {gate}."


def _name(trial: TrialResult) -> str:
    is_shown = not trial.row.model or trial.deployment.model_name in trial.name.split(", ")
    return trial.label if is_shown else f"{trial.row.model} on {trial.label}"
