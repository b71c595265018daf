"""The runs that version 0.2.0 wrote open whole, and give the rows that they gave then."""

import json
import shutil

import pytest

import pertoken
from tests.release import internals
from tests.release.snapshots import DATA, differences

WRITTEN = DATA / "release-2"
ROWS = json.loads((WRITTEN / "rows.json").read_text("utf-8"))


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("name", ["run", "quality", "embeddings", "api"])
def test_they_give_the_same_rows(name, tmp_path):
    # They are copied, because a report leaves a cache beside each run.
    results = shutil.copytree(WRITTEN / "results" / name, tmp_path / name)
    rows = json.loads(json.dumps(pertoken.to_dicts(pertoken.load_runs(results))))
    for key, values in ROWS[name].items():
        if key != "findings":
            assert not list(differences(values, [row[key] for row in rows], key))
    for row, then in zip(rows, ROWS[name]["findings"], strict=True):
        codes = {finding["code"] for finding in row["findings"]}
        assert codes >= set(then)
        assert codes.isdisjoint({"records-damaged", "samples-skipped"})


def test_every_stored_field_is_read_back():
    files = sorted(WRITTEN.glob("results/**/*.json*"))
    assert files
    for file in files:
        text = file.read_text("utf-8")
        stored = [*map(json.loads, [text] if file.suffix == ".json" else text.splitlines())]
        assert not list(differences(stored, internals.read_back(file), file.name))


def test_their_trials_keep_their_names_and_so_resume():
    files = [*WRITTEN.glob("results/run/*/run.json"), *WRITTEN.glob("results/quality/*/run.json")]
    assert files
    for file in files:
        assert internals.run_id(json.loads(file.read_text("utf-8"))["trial"]) == file.parent.name
