"""The results folder that docs/study.md gives a newcomer, from real vLLM on H100s."""

import shutil
from pathlib import Path

import pytest

from pertoken import load_runs

RESULTS = Path(__file__).parents[2] / "studies/results/h100"


def test_it_has_a_sustained_cost_a_tuned_cost_and_a_fleet(tmp_path):
    rows = load_runs(shutil.copytree(RESULTS, tmp_path / "h100"))
    assert all(row.source == "measured" and row.valid and row.meets_slo for row in rows)
    assert not any(row.has("records-damaged") for row in rows)
    [sustained] = [row for row in rows if row.request_rate]
    assert sustained.usd_per_million_output == pytest.approx(0.116, abs=0.0005)
    assert (sustained.gpus_needed, round(sustained.usd_per_month)) == (11, 15_337)
    assert {row.name for row in rows if row.verdict == "winner" and row != sustained} == {
        "tuned (FP8)"
    }


def test_reading_it_writes_only_what_git_ignores(tmp_path):
    copy = shutil.copytree(RESULTS, tmp_path / "h100", ignore=shutil.ignore_patterns(".digest"))
    before = {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    load_runs(copy)
    after = {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    ignored = (RESULTS.parents[2] / ".gitignore").read_text().splitlines()
    assert {file.name for file in after if after[file] != before.get(file)} <= set(ignored)
