"""However a study ends, a rented host is released once, and only after its runs are home."""

import hashlib
import json
import shlex
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import pertoken
from pertoken import store
from pertoken.errors import HostError, InputError
from pertoken.progress import HostProgress
from pertoken.study.budget import Limits
from pertoken.study.preview import preview
from pertoken.study.reader import read_study
from pertoken.study.rehearsal import simulated
from pertoken.study.rental import Rental
from pertoken.study.rental_reaper import command_text
from pertoken.study.runner import run_study
from pertoken.study.serving import serve
from tests.hosts.conftest import SSH, Heard
from tests.hosts.machines import Sshd, listens
from tests.hosts.test_endings import ending
from tests.lab import TINY, wait_for
from tests.results.builder import store_run

pytestmark = pytest.mark.timeout(90)
KEY = "hunter2hunter2"
# Without its configuration file, ssh connects to nothing.
NOWHERE = {"ssh": "far", "ssh_config": "no-such-file"}
ACQUIRE = "echo acquire >> calls"
# It notes how many finished runs are home at that moment.
RELEASE = """echo release $(cat results/*/*/run.json | grep -c '"status": "finished"') >> calls"""
HOLD = "while [ -e notes/held-command ]; do sleep 0.05; done"


def rented(acquire=":", release=":", **keys):
    scripts = {"acquire": f"{ACQUIRE}; {acquire}", "release": f"{RELEASE}; {release}"}
    commands = {key: ["sh", "-c", text, "--api-key", KEY] for key, text in scripts.items()}
    return {"gpu": "h100", "gpu_count": 1} | commands | keys


def calls(lab):
    file = lab.folder / "calls"
    return file.read_text().splitlines() if file.exists() else []


def reminders(lab):
    return [file.read_text() for file in lab.folder.glob("RENTED-*")]


@pytest.fixture
def cloud(lab, held, tmp_path):
    """Returns a host whose sshd comes up a moment after `acquire`, and stops at `release`."""
    wrapper = ["env", "-u", "LAB_MARK"]
    machine = Sshd(tmp_path / "far", held, {"LAB_MARK": lab.mark}, wrapper, started=False)
    pid = lab.folder / "sshd.pid"
    boot = f"(sleep 0.3; exec setsid {shlex.join(machine.command)}) & echo $! > {pid}"
    reach = {"ssh": "far", "ssh_config": str(machine.config), "python": sys.executable}

    def entry(acquire=":", release=":"):
        return rented(f"{boot}; {acquire}", f"{release}; kill $(cat {pid}); rm {pid}", **reach)

    machine.entry = entry
    yield machine
    with suppress(OSError, psutil.Error):
        psutil.Process(int(pid.read_text())).kill()


@pytest.fixture
def models(lab):
    """Two deployments, of which an L4 holds the first."""
    (lab.folder / "large").mkdir()
    (lab.folder / "large/config.json").write_text(json.dumps(TINY | {"num_hidden_layers": 400}))
    return [{"model": str(lab.folder / name)} for name in ("tiny", "large")]


def assert_released(lab, cloud, runs_home):
    wait_for(lambda: not lab.processes() and not listens(cloud.port))
    assert (calls(lab), reminders(lab)) == (["acquire", f"release {runs_home}"], [])


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("sky down a && echo done", "&&"),
        ("sky down a&&b", "&&"),
        ("yes | sky down a", "|"),
        ("sky down a; sky down b", ";"),
        ("sky down a 2>/dev/null", "2>"),
        ("sky down a &", "&"),
        ("sky down $(cat name)", "$"),
        ("sky down $name", "$"),
        ("sky down `cat name`", "`"),
        (["curl", "-H", "Authorization: Bearer $TOKEN"], "$"),
        ("REGION=x sky down a", "env NAME=VALUE"),
    ],
)
def test_shell_syntax_is_refused(lab, command, found):
    with pytest.raises(InputError, match=r"study.yaml:1.*release runs without a shell") as refusal:
        read_study(lab.study({"box": {"release": command}}))
    assert f'"{found}"' in str(refusal.value) or str(refusal.value).endswith(found)


