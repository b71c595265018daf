import pytest

from pertoken.results.compare import Difference, compare
from pertoken.results.loader import load_results
from pertoken.spec.workload import Custom, Random
from tests.results.builder import store_imported, store_run, trial


@pytest.mark.parametrize(("penalty", "differs"), [(1.0, False), (1, False), (1.2, True)])
def test_a_stored_repetition_penalty_of_one_is_no_difference(tmp_path, penalty, differs):
    for side, body in (("old", {"repetition_penalty": penalty}), ("new", {})):
        store_run(tmp_path / side, trial(workload=Random(extra_body=body)))
    [match] = compare(*(load_results([tmp_path / side]) for side in ("old", "new"))).matches
    difference = Difference("workload.extra_body.repetition_penalty", "1.2", None)
    assert match.differences == ((difference,) if differs else ())


def test_the_simulators_speed_up_is_no_part_of_a_set_up(tmp_path, report):
    for args in (("--speed-up", "5"), ("--speed-up", "50", "--max-num-seqs", "8")):
        store_run(tmp_path, trial(engine="sim", args=args), source="simulated")
    assert {each.name for each in report().trials} == {"1×H100 SXM", "1×H100 SXM, max-num-seqs 8"}


def test_an_import_of_unstated_lengths_is_labelled_by_the_measured_ones(row_of):
    of = trial(workload=Custom(path="unknown"))
    row = row_of(of, store=store_imported, total_input_tokens=120 * 1234)
    assert row.workload == "about 1,200 in, 21 out"
    assert row_of(store=store_imported, total_input_tokens=120 * 1234).workload == "100 in, 21 out"
