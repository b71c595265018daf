"""What each engine is started with, for a study's keys and args."""

import json
import re
import shlex

import pytest
import yaml
from msgspec.structs import replace

from pertoken import engines, store
from pertoken.deploy import compose, drivers, placement
from pertoken.deploy.nginx import PeakLoad
from pertoken.deploy.plan import plan
from pertoken.engines import logs
from pertoken.engines.options import EngineOptions
from pertoken.errors import InputError
from pertoken.observe.engine import sample_fields
from pertoken.records.machine import Gpu, Machine
from pertoken.records.node import Node, Runtime
from pertoken.records.run import Run
from pertoken.report.tables import model_keys
from pertoken.results.settings import row_of
from pertoken.spec.deployment import CommandEngine, Deployment
from pertoken.spec.host import Host
from pertoken.spec.trial import Gpus
from pertoken.study.reader import read_study
from pertoken.study.rehearsal import simulated
from tests.deploy.test_plan import cards
from tests.engines.test_logs import LOGS
from tests.results.builder import trial

TRT = "tensorrt-llm"


def engine(name="vllm", args="", model="org/model", **keys):
    if "{port}" in name:
        name = CommandEngine(command=tuple(shlex.split(name)))
    asked = Deployment(model=model, engine=name, args=tuple(shlex.split(args)), **keys)
    return engines.of(engines.of(asked).validated())


def planned(*words, gpus=8, nodes=1, runtime=None, driver=None, **keys):
    machine = Machine(hostname="box", gpus=cards(gpus), driver=driver)
    host = [Node(machine=machine, runtime=runtime, address=f"node{n}") for n in range(nodes)]
    deployment = engine(*words, **keys).deployment
    return plan(deployment, host, placement.devices(Host(), host), PeakLoad())


def lines(*words, **keys):
    return [" ".join(service.command) + " " for service in planned(*words, **keys).services]


def read(lab, **keys):
    hosts = {"box": {"gpu": "h100", "gpu_count": 4}}
    study = {"hosts": hosts, "deployments": [{"model": "tiny"} | keys]}
    return read_study(lab.write(json.dumps(study)))


