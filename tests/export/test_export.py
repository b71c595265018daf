"""Which run is exported, and how its deployment is rebuilt."""

import shlex
import shutil

import pytest
from msgspec.structs import replace

from pertoken import engines
from pertoken.engines import production
from pertoken.engines.simulator import Simulator
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts, ModelFacts
from pertoken.spec.deployment import CommandEngine, Deployment, KvStore, Roles
from pertoken.spec.host import Host
from pertoken.spec.trial import Gpus
from pertoken.spec.workload import Random
from pertoken.study.setup import host_facts
from tests.conftest import ROOT
from tests.export.conftest import machine
from tests.results.builder import MODEL, store_imported, trial

KUBERNETES = ("--format", "kubernetes")
DIGEST = f"sha256:{'ab' * 32}"


def value(words, flag):
    return words[words.index(flag) + 1]


def test_prices_and_the_slo_choose_the_winner_and_an_id_overrules_them(measured, export):
    slow = measured(tpot=0.015, args=("--max-num-seqs", "8"))
    fast = measured(2, tpot=0.01, args=("--max-num-seqs", "64"))
    assert value(export().command, "--max-num-seqs") == "8"
    assert value(export("--slo", "p99_tpot=12ms").command, "--max-num-seqs") == "64"
    named = export("--slo", "p99_tpot=12ms", "--traffic", "40", "--run", slow[-10:])
    assert value(named.command, "--max-num-seqs") == "8"
    for words in ("not the winner", f"(run {fast})", "misses the SLO", "sizes no fleet"):
        assert words in named.said
    assert "a month" not in named.said
    # 40 × 1.2 / 13.3 makes 4 copies of 2 GPUs, at $2 for 730 hours.
    assert "8 H100 SXM GPUs, $11,680 a month" in export("--traffic", "40", "--run", fast).said


@pytest.mark.parametrize(
    ("words", "price", "error"),
    [
        ((), None, "(?s)no winner.*no price.*--run h100"),
        (("--slo", "p99_ttft=1ms"), "h100=2", "no winner.*\n.*No valid run meets.*$"),
        (("--run", "other"), None, "no run has the id"),
        (("--run", "h100"), None, "names 2 runs"),
        (("--listen", "0.0.0.0:80; include x"), "h100=2", "not an address"),
        (("--listen", "999.0.0.1:80"), "h100=2", "not an address"),
        (("--listen", "8000", *KUBERNETES), "h100=2", "is for Compose"),
        (("--cache-claim", "models"), "h100=2", "needs --format kubernetes"),
        (("--cache-claim", "My Models", *KUBERNETES), "h100=2", "not the name of a Persistent"),
        (("--image", "two words"), "h100=2", "not the name of an image"),
        (("--image", ""), "h100=2", "not the name of an image"),
        (("--model", "./weights"), "h100=2", "no such file or folder, and not a hub name"),
        (("--model", ""), "h100=2", "hub name or an absolute path"),
    ],
)
def test_a_request_that_cannot_be_met_writes_nothing(
    measured, export, words, price, error, tmp_path
):
    measured(1), measured(2)
    with pytest.raises(InputError, match=error):
        export(*words, price=price)
    assert not list(tmp_path.glob("out*"))


def test_several_rankings_need_a_choice_unless_they_share_a_winner(measured, export):
    measured(tpot=0.01)
    measured(of=trial(workload=Random(input_tokens=101, output_tokens=21)), tpot=0.025)
    # The slower workload gets 6.7 requests a second, and 40 × 1.2 / 6.7 is 7.2.
    assert export("--traffic", "40", *KUBERNETES).of_kind("Deployment")[0]["spec"]["replicas"] == 8
    other = measured(model="acme/Gadget-1B")
    with pytest.raises(InputError, match=f"(?s)choose one.*--run {other}"):
        export()


def test_other_files_stay_and_a_changed_one_is_not_overwritten(measured, export):
    measured()
    folder = export(out="out").folder
    export(out="out")
    (folder / "nginx.conf").write_text("mine")
    (folder / "compose.yaml").unlink()
    with pytest.raises(InputError, match=r"nginx\.conf exists, and differs"):
        export(out="out")
    assert [file.read_text() for file in folder.iterdir()] == ["mine"]


