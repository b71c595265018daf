"""Each finding with a run that earns it, and the nearest run that does not."""

import re
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace

from pertoken.records.finding import Code
from pertoken.records.run import ModelFacts
from pertoken.results.finding_definitions import DEFINITIONS
from pertoken.spec.load import Load
from pertoken.spec.report_settings import from_flags
from pertoken.spec.workload import Random
from tests.results.builder import (
    closed_loop,
    engine_samples,
    failure,
    request,
    store_imported,
    store_run,
    trial,
)

PAIR = ("a:1", "b:2")
CHAT = trial(workload=Random(endpoint="chat"))
PACED = trial(load=Load(rate=10, concurrency=1))


def sending(*requests, **facts):
    return {"requests": list(requests), **facts}


def all_with(of=None, **fields):
    return sending(*closed_loop(**fields), of=of)


def losing(count, **fields):
    return sending(*closed_loop(200 - count), *(failure(**fields) for _ in range(count)))


def cut_after(*seconds):
    cuts = (failure(after=after, failure="truncated", status=200) for after in seconds)
    return sending(*closed_loop(), *cuts)


def hitting(share, of=None, **fields):
    requests = closed_loop(**fields)
    return sending(*requests, samples=engine_samples(requests, local=share), of=of)


def one_at_a_time(gap):
    """Requests that were all sent at once, and served `gap` seconds apart."""
    return sending(*(request(n, 0, 0.1 + n * gap) for n in range(120)))


def paced(gap):
    return sending(
        *(request(n, n * gap, 0.01, 0.001, planned=n / 10) for n in range(120)), of=PACED
    )


# Code, severity, words of the evidence, a run that earns it, a run that does not.
CASES = [
    ("run-failed", "invalid", "out of memory", {"status": "failed", "error": "out of memory"}, {}),
    ("run-failed", "invalid", "no requests", sending(), sending(request())),
    ("interrupted", "invalid", "interrupted after 120", {"status": "interrupted"}, {}),
    ("interrupted", "invalid", "killed", {"status": "running"}, {}),
    ("failed-requests", "warning", "2 of 200", losing(2), losing(0)),
    ("failed-requests", "invalid", "3× HTTP 503: overloaded", losing(3), losing(0)),
    ("failed-requests", "invalid", "200 of 200", losing(200), {}),
    ("proxy-timeout", "invalid", "after 60 s", losing(1, status=504, after=60), losing(1)),
    ("proxy-timeout", "invalid", "silence of 5 s", cut_after(5.001, 5.003), cut_after(5.3, 2.6)),
    (
        "client-bound",
        "warning",
        "97% of a core",
        *({"client": {"cpu_share": s}} for s in (0.97, 0.6)),
    ),
    ("client-bound", "warning", "waited", *({"client": {"starved_share": s}} for s in (0.5, 0.05))),
    ("client-bound", "warning", "read", *({"client": {"p99_read_lag": s}} for s in (0.2, 0.005))),
    ("client-bound", "warning", "sent", *({"client": {"p99_send_lag": s}} for s in (0.2, 0.005))),
    (
        *("output-short", "warning", "10.0 tokens on average, of 100"),
        all_with(outputs=10, asked_output_tokens=100),
        all_with(outputs=10, asked_output_tokens=None),
    ),
    (
        *("prompt-drift", "warning", "counted 60 tokens"),
        *(all_with(inputs=count, asked_input_tokens=100) for count in (60, 101)),
    ),
    (
        *("prompt-drift", "warning", "counted 130 tokens"),
        *(all_with(of, inputs=130, asked_input_tokens=100) for of in (None, CHAT)),
    ),
    (
        *("buffered-stream", "warning", "41 tokens for each chunk"),
        *(all_with(ttft=2, outputs=5, output_tokens=count) for count in (205, 20)),
    ),
    ("buffered-stream", "warning", "95% of chunks", *(all_with(merged_chunks=n) for n in (19, 2))),
    (
        "unintended-cache-hits",
        "warning",
        "80% of prompt",
        hitting(0.8),
        hitting(0.8, shared_tokens=80),
    ),
    (
        *("unintended-cache-hits", "warning", "80% of prompt"),
        *(
            all_with(trial(workload=Random(reuse_prompts=r)), cached_tokens=80)
            for r in (False, True)
        ),
    ),
    (
        *("cache-not-hit", "warning", "repeats 80%"),
        *(hitting(share, trial(kv_cache="gpu"), shared_tokens=80) for share in (0, 0.7)),
    ),
    (
        *("replica-imbalance", "warning", "a:1 got 120, b:2 got 0"),
        *(sending(*closed_loop(replicas=names), replicas=PAIR) for names in (PAIR[:1], PAIR)),
    ),
    (
        *("replica-imbalance", "warning", "a:1 got 90, b:2 got 30"),
        *(
            sending(*closed_loop(n, replicas=("a:1", "a:1", *PAIR)), replicas=PAIR)
            for n in (120, 8)
        ),
    ),
    ("queueing", "warning", "waited about 17.9 s", one_at_a_time(0.3), one_at_a_time(0.002)),
    (
        *("queueing", "warning", "waited about 999 ms"),
        *(sending(request(ttft=0.001, cached_tokens=n), *closed_loop(ttft=1)) for n in (0, 99)),
    ),
    ("queueing", "warning", "sent 23.8 s late", paced(0.5), paced(0.1)),
    ("few-samples", "info", "With 99 requests", all_with(count=99), all_with(count=100)),
    ("few-samples", "info", "With 1 request,", all_with(count=1), all_with(count=100)),
    ("tokens-counted-locally", "info", "counted here", all_with(counted_locally=True), {}),
    ("tokens-counted-locally", "info", "are unknown", all_with(output_tokens=None), {}),
    ("rows-skipped", "info", "7 rows", {"client": {"skipped_rows": 7}}, {}),
    ("random-weights", "info", "random", {"model": ModelFacts(random_weights=True)}, {}),
    ("unpriced", "info", "no price for H200", {"of": trial("h200")}, {}),
    ("unpriced", "info", "number of GPUs", {"of": trial(gpu_count=None)}, {}),
    ("unpriced", "info", "GPU is unknown", {"of": trial(None, None)}, {}),
    (
        *("gpus-unused", "info", "all 8 GPUs"),
        {"of": trial(gpu_count=8), "used_gpus": trial(gpu_count=2).gpus},
        {"of": trial(gpu_count=8)},
    ),
]
IMPORTED = [
    ("failed-requests", "invalid", "30 of 150", {"of": trial(load=Load(requests=150))}, {}),
    ("proxy-timeout", "invalid", "600 s", *({"failed": n, "p99_ttft_ms": 599e3} for n in (1, 0))),
    ("queueing", "warning", "Median TTFT is 20 s", *({"median_ttft_ms": t} for t in (20e3, 3e3))),
    ("queueing", "warning", "P99 TTFT is 90 s", *({"p99_ttft_ms": t} for t in (90e3, 9e3))),
    ("output-short", "warning", "10.0 tokens", {"total_output_tokens": 1200}, {}),
    ("prompt-drift", "warning", "counted 50", {"total_input_tokens": 6000}, {}),
    ("run-failed", "invalid", "no requests", {"completed": 0}, {}),
    ("hardware-unverified", "info", "imported", {}, {"of": trial(None, None)}),
]


