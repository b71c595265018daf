"""Which candidates are tried, where the true speeds are a made-up function of the options."""

import math

from hypothesis import given
from hypothesis import strategies as st

from pertoken.study.tuning.strategy import Option, Strategy, Tried, changes

KNOWN, UNKNOWN = Option(doubt=0.03), Option(doubt=0.15)


def tuned(axes, predict, truth, findings=frozenset(), worse=lambda candidate: False):
    tries = []
    while (one := Strategy(axes, predict, tries).next_candidate()) is not None:
        speed = truth(one)
        tries.append(Tried(one, speed, bool(speed) and not worse(one), worse(one), findings))
    return tries


def product_of(*factors):
    return lambda one: 100 * math.prod(own[at] for own, at in zip(factors, one, strict=True))


def best(tries):
    return max((one for one in tries if one.may_win), key=lambda one: one.speed).candidate


def test_after_the_defaults_it_goes_straight_to_what_the_planner_expects_to_be_best():
    speed = product_of((1, 1.4), (1, 0.7, 1.2), (1, 0.5))
    tries = tuned([[KNOWN] * 2, [KNOWN] * 3, [KNOWN] * 2], speed, speed)
    assert [one.candidate for one in tries] == [(0, 0, 0), (1, 2, 0)]


def test_every_option_that_the_planner_knows_nothing_of_is_tried():
    tries = tuned([[UNKNOWN] * 3, [UNKNOWN] * 2], lambda _: 1, product_of((1, 0.8, 1.2), (1, 1.1)))
    assert best(tries) == (2, 1)
    assert len({change for one in tries for change in changes(one.candidate)}) == 3


def test_a_finding_brings_its_remedy_to_a_try():
    axes = [[Option(), Option(mends=frozenset({"host-bound"}))]]
    truth = product_of((1, 2))
    assert best(tuned(axes, lambda _: 100, truth)) == (0,)
    assert best(tuned(axes, lambda _: 100, truth, frozenset({"host-bound"}))) == (1,)


def test_the_option_that_crashes_is_found_and_the_other_gain_is_kept():
    speed = product_of((1, 1.5), (1, 1.3))
    tries = tuned([[KNOWN] * 2] * 2, speed, lambda one: None if one[0] else speed(one))
    assert best(tries) == (0, 1)


def test_worse_answers_are_blamed_on_the_lossy_option_first():
    speed = product_of((1, 1.3), (1, 1.3))
    axes = [[KNOWN, KNOWN], [KNOWN, KNOWN._replace(risk=0.2)]]
    tries = tuned(axes, speed, speed, worse=lambda one: bool(one[0]))
    assert [one.candidate for one in tries][:3] == [(0, 0), (1, 1), (0, 1)]
    assert best(tries) == (0, 1)


def test_it_goes_on_when_the_defaults_miss_the_slo_and_ends_when_all_do():
    axes, predict = [[KNOWN] * 4] * 3, product_of(*[(1, 1.1, 1.2, 1.3)] * 3)
    assert best(tuned(axes, predict, lambda one: predict(one) if any(one) else None)) == (3, 3, 3)
    assert len(tuned(axes, predict, lambda _: None)) < 16


def test_a_candidate_to_run_beside_another_differs_from_it():
    strategy = Strategy([[UNKNOWN] * 3], lambda _: 1, [])
    chosen = []
    while (one := strategy.next_candidate()) is not None:
        chosen.append(one)
        strategy = strategy.assuming(one)
    assert sorted(chosen) == [(0,), (1,), (2,)]


FACTORS = st.lists(st.floats(0.3, 3), min_size=1, max_size=2).map(lambda own: (1, *own))


@given(st.lists(st.tuples(FACTORS, st.booleans()), min_size=1, max_size=3))
def test_it_ends_and_tries_nothing_twice_or_that_cannot_start(axes):
    truth = product_of(*(factors for factors, _ in axes))

    def predict(one):
        return (
            None
            if any(at == 1 and cannot for at, (_, cannot) in zip(one, axes, strict=True))
            else 1
        )

    tried = [one.candidate for one in tuned([[UNKNOWN] * len(f) for f, _ in axes], predict, truth)]
    assert len(set(tried)) == len(tried)
    assert all(map(predict, tried))
