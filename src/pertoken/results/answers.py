"""Compares a variant's answers with the baseline's: on graded tasks, and in token probabilities."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pertoken.records.quality import Answer, Answers, Replies
from pertoken.results import grouped
from pertoken.results.intervals import student_t
from pertoken.spec.quality import FEWEST_TEXTS

Outcome = Literal["baseline", "same", "worse", "inconclusive"]
# The chance that luck alone loses so many tasks: below these, a loss is proven, and is suspected.
_PROVEN, _SUSPECTED = 0.005, 0.1
# With no token probabilities, `same` takes this many tasks that the baseline got right.
_FEWEST_SOLVED = 20
# Engines write a special token, or a part of a character, each in their own way.
_UNREADABLE = re.compile(r"|<[^\s<>]{2,}>|.*\ufffd.*|bytes:.*", re.DOTALL)
_LEAST_LOGPROB = -20.0
_ALL = "all"
_EXAMPLES, _SHOWN_CHARACTERS = 3, 60


class Verdict(NamedTuple):
    outcome: Outcome
    # The evidence, in sentences.
    summary: str = ""
    divergence: "Divergence | None" = None
    tasks: "TaskScores | None" = None


class Divergence(NamedTuple):
    """Mean KL divergence per token, with its 95% interval. `noise` is the baseline's own."""

    mean: float
    margin: float
    noise: float = 0.0

    def outcome(self, tolerance: float) -> Outcome:
        excess = self.mean - self.noise - math.log1p(tolerance)
        if excess > self.margin:
            return "worse"
        return "same" if excess <= -self.margin else "inconclusive"

    def __str__(self) -> str:
        low, high = max(self.mean - self.margin, 0), self.mean + self.margin
        return (
            f"Its token probabilities diverge from the baseline's by {_rise(self.mean)} "
            f"({_rise(low)} to {_rise(high)}), and the baseline's from its own by "
            f"{_rise(self.noise)}."
        )


class TaskScores(NamedTuple):
    """The tasks of one kind that both answered. `noise` is how many the baseline itself changed."""

    kind: str
    size: int
    baseline: float
    variant: float
    lost: int
    gained: int
    noise: float
    of_lm_eval: bool = False

    def is_worse(self, tolerance: float, chance: float) -> bool:
        """By a sign test on the tasks where the two differ."""
        if self.baseline - self.variant <= self.noise + tolerance * self.size:
            return False
        changed = self.lost + self.gained
        ways = sum(math.comb(changed, gained) for gained in range(self.gained + 1))
        return bool(ways / 2**changed < chance)

    def is_better(self, tolerance: float) -> bool:
        swapped = self._replace(
            baseline=self.variant, variant=self.baseline, lost=self.gained, gained=self.lost
        )
        return swapped.is_worse(tolerance, _PROVEN)

    def __str__(self) -> str:
        kind = "" if self.kind == _ALL else f"{self.kind} "
        return (
            f"It solved {self.variant:,.0f} of {self.size:,} {kind}tasks, and the baseline "
            f"{self.baseline:,.0f}."
        )


def compare(baseline: Replies, variant: Replies, tolerance: float) -> Verdict:
    by_kind = list(_task_scores(baseline, variant.answers))
    tasks, divergence = next(iter(by_kind), None), _divergence(baseline.answers, variant.answers)
    if divergence and (own := _divergence(baseline.answers, baseline.again)):
        margin = math.hypot(divergence.margin, own.margin)
        divergence = Divergence(divergence.mean, margin, noise=own.mean)
    failed = [one for one in by_kind if one.is_worse(tolerance, _PROVEN)]
    suspected = [one for one in by_kind if one.is_worse(tolerance, _SUSPECTED)]
    outcome, remark = _without_proven_loss(tasks, divergence, tolerance)
    left_out = Counter(a.kind for id, a in baseline.answers.items() if id not in variant.answers)
    compared = {one.kind for id, one in baseline.answers.items() if id in variant.answers}
    incomplete = left_out.keys() - compared or baseline.error or variant.error
    if failed:
        outcome, remark = "worse", ""
    elif outcome == "same" and (suspected or incomplete):
        outcome = "inconclusive"
    of_lm_eval = (one for one in by_kind if one.of_lm_eval)
    shown = [*dict.fromkeys([tasks, *(failed or suspected)[:_EXAMPLES], *of_lm_eval]), divergence]
    sentences = [
        *shown,
        remark or f"The tolerance is {tolerance * 100:g}%.",
        left_out and f"It refused or was not asked some questions ({_counts(left_out)}).",
        baseline.refused and f"The baseline refused some questions ({_counts(baseline.refused)}).",
        variant.error and f"Its check did not finish: {variant.error}.",
        baseline.error and f"The baseline's check did not finish: {baseline.error}.",
    ]
    if outcome == "worse":
        sentences += _examples(baseline, variant.answers, {one.kind for one in failed})
    return Verdict(outcome, " ".join(str(one) for one in sentences if one), divergence, tasks)


def _counts(by_kind: Mapping[str, int]) -> str:
    return ", ".join(f"{kind}: {count:,}" for kind, count in sorted(by_kind.items()))


def _without_proven_loss(
    tasks: TaskScores | None, divergence: Divergence | None, tolerance: float
) -> tuple[Outcome, str]:
    if tasks and tasks.is_better(tolerance):
        return "inconclusive", "It does better than the baseline, which may be the damaged one."
    if divergence:
        outcome = divergence.outcome(tolerance)
        beyond = f"That divergence decides, since the tolerance is {tolerance * 100:g}%."
        return outcome, beyond if outcome == "worse" else ""
    if not tasks or tasks.baseline < _FEWEST_SOLVED:
        return "inconclusive", "There are too few token probabilities and solved tasks to judge by."
    within = tasks.baseline - tasks.variant <= tasks.noise + tolerance * tasks.size
    return "same" if within else "inconclusive", "There are no token probabilities to compare."


