import pytest

from pertoken.results.loader import load_results
from pertoken.results.names import load_label
from pertoken.results.row import Row
from pertoken.spec.deployment import CommandEngine
from pertoken.spec.load import Load, Ramp
from pertoken.spec.report_settings import from_flags
from tests.results.builder import store_run, trial
from tests.results.test_ranking import store

RAMP = Load(ramp=Ramp(start=1, end=9))


def test_set_ups_are_told_apart_by_their_fewest_differences_and_loads_share_a_name(
    tmp_path, report
):
    store(tmp_path, "h200")
    store(tmp_path, "h200", 0.5, args=("--kv-cache-dtype", "fp8"), max_model_len=999)
    store(tmp_path, "h200", 3, concurrency=8)
    assert [each.label for each in report("h200=2").trials] == [
        "1×H200, kv-cache-dtype fp8 at concurrency 4",
        "1×H200 at concurrency 4",
        "1×H200 at concurrency 8",
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "suffixes"),
    [
        ("--load-format dummy", "--load-format dummy -q fp8", ["", ", quantization fp8"]),
        ("--sizes 1 2 --eager", "--eager --sizes 1 4", [", sizes 1 2", ", sizes 1 4"]),
        ("-a 1 -b 2", "-b 2 -a 1", [", args 1", ", args 2"]),
    ],
)
def test_a_name_has_only_the_args_that_differ(tmp_path, report, ours, theirs, suffixes):
    for slowness, args in enumerate((ours, theirs), 1):
        store(tmp_path, "h200", slowness, args=tuple(args.split()))
    assert [each.name.removeprefix("1×H200") for each in report("h200=2").trials] == suffixes


def test_flags_are_named_where_the_layout_differs_too(tmp_path, report):
    store_run(tmp_path, trial(gpu_count=2, replicas=2))
    store_run(tmp_path, trial(gpu_count=2, tensor_parallel=2, replicas=1, args=("-q", "fp8")))
    names = {each.name for each in report("h100=2").trials}
    assert names == {"2×H100 SXM, 2×TP1", "2×H100 SXM, 1×TP2, quantization fp8"}


@pytest.mark.parametrize("folders", [("monday", "friday"), ("a/results", "b/results")])
def test_equal_trials_of_two_folders_are_named_by_their_folders(tmp_path, folders):
    first, second = (tmp_path / folder for folder in folders)
    store(first, "h200")
    store(first, "h200", concurrency=2)
    store(second, "h200", 1.01)
    store(second, "h100-sxm", 9)
    [ranking] = load_results([first, second], from_flags(["h200=2", "h100=2"])).rankings
    ours, theirs = (f"1×H200 in {folder}" for folder in folders)
    assert [each.name for each in ranking.trials] == [ours, theirs, ours, "1×H100 SXM"]
    assert ranking.answer.startswith(f"{ours} at concurrency 4 ties with {theirs} at")


def test_a_time_in_a_name_has_its_unit(tmp_path, report):
    for seconds in (60, 160):
        store(tmp_path, "h200", seconds / 60, load=Load(concurrency=4, duration=seconds))
    names = [each.name for each in report("h200=2").trials]
    assert names == ["1×H200, duration 60 s", "1×H200, duration 160 s"]


def test_the_answer_names_the_winner_as_the_table_does(tmp_path, report):
    store_run(tmp_path, trial(gpu_count=4, tensor_parallel=2, replicas=2, kv_cache="none"))
    [ranking] = report("h100=2").rankings
    assert ranking.winner.name == "4×H100 SXM, 2×TP2, cache none"
    assert ranking.answer.startswith(f"{ranking.winner.name} at concurrency 4 costs")


@pytest.mark.parametrize(
    ("load", "measured", "before", "after"),
    [
        (Load(rate=8, concurrency=1024), {}, *["8 requests/s, concurrency 1,024"] * 2),
        (RAMP, {"planned_request_rate": 5.04}, "1 to 9 requests/s", "about 5 requests/s"),
        (Load(arrivals="trace"), {}, *["the trace's times"] * 2),
        (Load(), {"burst": 50}, "one burst", "a burst of 50"),
        (Load(), {}, "one burst", "an unstated load"),
    ],
)
def test_a_load_before_and_after_its_run(load, measured, before, after):
    row = Row(id="run", source="measured", **measured)
    assert (load_label(load), load_label(load, row)) == (before, after)


@pytest.mark.parametrize(
    ("theirs", "suffixes"),
    [("--fast", ["", ", fast"]), ("--to " + "far/" * 11, ["", ", to #1"])],
)
def test_a_command_is_never_spelled_out_in_a_name(tmp_path, report, theirs, suffixes):
    words = ("python", "-m", "server", "--model", "{model_path}", "--port", "{port}")
    store(tmp_path, "h200", engine=CommandEngine(command=words))
    store(tmp_path, "h200", 2, engine=CommandEngine(command=(*words, *theirs.split())))
    labels = [each.label for each in report("h200=2").trials]
    assert sorted(labels) == [f"1×H200{suffix} at concurrency 4" for suffix in suffixes]


def test_commands_beside_a_named_engine_still_show_what_differs(tmp_path, report):
    store(tmp_path, "h200")
    for threads in "12":
        words = ("llama-server", "--model", "{model_path}", "--port", "{port}", "-t", threads)
        store(tmp_path, "h200", engine=CommandEngine(command=words))
    labels = " ".join(each.label for each in report("h200=2").trials)
    assert ", t 1 at" in labels
    assert ", t 2 at" in labels


def test_data_and_expert_parallel_are_part_of_a_layouts_name(tmp_path, report):
    store(tmp_path, "h200")
    store(tmp_path, "h200", 2, data_parallel=2, expert_parallel=True)
    names = sorted(each.label.split(", ")[1] for each in report("h200=2").trials)
    assert names == ["1×TP1 DP2 EP at concurrency 4", "1×TP1 at concurrency 4"]