@pytest.mark.parametrize("args", [("--load-format", "dummy"), ("--load_form=dummy",)])
def test_random_weights_never_reach_production(measured, export, args):
    measured(args=(*args, "--max-num-seqs", "8"))
    made = export()
    assert made.command[-4:] == ["--max-num-seqs", "8", "--revision", "abc123"]
    assert "dummy" not in str(made.services)
    assert "random weights" in made.said
    assert "# - Warning: it was measured with random" in (made.folder / "compose.yaml").read_text()


@pytest.mark.parametrize(
    ("deployment", "error"),
    [
        ({"engine": CommandEngine(command=("x", "--load-format", "dummy"))}, "answers wrong"),
        ({"env": {"SGLANG_SIMULATE_ACC_LEN": "3"}}, "SGLANG_SIMULATE_ACC_LEN"),
        ({"args": ("-sc", '{"rejection_sample_method": "synthetic"}')}, "answers wrong"),
        ({"engine": CommandEngine(command=("x", "{port}"))}, "name one with --image"),
        ({"model": "models/mine", "facts": {"model": ModelFacts()}}, "was a folder.*--model"),
        ({"facts": {"commands": {}}}, "did not start the servers"),
        ({"roles": Roles(), "kv_cache": KvStore(folder="/kv"), "replicas": 2}, "prefill pool"),
        ({"facts": {"used_gpus": (Gpus("h100-sxm", 1), Gpus("h200", 1))}}, "several kinds"),
    ],
)
@pytest.mark.parametrize("kind", ["compose", "kubernetes"])
def test_what_production_cannot_run_is_refused(measured, export, deployment, error, kind):
    with pytest.raises(InputError, match=error):
        export("--run", measured(**deployment), "--format", kind)


def test_an_imported_run_is_refused(export, tmp_path):
    store_imported(tmp_path / "results")
    with pytest.raises(InputError, match="knows neither their image nor their flags"):
        export()


def test_the_settings_that_pertoken_chose_are_kept_and_the_length_can_be_raised(measured, export):
    facts = {"commands": {"replica-1": "vllm serve m --max-model-len 4096 --max-num-seqs 350"}}
    measured(facts=facts | {"engine": EngineFacts(max_model_len=4096)})
    made = export()
    assert value(made.command, "--max-num-seqs") == "350"
    assert value(made.command, "--max-model-len") == "4096"
    assert "Longer requests will be refused" in made.said
    longer = export("--max-model-len", "32768")
    assert value(longer.command, "--max-model-len") == "32768"
    assert "32,768, which was not measured" in longer.said


@pytest.mark.parametrize(
    ("digest", "image"),
    [
        (f"org/vllm@{DIGEST}", f"docker.io/org/vllm:v1@{DIGEST}"),
        (f"mirror.example/other@{DIGEST}", f"mirror.example/other@{DIGEST}"),
        (DIGEST, "docker.io/org/vllm:v1"),
        (f"localhost/vllm@{DIGEST}", "docker.io/org/vllm:v1"),
    ],
)
def test_a_container_keeps_its_image_by_digest(measured, export, digest, image):
    setup = {"image": "docker.io/org/vllm:v1"} | host_facts(Host(env={"NCCL_DEBUG": "INFO"}))
    facts = {"engine": EngineFacts(image_digest=digest), "setup": setup}
    measured(of=replace(trial(), runtime="docker"), facts=facts)
    made = export()
    assert made.services["replica-1"]["image"] == export(*KUBERNETES).engine["image"] == image
    assert ("no registry's digest" in made.said) == ("@" not in image)
    assert "does not store the host's env" in made.said
    assert "container_args" not in made.said


@pytest.mark.parametrize(
    ("engine", "version", "for_cpu", "image", "matches"),
    [
        ("vllm", "0.26.0", False, "vllm/vllm-openai:v0.26.0", True),
        ("vllm", "0.26.0+cpu", True, "vllm/vllm-openai-cpu:v0.26.0", True),
        ("vllm", "0.33.1.dev4+g1234", False, "vllm/vllm-openai:v0.32.0", False),
        ("vllm", None, False, "vllm/vllm-openai:v0.32.0", False),
        ("sglang", "0.5.9.post1", False, "lmsysorg/sglang:v0.5.9.post1", True),
        ("tensorrt-llm", "1.2.0rc4", False, "tensorrt-llm/release:1.2.0rc4", True),
        ("llama.cpp", "b9222-9a532ae", True, "llama.cpp:server-b9222", True),
        ("llama.cpp", "b1-9a532ae", False, "llama.cpp:server-cuda-b9014", False),
    ],
)
def test_a_process_gets_the_official_image_of_its_version(engine, version, for_cpu, image, matches):
    own = engines.of(Deployment(model=MODEL, engine=engine))
    name, is_release = production.official_image(own, version, for_cpu=for_cpu)
    assert (name[-len(image) :], is_release) == (image, matches)


