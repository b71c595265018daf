"""Verdicts from stored answers, and what they do to a ranking."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pertoken.quality import stored
from pertoken.records.quality import Answer, Replies, StoredCheck
from pertoken.records.run import ModelFacts
from pertoken.results.answers import compare, kl_divergence
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.results.builder import closed_loop, store_run, trial

WEIGHTS = st.lists(st.floats(0.001, 1), min_size=12, max_size=12)


def top(weights, count):
    ranked = sorted(enumerate(weights), key=lambda pair: -pair[1])[:count]
    return {f"t{at}": math.log(weight / sum(weights)) for at, weight in ranked}


def tasks(right, size=40, kind="sums"):
    """`right` holds the numbers of the tasks that were solved."""
    return {
        f"{kind}{n}": Answer(
            kind=kind, question=f"{n} + 0 =", text=str(n * (n in right)), score=float(n in right)
        )
        for n in range(size)
    }


def texts(first=lambda n: 0.6, tokens=(" a", " a")):
    def answer(p):
        each = {" a": math.log(p), " b": math.log(1 - p)}
        return Answer(
            kind="text", question="", text="".join(tokens), tokens=tokens, top=(each,) * 2
        )

    return {f"text{n}": answer(first(n)) for n in range(32)}


def judged(baseline, variant, again=None, tolerance=0.02, **more):
    reference = Replies(answers=baseline, again=again or baseline)
    return compare(reference, Replies(answers=variant, **more), tolerance)


@given(WEIGHTS, WEIGHTS, st.integers(1, 12))
def test_the_divergence_of_two_lists_is_at_most_that_of_the_whole_vocabulary(ours, theirs, count):
    p, q = top(ours, 12), top(theirs, 12)
    exact = sum(math.exp(p[token]) * (p[token] - q[token]) for token in p)
    assert kl_divergence(p, q) == pytest.approx(exact, abs=1e-9)
    assert -1e-9 <= kl_divergence(top(ours, count), top(theirs, count)) <= exact + 1e-9


def test_lists_without_a_common_token_diverge():
    assert kl_divergence({"a": -0.01, "b": -6}, {"!": -0.01, "?": -6}) > 5


def test_engines_that_write_tokens_differently_do_not_diverge():
    vllm = {"the": -0.5, "<|im_end|>": -1, "\ufffd": -4, "\n": -5}
    assert kl_divergence(vllm, {" the": -0.5, "": -1, "bytes:\\xe4": -4, "\n": -5}) == 0


@pytest.mark.parametrize(("tolerance", "outcome"), [(0.022, "worse"), (0.023, "same")])
def test_the_tolerance_is_a_rise_in_perplexity(tolerance, outcome):
    # 0.6 ln(0.6 / 0.7) + 0.4 ln(0.4 / 0.3) = 0.02258 nats, and e to that power is 1.0228.
    verdict = judged(texts(), texts(lambda n: 0.7), tolerance=tolerance)
    assert verdict.outcome == outcome
    assert "by 2.28%" in verdict.summary
    assert ("That divergence decides" in verdict.summary) == (outcome == "worse")


def test_the_baselines_own_divergence_is_allowed_for():
    assert judged(texts(), texts(lambda n: 0.7), again=texts(lambda n: 0.52)).outcome == "same"


def test_an_interval_around_the_tolerance_is_inconclusive():
    assert judged(texts(), texts(lambda n: 0.6 if n % 4 else 0.8)).outcome == "inconclusive"


def test_tokens_after_the_texts_part_are_not_compared():
    parted = {
        id: replace(one, tokens=(" b", "x"), top=(one.top[0], {"x": -0.1, "y": -9}))
        for id, one in texts().items()
    }
    assert judged(texts(), parted).divergence.mean == 0


@pytest.mark.parametrize(
    ("baseline", "again", "variant", "outcome"),
    [
        (range(40), range(40), range(40), "same"),
        (range(40), range(40), range(32), "worse"),
        (range(40), range(40), range(36), "inconclusive"),
        (range(40), range(31), range(32), "same"),
        (range(30), range(30), range(10, 40), "same"),
        (range(10), range(10), range(10), "inconclusive"),
    ],
)
def test_tasks_alone_give_a_verdict(baseline, again, variant, outcome):
    assert judged(tasks(baseline), tasks(variant), tasks(again)).outcome == outcome


def test_a_loss_of_one_kind_is_not_drowned_by_the_others():
    others = tasks(range(1000), 1000) | texts()
    baseline, variant = (others | tasks(right, 12, "retrieval") for right in (range(12), range(2)))
    verdict = judged(baseline, variant)
    assert verdict.outcome == "worse"
    assert "2 of 12 retrieval tasks" in verdict.summary
    assert 'After "2 + 0 =" the baseline wrote "2", and this wrote "0".' in verdict.summary


def test_the_summary_gives_the_scores_of_lm_eval_and_counts_what_was_left_out():
    built_in = tasks(range(40))
    baseline = built_in | tasks(range(90), 100, "gsm8k") | tasks(range(3), 3, "retrieval")
    summary = judged(baseline, built_in | tasks(range(89), 100, "gsm8k"), built_in).summary
    assert "It solved 89 of 100 gsm8k tasks, and the baseline 90." in summary
    assert "not asked some questions (retrieval: 3)" in summary


@pytest.mark.parametrize("retrieval", [{}, tasks((), 4, "retrieval")], ids=["refused", "lost"])
def test_a_variant_that_solves_none_of_a_small_kind_is_not_the_same(retrieval):
    others = tasks(range(40)) | texts()
    verdict = judged(others | tasks(range(4), 4, "retrieval"), others | retrieval)
    assert (verdict.outcome, "retrieval" in verdict.summary) == ("inconclusive", True)


def test_a_variant_is_not_blamed_for_a_damaged_baseline():
    verdict = judged(tasks(()) | texts(), tasks(range(40)) | texts(lambda n: 0.1))
    assert (verdict.outcome, "damaged" in verdict.summary) == ("inconclusive", True)


@pytest.mark.parametrize(("right", "outcome"), [(range(40), "inconclusive"), ((), "worse")])
def test_a_check_that_did_not_finish_can_only_prove_a_loss(right, outcome):
    assert judged(tasks(range(40)), tasks(right), error="lm-eval failed").outcome == outcome


def test_chance_alone_is_not_called_worse():
    draw = random.Random(0)

    def noisy():
        right = {n for n in range(40) if draw.random() < 0.8}
        return tasks(right) | texts(lambda n: draw.gauss(0.6, 0.05))

    outcomes = [judged(noisy(), noisy(), noisy(), tolerance=0.01).outcome for _ in range(100)]
    assert "worse" not in outcomes


def store_checked(results, of, answers, tpot=0.01, **header):
    store_run(results, of, closed_loop(20, tpot=tpot))
    usual = {"baseline": "first", "is_baseline": False, "tolerance": 0.02, "date": "", "suite": ""}
    check = StoredCheck(host=of.host, replies=Replies(answers=answers), **usual | header)
    stored.write(file := stored.check_file(results, of), check)
    return file


def ranking(results):
    (found,) = load_results([results], from_flags(["h100=2"])).rankings
    return found


FP8_KV = trial(args=("--kv-cache-dtype", "fp8"))


def test_a_worse_variant_cannot_win_however_cheap(tmp_path):
    store_checked(tmp_path, trial(), tasks(range(40)), is_baseline=True)
    store_checked(tmp_path, FP8_KV, tasks(()), tpot=0.001)
    found = ranking(tmp_path)
    assert [(row.quality, row.verdict) for row in found.rows] == [
        *(("baseline", "winner"), ("worse", None))
    ]
    assert "is invalid (quality-worse)" in " ".join(found.caveats)


def test_a_winner_says_how_its_check_went(tmp_path):
    baseline = store_checked(tmp_path, trial(), tasks(range(40)), is_baseline=True)
    own = store_checked(tmp_path, FP8_KV, tasks(range(40)), tpot=0.001)
    assert "passed the quality check. It solved 40 of 40" in " ".join(ranking(tmp_path).caveats)
    baseline.unlink()
    assert "inconclusive. Its baseline has no answers" in " ".join(ranking(tmp_path).caveats)
    own.write_text("{")
    assert f"{own}: damaged" in load_results([tmp_path]).skipped[0]
    own.unlink()
    assert "lossy (fp8 KV cache), and its answers were not" in " ".join(ranking(tmp_path).caveats)


def test_a_lossy_baseline_that_wins_says_that_nothing_checked_it(tmp_path):
    store_checked(tmp_path, FP8_KV, tasks(range(40)), is_baseline=True)
    assert "lossy (fp8 KV cache), and nothing checks" in " ".join(ranking(tmp_path).caveats)


def test_a_winner_that_missed_its_familys_check_says_so(tmp_path):
    store_checked(tmp_path, trial(), tasks(range(40)), is_baseline=True)
    store_run(tmp_path, trial(args=("--enforce-eager",)), closed_loop(20, tpot=0.001))
    assert "Its answers were not checked" in " ".join(ranking(tmp_path).caveats)


def test_the_baseline_on_the_same_host_is_preferred_if_it_has_answers(tmp_path):
    store_checked(tmp_path, trial(host="far"), tasks(range(40)), is_baseline=True, date="2")
    store_checked(tmp_path, FP8_KV, tasks(range(30)), tpot=0.001)
    for near, outcome in ((tasks(range(30)), "same"), ({}, "worse")):
        store_checked(tmp_path, trial(), near, is_baseline=True, date="1")
        assert outcome in {row.quality for row in ranking(tmp_path).rows}


@pytest.mark.parametrize(
    ("own", "rival", "lossy"),
    [("fp8", None, True), ("awq", "fp8", True), ("fp8", "awq", False), ("fp32", None, False)],
)
def test_a_checkpoint_is_lossy_beside_a_more_precise_one(tmp_path, own, rival, lossy):
    for name, quantization, tpot in (("a", own, 0.001), ("b", rival, 0.01)):
        facts = ModelFacts(quantization=quantization, weights_gib=4 if quantization == "awq" else 8)
        store_run(tmp_path, trial(model=name, family="f"), closed_loop(20, tpot=tpot), model=facts)
    assert (f"lossy ({own} weights)" in " ".join(ranking(tmp_path).caveats)) == lossy
