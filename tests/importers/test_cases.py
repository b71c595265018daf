"""Small files in other tools' layouts, imported and priced as H100s at $3.60 an hour."""

import json
from pathlib import Path

import openpyxl
import pytest

from pertoken import report
from pertoken.importers import import_files
from pertoken.results.compare import compare
from pertoken.results.loader import load_results
from pertoken.spec.report_settings import from_flags
from tests.importers.samples import vllm_json

CASES = Path(__file__).parents[1] / "data" / "imports"
SHARED_PREFIX = {"dataset_name": "generated-shared-prefix"}


@pytest.fixture
def priced(tmp_path):
    def priced(path, gpu_count=1):
        out = tmp_path / "out"
        assert import_files([CASES / path], out, gpu="h100", gpu_count=gpu_count).errors == []
        results = load_results([out], from_flags(["h100=3.6"]))
        assert all("imported" in row.marks for row in results.rows)
        return results

    return priced


@pytest.fixture
def tables(priced, tmp_path):
    """The workloads under which runs with these changes to a result are ranked."""

    def tables(*changes):
        lines = (vllm_json(duration=100 + n, **each) for n, each in enumerate(changes))
        (tmp_path / "runs.jsonl").write_text("\n".join(lines))
        return {r.workload: len(r.trials) for r in priced(tmp_path / "runs.jsonl").rankings}

    return tables


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The id is the one that version 0.1 gave, so importing again adds no second run.
        (
            "guidellm_incomplete.json",
            {"output_throughput": 3200, "failed": 0, "id": "m-8b_c64_905557e1cf"},
        ),
        ("p95.json", {"p95_ttft_ms": 250, "p95_tpot_ms": 24}),
        ("embed.txt", {"usd_per_million_total": 0.2, "usd_per_million_output": None}),
        ("spec.txt", {"acceptance_length": 2.1, "usd_per_million_output": 0.5}),
        ("sglang_prefill_decode.jsonl", {"model": "acme/m-8b", "name": "1p2d", "gpu_count": 3}),
        (
            "inferencex_agg.json",
            {"gpu_count": 8, "usd_per_million_output": 2, "median_ttft_ms": 200},
        ),
    ],
)
def test_a_file_gives_its_row(priced, name, expected):
    (row,) = priced(name, gpu_count=None if "gpu_count" in expected else 1).rows
    assert {key: getattr(row, key) for key in expected} == pytest.approx(expected)
    assert row.verdict == "winner"


@pytest.mark.parametrize(("name", "loads"), [("aiperf_phases", [64, 4]), ("one_sweep", [32, 8])])
def test_a_sweep_is_one_table(priced, name, loads):
    (ranking,) = priced(name).rankings
    assert (ranking.title, [row.max_concurrency for row in ranking.rows]) == ("acme/m-8b", loads)


@pytest.mark.parametrize(
    ("name", "setups"),
    [
        ("sweep", {"max_num_seqs=64": 2, "max_num_seqs=8": 2}),
        ("labels", {"fp8-kv": 1, "baseline": 1}),
    ],
)
def test_set_ups_are_named_and_have_their_repeats(priced, name, setups):
    trials = priced(name).trials
    assert {trial.row.name: len(trial.runs) for trial in trials} == setups
    assert [trial.name for trial in trials] == [f"1×H100 SXM, {each}" for each in setups]


