"""Gives each trial the verdict of its stored quality check, or says that it needs one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from pertoken import engines
from pertoken.errors import StoreError
from pertoken.quality import stored
from pertoken.records.finding import Finding
from pertoken.records.quality import CheckHeader, StoredCheck
from pertoken.results import grouped
from pertoken.results.answers import Verdict, compare
from pertoken.results.row import Row
from pertoken.results.trials import RunResult, TrialResult

_FULL_PRECISION = re.compile(r"(?i)auto|b?(f|fp|float)(16|32)")


class Verdicts:
    """Judges the checks in results folders, and reads each file once."""

    def __init__(self) -> None:
        # Why each damaged file was left out.
        self.skipped: list[str] = []
        self._baselines = cache(lambda results: list(stored.baselines(results)))
        self._baseline = cache(lambda file: stored.read(file, StoredCheck))
        self.of = cache(self._judge)

    def _judge(self, file: Path) -> Verdict | None:
        """None if there is no such check."""
        if not file.exists():
            return None
        try:
            check = stored.read(file, StoredCheck)
            if check.is_baseline:
                return Verdict("baseline")
            found = self._baselines(file.parents[1])
            own = [one for one in found if one[1].baseline == check.baseline]
            own.sort(key=lambda one: _nearness(one[1], check), reverse=True)
            nearest_first = (self._baseline(path) for path, _ in own)
            baseline = next((one for one in nearest_first if one.replies.answers), None)
        except StoreError as error:
            self.skipped.append(str(error))
            return Verdict("inconclusive", "The stored check is damaged.")
        if baseline is None:
            return Verdict("inconclusive", "Its baseline has no answers to compare with.")
        return compare(baseline.replies, check.replies, baseline.tolerance)


def _nearness(baseline: CheckHeader, check: CheckHeader) -> tuple[bool, bool, str]:
    """The same questions count most, then the same host, and then the latest date."""
    return baseline.suite == check.suite, baseline.host == check.host, baseline.date


def verdicts_of(runs: Sequence[RunResult], skipped: list[str]) -> dict[Path, Verdict]:
    """By the folder of each run that was checked. A damaged file is added to `skipped`."""
    judge, verdicts = Verdicts(), {}
    with_checks = cache(lambda results: (results / stored.FOLDER).is_dir())
    for one in runs:
        if with_checks(results := one.folder.absolute().parent):
            file = stored.check_file(results, one.run.trial, one.run.setup.get("deployment"))
            if verdict := judge.of(file):
                verdicts[one.folder] = verdict
    skipped += dict.fromkeys(judge.skipped)
    return verdicts


def with_quality(
    trials: Sequence[TrialResult], verdicts: Mapping[Path, Verdict]
) -> Iterator[TrialResult]:
    """`verdicts` are by the folder of a run."""
    families = grouped(trials, lambda trial: trial.deployment.family_key)
    real = {t.folder: verdicts.get(t.folder) for t in trials if _has_real_answers(t.row)}
    checked = {trial.deployment.family_key for trial in trials if real.get(trial.folder)}
    for trial in trials:
        row, family, verdict = trial.row, trial.deployment.family_key, real.get(trial.folder)
        note = _caveat(trial, verdict, families[family])
        if not (note or verdict) and trial.folder in real and family in checked:
            note = "Its answers were not checked, unlike those of others in its family."
        row = replace(row, quality=verdict.outcome) if verdict else row
        trial = replace(trial, row=row, quality_note=note)
        if verdict and verdict.outcome == "worse":
            message = f"Its answers are worse than the baseline's. {verdict.summary}"
            remedy = "Undo the setting that harms it, or raise the tolerance if that loss is fine."
            trial = trial.with_findings([Finding("quality-worse", "invalid", message, remedy)])
        yield trial


def _has_real_answers(row: Row) -> bool:
    return row.source == "measured" and not row.random_weights


def _caveat(trial: TrialResult, verdict: Verdict | None, family: Sequence[TrialResult]) -> str:
    """What the trial must say about its answers if it wins."""
    if verdict and verdict.outcome == "worse":
        return ""
    if verdict and verdict.outcome == "same":
        return f"Its answers passed the quality check. {verdict.summary}"
    if verdict and verdict.outcome == "inconclusive":
        return f"Its quality check was inconclusive. {verdict.summary}"
    if not (losses := " and ".join(_losses(trial, family))):
        return ""
    if verdict:
        advice = "put a more precise deployment first in the study"
        return f"It is lossy ({losses}), and nothing checks the baseline's own answers; {advice}."
    needs = "a study with quality: auto" if _has_real_answers(trial.row) else "a real run"
    needs = "real weights" if trial.row.random_weights else needs
    return f"It is lossy ({losses}), and its answers were not checked; that takes {needs}."


def _losses(trial: TrialResult, family: Sequence[TrialResult]) -> Iterator[str]:
    engine, row = engines.of(trial.deployment), trial.row
    others = (one.row for one in family if one.row.quantization != row.quantization)
    larger = any(
        not one.quantization or (one.weights_gib or 0) > (row.weights_gib or 0) for one in others
    )
    weights = engine.quantization or (larger and row.quantization)
    if weights and not _FULL_PRECISION.fullmatch(weights):
        yield f"{weights} weights"
    if not _FULL_PRECISION.fullmatch(engine.kv_cache_dtype):
        yield f"{engine.kv_cache_dtype} KV cache"
