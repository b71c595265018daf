import shlex

import pytest
from msgspec.structs import replace

from pertoken import engines
from pertoken.engines.simulator import Simulator
from pertoken.engines.variants import difference, differences, flag_differences, with_flag
from pertoken.spec.deployment import Deployment


def deployment(args="", **keys):
    return Deployment(**{"model": "org/Model-8B", "args": tuple(shlex.split(args)), **keys})


@pytest.mark.parametrize(
    ("before", "name", "value", "after"),
    [
        ("--seed 1", "max-num-seqs", 256, "--seed 1 --max-num-seqs 256"),
        ("--max_num_seqs=8 --seed 1", "--max-num-seqs", 256, "--seed 1 --max-num-seqs 256"),
        ("-q awq", "quantization", "fp8", "--quantization fp8"),
        ("--sizes 1 2 --seed 1", "sizes", None, "--seed 1"),
        ("--no-async-scheduling", "async-scheduling", True, "--async-scheduling"),
    ],
)
def test_a_flag_replaces_its_other_spellings(before, name, value, after):
    assert with_flag(deployment(before), name, value) == deployment(after)


@pytest.mark.parametrize(
    ("commands", "labels"),
    [
        (["--seed 1 --max-num-seqs=256", "--seed 1"], ["max-num-seqs 256", ""]),
        (["-q fp8 --enforce-eager", "--quantization fp8"], ["enforce-eager", ""]),
        (
            ["""-sc '{"method": "ngram", "k": 3}'""", """-sc '{"k":5,"method":"ngram"}'"""],
            ["speculative-config k=3", "speculative-config k=5"],
        ),
        ([f"--template {'a' * 50}", f"--template {'b' * 50}"], ["template #1", "template #2"]),
        (["--my-token abcdefgh", ""], ["my-token <hidden>", ""]),
    ],
)
def test_labels_show_only_what_differs(commands, labels):
    assert differences([*map(deployment, commands)]) == labels


def test_a_difference_names_what_was_changed_and_what_was_dropped():
    base = deployment("--seed 1 --dtype half", replicas=1)
    other = deployment("--seed 2", model="org/Model-8B-FP8", replicas=2, env={"A": "1"}, name="x")
    assert difference(base, other) == "Model-8B-FP8, 2×TP1, seed 2, A=1, default dtype"
    assert difference(base, replace(base, name="twin", starts=3)) == ""


def test_a_rehearsal_has_the_labels_of_the_real_flags():
    real = [
        deployment(f"--page-size 1 --max-running-requests {n}", engine="sglang") for n in (4, 8)
    ]
    rehearsed = [Simulator.standing_in_for(engines.of(one), 10) for one in real]
    assert flag_differences(rehearsed) == ["max-running-requests 4", "max-running-requests 8"]