def messages(row, code):
    return [(each.severity, each.message) for each in row.findings if each.code == code]


@pytest.mark.parametrize(
    ("store", "code", "severity", "evidence", "earns", "spared"),
    [(store_run, *case) for case in CASES] + [(store_imported, *case) for case in IMPORTED],
    ids=[f"{case[0]}: {case[2]}" for case in CASES + IMPORTED],
)
def test_of_one_run(row_of, store, code, severity, evidence, earns, spared):
    settings = from_flags(["h100=2"])
    row = row_of(store=store, settings=settings, **earns)
    [(found, message)] = messages(row, code)
    assert found == severity
    assert evidence in message
    assert all(finding.remedy for finding in row.findings)
    assert not row_of(store=store, settings=settings, **spared).has(code)


def test_a_healthy_run_raises_no_doubt(row_of):
    row = row_of(requests=closed_loop(jitter=0.3), settings=from_flags(["h100=2"]))
    assert [finding.code for finding in row.findings] == ["not-saturated"]


def test_an_interrupted_import_is_invalid(tmp_path, report):
    folder = store_imported(tmp_path)
    folder.write(replace(folder.read(), status="interrupted"))
    assert report().rows[0].has("interrupted")


def test_replies_that_name_no_replica_leave_the_shares_unknown(tmp_path, report):
    store_run(tmp_path, replicas=PAIR)
    assert report().runs[0].details.requests_per_replica == {}


def test_every_code_is_raised_and_defined_with_the_severities_that_it_gets():
    documented = {
        (code, severity)
        for group in DEFINITIONS.values()
        for code, definition in group.items()
        for severity in definition.severities
    }
    files = (Path(__file__).parents[2] / "src").rglob("*.py")
    source = "".join(f.read_text("utf-8") for f in files if f.stem != "finding_definitions")
    made = set(re.findall(r'Finding\(\s*"([a-z-]+)",\s*"(info|warning|invalid)"', source))
    assert made | {case[:2] for case in CASES + IMPORTED} <= documented
    assert [code for code in get_args(Code) if source.count(f'"{code}"') < 2] == []


def test_what_was_found_in_the_workloads_file_is_a_finding(tmp_path, report):
    store_run(tmp_path, workload_note="2 blank rows were skipped.")
    found = [one for one in report().rows[0].findings if one.code == "workload-file"]
    assert [(one.severity, one.message) for one in found] == [
        ("info", "2 blank rows were skipped.")
    ]