def test_a_second_line_is_refused_unless_it_is_quoted_or_continued(lab):
    for text in ("sky down \\\n  a\n", "sh -c 'sky down a\nsky down b'"):
        assert len(read_study(lab.study({"box": {"release": text}})).hosts["box"].release) == 3
    with pytest.raises(InputError, match=r"study.yaml:1.*release is one command"):
        read_study(lab.study({"box": {"release": "sky down a\nsky down b\n"}}))


@pytest.mark.parametrize(
    "command",
    [
        "env A=b /bin/bash -c 'sky down $NAME|tee log'",
        "curl 'https://cloud.example/stop?a=1&b=2' -d '{\"a\": 1}'",
        "cloud rent 'gpu_ram>=80 price<2' --then 'a && b'",
    ],
)
def test_text_for_a_program_is_kept(lab, command):
    study = read_study(lab.study({"box": {"acquire": command}}))
    assert list(study.hosts["box"].acquire) == shlex.split(command)


@pytest.mark.parametrize(
    ("host", "keys", "error"),
    [
        ({"release": "no-such-tool down"}, {}, 'release runs "no-such-tool"'),
        ({}, {"prices": {"b200": 1}}, "needs a price"),
        ({"gpu": None}, {}, "before it is acquired"),
        ({}, {"deployments": [{"model": "/m", "tensor_parallel": 2}]}, "fits no host"),
        ({}, {"deployments": ["no/such-model"]}, "model no/such-model"),
        ({"gpu_count": None}, {"deployments": ["no/such-model"]}, "model no/such-model"),
    ],
)
def test_what_shows_without_the_machine_is_refused_first(lab, monkeypatch, host, keys, error):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    lab.study({"far": rented(**NOWHERE) | host}, **{"prices": {"h100": 2}} | keys)
    with pytest.raises(InputError, match=error):
        run_study(read_study(lab.file), lab.results, Heard(), Limits(usd=5))
    assert calls(lab) == []


def test_nothing_is_rented_for_a_mistake_on_another_host(lab):
    far = rented(**NOWHERE)
    lab.study({"far": far, "twin": far})
    with pytest.raises(InputError, match="the same release command"):
        lab.measure()
    deployments = [lab.engine() | {"hosts": "far"}, {"model": "/none", "hosts": "box"}]
    lab.study({"far": far, "box": {"gpu": "h100"}}, deployments=deployments)
    with pytest.raises(InputError, match="/none"):
        lab.measure()
    assert calls(lab) == []


def test_a_dry_run_and_a_rehearsal_run_neither(lab):
    study = read_study(lab.study({"far": rented(**NOWHERE)}, {"model": "tiny"}))
    (host,) = simulated(study, 20).hosts.values()
    assert (host.acquire, host.release) == ((), ())
    lab.study({"far": rented(**NOWHERE)})
    lab.run("--dry-run")
    assert "  release: sh -c " in lab.said
    assert "--api-key '<hidden>'" in lab.said
    assert "Deployment 1" in lab.said
    assert calls(lab) == []


@pytest.mark.parametrize(
    "command", [f"curl -u {KEY}: URL", f"sh -c 'curl -s --user \"me:{KEY}\" URL && echo done'"]
)
def test_a_login_for_curl_is_not_shown(command):
    shown = command_text(shlex.split(command))
    assert KEY not in shown
    assert "URL" in shown


def test_a_busy_folder_is_refused_before_a_machine_in_use_is_released(lab):
    lab.study({"mine": rented() | {"acquire": []}, "far": rented(":", "true", **NOWHERE)})
    with store.locked(lab.results), pytest.raises(InputError, match="another study"):
        lab.measure()
    assert calls(lab) == []


@pytest.mark.parametrize("stored", [0, 1, 2])
def test_nothing_is_rented_for_what_is_stored_or_would_not_fit(lab, models, stored):
    """The larger model is predicted not to fit, unless a stored run shows that it does."""
    hosts = {"far": rented(**NOWHERE, gpu="l4"), "unknown": NOWHERE}
    study = read_study(lab.study(hosts, deployments=models[stored == 0 :]))
    far, _ = preview(study, lab.results, Heard(), force=False)
    for shown in far.assignments[:stored]:
        store_run(lab.results, shown.assignment.trials[0])
    outcome = lab.measure()
    assert (calls(lab), len(outcome.folders)) == ([], stored)
    assert ("large 1×TP1 cannot start" in outcome.errors[0]) == (stored < 2)


