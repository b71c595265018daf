"""Rate limits, and fields that a server refuses."""

import pytest

from pertoken.results.loader import load_results
from pertoken.results.refused_fields import remedy
from pertoken.spec.workload import Random
from tests.results.builder import closed_loop, failure, store_run, trial

CHAT, LEGACY = Random(endpoint="chat"), Random(endpoint="chat", legacy_max_tokens=True)
USE_THE_OTHER = "'max_tokens' is not supported with this model. Use 'max_completion_tokens'."


def failing(*statuses):
    return closed_loop(200) + [failure(200 + n, status=each) for n, each in enumerate(statuses)]


def severities(row):
    codes = ("rate-limited", "failed-requests")
    return {each.code: each.severity for each in row.findings if each.code in codes}


@pytest.mark.parametrize(
    ("statuses", "found"),
    [
        ([429], {"rate-limited": "warning"}),
        ([429] * 3, {"rate-limited": "invalid"}),
        ([429, 429, 503], {"rate-limited": "warning", "failed-requests": "invalid"}),
        ([503], {"failed-requests": "warning"}),
    ],
)
def test_a_429_is_a_failure_with_a_finding_of_its_own(tmp_path, statuses, found):
    store_run(tmp_path, trial(), failing(*statuses))
    (row,) = load_results([tmp_path]).rows
    assert (row.failed, row.rate_limited) == (len(statuses), statuses.count(429))
    assert severities(row) == found


def test_repeats_add_up_their_rate_limits(tmp_path):
    for repeat in range(2):
        store_run(tmp_path, trial(repeat=repeat), failing(429))
    (pooled,) = load_results([tmp_path]).trials
    assert severities(pooled.row) == {"rate-limited": "warning"}
    assert any("2 of 402 requests hit" in each.message for each in pooled.row.findings)


@pytest.mark.parametrize(
    ("workload", "error", "advice"),
    [
        (CHAT, "property 'ignore_eos' is unsupported", "ignore_eos: give --no-ignore-eos"),
        (Random(), "Unrecognized argument: repetition_penalty", "give --no-ignore-eos"),
        (Random(extra_body={"repetition_penalty": 1.2}), "repetition_penalty?", "drop --repet"),
        (Random(extra_body={"top_k": 5}), 'Unknown name "top_k"', "drop --top-k"),
        (Random(extra_body={"ignore_eos": True}), "ignore_eos?", "remove it from --extra-body"),
        (CHAT, "body.stream_options: not permitted", """--extra-body '{"stream_options": null}'"""),
        (Random(endpoint="responses"), "Unknown field: store", """'{"store": null}'"""),
        (CHAT, "max_completion_tokens: extra inputs are not permitted", "give --legacy-max-tokens"),
        (LEGACY, USE_THE_OTHER, "drop --legacy-max-tokens"),
    ],
)
def test_a_refused_field_gets_the_flag_that_leaves_it_out(workload, error, advice):
    assert advice in remedy(workload, [error])


@pytest.mark.parametrize(
    "error",
    [
        "max_completion_tokens is too large: 9000",
        "top_k must be positive",
        "The store is closed",
        USE_THE_OTHER,
    ],
)
def test_an_error_about_a_value_or_an_unsent_field_gets_no_flag(error):
    assert remedy(CHAT, [error]) == ""