@pytest.mark.parametrize(
    ("name", "tensor", "flags"),
    [
        ("vllm", 2, "size 2 --pipeline-parallel-size 1 --data-parallel-size 2 --enable-expert-p"),
        ("sglang", 2, "--tp-size 4 --pp-size 1 --attn-dp-size 2 --ep-size 4 "),
        (TRT, 1, "--tp_size 2 --pp_size 1 --enable_attention_dp --ep_size 2 "),
        ("sim", 2, "--data-parallel-size 2 --enable-expert-parallel "),
        ("x {port} -dp {data_parallel} -ep {expert_parallel_size}", 2, "-dp 2 -ep 4 "),
    ],
)
def test_a_replica_takes_the_gpus_of_all_its_data_parallel_ranks(name, tensor, flags):
    made = planned(name, gpus=9, tensor_parallel=tensor, data_parallel=2, expert_parallel=True)
    assert [len(service.gpus) for service in made.services] == [2 * tensor] * (4 // tensor)
    assert made.used_gpus == (Gpus("h100-sxm", 8),)
    assert flags in " ".join(made.services[0].command) + " "


@pytest.mark.parametrize(
    ("name", "args", "keys", "error"),
    [
        ("llama.cpp", "", {"data_parallel": 2}, "llama.cpp has no data_parallel"),
        ("llama.cpp", "", {"expert_parallel": True}, "llama.cpp has no data_parallel"),
        ("x {port}", "", {"data_parallel": 2}, "must hold {data_parallel}"),
        ("x {port}", "", {"expert_parallel": True}, "must hold {expert_parallel_size}"),
        (TRT, "", {"data_parallel": 2, "tensor_parallel": 2}, "cannot have both"),
        (TRT, "", {"tensor_parallel": 16, "nodes": 2}, "cannot spread one replica"),
        (TRT, "--cp_size 2", {}, "no layout counts"),
        (TRT, "--api-key key-0123456789", {}, "takes no API key"),
        (TRT, "--config my.yaml", {"kv_cache": "none"}, "reads one --config"),
        (TRT, "--load-format pt", {}, "no --load-format but dummy"),
        (TRT, "--free_gpu_memory_fraction 0.5", {"replicas": 9}, "2 replicas share a GPU"),
        ("sglang", "--mem-fraction-static 0.5", {"replicas": 9}, "2 replicas share a GPU"),
        (TRT, "--max-num-seqs 8", {}, "it is vLLM's; use --max_batch_size"),
        (TRT, "--kv-cache-dtype=fp8", {}, "write --kv_cache_dtype"),
        ("sglang", "--gpu-memory-utilization 0.8", {}, "use --mem-fraction-static"),
        ("sglang", "--kv-cache-dtype fp8", {}, "use fp8_e4m3"),
        ("sglang", "--dp 2", {}, "data_parallel and replicas"),
        ("sglang", "--config my.yaml", {}, "holds the API key"),
        ("sglang", "--api-key=-0123456789", {}, "starts with -"),
        ("sglang", "--admin-api-key 0123456789", {}, "secret on a command line"),
        ("sglang", "--context-length 9", {"max_model_len": 8}, "contradicts max_model_len"),
        ("vllm", "--prefill-context-parallel-size 2", {}, "no layout counts"),
        ("vllm", "-pcp 2", {}, "no layout counts"),
        ("vllm", "-dp 2", {"data_parallel": 4}, "contradicts data_parallel"),
        ("vllm", "-dp many", {}, "the key data_parallel"),
        ("vllm", "-dp 8 --data-parallel-size-local 4", {}, "over nodes itself"),
        ("vllm", "--no-enable-expert-parallel", {"expert_parallel": True}, "contradicts"),
        ("vllm", "-dp 3", {"tensor_parallel": 4, "gpus": 6, "nodes": 2}, "ranks of 4 GPUs"),
    ],
)
def test_what_cannot_work_is_refused(name, args, keys, error):
    with pytest.raises(InputError, match=re.escape(error)):
        planned(name, args, **keys)


def test_a_replica_spans_nodes():
    head, worker = lines("vllm", "-dp 16", nodes=2)
    assert all("--data-parallel-size 16 " in line for line in (head, worker))
    assert worker.endswith("--node-rank 1 --headless ")
    for rank, line in enumerate(lines("sglang", data_parallel=16, nodes=2)):
        assert re.search(f"--dist-init-addr node0:\\d+ --nnodes 2 --node-rank {rank} ", line)


@pytest.mark.parametrize("args", ["--data-parallel-size 4 --enable-expert-parallel", "-dp=4 -ep"])
def test_the_flags_of_a_vllm_recipe_set_the_layout(lab, args):
    study = read(lab, args=args, replicas=1)
    for one in (study, simulated(study, 1)):
        assert str(one.experiments[0].deployment.layout) == "1×TP1 DP4 EP"
    (line,) = lines("vllm", args, gpus=4)
    assert len(re.findall("-ep |--enable-expert-parallel |-dp|--data-parallel-size 4", line)) == 2
    for key, values in (("expert_parallel", [False, True]), ("data_parallel", 1)):
        with pytest.raises(InputError, match=f"contradicts {key}"):
            read(lab, args=args, **{key: values})


def test_engines_and_layouts_are_axes_of_separate_trials(lab):
    axes = {"data_parallel": [1, 2], "expert_parallel": [False, True]}
    study = read(lab, engine=["vllm", "SGLang", "TensorRT-LLM"], **axes)
    for one in (study, simulated(study, 1)):
        assert len({store.deployment_key(each.deployment) for each in one.experiments}) == 12
    assert len({str(each.deployment) for each in study.experiments}) == 12


def test_the_llama_cpp_image_needs_the_driver_of_cuda_12_8():
    machine = Machine(hostname="box", gpus=(Gpu(id="0", name="GeForce RTX 4090"),), driver="565.1")
    with pytest.raises(InputError, match="upgrade the driver to 570"):
        drivers.check(engine("llama.cpp"), machine)


def test_an_official_image_cannot_serve_a_list_of_engines(lab):
    with pytest.raises(InputError, match="is vLLM's; give sglang its own entry"):
        read(lab, engine=["vllm", "sglang"], image="vllm/vllm-openai:v0.35.0")
    assert len(read(lab, engine=["vllm", "sglang"], image="mine/both:1").experiments) == 2


def test_the_planner_reads_counts_as_vllm_does():
    options = engine(args="--max-model-len 8K --max-num-batched-tokens 1.5k").planner_options()
    assert (options.max_model_len, options.max_num_batched_tokens) == (8192, 1500)
    with pytest.raises(InputError, match="does not model --chunked-prefill-size -1"):
        engine("sglang", "--chunked-prefill-size -1").planner_options()


def test_the_sglang_image_for_an_older_driver_gets_its_own_flags():
    keys = {"data_parallel": 8, "runtime": Runtime("docker")}
    assert "--attn-dp-size 8 " in lines("sglang", driver="580.1", **keys)[0]
    (older,) = lines("sglang", driver="575.1", **keys)
    assert re.search("-cu129 .* --dp-size 8 --enable-dp-attention ", older)


@pytest.mark.parametrize("name", ["sglang", TRT])
def test_replicas_on_one_card_take_equal_shares_of_it(name):
    free = 1
    for line in lines(name, gpus=1, replicas=4):
        taken = free * float(re.search(r"fraction\S* (\S+)", line)[1])
        assert taken == pytest.approx(0.2, abs=0.002)
        free -= taken
    assert "fraction" not in lines(name, gpus=1)[0]


def test_keys_reach_each_engine_under_its_own_names():
    keys = {"max_model_len": 9000, "kv_cache": "none", "trust_remote_code": True}
    line = lines("sglang", "--api-key key-0123456789", **keys)[0]
    assert "--context-length 9000 --disable-radix-cache --trust-remote-code " in line
    assert "0123456789" not in line
    line = lines(TRT, "--load-format dummy", **keys)[0]
    assert "--max_seq_len 9000 --trust_remote_code --enable_chunked_prefill --config" in line
    assert '{"enable_block_reuse": false}, "load_format": "dummy"' in line
    assert "chunked" not in lines(TRT, max_model_len=8192)[0]
    assert engine(TRT, "--hf_revision v2").revision == "v2"


def test_a_users_own_config_is_the_only_one():
    made = planned(TRT, "--extra_llm_api_options my.yaml")
    assert "--config" not in made.services[0].command
    assert "return_perf_metrics" in made.notes[0]


def test_a_compose_file_takes_sglangs_key_from_its_shell():
    node = Node(machine=Machine(hostname="box", gpus=cards(1)))
    files = compose.files(engine("sglang").deployment, node, [cards(1)], PeakLoad(), 8000)
    assert compose.secret_variables(files[compose.FILE]).count("SGLANG_API_KEY") == 1
    assert "PERTOKEN_SECRET" not in files[compose.FILE]
    command = yaml.safe_load(files[compose.FILE])["services"]["replica-1"]["command"]
    assert '"$$SGLANG_API_KEY"' in command[1]
    assert yaml.safe_load(command[3].replace(r"\n", "\n") % 'a": #b') == {"api-key": 'a": #b'}


def test_the_planner_and_the_simulator_get_other_engines_settings(lab):
    args = "--max-running-requests 64 --chunked-prefill-size 4096 --mem-fraction-static 0.8"
    options = EngineOptions(max_num_seqs=32, max_num_batched_tokens=2048)
    assert engine("sglang", args, data_parallel=2).planner_options() == replace(
        options, gpu_memory_utilization=0.84
    )
    args = "--max_batch_size 32 --max_num_tokens 2048 --kv_cache_dtype fp8"
    assert engine(TRT, args).planner_options() == replace(options, kv_cache_dtype="fp8")
    rehearsal = engines.of(simulated(read(lab, engine=TRT, args=args), 1).experiments[0].deployment)
    assert rehearsal.planner_options() == replace(options, kv_cache_dtype="fp8")
    assert rehearsal.notes == ["the simulator does not model engine tensorrt-llm"]
    with pytest.raises(InputError, match=r"does not model llama\.cpp"):
        engine("llama.cpp").planner_options()


def test_the_planner_knows_when_cuda_graphs_are_off():
    assert not engine().planner_options().enforce_eager
    assert engine(args="--enforce-eager").planner_options().enforce_eager
    assert engine("sglang", "--disable-decode-cuda-graph").planner_options().enforce_eager
    assert "--enforce-eager" in lines("sim", "--enforce-eager")[0]


def test_a_row_has_a_commands_version_and_a_table_of_models_only_the_sizes_in_use():
    row = row_of(Run(id="a", trial=trial("h200"), setup={"package_version": "2.5.1"}), {})
    assert row.engine_version == "2.5.1"
    keys = {"data_parallel", "expert_parallel", "pipeline_parallel"}
    assert keys & set(model_keys([row, replace(row, data_parallel=2)])) == {"data_parallel"}


def test_llama_cpp_splits_by_tensor_unless_told_otherwise():
    assert "--split-mode tensor " in lines("llama.cpp", tensor_parallel=2)[0]
    assert "--split-mode" not in lines("llama.cpp", "-sm row", tensor_parallel=2)[0]


def test_mistrals_format_gets_the_consolidated_weights():
    own, usual = ["consolidated.safetensors"], ["model-1.safetensors", "model-2.safetensors"]
    assert engine().weight_files(own + usual) == usual
    assert engine().weight_files(own) == own
    assert engine(args="--load_format mistral").weight_files(own + usual) == own


@pytest.mark.parametrize(
    ("command", "label"),
    [
        ("/opt/bin/server --port {port}", "server"),
        ("/venv/bin/python3.12 -m sglang.launch_server --port {port}", "sglang"),
        ("python /srv/serve.py {port}", "serve.py"),
        ("python -c 'print(1)' {port}", "python"),
    ],
)
def test_a_command_has_a_short_label(command, label):
    assert engine(command).display_name == label


def test_a_command_takes_a_gguf_model():
    files = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "model.safetensors"]
    chosen = engine("x {model_path} {port}", model="org/repo:Q8_0")
    assert (chosen.repository, chosen.weight_files(files)) == ("org/repo", ["m-Q8_0.gguf"])
    assert engine("x {model_path} {port}").weight_files(files) == ["model.safetensors"]
    assert engine("x {model} {port}", model="org/repo:Q8_0").repository is None