def test_a_finished_study_on_a_cpu_rents_nothing(lab):
    study = read_study(lab.study({"far": rented(**NOWHERE, gpu="cpu", gpu_count=None)}))
    (far,) = preview(study, lab.results, Heard(), force=False)
    store_run(lab.results, far.assignments[0].assignment.trials[0])
    assert (lab.measure().errors, calls(lab)) == ([], [])


def test_serve_rents_nothing_for_a_deployment_that_would_not_fit(lab, models):
    study = read_study(lab.study({"far": rented(**NOWHERE, gpu="l4")}, deployments=models))
    with pytest.raises(InputError, match="fit"):
        serve(study, Heard(), print, number=2, port=None)
    assert calls(lab) == []


def test_a_failed_acquire_is_released_and_a_hung_release_is_an_error(lab, monkeypatch, capfd):
    monkeypatch.setattr("pertoken.study.rental.RELEASE_SECONDS", 1)
    lab.study({"far": rented("echo no capacity for $1; exit 3", "sleep 600", **NOWHERE)})
    with pytest.raises(HostError, match=r"(?s)status 3\nno capacity for <hidden>.*within 1 s"):
        pertoken.run(lab.file)
    said, (reminder,) = capfd.readouterr().err, reminders(lab)
    assert all("STILL BILLING" in text and KEY not in text for text in (said, reminder))
    assert (calls(lab), lab.processes()) == (["acquire", "release 0"], [])


def test_a_machine_that_never_answers_is_released(lab, monkeypatch):
    monkeypatch.setattr("pertoken.study.host_session._BOOT_LIMITS", 0)
    lab.study({"far": rented(**NOWHERE)})
    (error,) = lab.measure().errors
    assert "ssh" in error.lower()
    assert calls(lab) == ["acquire", "release 0"]


def test_a_machine_rented_by_hand_is_released_after_a_mistake_on_another_host(lab):
    deployments = [lab.engine() | {"hosts": "mine"}, {"model": "/none", "hosts": "box"}]
    lab.study({"mine": rented() | {"acquire": []}, "box": {}}, deployments=deployments)
    with pytest.raises(InputError, match="/none"):
        lab.measure()
    assert calls(lab) == ["release 0"]


def test_a_machine_that_fails_its_checks_does_not_bill_while_the_others_work(lab):
    wait = ["timeout", "30", "sh", "-c", "until grep release calls; do sleep .1; done; exit 7"]
    lab.study({"mine": rented(**NOWHERE) | {"acquire": []}, "slow": NOWHERE | {"acquire": wait}})
    assert "status 7" in lab.measure().errors[1]


def test_a_machine_is_not_acquired_while_another_study_may_still_release_it(lab):
    study = read_study(lab.study({"far": rented(**NOWHERE)}))
    earlier = Rental(study, "far", HostProgress(Heard(), "far"), threading.Event())
    earlier.begin()
    study = read_study(lab.study({"alias": rented(**NOWHERE)}))
    later = Rental(study, "alias", HostProgress(heard := Heard(), "far"), stop := threading.Event())
    begun = ThreadPoolExecutor(1).submit(later.begin)
    wait_for(lambda: "far: waiting for another pertoken to release the machine" in heard.phases)
    stop.set()
    assert isinstance(begun.exception(), HostError)
    earlier.end()
    assert calls(lab) == ["acquire", "release 0"]


@SSH
def test_a_host_is_released_when_its_own_runs_are_home_and_not_rented_again(lab, cloud):
    slow = {"gpu": "h100", "acquire": ["sh", "-c", "until grep release calls; do sleep .1; done"]}
    load = [{"requests": 3}, {"concurrency": "auto", "requests": 1}]
    lab.study({"far": cloud.entry(), "slow": slow | {"gpu_count": 1}}, load=load)
    first = lab.measure()
    folders = {folder for folder in first.folders if folder.read().trial.host == "far"}
    assert (first.errors, len(folders)) == ([], 2)
    assert_released(lab, cloud, runs_home=lab.statuses().count(("far", "finished")))
    assert KEY not in lab.stored_text()
    # The commands are no part of a run's identity.
    lab.study({"far": cloud.entry("echo other", "echo other")}, load=load)
    assert set(lab.measure().folders) == folders
    assert any(note.endswith("so it is not acquired") for note in lab.heard.notes)
    assert len(calls(lab)) == 2