def _task_scores(baseline: Replies, variant: Answers) -> Iterator[TaskScores]:
    """For all built-in tasks together, and then for each kind."""
    first, again = baseline.answers, baseline.again
    graded = [id for id, one in first.items() if one.score is not None and id in variant]
    # Only the built-in tasks are asked twice. Those of lm-eval would drown them.
    kinds = {_ALL: [id for id in graded if id in again] or graded}
    for kind, ids in (kinds | grouped(graded, lambda id: first[id].kind)).items():
        if ids:
            rows = [(first[id], again.get(id, first[id]), variant[id]) for id in ids]
            own, repeated, other = np.array([[one.score or 0 for one in row] for row in rows]).T
            lost, gained = int((other < own).sum()), int((other > own).sum())
            noise = float(np.abs(own - repeated).sum())
            totals = float(own.sum()), float(other.sum())
            of_lm_eval = bool(again) and ids[0] not in again
            yield TaskScores(kind, len(ids), *totals, lost, gained, noise, of_lm_eval)


def _divergence(baseline: Answers, variant: Answers) -> Divergence | None:
    texts = (list(_divergences(one, variant[id])) for id, one in baseline.items() if id in variant)
    pairs = [(sum(text), len(text)) for text in texts if text]
    if len(pairs) < FEWEST_TEXTS:
        return None
    sums, counts = np.array(pairs).T
    mean = sums.sum() / counts.sum()
    # The tokens of one text are not independent, so each text counts as one sample.
    error = np.std(sums - mean * counts, ddof=1) / counts.mean() / math.sqrt(len(pairs))
    return Divergence(float(mean), student_t(len(pairs) - 1) * float(error))


def _divergences(baseline: Answer, variant: Answer) -> Iterator[float]:
    """At each token, for as long as both have written the same text before it."""
    tokens = zip(baseline.tokens, variant.tokens, baseline.top, variant.top, strict=False)
    for ours, theirs, our_top, their_top in tokens:
        if our_top and their_top:
            yield kl_divergence(our_top, their_top)
        if _word(ours) != _word(theirs) or _UNREADABLE.fullmatch(ours):
            return


def kl_divergence(baseline: dict[str, float], variant: dict[str, float]) -> float:
    """The least divergence that two lists of the likeliest tokens allow.

    No term of p log(p/q) - p + q is negative, so tokens that neither lists can be left out. A token
    that only one lists gets from the other the nearest probability that its list allows.
    """
    (ours, our_last), (theirs, their_last) = _probabilities(baseline), _probabilities(variant)
    total = 0.0
    for token in ours | theirs:
        p = ours.get(token) or min(theirs[token], our_last)
        q = theirs.get(token) or min(ours[token], their_last)
        total += p * math.log(p / q) - p + q
    return total


def _probabilities(top: dict[str, float]) -> tuple[dict[str, float], float]:
    """Those of the readable tokens, and the most that a token outside the list can have."""
    each = {token: math.exp(min(max(logprob, _LEAST_LOGPROB), 0)) for token, logprob in top.items()}
    words = defaultdict[str, float](float)
    for token, probability in each.items():
        if not _UNREADABLE.fullmatch(token):
            words[_word(token)] += probability
    return words, min(each.values())


def _word(token: str) -> str:
    """Some engines drop the space with which a token begins."""
    return token.removeprefix(" ") if token.strip() else token


def _examples(baseline: Replies, variant: Answers, kinds: set[str]) -> list[str]:
    """Tasks that it lost, one of each kind first, and then the texts that diverged most."""
    pairs = [(one, variant[id]) for id, one in baseline.answers.items() if id in variant]
    lost = grouped((p for p in pairs if (p[1].score or 0) < (p[0].score or 0)), lambda p: p[0].kind)
    order = sorted(lost, key=lambda kind: (kind not in kinds, kind))
    ranked = [lost[kind][at] for at in range(_EXAMPLES) for kind in order if at < len(lost[kind])]
    texts = [pair for pair in pairs if pair[0].score is None and pair[0].text != pair[1].text]
    ranked += sorted(texts, key=lambda pair: -sum(_divergences(*pair)))
    return [_example(pair) for pair in ranked[:_EXAMPLES]]


def _excerpt(text: str, start: int, end: int) -> str:
    before, after = "…" if start else "", "…" if len(text) > end else ""
    return before + text[start:end] + after


def _example(pair: Sequence[Answer]) -> str:
    question, ours, theirs = (
        " ".join(text.split()) for text in (pair[0].question, pair[0].text, pair[1].text)
    )
    size = _SHOWN_CHARACTERS
    question = question if len(question) <= size else f"…{question[-size:]}"
    # Two long replies are shown from just before they part.
    shared = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
    start = max(shared - size // 2, 0)
    ours, theirs = (_excerpt(text, start, start + size) for text in (ours, theirs))
    return f'After "{question}" the baseline wrote "{ours}", and this wrote "{theirs}".'


def _rise(divergence: float) -> str:
    """As the rise in perplexity on the baseline's own text."""
    percent = math.expm1(min(divergence, 20)) * 100
    return f"{percent:.2f}%" if percent < 10 else f"{percent:,.0f}%"
