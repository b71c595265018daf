import ast
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from pertoken.cli.bench import specs as bench_specs
from pertoken.cli.bench.flags import GROUPS, parse
from pertoken.cli.bench.refused import REFUSED
from pertoken.errors import InputError
from pertoken.spec.load import Load, Ramp
from pertoken.spec.trial import Gpus
from pertoken.spec.workload import Custom, Random, Sessions, ShareGpt, Trace
from tests.workloads.samples import json_lines

STOPS = {"ignore_eos": False, "extra_body": {"repetition_penalty": 1.0}}


def order(flags=""):
    return bench_specs.options(parse(shlex.split(flags)))


def test_the_defaults_are_vllms():
    asked = order()
    assert asked.target.urls == ("http://127.0.0.1:8000",)
    assert asked.workload == Random(input_tokens=1024, output_tokens=128)
    assert (asked.load, asked.ready_limit) == (Load(requests=1000, warmup=0), 0)


@pytest.mark.parametrize(
    ("flags", "workload"),
    [
        (
            "--random-input-len 5 --random_output_len=6 --random-range 0.5 --random-prefix-len 7",
            Random(input_tokens=5, output_tokens=6, range_ratio=0.5, prefix_tokens=7),
        ),
        (
            "--input-len 5 --output-len 6 --random-input-len 9 --seed 3 --prompt-token-ids",
            Random(input_tokens=5, output_tokens=6, seed=3, prompt_format="token_ids"),
        ),
        (
            """--random-range-ratio '{"input": 0.1, "output": 0.2}'""",
            Random(range_ratio=0.1, output_range_ratio=0.2),
        ),
        ("--backend openai-chat --endpoint /v1/chat/completions", Random(endpoint="chat")),
        ("--backend openai-chat --no-ignore-eos", Random(endpoint="chat", ignore_eos=False)),
        (
            "--dataset-name prefix_repetition",
            Random(input_tokens=256, prefix_tokens=256, prefixes=10, **STOPS),
        ),
        (
            "--dataset-name sharegpt --dataset-path f --sharegpt-output-len 8 --ignore-eos",
            ShareGpt(path="f", output_tokens=8),
        ),
        ("--dataset-name custom --dataset-path f", Custom(path="f", output_tokens=256, **STOPS)),
        (
            "--dataset-name custom --dataset-path f --custom-output-len -1 --num-prompts -1",
            Custom(path="f", oversample=False, **STOPS),
        ),
        (
            "--dataset-name burstgpt --dataset-path f",
            Trace(path="f", format="burstgpt", model="GPT-4", shuffle=True, **STOPS),
        ),
        (
            "--dataset-name sessions --users 3 --pause 500ms --system-tokens 0 --output-len 9",
            Sessions(users=3, pause=0.5, system_tokens=0, output_tokens=9),
        ),
    ],
)
def test_workloads(flags, workload):
    assert order(flags).workload == workload


@pytest.mark.parametrize(
    ("flags", "load"),
    [
        ("--max-concurrency 8 --request-rate inf --burstiness 2", {"concurrency": 8}),
        ("--request-rate 5", {"rate": 5}),
        ("--request-rate 5 --burstiness inf", {"rate": 5, "arrivals": "constant"}),
        ("--request-rate 5 --burstiness 0.5", {"rate": 5, "arrivals": "gamma", "burstiness": 0.5}),
        ("--request-rate 5 --duration 2m", {"rate": 5, "duration": 120, "requests": None}),
        ("--num-warmups 3 --num-prompts 7", {"warmup": 3, "requests": 7}),
        (
            "--ramp-up-strategy exponential --ramp-up-start-rps 1 --ramp-up-end-rps 9",
            {"ramp": Ramp(strategy="exponential", start=1, end=9)},
        ),
        (
            "--dataset-name azure --dataset-path f --time-scale 0.5",
            {"arrivals": "trace", "time_scale": 0.5, "requests": None},
        ),
        ("--dataset-name azure --dataset-path f --request-rate 2", {"rate": 2, "requests": None}),
    ],
)
def test_loads(flags, load):
    assert order(flags).load == Load(**{"requests": 1000, "warmup": 0} | load)


@pytest.mark.parametrize(
    ("input_length", "flags", "units"),
    [(30, "", (16, 1)), (1000, "", (512, 0.001)), (1000, "--timed-trace-chunk 512", (512, 1))],
)
def test_timed_trace_has_vllms_units_unless_the_file_is_mooncakes(
    tmp_path, input_length, flags, units
):
    row = {"timestamp": 0, "input_length": input_length, "output_length": 1, "hash_ids": [0, 1]}
    path = json_lines(tmp_path / "t.jsonl", [row])
    asked = order(f"--dataset-name timed_trace --dataset-path {path} {flags}")
    assert (asked.workload.block_tokens, asked.workload.time_unit) == units
    assert (asked.workload.prompt_format, asked.load.arrivals) == ("token_ids", "trace")