def test_commands_that_are_listed_together_find_their_blocks(priced):
    rows = {row.completed: (row.workload, row.failed) for row in priced("two_commands.txt").rows}
    assert rows == {400: ("about 220 in, 200 out", 0), 200: ("3,000 in, 100 out", 0)}


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ([{}, {"total_output_tokens": 56_700}], [2]),
        ([{}, {"total_output_tokens": 63_000}], [1, 1]),
        ([{}, {"total_input_tokens": 18_000}], [1, 1]),
        ([{"dataset_name": "sharegpt"}, {"dataset_name": "sonnet"}], [1, 1]),
        ([{"dataset_name": "sharegpt"}, {}], [2]),
        ([{"total_input_tokens": 9001}, {"total_input_tokens": 10_301}], [2]),
        # Both round to 1,100.
        ([{"total_input_tokens": 90 * 1051}, {"total_input_tokens": 90 * 1149}], [1, 1]),
        ([{"run_number": 0}, {"run_number": 1, "total_input_tokens": 90_000}], [1, 1]),
        ([{"run_number": 0, "dataset-path": name} for name in "ab"], [1, 1]),
        ([{"run_number": 0, "random_prefix_len": length} for length in (50, 90)], [1, 1]),
        ([{"run_number": 0, "random_prefix_len": length} for length in (0, 90)], [1, 1]),
        ([SHARED_PREFIX | {"gsp_system_prompt_len": length} for length in (10, 90)], [1, 1]),
        ([{"run_number": 0, "hf_overrides": {"rope": factor}} for factor in (1, 4)], [2]),
        # The prompts vary a little, and the replies have 600 or 700 tokens each.
        ([{"total_input_tokens": 9001, "total_output_tokens": 90 * n} for n in (600, 700)], [1, 1]),
    ],
)
def test_only_runs_that_did_the_same_work_compete(tables, changes, sizes):
    assert list(tables(*changes).values()) == sizes


@pytest.mark.slow
def test_embeddings_are_ranked_by_the_cost_of_all_tokens(priced, tmp_path):
    def line(label, duration):
        counts = {"completed": 300, "duration": duration, "total_input_tokens": 150_000}
        return json.dumps(
            {"backend": "openai-embeddings", "label": label, "p99_e2el_ms": 90} | counts
        )

    (tmp_path / "a.jsonl").write_text(line("slow", 60) + line("fast", 30))
    results = priced(tmp_path / "a.jsonl")
    (ranking,) = results.rankings
    assert "fast at an unstated load is cheapest: $0.200 per million input" in ranking.answer
    assert ranking.rows[1].tie_usd_per_gpu_hour == pytest.approx(1.8)
    for name in ("r.html", "r.md"):
        report.write(results, tmp_path / name)
        assert "0.200 per million input tokens" in (tmp_path / name).read_text()
    assert "Both costs" not in (tmp_path / "r.md").read_text()
    report.write(results, tmp_path / "r.xlsx")
    headings, first, _ = openpyxl.load_workbook(tmp_path / "r.xlsx")["Unknown model"].values
    assert first[headings.index("P99 E2EL, ms")] == 90


def test_embeddings_are_compared_by_the_cost_of_all_tokens(tmp_path):
    def results(name, duration):
        figures = {"completed": 300, "duration": duration, "total_input_tokens": 150_000}
        figures |= {"total_output_tokens": 0, "mean_ttft_ms": 0, "p99_e2el_ms": 90}
        (file := tmp_path / "a.json").write_text(json.dumps({"backend": "embeddings"} | figures))
        import_files([file], tmp_path / name, gpu="h100", gpu_count=1)
        return load_results([tmp_path / name], from_flags(["h100=3.6"]))

    (match,) = compare(results("base", 30), results("new", 60)).matches
    assert {change.key: (change.new, change.outcome) for change in match.changes} == {
        "total_token_throughput": (2500, "worse"),
        "p99_e2el_ms": (90, "same"),
        "usd_per_million_total": (pytest.approx(0.4), "worse"),
    }


def test_generation_that_gave_no_tokens_is_not_priced_as_embeddings(priced, tmp_path):
    empty = {"num_prompts": 90, "total_output_tokens": 0, "output_throughput": 0}
    (tmp_path / "a.json").write_text(vllm_json(**empty))
    (ranking,) = priced(tmp_path / "a.json").rankings
    assert (ranking.winner, "any output tokens" in ranking.answer) == (None, True)


def test_the_page_shows_percentiles_that_a_row_lacks(priced, tmp_path):
    (tmp_path / "a.json").write_text(vllm_json(**{"p99.9_ttft_ms": 3000}))
    report.write(priced(tmp_path / "a.json"), tmp_path / "r.html")
    assert "P99.9 TTFT" in (tmp_path / "r.html").read_text()
