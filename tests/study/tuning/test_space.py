"""Which candidates a study gives."""

import itertools
import json

import pytest

from pertoken import engines
from pertoken.deploy.plan import plan
from pertoken.progress import ProgressListener
from pertoken.study import tuning
from pertoken.study.host_pool import HostPool
from pertoken.study.reader import read_study
from pertoken.study.rehearsal import simulated
from tests.study.configs import FP8, dense

QWEN3_32B = dense("qwen3", 64, 5120, 25_600, 64, 8, 40_960)


def space_of(lab, deployments, gpus="gpu: h100, gpu_count: 1", lossless=False, simulate=False):
    study = read_study(lab.write(f"hosts: {{box: {{{gpus}}}}}\ndeployments: {deployments}"))
    study = simulated(study, 1) if simulate else study
    with HostPool(tuning.prepared(study, ProgressListener()), ProgressListener()) as pool:
        pool.preview()
    return tuning.space_of(pool.hosts[0], lossless)


def single_changes(space):
    changed = (
        (*space.defaults[:axis], option, *space.defaults[axis + 1 :])
        for axis, options in enumerate(space.axes)
        for option in range(1, len(options))
    )
    return [space.label(one) for one in changed if space.assignment(one)]


def test_one_gpu_has_sharing_precision_batch_sizes_and_api_servers(lab):
    assert single_changes(space_of(lab, "[{model: ./tiny}]")) == [
        *("2×TP1", "3×TP1", "quantization fp8", "kv-cache-dtype fp8"),
        *(f"max-num-seqs {size}" for size in (128, 512, 1024)),
        *(f"max-num-batched-tokens {size}" for size in (1024, 4096, 16384)),
        "api-server-count 4",
    ]


def test_what_the_study_gives_is_not_tuned_and_lossless_keeps_precision(lab):
    given = "args: --max_num_seqs=8 -asc 2, flags: {max-num-batched-tokens: [512, 999]}"
    entry = f"{{model: ./tiny, engine: sim, replicas: 1, {given}}}"
    space = space_of(lab, f"[{entry}]", lossless=True)
    assert single_changes(space) == ["max-num-batched-tokens 999"]


def test_a_rehearsal_tunes_the_flags_of_the_real_engine(lab):
    entry = "[{model: ./tiny, engine: sglang, replicas: 1, args: --chunked-prefill-size 512}]"
    space = space_of(lab, entry, simulate=True)
    assert single_changes(space) == [
        *("quantization fp8", "kv-cache-dtype fp8_e4m3"),
        *("max-running-requests 128", "max-running-requests 512"),
    ]
    rehearsal = space.assignment((0, 0, 1, 0)).stated
    assert "--max-num-seqs=128" in rehearsal.args
    assert engines.real(rehearsal).args[-2:] == ("--max-running-requests", "128")


def test_a_rehearsal_tries_only_what_the_simulator_models(lab):
    real = single_changes(space_of(lab, "[{model: ./tiny}]"))
    real.remove("api-server-count 4")
    assert single_changes(space_of(lab, "[{model: ./tiny}]", simulate=True)) == real
    assert single_changes(space_of(lab, "[{model: ./tiny, engine: sim}]")) == real
    entry = "[{model: ./tiny, engine: llama.cpp, replicas: 1}]"
    assert not single_changes(space_of(lab, entry, simulate=True))


def test_simulators_that_share_a_gpu_take_turns_on_it(lab):
    space = space_of(lab, "[{model: ./tiny, replicas: 2}]", simulate=True)
    one = space.assignment(space.defaults)
    commands = plan(one.deployment, space._nodes, one.devices, one.peak_load).commands
    assert "--replicas-per-gpu 2" in commands["replica-1"]


def test_a_quantized_checkpoint_is_not_quantized_again(lab):
    (lab.folder / "tiny/config.json").write_text(json.dumps(QWEN3_32B | FP8))
    assert "quantization fp8" not in single_changes(space_of(lab, "[{model: ./tiny, engine: sim}]"))


def test_the_defaults_take_the_fewest_gpus_that_fit_and_misfits_are_pruned(lab):
    (lab.folder / "tiny/config.json").write_text(json.dumps(QWEN3_32B))
    space = space_of(lab, "[{model: ./tiny}]", "gpu: l40s, gpu_count: 4")
    assert str(space.assignment(space.defaults).deployment.layout) == "2×TP2"
    assert [one for one in single_changes(space) if "×" in one] == [
        "2×TP1 PP2",
        "1×TP4",
        "1×TP2 PP2",
    ]
    pairs = itertools.product(range(len(space.axes[0])), [0], [1])
    fitting = [space.label(one) for pair in pairs if space.assignment(one := (*pair, 0, 0, 0, 0))]
    assert "4×TP1, quantization fp8" in fitting


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (["{a: [1, 2], b: [1, 2, 3]}"], [2, 3]),
        (["{a: 1, b: 1}", "{a: 2, b: 2}"], [2]),
        (["{a: [1, 2], b: 1}", "{a: 1, b: 2}"], [3]),
    ],
)
@pytest.mark.slow
def test_only_combinations_that_the_study_lists_are_candidates(lab, flags, sizes):
    entries = ", ".join(f"{{model: ./tiny, engine: sim, flags: {own}}}" for own in flags)
    plain = space_of(lab, "[{model: ./tiny, engine: sim}]")
    axes = space_of(lab, f"[{entries}]").axes
    assert [len(axis) for axis in axes[: -len(plain.axes)]] == sizes
