"""Studies through a real sshd."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pertoken
from pertoken.hosts.backends import SshBackend
from pertoken.study.diagnosis import diagnose_hosts
from pertoken.study.preview import preview
from pertoken.study.reader import read_study
from tests.hosts.conftest import SSH, Heard
from tests.hosts.machines import Wire, keygen
from tests.lab import wait_for

pytestmark = [SSH, pytest.mark.timeout(300)]
TOKEN = "a-token-that-nobody-may-see"


def in_background(lab):
    """Start the study, and return once its first trial is held up in the middle."""
    lab.hold.touch()
    outcome = ThreadPoolExecutor(1).submit(lab.measure)
    wait_for(lambda: len(lab.requests()) >= 3 or outcome.done(), 200)
    return outcome


def test_two_hosts_at_once_and_one_is_bare(lab, sshd, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("PERTOKEN_SAMPLING")
    bare = sshd("bare", {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"}, python=None)
    ready = sshd("ready")
    words = [
        "two words",
        "a \"quote'",
        f"$(touch {lab.notes}/ran)",
        f"`touch {lab.notes}/ran`",
        "~",
    ]
    model = f"/my models/it's $(touch {lab.notes}/ran)"
    deployment = lab.engine(*words, "{model}") | {"model": model, "env": {"TEXT": "a b;$HOME"}}
    lab.study({"bare": bare.entry, "ready": ready.entry}, deployment)

    outcome = in_background(lab)
    # Both are in mid-trial, and their first records are home already.
    wait_for(lambda: len(lab.requests()) == 6)
    assert lab.statuses() == [("bare", "running"), ("ready", "running")]
    assert not [line for line in lab.command_lines() if TOKEN in line]
    lab.hold.unlink()

    assert outcome.result().errors == []
    assert lab.statuses() == [("bare", "finished"), ("ready", "finished")]
    assert len(lab.requests()) == 16
    for start in lab.noted("starts"):
        assert start["words"] == [*words, model]
        assert (start["env"]["HF_TOKEN"], start["env"]["TEXT"]) == (TOKEN, "a b;$HOME")
    assert not (lab.notes / "ran").exists()
    assert "the engine is up" in lab.stored_text()
    assert TOKEN not in lab.stored_text()
    assert subprocess.run(["grep", "-rq", TOKEN, bare.home, ready.home]).returncode == 1
    assert all(run["machines"][0]["cores"] for run in lab.runs())
    assert len(list(lab.results.glob("*/host.jsonl"))) == 2
    assert lab.processes() == bare.kept() == ready.kept() == []
    (installed,) = bare.home.glob(".cache/pertoken/*/lib/*/site-packages/pertoken")
    assert (installed / "errors.py").read_text() == Path(pertoken.errors.__file__).read_text()
    assert not (installed.parent / "vl_convert").exists()
    assert "bare: installing pertoken" in lab.heard.phases

    lab.measure()
    assert "bare: installing pertoken" not in lab.heard.phases
    assert len(lab.noted("starts")) == 2


def test_a_host_with_an_old_python_and_no_pip_gets_uv(lab, sshd, tmp_path):
    found = [shutil.which("python3.10"), *Path.home().glob(".pyenv/versions/3.10*/bin/python")]
    works = (path for path in found if path and not subprocess.run([path, "-V"]).returncode)
    if not (old := next(works, None)):
        pytest.skip("needs Python 3.10")
    subprocess.run([old, "-m", "venv", "--without-pip", tmp_path / "old"], check=True)
    # uv finds this newer one, where a real host would have it download one.
    path = f"{tmp_path}/old/bin:{sys.base_prefix}/bin:/usr/bin:/bin"
    host = sshd("aged", {"PATH": path}, python=None)
    lab.study({"aged": host.entry})
    assert lab.measure().errors == []
    assert lab.statuses() == [("aged", "finished")]
    assert (host.home / ".cache/pertoken/uv/bin/uv").exists()
    assert not list(host.home.glob(".cache/pertoken/*/lib/python3.10"))


def test_hosts_that_cannot_be_used_fail_alone_and_say_why(lab, sshd, tmp_path):
    good, changed, new, off, barred = map(sshd, ["good", "changed", "new", "off", "barred"])
    trusted = changed.known_hosts.read_text()
    changed.known_hosts.write_text(f"tested {keygen(tmp_path / 'other')}")
    new.known_hosts.write_text("")
    off.connect_to(1)
    shutil.copy(tmp_path / "other.pub", barred.key.with_suffix(".pub"))
    (older := tmp_path / "older").write_text(
        f"#!{sys.executable}\nimport pertoken\npertoken.__version__ = '0.0.1'\n"
        "import pertoken.agent.__main__"
    )
    older.chmod(0o755)
    hosts = {host.entry["ssh"]: host.entry for host in (good, changed, new, off, barred)}
    hosts["lost"] = good.entry | {"python": "~/no such/python"}
    hosts["older"] = good.entry | {"python": str(older)}
    hosts["empty"] = sshd("empty", {"PATH": "/nowhere"}, python=None).entry
    lab.study(hosts)

    causes = dict(text.split(": ", 1) for text in lab.measure().errors)
    assert lab.statuses() == [("good", "finished")]
    assert "host key has changed" in causes.pop("changed")
    assert "host key is not known yet" in causes.pop("new")
    assert "Connection refused" in causes.pop("off")
    assert "Permission denied" in causes.pop("barred")
    assert "no such/python: No such file" in causes.pop("lost")
    assert "pertoken 0.0.1" in causes.pop("older")
    assert "it has no python3" in causes.pop("empty")
    assert not causes

    changed.known_hosts.write_text(trusted)
    lab.study({"good": good.entry, "changed": changed.entry})
    assert lab.measure().errors == []
    assert lab.statuses() == [("changed", "finished"), ("good", "finished")]
    assert len(lab.noted("starts")) == 2


def test_a_host_that_drops_fails_alone_and_is_measured_next_time(lab, sshd, held):
    steady, shaky = sshd("steady"), sshd("shaky")
    wire = Wire(shaky.port, held)
    shaky.connect_to(wire.port)
    lab.study({"steady": steady.entry, "shaky": shaky.entry})
    outcome = in_background(lab)
    wait_for(lambda: len(lab.requests()) == 6)
    wire.cut()
    wait_for(lambda: sum("engine.py" in line for line in lab.command_lines()) == 1)
    lab.hold.unlink()

    (shortfall,) = outcome.result().errors
    assert shortfall.startswith("shaky: the SSH connection failed")
    assert lab.statuses() == [("shaky", "interrupted"), ("steady", "finished")]
    assert "SSH connection failed" in lab.runs()[0]["error"]

    shaky.connect_to(shaky.port)
    assert len(lab.measure().folders) == 2
    assert lab.statuses() == [
        ("shaky", "finished"),
        ("shaky", "interrupted"),
        ("steady", "finished"),
    ]


@pytest.mark.real("unshare", "mount")
def test_a_full_disk_fails_only_its_own_host(lab, sshd, tmp_path):
    if os.geteuid():
        pytest.skip("needs root")
    mount = f'mount -t tmpfs -o size=16k none {tmp_path}/full/home && exec "$@"'
    full = sshd("full", wrapper=["unshare", "--mount", "sh", "-c", mount, "sh"])
    lab.study(
        {"full": full.entry, "roomy": sshd("roomy").entry}, load={"concurrency": 8, "requests": 80}
    )
    lab.measure()
    assert ("roomy", "finished") in lab.statuses()
    (failed,) = (run for run in lab.runs() if run["status"] == "failed")
    assert failed["trial"]["host"] == "full"
    assert "No space left on device" in failed["error"]
    assert not lab.processes()


def test_a_killed_controller_leaves_nothing_running(lab, sshd):
    lab.study({"far": sshd("far").entry}, lab.engine("--stubborn"))
    lab.hold.touch()
    with lab.start("run") as controller:
        wait_for(lambda: len(lab.requests()) == 3)
        controller.kill()
    wait_for(lambda: not lab.processes(), 30)
    assert len(lab.noted("requests")) == 5


@pytest.mark.parametrize("closes", [False, True])
def test_after_a_silent_link_the_trial_is_finished_and_collected(
    lab, sshd, held, monkeypatch, closes
):
    monkeypatch.setenv("PERTOKEN_SILENCE_SECONDS", "5")
    host = sshd("far")
    wire = Wire(host.port, held)
    host.connect_to(wire.port)
    lab.study({"far": host.entry}, load={"concurrency": [2, 3], "requests": 8})
    outcome = in_background(lab)
    wire.carrying.clear()
    assert "the next run collects it" in outcome.result().errors[0]
    host.connect_to(host.port)
    monkeypatch.delenv("PERTOKEN_SILENCE_SECONDS")

    if closes:
        # The link comes back only to deliver its end, and the next run comes too early.
        wire.carrying.set()
        again = ThreadPoolExecutor(1).submit(lab.measure)
        wait_for(lambda: "far: waiting for an earlier run's last trial to end" in lab.heard.phases)
        lab.hold.unlink()
        again.result()
    else:
        lab.hold.unlink()
        wait_for(lambda: not lab.processes(), 30)
        (kept,) = host.kept()
        assert json.loads((kept / "run.json").read_text())["status"] == "finished"
        lab.measure()

    assert "far: collected 1 run that finished after the connection was lost" in lab.heard.notes
    assert lab.statuses() == [("far", "finished"), ("far", "finished"), ("far", "interrupted")]
    assert len(lab.noted("requests")) == 16
    (first,) = (path for path in lab.results.glob("*_c2_*") if "attempt" not in path.name)
    assert len((first / "requests.jsonl").read_text().splitlines()) == 8
    assert "the engine is up" in (first / "logs/replica-1.log").read_text()
    assert not host.kept()


def test_a_workload_file_is_sent_once(lab, sshd):
    host = sshd("far")
    rows = [{"prompt": f"row {n} é", "more": os.urandom(100_000).hex()} for n in range(8)]
    file = lab.folder / "it's my prompts.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    workload = {"kind": "custom", "path": file.name, "output_tokens": 10}
    lab.study({"far": host.entry}, workload=workload, load={"concurrency": [1, 2], "requests": 8})
    assert lab.measure().errors == []
    (copy,) = (host.home / ".cache/pertoken/files").iterdir()
    assert copy.read_bytes() == file.read_bytes()
    assert all(" é" in request["prompt"] for request in lab.noted("requests"))
    assert len({phase for phase in lab.heard.phases if "sending it's my" in phase}) == 1
    assert [run["trial"]["workload"]["path"] for run in lab.runs()] == [str(file)] * 2


def test_a_dry_run_only_looks(lab, sshd, tmp_path):
    (smi := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\necho\nfor n in 0 1; do echo "GPU $n: NVIDIA H200 (UUID: GPU-$n)"; done\n'
        '[ "$1" = -L ] || printf "driver_version\\n545.23.08\\n545.23.08\\n"'
    )
    smi.chmod(0o755)
    asked = sshd("asked", {"PATH": f"{tmp_path}:/usr/bin:/bin"}, python=None)
    declared = sshd("declared", python=None, gpu="h100", gpu_count=4)
    lab.study({"asked": asked.entry, "declared": declared.entry})
    hosts = preview(read_study(lab.file), lab.results, Heard(), force=False)
    assert [host.assignments[0].plan.used_gpus[0].count for host in hosts] == [2, 4]
    assert hosts[0].assignments[0].plan.used_gpus[0].kind.startswith("h200")
    assert (asked.logins, declared.logins) == (1, 0)
    assert not (asked.home / ".cache").exists()
    backend = SshBackend(read_study(lab.file).hosts["asked"], threading.Event())
    assert backend.preview("asked")[0].machine.driver == "545.23.08"
    assert backend.contacted
    vllm = {"model": "./tiny", "engine": "vllm"}
    lab.study({"asked": asked.entry | {"runtime": "docker"}}, vllm)
    (host,) = preview(read_study(lab.file), lab.results, Heard(), force=False)
    assert "driver 545.23.08 is too old" in host.assignments[0].assignment.problem


def test_the_doctor_visits_every_host(lab, sshd):
    up, off = sshd("up"), sshd("off")
    off.connect_to(1)
    up, off = diagnose_hosts(read_study(lab.study({"up": up.entry, "off": off.entry})))
    assert (up.host, up.error, off.host) == ("up", None, "off")
    assert "Connection refused" in off.error
