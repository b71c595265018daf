from types import SimpleNamespace

from msgspec.structs import replace

from pertoken.study.tuning import next_steps
from tests.study.tuning.test_space import space_of


def command(lab, entry, measured=""):
    space = space_of(lab, f"[{entry}]")
    assignment = space.assignment(space.defaults)
    gpus = (replace(gpu, id="GPU-9a87805b", index=3) for gpu in assignment.devices[0])
    run = SimpleNamespace(run=SimpleNamespace(commands={"replica-1": measured}))
    tuning = SimpleNamespace(
        space=SimpleNamespace(assignment=lambda _: assignment._replace(devices=[tuple(gpus)])),
        latest={(): SimpleNamespace(answer=SimpleNamespace(runs=[run]))},
        host=SimpleNamespace(nodes=space._nodes),
    )
    return list(next_steps.serve_command(tuning, ()))


def test_the_command_names_a_gpu_by_number_and_says_what_suits_only_a_benchmark(lab):
    line, weights, length = command(lab, "{model: ./tiny, args: --load-format dummy}")
    assert line.startswith("CUDA_VISIBLE_DEVICES=3 ")
    assert "random weights" in weights
    assert "Longer requests will be refused" in length


def test_the_command_loads_the_converted_file(lab):
    [line] = command(
        lab, "{model: ./tiny, engine: llama.cpp, max_model_len: 4096}", "a -m /c/t.gguf"
    )
    assert "--model /c/t.gguf" in line
