"""Reading results folders: their settings, their damage, and the cache of derived figures."""

import copy
import json
import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pertoken import store
from pertoken.records.request import Request
from pertoken.report import markdown, page, terminal, workbook
from pertoken.results import loader as reading
from pertoken.results.compare import compare
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.results.builder import (
    closed_loop,
    engine_samples,
    request,
    store_imported,
    store_run,
    store_sessions,
    trial,
)


def test_pricing_again_reads_no_request_and_changes_only_costs(tmp_path, report, monkeypatch):
    store_run(tmp_path, trial(), requests := closed_loop(jitter=0.2), engine_samples(requests))
    first = report("h100=2", slo=["p99_ttft=120ms"])
    monkeypatch.delattr(store.RunFolder, "lines")
    assert report("h100=2", slo=["p99_ttft=120ms"]) == first
    assert report("h100=4").rows[0].usd_per_million_total == 2 * first.rows[0].usd_per_million_total


def test_new_facts_void_the_cache(tmp_path, report):
    folder = store_run(tmp_path)
    assert report().rows[0].completed == 120
    with folder.appending(Request) as append:
        append(request())
    assert report().rows[0].has("records-damaged")


def test_a_corrected_formula_corrects_old_runs(tmp_path, report, monkeypatch):
    store_run(tmp_path)
    real = reading.summarize

    def mistaken(*facts):
        return replace(right := real(*facts), row=replace(right.row, completed=1))

    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(reading, "summarize", mistaken)
        earlier_version.setattr(reading, "_source_hash", lambda package: b"earlier")
        assert report().rows[0].completed == 1
    assert report().rows[0].completed == 120


@pytest.mark.parametrize("name", ["catalog/gpus.csv", "results/new/deeper.py", "engines/new.py"])
def test_the_stamp_covers_data_files_and_subpackages(tmp_path, name):
    for package, content in (("before", "1"), ("after", "2")):
        (file := tmp_path / package / name).parent.mkdir(parents=True)
        file.write_text(content)
    assert reading._source_hash(tmp_path / "before") != reading._source_hash(tmp_path / "after")


def test_a_cache_that_is_cut_short_or_cannot_be_written_does_no_harm(tmp_path, report):
    cache = store_run(tmp_path).path / reading.CACHE_FILE
    rows = report().rows
    cache.write_bytes(cache.read_bytes()[:100])
    assert report().rows == rows
    cache.unlink()
    cache.mkdir()
    assert report().rows == rows


def test_a_killed_run_keeps_the_requests_that_ended(tmp_path, report):
    folder = store_run(tmp_path)
    folder.write(replace(folder.read(), status="running", client=None))
    with (folder.path / "requests.jsonl").open("a") as file:
        file.write('{"index":120,"sen')
    [row] = report("h100=2").rows
    assert (row.completed, row.output_throughput) == (120, pytest.approx(280))
    assert row.usd_per_million_output
    assert not row.valid


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", "{"),
        ("run.json", '{"format": 99}'),
        ("requests.jsonl", '{"index":0,"sent":0,"ended":1,"gaps_us":[1%s]}\n' % ("0" * 60)),
    ],
)
def test_a_damaged_run_is_reported_and_skipped(tmp_path, report, name, content):
    store_run(tmp_path)
    damaged = store_run(tmp_path, trial("b200")).path
    (damaged / name).write_text(content)
    results = report()
    assert [row.gpu for row in results.rows] == ["h100-sxm"]
    assert [str(damaged) in reason for reason in results.skipped] == [True]


wild = st.sampled_from([None, 0, -1, 1, 10**18])
wild_times = st.sampled_from([0.0, -1.0, 1e-300, 0.5, 1e8, 1e300])
FIELDS = {
    **dict.fromkeys(("sent", "ended"), wild_times),
    **dict.fromkeys(("ttft", "e2el", "planned"), wild_times | st.none()),
    **dict.fromkeys(("input_tokens", "output_tokens", "turn", "cached_tokens"), wild),
    "gaps_us": st.lists(wild.filter(lambda gap: gap is not None), max_size=2),
}


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@given(st.lists(st.fixed_dictionaries({}, optional=FIELDS), min_size=1, max_size=3), st.booleans())
def test_no_stored_number_crashes_a_report(tmp_path_factory, edits, killed):
    requests = [replace(request(), **edit) for edit in edits]
    folder = store_run(tmp_path_factory.mktemp("wild"), trial(), requests, client={"ended": 2.0})
    if killed:
        folder.write(replace(folder.read(), client=None))
    results = load_results([folder], from_flags(["h100=2"], slo=["p99_tpot=1s"], api_price="1/2"))
    assert len(results.rows) + len(results.skipped) == 1
    json.dumps(msgspec.to_builtins(results.rows), allow_nan=False)


