"""Findings that show only when a trial is compared with other trials."""

import math
import statistics
from collections.abc import Iterator, Sequence

from pertoken.records.finding import Finding
from pertoken.results import grouped
from pertoken.results.row import source_group
from pertoken.results.settings import OF_WORKLOAD, without
from pertoken.results.trials import TrialResult

Found = Iterator[tuple[TrialResult, Finding]]
# Throughput has levelled off if it grows by less than this power of the load: 15% per doubling.
_LEVELLED_OFF = 0.2


def findings(trials: Sequence[TrialResult]) -> Found:
    # The load does not change what an API charges.
    trials = [trial for trial in trials if not trial.row.hosted]
    # A search's answer stands for its probes, and has saturated its set-up.
    trials = [trial for trial in trials if not trial.searched or trial.row.search == "answer"]
    searched = {without(trial.settings, "load", "probe") for trial in trials if trial.searched}
    saturated = {t.folder for t in trials if without(t.settings, "load", "probe") in searched}
    sweeps = grouped(
        (t for t in trials if t.row.source != "predicted" and t.folder not in saturated),
        lambda t: (t.row.source, without(t.settings, "load"), bool(t.row.request_rate)),
    )
    # Set-ups whose loads were each raised to saturation compare fairly without a common load.
    for sweep in sweeps.values():
        sweep.sort(key=_load_level)
        if found := list(_not_saturated(sweep)):
            yield from found
        elif _load_level(sweep[0]) < _load_level(sweep[-1]):
            saturated |= {trial.folder for trial in sweep}
    measured = [trial for trial in trials if trial.row.ranked_throughput]
    for of_family in grouped(
        measured, lambda t: (source_group(t.row), t.deployment.family_key)
    ).values():
        by_workload = grouped(of_family, lambda trial: trial.row.workload).values()
        if len(by_workload) > 1 or any(trial.folder not in saturated for trial in of_family):
            yield from _unequal_load(of_family)
        for rivals in by_workload:
            yield from _unequal_lengths(rivals)
            yield from _version_drift(rivals)


def _unequal_load(trials: Sequence[TrialResult]) -> Found:
    """Set-ups of one family that share no workload and load cannot be compared fairly."""

    def work(trial: TrialResult) -> tuple[str | None, str]:
        return trial.row.workload, "auto" if trial.searched else trial.load_label

    setups = grouped(trials, lambda t: without(t.settings, "load", "probe", *OF_WORKLOAD))
    alike = grouped(setups.values(), lambda setup: frozenset(map(work, setup)))
    for conditions, group in alike.items():
        others = [theirs for other, theirs in alike.items() if conditions.isdisjoint(other)]
        for trial in (trial for setup in group for trial in setup) if others else ():
            named = "; ".join(_describe_rivals(theirs, trial) for theirs in others[:3])
            message = f"This ran at {trial.load_label}, and shares no load with: {named}."
            remedy = "Measure every set-up on the same workload and loads. Load alone moves cost."
            yield trial, Finding("unequal-load", "warning", message, remedy)


def _describe_rivals(setups: Sequence[Sequence[TrialResult]], ours: TrialResult) -> str:
    """Name set-ups that all ran on the same workloads and loads."""
    same = [trial for trial in setups[0] if trial.row.workload == ours.row.workload]
    rival = (same or setups[0])[-1]
    hardware = ", ".join(dict.fromkeys(setup[0].hardware for setup in setups[:4]))
    return f"{hardware} at {rival.load_label}" + ("" if same else f" with {rival.row.workload}")


def _unequal_lengths(rivals: Sequence[TrialResult]) -> Found:
    measured = [(trial, lengths) for trial in rivals if (lengths := trial.row.mean_lengths)]
    if len(measured) < 2:
        return
    usual = [statistics.median_high(lengths[side] for _, lengths in measured) for side in (0, 1)]
    for trial, lengths in measured:
        # Each steady window holds another part of the workload, so its means vary by chance.
        chance = 4 / math.sqrt(trial.row.completed or 1) if trial.row.basis == "steady" else 0
        if any(
            abs(own / other - 1) > max(0.1, chance)
            for own, other in zip(lengths, usual, strict=True)
        ):
            message = (
                f"Its requests had {lengths[0]:,.0f} tokens in and {lengths[1]:,.0f} out, and its "
                f"rivals' about {usual[0]:,.0f} and {usual[1]:,.0f}."
            )
            remedy = "Send the same requests to each, with ignore_eos on."
            yield trial, Finding("unequal-load", "warning", message, remedy)


def _version_drift(rivals: Sequence[TrialResult]) -> Found:
    versioned = (trial for trial in rivals if trial.row.engine_version)
    for engine, trials in grouped(versioned, lambda trial: trial.row.engine).items():
        if len(versions := sorted({str(trial.row.engine_version) for trial in trials})) > 1:
            message = (
                f"These results come from {engine or 'engine'} versions {', '.join(versions[:5])}, "
                "so the version may explain a difference."
            )
            remedy = "Pin one version on every host, unless versions are what you compare."
            yield from ((t, Finding("version-drift", "warning", message, remedy)) for t in trials)


def _load_level(trial: TrialResult) -> float:
    row = trial.row
    return row.request_rate or row.max_concurrency or row.max_concurrent_requests or 1


def _not_saturated(sweep: Sequence[TrialResult]) -> Found:
    """A higher load can gain nothing once one misses the SLO, queues or loses requests."""
    if not (valid := [trial for trial in sweep if trial.row.valid and trial.row.ranked_throughput]):
        return
    top, level = valid[-1], _load_level(valid[-1])
    overloaded = any(trial.row.failed and _load_level(trial) > level for trial in sweep)
    if overloaded or top.row.meets_slo is False or not top.row.sustained or _has_queue(top):
        return
    message = "One load cannot show that the server was saturated."
    if lower := next((trial for trial in reversed(valid) if _load_level(trial) < level), None):
        gain = (top.row.ranked_throughput or 0) / (lower.row.ranked_throughput or 1)
        if math.log(gain) < _LEVELLED_OFF * math.log(level / _load_level(lower)):
            return
        message = f"Throughput still rose {gain - 1:.0%} from {lower.load_label} to this load."
    remedy = "Measure a higher load too: tokens may be cheaper there."
    yield top, Finding("not-saturated", "info", message, remedy)


def _has_queue(trial: TrialResult) -> bool:
    waiting = [count for count in trial.runs[0].details.timeline.waiting if count is not None]
    if waiting and statistics.median(waiting) >= 1:
        return True
    return trial.row.has("queueing") or trial.row.has("kv-exhausted")
