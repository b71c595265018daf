"""What a tuning found, in sentences."""

import math
from collections.abc import Iterator

from pertoken import engines
from pertoken.deploy.plan import plan
from pertoken.results import slo
from pertoken.results.trials import THROUGHPUT_NOISE
from pertoken.study.budget import usd_per_hour
from pertoken.study.tuning.strategy import Candidate, changes, with_option
from pertoken.study.tuning.tries import Effort, Try
from pertoken.study.tuning.tuner import Tuning
from pertoken.units import duration_text, usd_text

# A search for a rate that met no miss above its answer ends within this factor of the limit.
_SEARCH_STEP = 1.065
_SERVE_PORT = 8000


def lines(tuning: Tuning) -> Iterator[str]:
    defaults = tuning.space.assignment(tuning.space.defaults)
    assert defaults
    yield f"Tuning {defaults.deployment.model_name} on {tuning.host.name}"
    if (winner := tuning.winner) is None:
        limits = slo.within(tuning.host.study.report_settings.slo)
        yield f"No candidate sustained any load{limits}."
    else:
        winner, verdict = _verdict(tuning, winner)
        yield from (verdict, *_confirmation(tuning, winner), *_quality(tuning, winner))
        yield from _section("What each setting contributed", _contributions(tuning, winner))
        yield from _section("Serve it with", _commands(tuning, winner))
    tries = (f"{tuning.space.label(key)}: {_ending(tuning, key)}" for key in tuning.tries)
    yield from _section("Tries", tries)
    yield from ("", _cost(tuning))


def gain(tuning: Tuning, candidate: Candidate) -> tuple[float, float, float] | None:
    """How many times cheaper than the defaults it is, and the lower and upper end of that."""
    one, defaults = tuning.latest[candidate], tuning.latest[tuning.space.defaults]
    if not (defaults.may_win and one.may_win):
        return None
    own, other = tuning.speed(candidate, one), tuning.speed(tuning.space.defaults, defaults)
    (down, up), (other_down, other_up) = _margins(one), _margins(defaults)
    ratio = (own or 0) / (other or 1)
    low, high = math.hypot(down, other_up), math.hypot(up, other_down)
    return ratio, ratio / math.exp(low), ratio * math.exp(high)


def _margins(one: Try) -> tuple[float, float]:
    """How far below and above its answer the true limit may lie, as logarithms."""
    assert one.answer
    row = one.answer.row
    spread = [
        (run.figures.output_throughput or 1) / (one.throughput or 1) for run in one.answer.runs
    ]
    step = min(one.next_miss or _SEARCH_STEP, 2 * _SEARCH_STEP) if row.request_rate else 1
    low, high = min(1 - THROUGHPUT_NOISE, *spread), max(1 + THROUGHPUT_NOISE, step, *spread)
    return -math.log(low), math.log(high)


def _verdict(tuning: Tuning, best: Candidate) -> tuple[Candidate, str]:
    """The candidate to serve, which is the defaults unless another clearly beats them."""
    defaults, within = tuning.space.defaults, slo.within(tuning.host.study.report_settings.slo)
    own, other = (_figures(tuning.latest[each]) for each in (best, defaults))
    if best == defaults and tuning.ending == "limit" and len(tuning.tries) == 1:
        return best, f"There was time to try only the defaults{within}: {own}."
    if best == defaults:
        return best, f"Nothing that was tried beats the defaults{within}: {own}."
    label = tuning.space.label(best)
    if not (found := gain(tuning, best)):
        return best, f"The defaults gave no result{within}, but {label} did: {own}."
    times = f"{found[0]:.2f} times cheaper ({found[1]:.2f} to {found[2]:.2f})"
    if found[1] <= 1:
        return defaults, (
            f"Nothing that was tried clearly beats the defaults{within}: {other}. The best, "
            f"{label}, is {times}."
        )
    return best, (
        f"With {label}, a token is {times} than with the defaults{within}: {own}, against {other}."
    )


def _figures(one: Try) -> str:
    if not (answer := one.answer):
        return ""
    row = answer.row
    figure = f"{row.output_throughput or 0:,.0f} output tok/s"
    if row.ranked_cost is not None:
        figure = f"{usd_text(row.ranked_cost)} per million {row.ranked_tokens} tokens"
    marks = [*row.marks, *["random weights"] * bool(row.random_weights)]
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
        unchecked = "Its answers were not checked, since that takes a real run with real weights."
        yield f"Quality: {answer.row.quality or 'no verdict'}. {answer.quality_note or unchecked}"


def _contributions(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    """Measured where two tries differ in that setting alone, and else estimated from all tries."""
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
            continue  # It cannot be left out, as when the model fits only with it.
        label = tuning.space.label(winner, without)
        if pairs:
            yield f"{label}: {pairs[0] - 1:+.0%}, between two tries"
        else:
            share = tuning.strategy.gain(winner, without) - 1
            yield f"{label}: {share:+.0%}, predicted by the planner and corrected by the tries"


def _commands(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    assignment = tuning.space.assignment(winner)
    assert assignment
    deployment = engines.of(assignment.deployment).rehearsed
    services = plan(
        deployment, tuning.host.nodes, assignment.devices, assignment.peak_load, port=_SERVE_PORT
    )
    yield next(text for name, text in services.commands.items() if name.startswith("replica"))
    if (deployment.replicas or 1) > 1:
        yield f"# This is the first of {deployment.replicas} replicas."


def _ending(tuning: Tuning, candidate: Candidate) -> str:
    one = tuning.latest[candidate]
    if one.ending == "given up":
        return f"given up at about {one.throughput:,.0f} output tok/s, since it could not win"
    if one.answer:
        row, gpus = one.answer.row, one.answer.hardware
        fault = (
            ""
            if one.may_win
            else f", but {row.findings[0].code if not row.valid else 'it misses the SLO'}"
        )
        return f"{one.throughput:,.0f} output tok/s on {gpus}{fault}"
    return ", ".join(filter(None, (one.ending, one.reason.partition("\n")[0])))


def _cost(tuning: Tuning) -> str:
    starts, runs, *phases = Effort.of([*tuning.tries.values(), *tuning.confirmed.values()])
    seconds = sum(phases)
    text = f"The search took {starts} starts and {runs} runs, or {duration_text(seconds)} in all"
    simulated = engines.of(tuning.host.assignments[0].deployment).simulated
    if not simulated and (usd := usd_per_hour(tuning.host)):
        text += f", which cost {usd_text(usd * seconds / 3600)}"
    if tuning.ending == "limit":
        return f"{text}. It was stopped with candidates left; run it again to try them."
    return f"{text}. No other candidate is likely to be worth a start."


def _section(title: str, items: Iterator[str]) -> Iterator[str]:
    if found := list(items):
        yield from ("", f"{title}:", *(f"  {item}" for item in found))