def test_each_folder_keeps_its_prices_and_all_share_one_slo(tmp_path, report):
    for name, settings in (("a", from_flags(["h100=1"], slo=["p99_ttft=1s"])), ("b", from_flags())):
        store_run(tmp_path / name)
        store.write_report_settings(tmp_path / name, settings)
    assert [(row.usd_per_hour, row.meets_slo) for row in report().rows] == [(1, True), (None, True)]
    again = report("h100=3", slo=["p99_ttft=1ms"]).rows
    assert [(row.usd_per_hour, row.meets_slo) for row in again] == [(3, False)] * 2


@pytest.mark.parametrize("content", ["[", '{"slo": {"speed": 1}}'])
def test_damaged_terms_are_reported(tmp_path, report, content):
    store_run(tmp_path)
    (tmp_path / store.REPORT_SETTINGS_FILE).write_text(content)
    results = report()
    assert len(results.rows) == 1
    assert "terms.json: damaged" in results.skipped[0]


def test_a_run_that_is_named_twice_counts_once(tmp_path):
    folder = store_run(tmp_path)
    assert len(load_results([tmp_path, folder.path, folder]).rows) == 1


def leaves(data, path=()):
    """The path and value of everything in a JSON document that holds nothing further."""
    if isinstance(data, dict | list) and data:
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from leaves(value, (*path, key))
    else:
        yield path, data


NUMBERS = [0, -1, -0.5, 1, 1e-320, 1e-29, 1e17, 10**18, 1e308, -1e308, 10**400]
TEXTS = ["", " ", "folder", "cpu", "predicted", "\x00\x1b", "../..", "9" * 300]
STORED = {
    "measured": lambda results: store_sessions(results, "folder", 0.1, external=0.5),
    "imported": lambda results: store_imported(
        results, trial(concurrency=8), failed=1, p99_tpot_ms=9
    ),
}


def mutations(document):
    """Give each field two wrong values, or all of them if the analysis computes with the field."""
    draw = random.Random(0)
    for path, value in leaves(document):
        values = (
            TEXTS if isinstance(value, str) else NUMBERS if value is not None else NUMBERS + TEXTS
        )
        computed = isinstance(value, int | float) and (path[0] != "trial" or path[1] == "gpus")
        for wrong in values if computed else draw.sample(values, 2):
            mutant = holder = copy.deepcopy(document)
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = wrong
            yield f"{path} = {wrong!r:.20}", mutant


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("source", STORED)
@pytest.mark.slow
def test_no_value_in_one_run_json_keeps_the_other_runs_from_a_report(tmp_path, source):
    others = [store_sessions(tmp_path, "none", 1.0), store_imported(tmp_path)]
    file = STORED[source](tmp_path).path / store.RUN_FILE
    settings = from_flags(["h100=2", "folder=1"], slo=["p99_ttft=5s"], api_price="1/2")
    healthy, draw, refused = load_results([tmp_path], settings), random.Random(0), 0
    for change, mutant in mutations(json.loads(file.read_text())):
        print(change)  # The last line that a failure shows is its cause.
        file.write_text(json.dumps(mutant))
        results = load_results([tmp_path], settings)
        assert {other.path for other in others} <= {run.folder for run in results.runs}
        assert [str(file) in reason for reason in results.skipped] == [True] * (
            3 - len(results.runs)
        )
        refused += len(results.skipped)
        if not results.skipped:
            json.dumps(msgspec.to_builtins(results.rows), allow_nan=False)
            terminal.render(results)
            compare(healthy, results, {"output_throughput": 0.05})
            assert list(draw.choice([markdown, page, workbook]).files(results, file))
    assert refused > 50
