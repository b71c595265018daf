"""The exported files, given to NGINX, Compose, bash and a Kubernetes control plane."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from yaml import safe_load

from pertoken.deploy import portable
from pertoken.deploy.ports import reserve_ports
from pertoken.spec.deployment import CommandEngine, KvStore
from pertoken.spec.trial import Gpus
from tests.export.conftest import AWKWARD, H100, machine
from tests.lab import wait_for

REPLICA = str(Path(__file__).with_name("replica.py"))


@pytest.fixture
def free_port():
    with ExitStack() as held:
        yield lambda: reserve_ports(1, "127.0.0.1", held)[0]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


@pytest.fixture
def start(tmp_path):
    """Start a program. It and its children are killed when the test ends."""

    def kill(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()

    def run(*words, env=None):
        process = subprocess.Popen(
            [*map(str, words)],
            env=os.environ | (env or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.callback(kill, process)
        return process

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "programs.log").open("a"))
        yield run


@pytest.fixture(autouse=True)
def _free_private_ports(monkeypatch):
    """Another test run may hold the usual ones. These are below those that studies pick."""
    firsts = range(11_000 + os.getpid() % 250 * 20, 17_000, 20)
    first = next(at for at in firsts if not any(map(listens, range(at, at + 20))))
    monkeypatch.setattr(portable, "_FIRST_PRIVATE_PORT", first)


@given(st.text(" \t\r\n\x85\u2028\ufeff\0#:-|'\"\\1.e模") | st.sampled_from(AWKWARD))
def test_any_text_comes_back_from_yaml(text):
    assert safe_load(portable.yaml_text({"a": [text]})) == {"a": [text]}


@pytest.mark.real("nginx")
@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_a_killed_replica_loses_only_its_requests_in_flight(
    measured, export, start, free_port, engine, tmp_path
):
    measured(3, engine=engine, model="/models/m.gguf")
    made = export("--listen", front := free_port())
    commands = [made.services[f"replica-{number}"]["command"] for number in (1, 2, 3)]
    ports = [words[words.index("--port") + 1] for words in commands]
    replicas = [start(sys.executable, REPLICA, port, tmp_path) for port in ports]
    start("nginx", "-e", "stderr", "-p", tmp_path, "-c", made.folder / "nginx.conf")
    wait_for(lambda: all(map(listens, [front, *ports])))

    def ask(name):
        """The port of the replica that answered in full, or None."""
        with suppress(httpx.TransportError):
            reply = client.post("/v1/completions", content=name)
            return reply.text.split()[0] if reply.text.endswith("[DONE]") else None

    def held_by(port):
        return {file.stem for file in tmp_path.glob(f"*.{port}")}

    client = httpx.Client(base_url=f"http://127.0.0.1:{front}", trust_env=False, timeout=60)
    with client, ThreadPoolExecutor(12) as pool:
        held = {f"hold-{number}": pool.submit(ask, f"hold-{number}") for number in range(12)}
        wait_for(lambda: sum(len(held_by(port)) for port in ports) == 12)
        replicas[0].kill()
        replicas[0].wait()
        # The dead replica has the fewest connections, so it is the first choice of each of these.
        assert {ask("short") for _ in range(100)} == set(ports[1:])
        (tmp_path / "release").touch()
        lost = {name for name, answer in held.items() if answer.result() is None}
        assert lost == held_by(ports[0]) != set()
        # NGINX logs each try. It has taken the replica out, and does not try it for each request.
        assert 0 < (tmp_path / "programs.log").read_text().count("connect() failed") < 20

        # It comes back by itself. Until llama.cpp has loaded its model, it answers 503.
        if engine == "llama.cpp":
            (tmp_path / f"loading-{ports[0]}").touch()
        start(sys.executable, REPLICA, ports[0], tmp_path)
        answers = []
        wait_for(lambda: answers.append(ask("short")) or answers[-1] == ports[0])
        assert None not in answers
        assert not list(tmp_path.glob("loading-*"))
        assert client.post("/invocations", content="short").status_code == 404


@pytest.mark.real("docker-compose")
def test_compose_reads_the_file_and_wants_the_key(measured, export):
    measured(2, args=("--note", *AWKWARD), env={"NOTE": "$HOME"}, name="a\nb: c\u2028d: e")
    folder = export().folder

    def config(*words, **env):
        return subprocess.run(
            ["docker-compose", "config", *words],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": str(folder)} | env,
            capture_output=True,
            text=True,
        )

    assert "VLLM_API_KEY" in config("-q").stderr
    assert config("-q", VLLM_API_KEY="key").returncode == 0
    read = json.loads(config("--format", "json", VLLM_API_KEY="key").stdout)["services"]
    # Its output is a Compose file again, with each literal dollar sign doubled.
    words = [word.replace("$$", "$") for word in read["replica-2"]["command"]]
    assert words[-2 - len(AWKWARD) : -2] == list(AWKWARD)
    assert read["replica-2"]["environment"]["NOTE"] == "$$HOME"


@pytest.mark.real("bash", "curl")
@pytest.mark.parametrize("ending", ["a replica dies", "the pod is stopped"])
def test_replicas_on_one_gpu_start_in_turn_and_end_together(
    measured, export, start, tmp_path, ending
):
    words = (sys.executable, REPLICA, "{port}", str(tmp_path), *AWKWARD, "x://u:LEAKED@host")
    measured(engine=CommandEngine(command=words), replicas=2)
    made = export("--format", "kubernetes", "--image", "mine")
    (script := tmp_path / "start.sh").write_text(made.of_kind("ConfigMap")[0]["data"]["start.sh"])
    probe = made.engine["readinessProbe"]["exec"]["command"]
    first, second = (httpx.URL(url).port for url in probe[-2:])
    (loading := tmp_path / f"loading-{first}").touch()
    shell = start("bash", script, env={"PERTOKEN_SECRET_1": "u:a 'b' $c"})
    wait_for(lambda: listens(second))
    assert not loading.exists()
    wait_for(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
    children = psutil.Process(shell.pid).children()
    servers = [one for one in children if one.is_running() and one.name().startswith("python")]
    assert servers[1].cmdline()[4:] == [*AWKWARD, "x://u:a 'b' $c@host"]
    if ending == "a replica dies":
        servers[0].kill()
    else:
        shell.terminate()
    assert shell.wait(30) == (ending == "a replica dies")
    assert not listens(first)
    assert not listens(second)


@pytest.fixture
def kubectl(start, free_port, tmp_path):
    """A control plane on loopback. It has no kubelet, so pods are scheduled and never run."""
    etcd, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    start(
        *("etcd", f"--data-dir={tmp_path}/etcd", f"--listen-peer-urls=http://{peer}"),
        *(f"--listen-client-urls=http://{etcd}", f"--advertise-client-urls=http://{etcd}"),
        *(
            f"--initial-advertise-peer-urls=http://{peer}",
            f"--initial-cluster=default=http://{peer}",
        ),
    )
    key, tokens, config = (tmp_path / name for name in ("key.pem", "tokens.csv", "kubeconfig"))
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text(f"{(token := os.urandom(16).hex())},admin,1,system:masters\n")
    start(
        *("kube-apiserver", f"--etcd-servers=http://{etcd}", f"--cert-dir={tmp_path}/certs"),
        *("--bind-address=127.0.0.1", f"--secure-port={port.partition(':')[2]}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *(f"--service-account-issuer=https://{port}", f"--token-auth-file={tokens}"),
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    )
    cluster = {"server": f"https://{port}", "insecure-skip-tls-verify": True}
    settings = {
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
    }
    config.write_text(json.dumps(settings | {"current-context": "own"}))

    def run(*words, input=None):
        own = ["kubectl", f"--kubeconfig={config}", f"--cache-dir={tmp_path}/cache", *words]
        return subprocess.run(own, input=input, capture_output=True, text=True)

    wait_for(lambda: listens(port.partition(":")[2]), 120)
    wait_for(lambda: run("get", "--raw", "/readyz").stdout == "ok", 120)
    alone = (f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0")
    start("kube-controller-manager", *alone, "--controllers=deployment,replicaset")
    start("kube-scheduler", *alone)
    return run


def node(name, product, gpus):
    labels = {"nvidia.com/gpu.product": product.replace(" ", "-")} if product else {}
    room = {"cpu": 64, "memory": "512Gi", "pods": 100, "nvidia.com/gpu": gpus}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "value": "yes", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }


@pytest.mark.real(
    "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "openssl"
)
def test_kubernetes_accepts_the_manifests_and_schedules_the_fleet(measured, export, kubectl):
    nodes = [node("h100", H100, 4), node("unlabelled", None, 4), node("l4", "NVIDIA L4", 64)]
    for one in nodes:
        assert kubectl("create", "-f", "-", input=json.dumps(one)).returncode == 0
    measured(2, replicas=3, args=("--note", *AWKWARD), env={"N": "y", "A_TOKEN": "secret"})
    fleet = export("--format", "kubernetes", "--traffic", "40")
    file = fleet.folder / "kubernetes.yaml"
    applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", file)
    assert applied.returncode == 0, applied.stderr

    def pods():
        found = json.loads(kubectl("get", "pods", "-o", "json").stdout)["items"]
        return [pod["spec"] for pod in found if "nodeName" in pod["spec"]]

    wait_for(lambda: len(pods()) == 8)
    assert sorted(pod["nodeName"] for pod in pods()) == ["h100"] * 4 + ["unlabelled"] * 4
    (step,) = (line.split()[1:] for line in fleet.said.splitlines() if "rollout status" in line)
    assert kubectl(*step, "--watch=false").stdout.count("Waiting for deployment") == 2
    lone = next(pod["containers"][0] for pod in pods() if len(pod["containers"]) == 1)
    assert lone["args"][-2 - len(AWKWARD) : -2] == [word.replace("$", "$$") for word in AWKWARD]

    mig = {"machines": (machine(1, mig_profile="1g.10gb"),)}
    mig["used_gpus"] = (Gpus(mig["machines"][0].gpus[0].kind, 1),)
    others = [
        measured(engine="sglang", model="acme/01_Odd..Name-"),
        measured(engine="tensorrt-llm", model=f"acme/{'Long' * 30}"),
        measured(engine="llama.cpp", model="/m/模型.gguf", facts={"used_gpus": (Gpus("cpu", 1),)}),
        measured(model="acme/Cached", kv_cache=KvStore(redis="redis:6379")),
        measured(model="acme/Sliced", facts=mig),
    ]
    made = (export("--format", "kubernetes", "--run", run, "--cache-claim", "a") for run in others)
    files = [f"--filename={one.folder}/kubernetes.yaml" for one in made]
    checked = kubectl("apply", "--dry-run=server", "--warnings-as-errors", *files)
    assert checked.returncode == 0, checked.stderr
    misspelt = file.read_text().replace("startupProbe", "startProbe")
    assert "unknown field" in kubectl("create", "-f", "-", input=misspelt).stderr
