import numpy as np
import pytest

from pertoken.load.typical import typical_arrivals

USERS, RAMP, WINDOW, LONG_RUN = 40, 60, 600, 6000


def arrivals(seed, users=USERS):
    lengths = [(100, 100)] * 1000
    return np.array(typical_arrivals(lengths, lengths[:users], (RAMP, WINDOW), LONG_RUN, 1, seed))


def p99_in_flight(times):
    return np.percentile(np.arange(len(times)) - np.searchsorted(times, times - USERS), 99)


@pytest.mark.parametrize("seed", range(3))
def test_a_draw_fills_its_blocks_with_poisson_gaps(seed):
    times = arrivals(seed)
    assert times[RAMP - 1] < RAMP < times[RAMP] < times[-1] < RAMP + WINDOW == len(times)
    assert np.diff(times).min() >= 0
    assert np.diff(times).std() == pytest.approx(1, abs=0.15)


def p99_queue(times, capacity=1.05):
    queues = [0.0]
    for gap in np.diff(times):
        queues.append(max(queues[-1] + 1 - capacity * gap, 0))
    return np.percentile(queues, 99)


@pytest.mark.slow
def test_it_builds_the_queue_that_a_long_run_would_at_a_nearly_full_server():
    rng = np.random.default_rng(0)
    usual = np.median([p99_queue(np.sort(rng.uniform(0, LONG_RUN, LONG_RUN))) for _ in range(40)])
    chosen = [p99_queue(arrivals(seed, users=10)) for seed in range(6)]
    assert np.mean(chosen) == pytest.approx(usual, rel=0.25)


def test_its_bursts_are_those_of_a_long_run_whatever_the_seed():
    rng = np.random.default_rng(0)
    usual = p99_in_flight(np.cumsum(rng.exponential(size=100 * LONG_RUN)))
    by_chance = [p99_in_flight(np.sort(rng.uniform(0, WINDOW, WINDOW))) for _ in range(50)]
    chosen = [p99_in_flight(arrivals(seed)) for seed in range(6)]
    assert np.abs(np.subtract(chosen, usual)).max() <= 2 < np.ptp(by_chance) / 2
