import json
import shlex

import jsonschema
import pytest
import yaml

from pertoken import store
from pertoken.errors import InputError
from pertoken.study.reader import read_study
from pertoken.study.schema import schema_text
from tests.lab import TINY

SCHEMA = jsonschema.Draft7Validator(json.loads(schema_text()))


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        text = "\n    ".join(["deployments:\n  - model: org/model", *lines])
        (tmp_path / "study.yaml").write_text(text)
        found = [one.deployment for one in read_study(tmp_path / "study.yaml").experiments]
        SCHEMA.validate(yaml.safe_load(text))
        return found

    return read


@pytest.mark.parametrize(
    ("engine", "flags", "commands"),
    [
        ("vllm", "{a1: [1, 2], b1: [x, y]}", [f"--a1 {a} --b1 {b}" for a in "12" for b in "xy"]),
        ("vllm", "[{a1: 1, b1: x}, {a1: [2, 2]}, {}]", ["--a1 1 --b1 x", "--a1 2", ""]),
        ("vllm", "{enforce-eager: [true, false]}", ["--enforce-eager", ""]),
        ("vllm", "{enforce-eager: [Yes, no]}", ["--enforce-eager", ""]),
        ("vllm", "{enforce-eager: [On, off]}", ["--enforce-eager", ""]),
        ("vllm", "{async-scheduling: off}", ["--no-async-scheduling"]),
        ("llama.cpp", "{mmap: off, mlock: on, fit: off}", ["--no-mmap --mlock --fit off"]),
        ("{command: [serve, '{port}']}", "{flash-attn: off}", ["--flash-attn off"]),
        ("vllm", "{enable_prefix_caching: false}", ["--no-enable-prefix-caching"]),
        ("vllm", "{no-enable-prefix-caching: [true, false]}", ["--no-enable-prefix-caching", ""]),
        ("vllm", "{q: [null, fp8]}", ["", "-q fp8"]),
        (
            "vllm",
            "{--seed: 010, share: 0.90, word: 'true'}",
            ["--seed 010 --share 0.90 --word true"],
        ),
        ("vllm", "{sizes: [[1, 2], [4]], low: -1}", ["--sizes 1 2 --low -1", "--sizes 4 --low -1"]),
        ("vllm", "{text: 'a b; c', other: -x}", ["--text 'a b; c' --other=-x"]),
        (
            "vllm",
            "{sc: {method: ngram, k: [1, 2]}}",
            ["""-sc '{"method": "ngram", "k": [1, 2]}'"""],
        ),
        (
            "llama.cpp",
            "{np: 2, -xy: 1, fa: [true, off]}",
            ["-np 2 -xy 1 -fa on", "-np 2 -xy 1 -fa off"],
        ),
        ("tensorrt-llm", "{max_batch_size: 8}", ["--max_batch_size 8"]),
    ],
)
def test_flags_are_the_same_deployments_as_args(read, engine, flags, commands):
    found = read(f"engine: {engine}", "args: --first", f"flags: {flags}")
    assert [shlex.join(one.args[1:]) for one in found] == commands
    for one, command in zip(found, commands, strict=True):
        (typed,) = read(f"engine: {engine}", f"args: {json.dumps(f'--first {command}')}")
        assert store.deployment_key(typed) == store.deployment_key(one)


def test_a_flag_with_its_own_key_moves_there(read):
    found = read("flags: {max-model-len: [4096, 8192], api-key: abcdefgh}")
    assert [(one.max_model_len, one.args) for one in found] == [(4096, ()), (8192, ())]
    assert found[0].env == {"VLLM_API_KEY": "abcdefgh"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["args: --max_num_seqs=8", "flags: {max-num-seqs: 4}"], ":4: max-num-seqs is in both"),
        (["args: -q fp8", "flags: {quantization: null}"], ":4: quantization is in both"),
        (["args: --no-async-scheduling", "flags: {async-scheduling: true}"], ":4: async-sch.*both"),
        (["flags: {q: fp8, quantization: awq}"], ":3: quantization and q are the same flag"),
        (["args: --seed 1", "flags:", "  port: 80"], ":5: --port cannot be given in flags"),
        (["args: --port 1", "flags: {seed: 1}"], ":3: --port cannot be given in args"),
        (["flags: {tp: [1, 2]}"], ":3: -tp cannot be given in flags, because the key tensor_par"),
        (["flags: {redis-password: abc}"], ":3: --redis-password would put a secret"),
        (["flags: {enforce-eager}"], ":3: enforce-eager has no value; write true"),
        (["flags:", "  seed: 1, 2"], ":4: seed has several numbers"),
        (
            ["flags: {sc: {num_speculative_tokens: [3, 5]}}"],
            ":3: num_spec.* give sc a list of maps",
        ),
        (["flags: {seed: []}"], ":3: seed is an empty list"),
        (["flags: --seed 1"], ':3: flags must be "name: value" pairs'),
        (["flags: [--seed 1, --seed 2]"], ':3: flags must be "name: value" pairs'),
        (["flags: {seed 1}"], ':3: "seed 1" is not a flag'),
        (["flags: {seed:1}"], ':3: "seed:1" is not a flag'),
        (['flags: {seed: "a\\0"}'], ":3: seed holds a character"),
        ([f"flags: { {f'f{n}': [1, 2] for n in range(40)} }"], ":3: the lists and counts here"),
        (["args: [--max-num-seqs 128, --max-num-seqs 256]"], r":3: each item .* use flags: \{"),
        (["args: [--enforce-eager, --seed=1 --dtype=half]"], r":3: each item .* use flags: \{"),
        (["args: [--max-num-seqs=128, --max_num_seqs=256]"], r":3: .*several values.* use flags"),
        (["args: [--max-model-len=4096, --max-model-len=8192]"], r":3: .*several values"),
        (["args: [[--seed, 1], [--seed, 2]]"], ":3: args is one command.* use flags"),
        (["args: ['', --enforce-eager]"], ":3: args is one command.* use flags"),
        (["args: [null, --enforce-eager]"], ":3: args is one command.* use flags"),
        (["args: {seed: 1}"], ":3: args is one command.* use flags"),
        (["args: [-b 1, -b 2]", "engine: {command: [serve, '{port}']}"], ":3: each item"),
        (["workload: {path: log.csv}"], ":3: a workload with a path needs a kind"),
        (["load: {arrivals: trace}"], ":3: .*trace"),
        (["name: [a, b]"], ":3: name takes one value"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, lines, message):
    with pytest.raises(InputError, match=message):
        read(*lines)