def test_the_extra_body_wins_over_the_sampling_flags():
    flags = """--temperature 0 --top-k -1 --top-p 0.9 --extra-body '{"top_p": 1, "x": [1]}'"""
    body = {"temperature": 0, "top_k": -1, "top_p": 1, "x": [1]}
    assert order(flags).workload.extra_body == body


def test_servers_and_their_gpus():
    assert order("--host ::1 --port 9").target.urls == ("http://[::1]:9",)
    both = "--base-url http://127.0.0.1:1,http://127.0.0.1:2 --prefill-url http://127.0.0.1:3"
    assert order(f"{both} --gpu h100").gpus == (Gpus(order("--gpu H100").gpus[0].kind, 3),)
    assert [each.count for each in order(f"{both} --gpu h100 --prefill-gpu h200").gpus] == [2, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_beam_search --config=a", "lacks vLLM's --use-beam-search, --config. A beam"),
        ("--dataset-name poem", "--dataset-name: invalid choice: 'poem'"),
        ("--backend openai-audio", "lacks vLLM's --backend openai-audio. Audio is not sent"),
        ("--dataset-name=custom_audio", "lacks vLLM's --dataset-name custom_audio"),
        ("--backend nonsense", "--backend: invalid choice: 'nonsense'"),
        ("--max-concurency 4", 'did you mean "--max-concurrency"'),
        ("--api-key s3cret", "set OPENAI_API_KEY instead$"),
        ("--max-concurrency 0", "--max-concurrency: expected a whole number"),
        ("--num-prompts 0", "--num-prompts must be at least 1"),
        ("--request-rate nan", "--request-rate: expected a number above 0"),
        ("--max-concurrency 1000000000", "from 1 to 10,000,000"),
        ("--request-rate 1e10", "to 1,000,000,000, or inf"),
        ("--working-set 1001", "to 1,000"),
        ("--workers 257", "from 1 to 256"),
        ("--duration 9999999h", "up to 1,000,000,000 s"),
        ("--random-range-ratio 1.5", "--random-range-ratio: expected a ratio"),
        ("--goodput ttft=5", "--goodput: expected ttft:MS"),
        ("--extra-body [1]", "--extra-body: expected a JSON object"),
        ("--metric-percentiles 101", "--metric-percentiles: expected percentiles"),
        ("--header no-value", "--header: expected KEY=VALUE"),
        ("--dataset-name sharegpt", "needs a --dataset-path"),
        ("--dataset-path f", "random prompts need no --dataset-path"),
        ("--turns 2", "--turns needs --dataset-name sessions"),
        ("--ramp-up-strategy linear", "a ramp needs"),
        ("--duration 5s", "a duration needs a concurrency or a rate"),
        ("--backend openai-chat --endpoint /v1/completions", "needs --endpoint /v1/chat"),
    ],
)
def test_refusals_name_their_cause(flags, message):
    with pytest.raises(InputError, match=message):
        order(flags)


@pytest.mark.real("vllm")
def test_every_flag_of_the_installed_vllm_is_taken_or_refused_by_name():
    python = Path(shutil.which("vllm")).resolve().with_name("python")
    find = "import importlib.util as u; print(u.find_spec('vllm').origin)"
    package = Path(subprocess.check_output([python, "-c", find], text=True).strip()).parent
    sources = [package / "benchmarks" / name for name in ("serve.py", "datasets/datasets.py")]
    theirs = {
        name.value
        for source in sources
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument"
        for name in node.args
    }
    ours = {name for flags in GROUPS.values() for names, _ in flags for name in names}
    assert len(theirs & ours) > 50
    assert theirs - ours - REFUSED.keys() == set()


@pytest.mark.parametrize(
    ("flags", "requests"),
    [
        ("--backend openai-embeddings", 125),
        ("--backend openai-embeddings --num-prompts 17", 3),
        ("--backend vllm-rerank --num-prompts 16", 2),
        ("--backend vllm-rerank --num-prompts 16 --no-reranker", 3),
    ],
)
def test_num_prompts_counts_the_texts_of_all_batches(flags, requests):
    assert order(f"{flags} --random-batch-size 8").load.requests == requests


def test_nothing_is_both_taken_and_listed_as_refused():
    taken = {
        f"{name} {value}".strip()
        for flags in GROUPS.values()
        for names, options in flags
        for name in names
        for value in ("", *options.get("choices", ()))
    }
    assert "--backend openai" in taken
    assert taken & REFUSED.keys() == set()