def test_an_older_driver_keeps_its_build_and_the_hosts_paths_stay_out(measured, export):
    measured(env={"PATH": "/venv/bin"}, facts={"machines": (replace(machine(1), driver="570.1"),)})
    made = export()
    replica = made.services["replica-1"]
    assert replica["image"].endswith(":v0.26.0-cu129")
    assert replica["environment"]["VLLM_ENABLE_CUDA_COMPATIBILITY"] == "1"
    assert "PATH" not in replica["environment"]
    assert "measured as a process, with vLLM 0.26.0" in made.said


@pytest.mark.parametrize(
    "real",
    [
        {"args": ("--lora-modules", "a=b", "c=d", "--seed=-1", "-q", "fp8"), "env": {"A": "b=c"}},
        {"engine": "sglang", "args": ("--chunked-prefill-size", "512")},
        {"engine": CommandEngine(command=("vllm", "serve", "a b", "--port", "{port}"))},
    ],
)
def test_a_rehearsal_gives_back_its_deployment(real):
    deployment = Deployment(model=MODEL, **real)
    assert engines.real(Simulator.standing_in_for(engines.of(deployment), 9)) == deployment


def test_a_simulated_run_is_marked_and_never_beats_a_measured_one(measured, export):
    facts = {"source": "simulated", "machines": (machine(0),)}
    measured(2, engine="sim", args=("--max-num-seqs=8", "--speed-up=9"), facts=facts)
    made = export()
    assert made.command[-4:] == ["--max-num-seqs", "8", "--revision", "abc123"]
    assert made.services["replica-2"]["entrypoint"] == ["vllm"]
    assert "Warning: it was simulated" in made.said
    measured(tpot=0.05)
    assert "was simulated" not in export().said


def test_each_hidden_secret_gets_a_variable_of_its_own(measured, export):
    env = {"MY_TOKEN": "LEAKED-0", "A": "redis://u:LEAKED-1@a", "B": "redis://u:LEAKED-2@b"}
    measured(2, env=env, args=("--otlp-traces-endpoint", "http://u:LEAKED-3@c"))
    made = export()
    for replica in (made.services["replica-1"], made.services["replica-2"]):
        assert value(replica["command"], "--otlp-traces-endpoint").endswith("SECRET_3:?}@c")
        assert replica["environment"].items() >= {
            ("MY_TOKEN", "${MY_TOKEN:?}"),
            ("VLLM_API_KEY", "${VLLM_API_KEY:?}"),
            ("A", "redis://${PERTOKEN_SECRET_1:?}@a"),
            ("B", "redis://${PERTOKEN_SECRET_2:?}@b"),
        }
    assert "export PERTOKEN_SECRET_3=" in made.said
    manifests = export(*KUBERNETES)
    env = {one["name"]: one for one in manifests.engine["env"]}
    assert env["A"]["value"] == "redis://$(PERTOKEN_SECRET_2)@a"
    assert list(env).index("PERTOKEN_SECRET_2") < list(env).index("A")
    assert "optional" not in env["VLLM_API_KEY"]["valueFrom"]["secretKeyRef"]
    assert manifests.said.count("--from-literal") == 5
    for file in (*made.folder.iterdir(), *manifests.folder.iterdir()):
        assert "hidden" not in file.read_text()


