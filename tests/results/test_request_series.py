import numpy as np
import pytest

from pertoken.results import request_series
from pertoken.results.loader import load_results
from tests.results.builder import closed_loop, failure, request, store_run, trial


def run_of(folder, requests):
    store_run(folder, trial(), requests)
    return load_results([folder]).runs[0]


def test_a_request_is_cut_where_its_gaps_cross_a_threshold(tmp_path):
    gaps = [10_000, 10_000, 25_000, 55_000]
    requests = [request(0, tpot=0.025, outputs=5, gaps_us=gaps), failure(1, sent=0.1)]
    found = request_series.activity(run_of(tmp_path, requests), (25, 50)).stretches
    expected = [(1, 0, 0.1, 0), (1, 0.1, 0.12, 1), (1, 0.12, 0.145, 2), (1, 0.145, 0.2, 3)]
    assert np.array(found) == pytest.approx(np.array([*expected, (2, 0.1, 0.15, 4)]))


@pytest.mark.parametrize("seed", range(3))
def test_the_charts_account_for_every_request(tmp_path, seed):
    requests = closed_loop(150, 1 + 3 * seed, tpot=0.03, jitter=0.5, seed=seed)
    activity = request_series.activity(run := run_of(tmp_path, requests), (25, 50))
    area = np.sum(activity.in_state) * activity.seconds[1]
    assert area == pytest.approx(sum(each.e2el for each in requests), rel=1e-3)
    assert len({each.request for each in activity.stretches}) == 60
    for bars in request_series.lengths(run).histograms.values():
        assert sum(bar.height for bar in bars) == 150
