"""The checkpoints and flags of one model, side by side."""

import pytest

from pertoken.results import by_model
from pertoken.results.compare import compare
from pertoken.results.loader import load_results
from pertoken.spec.deployment import Deployment
from tests.results.builder import MODEL, store_run, trial
from tests.results.test_ranking import store

FP8, AWQ = f"{MODEL}-FP8", "other/Widget-8B-AWQ"


def rival_caveats(ranking):
    return [text.partition(": ")[2] for text in ranking.caveats if "rivals differ" in text]


def test_a_family_is_one_ranking_whose_names_show_what_differs(tmp_path, report):
    store(tmp_path, "h200", 1, model=FP8, args=("--seed", "1", "--max-num-seqs", "256"))
    store(tmp_path, "h200", 2, model=FP8, args=("--seed", "1"))
    store(tmp_path, "h200", 3, model=AWQ, name="small, Widget-8B-AWQ")
    store(tmp_path, "h200", 4)
    results = report("h200=2")
    [ranking] = results.rankings
    assert ranking.title == "Widget-8B"
    assert [each.name.removeprefix("1×H200, ") for each in ranking.trials] == [
        *("Widget-8B-FP8, seed 1, max-num-seqs 256", "Widget-8B-FP8, seed 1"),
        *("Widget-8B-AWQ, small", "Widget-8B"),
    ]
    assert ranking.rows[0].engine_args == "--seed 1 --max-num-seqs 256"
    assert ranking.rows[2].name == "small, Widget-8B-AWQ"
    assert rival_caveats(ranking) == []
    assert list(by_model.comparisons(results)) == []


def test_hardware_that_lacks_the_winners_variant_is_a_caveat(tmp_path, report):
    store(tmp_path, "h200", 1, model=FP8, args=("--seed", "1", "--max-num-seqs", "256"))
    store(tmp_path, "h200", 2, args=("--seed", "1"))
    store(tmp_path, "h100-sxm", 3, args=("--seed", "1"))
    assert rival_caveats(report("h200=2", "h100=2").rankings[0]) == [
        "checkpoint (Widget-8B-FP8 here, Widget-8B on 1×H100 SXM); "
        "flags (max-num-seqs 256 here, none on 1×H100 SXM)."
    ]


def test_checkpoints_that_share_no_load_are_no_fair_rivals(tmp_path, report):
    store(tmp_path, "h200", model=FP8, concurrency=8)
    store(tmp_path, "h200")
    assert all(row.has("unequal-load") for row in report("h200=2").rows)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([{}, {"model": "acme/Other-1B"}], [{"model": FP8}, {"model": "acme/Other-1B-FP8"}]),
        ([{}, {"model": FP8}], [{"args": ("-a",)}, {"model": FP8, "args": ("-a",)}]),
        ([{"args": ("-n", n)} for n in "12"], [{"args": ("-n", n, "-a")} for n in "12"]),
    ],
)
def test_compare_pairs_each_variant_with_its_nearest(tmp_path, before, after):
    for side, variants in (("base", before), ("new", after)):
        for number, keys in enumerate(variants):
            store_run(tmp_path / side, trial(**keys), date=f"2026-01-0{number + 1}T00:00:00+00:00")
    matches = compare(load_results([tmp_path / "base"]), load_results([tmp_path / "new"])).matches
    assert [match.base.row.date == match.new.row.date for match in matches] == [True, True]


def test_a_stored_run_takes_a_new_name_and_family(tmp_path, report):
    folder = store_run(tmp_path, trial(name="old"))
    assert report().rows[0].name == "old"
    folder.relabel(Deployment(model=MODEL, name="new", family="Widgets"))
    (row,) = report().rows
    assert (row.id, row.name, row.family, row.valid) == (folder.path.name, "new", "Widgets", True)