@SSH
def test_a_failed_preflight_releases_and_a_failed_release_is_loud(lab, cloud):
    entry = cloud.entry(release="echo denied $1; exit 9")
    lab.study({"far": entry}, deployments=[{"model": "/none"}])
    lab.run(status=1)
    assert "model /none" in lab.said
    assert 'error: host "far" is STILL BILLING' in lab.said
    assert lab.said.endswith(shlex.join([*entry["release"][:-1], "<hidden>"]) + "\n")
    assert calls(lab) == ["acquire", "release 0"]
    assert KEY not in lab.said


@SSH
def test_a_budget_counts_from_acquire_and_its_stop_releases(lab, cloud):
    lab.study({"far": cloud.entry("sleep 600")}, prices={"h100": 3600})
    outcome = run_study(read_study(lab.file), lab.results, Heard(), Limits(usd=2))
    assert "stopped at --max-cost $2.00" in outcome.errors
    assert_released(lab, cloud, runs_home=0)


@SSH
def test_ctrl_c_releases(lab, cloud):
    lab.study({"far": cloud.entry()}, load=[{"requests": 3}, {"requests": 2}])
    controller = lab.held_up()
    wait_for(lambda: len(lab.noted("requests")) == 5)
    controller.send_signal(signal.SIGINT)
    assert "far: released" in ending(controller)[1]
    assert_released(lab, cloud, runs_home=1)


@SSH
def test_a_second_ctrl_c_leaves_the_release_running(lab, cloud):
    (hold := lab.notes / "held-command").touch()
    lab.study({"far": cloud.entry("sleep 600", HOLD)})
    controller = lab.start("run")
    for count in (1, 2):
        wait_for(lambda count=count: len(calls(lab)) == count and listens(cloud.port))
        controller.send_signal(signal.SIGINT)
    assert controller.wait() == 130
    hold.unlink()
    assert "is being released in the background" in ending(controller)[1]
    assert_released(lab, cloud, runs_home=0)


@SSH
def test_killing_the_controller_and_its_reaper_ends_acquire_and_releases(lab, cloud):
    lab.study({"far": cloud.entry("sleep 600")})
    controller = lab.start("run")
    wait_for(lambda: listens(cloud.port))
    for process in (controller, *lab.find("rental_reaper.py")):
        process.kill()
    ending(controller)
    assert_released(lab, cloud, runs_home=0)


@SSH
@pytest.mark.parametrize("killed", [False, True], ids=["lost-link", "kill-9"])
def test_the_only_copy_of_a_run_is_collected_first(lab, cloud, killed):
    lab.study({"far": cloud.entry()})
    controller = lab.held_up()
    (link,) = lab.find("BatchMode")
    link.suspend()
    lab.hold.unlink()
    wait_for(lambda: any(store.RunFolder(path).finished for path in cloud.kept()))
    assert lab.statuses() == [("far", "running")]
    for process in [controller, link] if killed else [link]:
        process.kill()
    assert "far: collected 1 run" in ending(controller)[1]
    assert_released(lab, cloud, runs_home=1)


@SSH
def test_serve_releases_after_collecting_what_an_earlier_study_left(lab, cloud):
    study = read_study(lab.study({"far": cloud.entry()}))
    (far,) = preview(study, lab.results, Heard(), force=False)
    spool = hashlib.sha256(repr((str(lab.results), "far")).encode()).hexdigest()[:16]
    store_run(cloud.home / ".cache/pertoken/runs" / spool, far.assignments[0].assignment.trials[0])
    controller = lab.start("serve")
    assert controller.stdout.readline().startswith("http://")
    controller.send_signal(signal.SIGINT)
    assert ending(controller)[0] == 130
    assert_released(lab, cloud, runs_home=1)