def test_sglangs_hits_are_those_on_the_gpu():
    hits = 'sglang:cached_tokens_total{{cache_source="{}"}} {}\n'.format
    assert sample_fields(hits("device", 7) + hits("host", 5)) == {"local_hit_tokens": 7}


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (
            "[2026-12-01 10:00:00 DP1 TP1] Scheduler hit an exception: Traceback (most recent):\n"
            '  File "x.py"\nRuntimeError: Not enough memory. Please try to increase it.\n'
            "[2026-12-01 10:00:01] Received sigquit from a child process.",
            "Raise tensor_parallel or --mem-fraction-static",
        ),
        ("sglang serve: error: unrecognized arguments: --attn-dp-size 2", "SGLang 0.5.23"),
        (
            "[12/01/2026-10:00:00] [TRT-LLM] [RANK 2] [E] Executor creation failed due to "
            "insufficient GPU memory.\nRuntimeError: Executor worker returned error",
            "lower --max_batch_size",
        ),
        ("Usage: trtllm-serve\nError: No such option: --max-batch-size", "have underscores"),
    ],
)
def test_a_failure_of_another_engine_gets_its_advice(log, said):
    assert said in logs.explain(log)


@pytest.mark.parametrize("line", ["Init torch distributed begin.", "Init parallel begin."])
def test_each_sglang_release_shows_its_first_phase(line):
    assert re.search(next(iter(engines.ENGINES["sglang"].log_phases)), line)


@pytest.mark.parametrize(
    ("name", "log", "phases"),
    [
        ("llama.cpp", "llama.cpp-b9222/startup-ok", "loading the weights, warming up"),
        (
            "vllm",
            "vllm-0.32.0-cpu/startup-ok",
            "starting the workers, loading the weights, warming up, starting the API server",
        ),
    ],
)
def test_the_phases_of_a_real_start_come_in_order(name, log, phases):
    patterns = engines.ENGINES[name].log_phases.items()
    text = (LOGS / f"{log}.log").read_text().splitlines()
    seen = (phase for line in text for pattern, phase in patterns if re.search(pattern, line))
    assert ", ".join(dict.fromkeys(seen)) == phases