def test_local_files_are_mounted_or_else_named(measured, export, tmp_path):
    (template := tmp_path / "chat.jinja").touch()
    args = ("--chat-template", "chat.jinja", "--lora-modules", "a=/far/away/lora")
    measured(model="/models/mine", args=args, facts={"model": ModelFacts()})
    made = export()
    sources = [volume["source"] for volume in made.services["replica-1"]["volumes"]]
    assert {"/models/mine", str(template)} < set(sources)
    assert f"needs /models/mine and {template}" in made.said
    assert "name /far/away/lora, which could not be mounted" in made.said
    assert export("--model", MODEL).command[1] == MODEL
    (weights := tmp_path / "models/other").mkdir(parents=True)
    assert export("--model", "./models/other/").command[1] == str(weights)
    assert "models/other is taken from the hub" in export("--model", "models/other").said


def test_llama_cpp_loads_the_file_that_was_measured(measured, export):
    file = "/hub/models--acme--Widget/snapshots/abc/w q4.gguf"
    commands = {"replica-1": shlex.join(["llama-server", "--model", file])}
    measured(model="acme/Widget:Q4_0", engine="llama.cpp", facts={"commands": commands})
    made = export()
    assert made.command[:4] == ["--model", file, "--alias", "acme/Widget:Q4_0"]
    assert "/hub" in [volume["source"] for volume in made.services["replica-1"]["volumes"]]


def test_gpus_are_numbered_from_zero(measured, export):
    measured(4, replicas=2, tensor_parallel=2, facts={"machines": (machine(4, first=4),)})
    (device,) = export().services["replica-2"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["device_ids"] == ["2", "3"]


@pytest.mark.parametrize(
    ("gpus", "layout", "pods"),
    [
        (1, {}, [(4, 1, 1)]),
        (4, {"replicas": 2, "tensor_parallel": 2}, [(8, 2, 1)]),
        (2, {"replicas": 4}, [(8, 1, 2)]),
        (2, {"replicas": 3}, [(4, 1, 2), (4, 1, 1)]),
    ],
)
def test_a_pod_holds_the_replicas_that_share_its_gpus(measured, export, gpus, layout, pods):
    """40 requests a second with 20% of headroom, over 13.3, need 4 copies."""
    measured(gpus, **layout)
    made, found = export("--traffic", "40", *KUBERNETES), []
    for one in made.of_kind("Deployment"):
        engine = one["spec"]["template"]["spec"]["containers"][0]
        script = "" if engine["command"] == ["vllm"] else made.of_kind("ConfigMap")[0]["data"]
        replicas = script["start.sh"].count("--gpu-memory-utilization 0.4") if script else 1
        found += [
            (one["spec"]["replicas"], engine["resources"]["limits"]["nvidia.com/gpu"], replicas)
        ]
    assert found == pods
    assert "needs 4 copies, and this file is one" in export("--traffic", "40").said


def test_several_nodes_make_pods_unless_a_replica_spans_them(measured, export):
    facts = {"machines": (machine(2), machine(2))}
    apart = measured(4, replicas=2, tensor_parallel=2, facts=facts)
    assert export(*KUBERNETES).of_kind("Deployment")[0]["spec"]["replicas"] == 2
    with pytest.raises(InputError, match="Compose runs on one machine"):
        export("--run", apart)
    with pytest.raises(InputError, match="a replica spans several nodes"):
        export("--run", measured(4, replicas=1, tensor_parallel=4, facts=facts), *KUBERNETES)


def test_lmcache_shares_its_replicas_container_and_gets_memory(measured, export):
    measured(kv_cache=KvStore(folder="/mnt/kv"), kv_memory_gib=20)
    made = export(*KUBERNETES, "--cache-claim", "models")
    starts = made.of_kind("ConfigMap")[0]["data"]["start.sh"].split("\nstart http")[1:]
    assert [line.split()[1] for line in starts] == ["lmcache", "vllm"]
    assert made.engine["resources"]["requests"]["memory"] == "24Gi"
    volumes = made.of_kind("Deployment")[0]["spec"]["template"]["spec"]["volumes"]
    assert volumes[0]["persistentVolumeClaim"] == {"claimName": "models"}
    assert volumes[1]["hostPath"] == {"path": "/mnt/kv"}


def test_runs_of_the_first_release_are_exported(export, tmp_path):
    shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "results")
    made = export("--run", "524a423fda", "--model", "Qwen/Qwen3-4B")
    assert "OffloadingConnector" in value(made.command, "--kv-transfer-config")
    assert value(made.command, "--max-model-len") == "9216"
    assert "dummy" not in made.command
