import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import statistics_of_runs
from pertoken.results import intervals
from pertoken.results.intervals import across_repeats, differ

samples = st.lists(st.floats(0, 1e6), min_size=2, max_size=50).map(np.sort)


@pytest.mark.parametrize("freedom", [1, 1.3, 1.6, 2, 2.5, 3, 4.5, 6, 9, 15, 30, 200])
def test_students_t_leaves_five_percent_outside(freedom):
    x = np.linspace(0, intervals.student_t(freedom), 20_001)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    density = scale / math.sqrt(freedom * math.pi) * (1 + x**2 / freedom) ** (-(freedom + 1) / 2)
    assert 2 * np.trapezoid(density, x) == pytest.approx(0.95, abs=0.003)


def test_three_repeats_worked_by_the_textbook():
    interval = across_repeats([98, 100, 102])
    margin = 4.303 * 2 / math.sqrt(3)
    assert (interval.low, interval.high) == pytest.approx((100 - margin, 100 + margin))


@given(samples, st.floats(0, 100))
def test_percentiles_are_numpys(ordered, percent):
    expected = pytest.approx(np.percentile(ordered, percent), abs=1e-6)
    assert intervals.percentile(ordered, percent) == expected


@given(samples, st.sampled_from([50, 90, 95, 99]))
def test_a_percentile_lies_in_its_interval(ordered, percent):
    interval = intervals.of_percentile(ordered, percent)
    assert interval.low <= interval.value <= interval.high + 1e-6


@pytest.mark.parametrize(("count", "percent"), [(30, 50), (200, 90), (1000, 99)])
def test_a_percentiles_interval_holds_the_truth_95_times_in_100(count, percent):
    truth = -math.log(1 - percent / 100)
    draws = np.sort(np.random.default_rng(1).exponential(size=(1000, count)))
    found = [intervals.of_percentile(ordered, percent) for ordered in draws]
    assert 940 <= sum(each.low <= truth <= each.high for each in found) <= 995


@pytest.mark.parametrize("repeats", [2, 3, 5])
def test_equal_set_ups_are_told_apart_at_most_once_in_20(repeats):
    draws = np.random.default_rng(2).normal(100, 3, size=(1000, 2, repeats)).tolist()
    assert 10 <= sum(differ(across_repeats(a), across_repeats(b)) for a, b in draws) <= 60


def test_a_tenth_more_is_seen_through_noise_of_two_percent():
    draws = np.random.default_rng(3).normal(100, 2, size=(200, 2, 3))
    seen = sum(differ(across_repeats(a.tolist()), across_repeats(list(b + 10))) for a, b in draws)
    assert seen >= 190


def test_repeats_that_never_vary():
    assert differ(across_repeats([1, 1]), across_repeats([2, 2]))
    assert not differ(across_repeats([1, 1]), across_repeats([1, 1, 1]))


@pytest.mark.parametrize(
    ("count", "percent", "closed"),
    [
        (5, 50, (False, False)),
        (6, 50, (True, True)),
        (367, 99, (True, False)),
        (368, 99, (True, True)),
    ],
)
def test_an_end_that_the_samples_cannot_support_is_open(count, percent, closed):
    bounds = intervals.of_percentile(np.arange(float(count)), percent).bounds
    assert tuple(end is not None for end in bounds) == closed


@pytest.mark.slow
def test_the_interval_of_three_starts_holds_the_true_throughput():
    assert statistics_of_runs.coverage(60, starts=3, repeats=2) >= 0.9


@pytest.mark.parametrize("repeats", [1, 2, 5])
def test_a_gate_of_5_percent_stops_drops_of_20_and_passes_ordinary_noise(repeats):
    dropped, unchanged = statistics_of_runs.passes(20, starts=1, repeats=repeats, between=0)
    assert (dropped, unchanged >= 0.9) == (0, True)
