import random
import re
import tracemalloc
from datetime import UTC, datetime

import pytest

from pertoken.errors import InputError
from pertoken.request_log import summarize
from pertoken.request_log.reader import Log, Options
from tests.workloads.samples import json_lines

MIDNIGHT = datetime(2026, 3, 2, tzinfo=UTC).timestamp()


def arrivals(*counts, start=0):
    """Each count is the requests of one hour, evenly spaced."""
    return [3600 * (start + hour + i / n) for hour, n in enumerate(counts) for i in range(n)]


@pytest.fixture
def summary(tmp_path):
    def of(times, **columns):
        rows = "".join(f"{MIDNIGHT + time},100,20\n" for time in times)
        (tmp_path / "log.csv").write_text(f"timestamp,prompt_tokens,completion_tokens\n{rows}")
        return summarize(tmp_path / "log.csv", columns)

    return of


def per_hour(rates):
    return pytest.approx([count / 3600 for count in rates])


def test_a_day_gives_its_rate_in_each_hour(summary):
    day = [18] * 9 + [90] * 8 + [36] * 7
    found = summary(arrivals(*day))
    assert list(found.hourly) == per_hour(day)
    assert [found.peak, found.mean] == per_hour([90, 1134 / 24])
    assert (found.rows, found.mean_input_tokens, found.mean_output_tokens) == (1134, 100, 20)
    assert "0.0250 in the busiest hour (2026-03-02 09:00 UTC)" in found.text


def test_days_are_averaged_but_the_peak_is_the_busiest_days(summary):
    found = summary(arrivals(*[10] * 24, 30, *[10] * 5))
    assert list(found.hourly) == per_hour([20] + [10] * 23)
    assert [found.peak, found.mean] == per_hour([30, 250 / 24])


def test_hours_are_those_of_the_time_zone(summary):
    found = summary(arrivals(10, 50, *[10] * 22), time_zone="Asia/Tokyo")
    assert found.hourly.index(max(found.hourly)) == 10


def test_hours_that_the_log_lacks_get_the_mean_of_the_others(summary):
    found = summary(arrivals(20, 0, 40, start=9))
    assert list(found.hourly) == per_hour([20] * 9 + [20, 0, 40] + [20] * 12)
    assert "covers 3 of the day's 24 hours" in found.text


def test_a_few_seconds_at_the_logs_end_make_no_peak(summary):
    assert summary([*arrivals(36, 36), 7200, 7200.1, 7200.2]).peak == pytest.approx(0.01)


def test_a_short_log_has_one_rate(summary):
    found = summary([index / 4 for index in range(41)])
    assert {*found.hourly, found.peak, found.mean} == {4}
    assert "cannot show the day's peak" in found.text


@pytest.mark.parametrize("seed", range(20))
def test_order_changes_no_rate_and_no_hour_is_above_the_peak(summary, seed):
    rng = random.Random(seed)
    start, span = rng.uniform(0, 86400), rng.choice([3601, 4000, 7000, 90_000, 10**6])
    times = [start, start + span, *(start + rng.uniform(0, span) for _ in range(rng.randrange(60)))]
    mixed, ordered = summary(times), summary(sorted(times))
    assert (mixed.hourly, mixed.peak) == (ordered.hourly, ordered.peak)
    assert 0 < mixed.mean <= max(mixed.hourly) * (1 + 1e-9) <= mixed.peak * (1 + 2e-9)


def test_a_long_gap_is_named(summary):
    assert "A gap of 3.00 days" in summary([0, 60, 60 + 3 * 86400]).text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "found no row"),
        ([{"ts": MIDNIGHT, "status": 500}], "found no row to use. Skipped rows: 1 failed"),
        ([{"ts": MIDNIGHT}] * 2, "two or more times"),
        ([{"ts": MIDNIGHT}, {"ts": 0}], "look for a row with a wrong date"),
        ([{"date": "2026-03-02"}], "has no time of day"),
        ([{"start_time": MIDNIGHT, "num_model_requests": 40}], "sums several requests"),
        ([{"when": 1, "prompt": "x"}], r"no column of times among when, prompt; .*\{time: NAME\}"),
    ],
    ids=range(7),
)
def test_a_log_without_a_rate_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        summarize(json_lines(tmp_path / "log", rows))


def test_it_says_what_it_found(tmp_path):
    rows = [
        {"id": n, "ts": MIDNIGHT + time, "model": model, "status": status}
        | {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 25}
        for n, (time, model, status) in enumerate([(20, "a", 200), (0, "b", 200), (5, "a", 503)])
    ]
    found = summarize(json_lines(tmp_path / "log", rows))
    assert (found.rows, found.skipped) == (2, 1)
    assert found.text == (
        "log has 2 requests over 20 s, with a mean of 100 input and 10 output tokens. The rate is "
        "0.0500 a second. So short a log cannot show the day's peak. About 25% of the input "
        "repeats an earlier prompt's prefix. The rows of all its models are used: a, b. The rows "
        "were out of order, and are sorted by time. Skipped rows: 1 failed. Ignored columns: id. "
        "If the failed and blank rows must be served too, the traffic is 50% higher."
    )


def test_a_request_that_could_not_be_sent_still_counts_as_traffic(tmp_path):
    request = {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}
    rows = [{"ts": MIDNIGHT + n, "request": request, "input_tokens": 30} for n in range(2)]
    found = summarize(path := json_lines(tmp_path / "log", rows))
    assert (found.peak, found.mean_input_tokens) == (1, 30)
    assert "It has no known column of output tokens." in found.text
    with pytest.raises(InputError, match=r"log:1: cannot send .* send: lengths"):
        list(Log(str(path), Options()))


def test_a_prefix_that_prompts_share_is_measured(tmp_path):
    rows = [{"ts": MIDNIGHT + n, "prompt": "s" * 600 + f"{n:03}" + "q" * 397} for n in range(100)]
    found = summarize(json_lines(tmp_path / "log", rows))
    assert re.search("About (59|60|61)% of the input repeats", found.text)
    assert (found.mean_input_tokens, found.mean_output_tokens) == (250, None)


def test_a_log_is_not_held_in_memory(tmp_path):
    rows = [{"ts": MIDNIGHT + n, "note": "x" * 4000} for n in range(4000)]
    path = json_lines(tmp_path / "log", rows)
    tracemalloc.start()
    try:
        assert summarize(path).rows == 4000
        assert tracemalloc.get_traced_memory()[1] < 16e6 / 5
    finally:
        tracemalloc.stop()
