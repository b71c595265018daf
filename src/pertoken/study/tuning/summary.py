"""What a tuning found, in sentences."""

from collections.abc import Iterator

from pertoken import engines
from pertoken.results import grouped, slo
from pertoken.results.trials import THROUGHPUT_NOISE
from pertoken.study.budget import usd_per_hour
from pertoken.study.tuning import next_steps
from pertoken.study.tuning.gain import gain
from pertoken.study.tuning.strategy import Candidate, changes, with_option
from pertoken.study.tuning.tries import Effort, Try
from pertoken.study.tuning.tuner import Tuning
from pertoken.units import counted, number_text, usd_text

_NEEDS_WEIGHTS = ", since that takes a real run with real weights"


def lines(tuning: Tuning) -> Iterator[str]:
    defaults = tuning.space.assignment(tuning.space.defaults)
    assert defaults
    yield f"Tuning {defaults.deployment.model_name} on {tuning.host.name}"
    if (winner := tuning.winner) is not None:
        winner, verdict = _verdict(tuning, winner)
        yield from (*verdict, *_confirmation(tuning, winner), *_quality(tuning, winner))
        yield from _section("What each setting added to throughput", _contributions(tuning, winner))
        yield from _section("Serve it with", next_steps.serve_command(tuning, winner))
        yield from _section(
            "Or write it as a deployment", next_steps.export_command(tuning, winner)
        )
    elif tuning.finished:
        yield f"No candidate sustained any load{slo.within(tuning.host.study.report_settings.slo)}."
    else:
        yield "It ended before any candidate had a result."
    tries = (f"{tuning.space.label(key)}: {_ending(tuning, key)}" for key in tuning.tries)
    yield from _section("Tries", tries)
    yield from ("", " ".join(_effort(tuning)))


def _verdict(tuning: Tuning, best: Candidate) -> tuple[Candidate, list[str]]:
    """The candidate to serve, which is the defaults unless another clearly beats them."""
    defaults, within = tuning.space.defaults, slo.within(tuning.host.study.report_settings.slo)
    own, other = (_figures(tuning.latest[each]) for each in (best, defaults))
    if best == defaults and tuning.ending == "limit" and len(tuning.tries) == 1:
        return best, [f"There was time to try only the defaults{within}: {own}."]
    if best == defaults:
        so_far = "" if tuning.finished else " so far"
        return best, [f"Nothing that was tried{so_far} beats the defaults{within}: {own}."]
    label = tuning.space.label(best)
    if not (found := gain(tuning, best)):
        yet = " yet" if tuning.latest[defaults].ending == "unfinished" else ""
        return best, [f"The defaults have no result{within}{yet}, but {label} has: {own}."]
    times = f"{found.factor:.2f} times cheaper ({found.low:.2f} to {found.high:.2f})"
    basis = f"That range assumes {THROUGHPUT_NOISE:.0%} of noise in each figure."
    if found.across_starts:
        basis = "That range covers the noise across starts at 95%. More `starts` narrow it."
    if found.low <= 1:
        return defaults, [
            f"Nothing that was tried clearly beats the defaults{within}: {other}. The best, "
            f"{label}, is {times}.",
            basis,
        ]
    return best, [
        f"With {label}, a token is {times} than with the defaults{within}: {own}, against {other}.",
        basis,
    ]


def _figures(one: Try) -> str:
    if not (answer := one.answer):
        return ""
    row = answer.row
    figure = f"{number_text(row.output_throughput)} output tok/s"
    if row.ranked_cost is not None:
        figure = f"{usd_text(row.ranked_cost)} per million {row.ranked_tokens} tokens"
    marks = [*row.marks, "random weights"] if row.random_weights else row.marks
    return f"{figure} at {answer.load_label}" + (f" ({', '.join(marks)})" if marks else "")


def _confirmation(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    needed = [key for key in {winner, tuning.space.defaults} if tuning.latest[key].may_win]
    if any(
        key not in tuning.confirmed or tuning.confirmed[key].ending == "unfinished"
        for key in needed
    ):
        yield "This is not confirmed on fresh starts yet; run it again to go on."
    else:
        yield f"{'Both were' if len(needed) > 1 else 'That was'} confirmed on a fresh start."


def _quality(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    answer = tuning.latest[winner].answer
    assert answer
    if winner != tuning.space.defaults:
        needs = "" if engines.of(answer.deployment).needs_weights else _NEEDS_WEIGHTS
        note = answer.quality_note or f"Its answers were not checked{needs}."
        yield f"Quality: {answer.row.quality or 'no verdict'}. {note}"


def _contributions(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    """Each setting's gain: measured if two tries differ in it alone, and estimated otherwise."""
    speeds = {
        key: speed
        for key, one in tuning.tries.items()
        if one.answer and (speed := tuning.speed(key, one))
    }
    for axis, option in changes(winner):
        without = with_option(winner, axis, 0)
        pairs = [
            speed / speeds[other]
            for key, speed in sorted(speeds.items(), key=lambda pair: pair[0] != winner)
            if key[axis] == option and (other := with_option(key, axis, 0)) in speeds
        ]
        if not tuning.space.assignment(without):
            if tuning.space.assignment(alone := with_option(tuning.space.defaults, axis, option)):
                yield f"{tuning.space.label(alone)}: the other settings need it to start"
            continue
        label = tuning.space.label(winner, without)
        if pairs:
            yield f"{label}: {pairs[0] - 1:+.0%}, between two tries"
        else:
            share = tuning.strategy.gain(winner, without) - 1
            yield f"{label}: {share:+.0%}, predicted by the planner and corrected by the tries"


def _ending(tuning: Tuning, candidate: Candidate) -> str:
    one = tuning.latest[candidate]
    if one.answer:
        row = one.answer.row
        text = f"{number_text(one.throughput)} output tok/s on {one.answer.hardware}"
        if not row.valid:
            return f"{text}, but it is invalid ({row.findings[0].code})"
        return text if one.may_win else f"{text}, but that load does not hold"
    return ", ".join(filter(None, (one.ending, one.reason.partition("\n")[0])))


def _effort(tuning: Tuning) -> Iterator[str]:
    """The starts and runs that it took. The caller adds the time and cost of all hosts."""
    tries = [*tuning.tries.values(), *tuning.confirmed.values()]
    total = Effort.of(folder for one in tries for folder in one.folders)
    yield f"The search took {counted(total.starts, 'start')} and {counted(total.runs, 'run')}."
    if tuning.ending == "limit":
        yield "It was stopped with candidates left; run it again to try them."
    elif tuning.ending == "converged":
        yield "No other candidate is likely to be worth a start."
    if earlier := {f: one for one in tries for f in one.folders if f in tuning.earlier}:
        text = f"It reused {counted(len(earlier), 'stored run')}"
        simulated = engines.of(tuning.host.assignments[0].deployment).simulated
        if not simulated and (usd := usd_per_hour(tuning.host)):
            # Tries that ran side by side shared the host's price.
            by_share = grouped(earlier, lambda f: tuning.space.share(earlier[f].assignment))
            seconds = sum(share * Effort.of(own).seconds for share, own in by_share.items())
            text += f", which had cost at least {usd_text(usd * seconds / 3600)}"
        yield f"{text}."


def _section(title: str, items: Iterator[str]) -> Iterator[str]:
    if found := list(items):
        yield from ("", f"{title}:", *(f"  {item}" for item in found))