def test_a_list_of_single_words_is_one_command(read):
    (one,) = read("args: [--seed, 1, --chat-template, 'a b', '--other=c d']")
    assert one.args == ("--seed", "1", "--chat-template", "a b", "--other=c d")


def test_a_name_gets_what_differs_and_is_no_part_of_the_identity(read):
    lines = "tensor_parallel: [1, 2]", "flags: {seed: 1, max-num-seqs: [null, 256]}"
    named = read("name: base", "family: Other", *lines)
    assert [one.name for one in named] == [
        *("base, TP1", "base, TP1, max-num-seqs 256", "base, TP2", "base, TP2, max-num-seqs 256")
    ]
    assert [*map(store.deployment_key, named)] == [*map(store.deployment_key, read(*lines))]
    assert [one.name for one in read("name: 8", "flags: {seed: 1}")] == ["8"]


def test_an_experiments_label_has_its_name_or_what_differs(tmp_path):
    (tmp_path / "study.yaml").write_text("""
        deployments:
          - {model: org/a, tensor_parallel: [1, 2], flags: {seed: 1, max-num-seqs: [null, 8]}}
          - {model: org/b, tensor_parallel: [1, 2], flags: {seed: 1}, name: mine}
          - {model: org/b, flags: {seed: 1}, name: twin}
          - {model: org/a, name: other}
    """)
    experiments = read_study(tmp_path / "study.yaml").experiments
    assert [one.label for one in experiments] == [
        *("a TP1", "a TP1, max-num-seqs 8", "a TP2", "a TP2, max-num-seqs 8"),
        *("b TP1, mine", "b TP2, mine", "b TP1, twin", "a TP1, other"),
    ]
    assert [len(one.notes) for one in experiments] == [0] * 6 + [1, 0]
    assert "differ only in name or family are measured once" in experiments[6].notes[0]


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ("{traffic: {peak: 40, mean: 18}, headroom: 20%, quality: {tolerance: 1%}}", True),
        (f"{{traffic: {[1] * 24}, quality: auto}}", True),
        ("{traffic: {path: log.csv, columns: {time: at}}}", True),
        ("{traffic: {paek: 40}}", False),
        ("{quality: {tolerence: 1%}}", False),
    ],
)
def test_the_schema_knows_traffic_and_quality(keys, valid):
    assert SCHEMA.is_valid({"deployments": ["org/model"]} | yaml.safe_load(keys)) == valid


def test_a_logs_summary_is_noted_once(tmp_path):
    (tmp_path / "log.csv").write_text(
        "timestamp,input_tokens,output_tokens\n1798000001,9,2\n1798000002,9,2\n"
    )
    (tmp_path / "study.yaml").write_text("""
        deployments: [{model: org/a, flags: {seed: [1, 2]}}]
        workload: {kind: trace, path: log.csv}
    """)
    first, second = read_study(tmp_path / "study.yaml").experiments
    assert ([note.partition(":")[0] for note in first.notes], second.notes) == (["log.csv"], ())


@pytest.mark.slow
def test_variants_are_labelled_as_they_run_and_renamed_without_a_new_run(lab):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "model_type": "mixtral"}
    (lab.folder / "tiny/config.json").write_text(json.dumps(TINY | experts))
    study = """
        hosts: {box: {gpu: h100, gpu_count: 1}}
        deployments: [{model: tiny, engine: sim, balancer: direct, flags: {max-num-seqs: [1, 4]}}]
        workload: {input_tokens: 8, output_tokens: 2}
        load: {concurrency: 2, requests: 4}
    """
    lab.write(study)
    before = lab.run()
    assert "tiny 1×TP1, max-num-seqs 4, concurrency 2" in lab.said
    assert "synthetic-prompts" in json.dumps(before[0]["findings"])
    lab.write(study.replace("model: tiny", "model: tiny, name: mine, family: Tiny"))
    after = lab.run()
    assert [(row["id"], row["date"]) for row in after] == [(r["id"], r["date"]) for r in before]
    assert [(row["name"], row["family"], row["engine_args"]) for row in after] == [
        (f"mine, max-num-seqs {n}", "Tiny", f"--max-num-seqs {n}") for n in (1, 4)
    ]
