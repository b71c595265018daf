"""Whichever process of a study is killed or suspended, the study ends and leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from pertoken.agent.messages import ReadClock
from pertoken.errors import HostError
from pertoken.hosts.link import AgentLink
from tests.hosts.conftest import IMPATIENT, PODMAN, SLURM, SSH
from tests.hosts.test_containers import in_podman
from tests.hosts.test_slurm import allocation
from tests.lab import wait_for

pytestmark = [pytest.mark.timeout(300), pytest.mark.slow]
AGENT, REAPER, STANDBY, WORKER = "pertoken.agent", "reaper.py", "INTERPRETER", "load.workers"
SRUN = "--nodelist"
HERE = {"box": {"gpu": "h100"}}


def send(lab, number, *parts):
    # srun has the agent's command line among its own, and a helper with the same words.
    for process in [lab.find(part)[0 if part == SRUN else -1] for part in parts]:
        process.send_signal(number)
        if number == signal.SIGSTOP:
            # An agent is continued when the last heartbeat that it wrote is read.
            time.sleep(0.2)
            process.send_signal(number)


def ending(controller):
    _, said = controller.communicate(timeout=120)
    assert "Traceback" not in said
    return controller.returncode, said


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_without_its_reaper_a_study_still_stops_its_servers(lab, number):
    lab.study(HERE)
    controller = lab.held_up()
    send(lab, number, REAPER, STANDBY)
    lab.hold.unlink()
    ending(controller)
    assert (lab.statuses(), lab.processes()) == ([("box", "finished")], [])


def test_a_killed_reaper_is_replaced_before_the_agent_is_killed(lab):
    lab.study(HERE)
    controller = lab.held_up()
    first = {*lab.find(REAPER), *lab.find(STANDBY)}
    send(lab, signal.SIGKILL, REAPER, STANDBY)
    wait_for(lambda: len({*lab.find(REAPER), *lab.find(STANDBY)} - first) == 2)
    send(lab, signal.SIGKILL, AGENT)
    status, said = ending(controller)
    assert (status, lab.find("engine.py")) == (1, [])
    assert "the agent ended with status -9" in said


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_nothing_outlives_the_controller_whatever_became_of_its_children(lab, number):
    lab.study(HERE, load={"concurrency": 2, "requests": 8, "workers": 2})
    controller = lab.held_up()
    send(lab, signal.SIGSTOP, WORKER)
    send(lab, number, AGENT, REAPER)
    controller.kill()
    controller.communicate()
    wait_for(lambda: not lab.processes())


def test_serve_stops_its_servers_without_its_reaper(lab):
    lab.study(HERE)
    controller = lab.start("serve")
    assert controller.stdout.readline().startswith("http://")
    send(lab, signal.SIGKILL, REAPER)
    controller.terminate()
    assert (ending(controller)[0], lab.processes()) == (130, [])


def test_an_agent_names_the_signal_that_ended_it(lab):
    with closing(AgentLink([sys.executable, "-m", AGENT], threading.Event())) as link:
        link.ask(ReadClock(), float)
        send(lab, signal.SIGTERM, AGENT)
        with pytest.raises(HostError, match="it received SIGTERM"):
            link.receive(object, print)


@pytest.mark.parametrize(("part", "name"), [(AGENT, "the agent"), (WORKER, "a load worker")])
def test_a_suspended_process_is_ended_and_finished_runs_are_kept(lab, part, name):
    loads = [{"requests": 3}, {"concurrency": 2, "requests": 8, "workers": 2}]
    lab.study(HERE, load=loads)
    controller = lab.held_up(env=IMPATIENT)
    wait_for(lambda: len(lab.noted("requests")) == 5)
    send(lab, signal.SIGSTOP, part)
    status, said = ending(controller)
    assert (status, lab.processes()) == (1, [])
    assert f"{name} has been silent for 5 s" in said
    assert [state == "finished" for _, state in lab.statuses()].count(True) == 1


def test_ctrl_c_does_not_wait_long_for_a_suspended_agent(lab):
    lab.study(HERE)
    controller = lab.held_up(env={"PERTOKEN_SILENCE_SECONDS": "86400"})
    send(lab, signal.SIGSTOP, AGENT, "engine.py")
    controller.send_signal(signal.SIGINT)
    assert (ending(controller)[0], lab.processes()) == (130, [])


@pytest.mark.parametrize("with_children", [False, True], ids=["ctrl-z", "sleep"])
def test_a_pause_of_the_controller_is_no_silence(lab, with_children):
    lab.study(HERE, load={"concurrency": 2, "requests": 8, "workers": 2})
    controller = lab.held_up(env=IMPATIENT)
    paused = [psutil.Process(controller.pid)]
    paused += [*lab.find(AGENT), *lab.find(WORKER)] if with_children else []
    for process in paused:
        process.suspend()
    time.sleep(6)
    for process in paused:
        process.resume()
        time.sleep(0.3)  # Each parent looks at its children while they are still suspended.
    lab.hold.unlink()
    assert "silent" not in ending(controller)[1]
    assert lab.statuses() == [("box", "finished")]


def test_an_agent_that_is_too_busy_for_heartbeats_is_not_ended(lab, monkeypatch):
    busy = (
        "import ctypes, time; from pertoken.agent import commands\n"
        # A call through PyDLL keeps Python's global lock.
        "commands.Agent.handle = lambda *_: time.sleep(0.2) or ctypes.PyDLL(None).sleep(2)\n"
        "commands.serve(commands.Agent)"
    )
    monkeypatch.setattr("pertoken.deadlines.silence_limit", lambda **_: 0.5)
    with closing(AgentLink([sys.executable, "-c", busy], threading.Event())) as link:
        assert link.ask(ReadClock(), int) == 0


def test_a_launcher_may_be_slow_to_exit_after_its_agent(lab, monkeypatch):
    stop, exited = threading.Event(), lab.notes / "exited"
    script = '"$0" -m pertoken.agent; sleep 1; touch "$1"'
    link = AgentLink(["sh", "-c", script, sys.executable, str(exited)], stop, over_network=True)
    link.ask(ReadClock(), float)
    monkeypatch.setattr("pertoken.deadlines.GRACE_SECONDS", 0.3)
    stop.set()
    link.close()
    assert exited.exists()


def test_an_agent_that_has_heartbeats_and_never_stops_is_ended(lab, monkeypatch):
    stuck = "from pertoken.agent.commands import *; serve(lambda channel: time.sleep(600))"
    link = AgentLink([sys.executable, "-c", stuck], threading.Event())
    wait_for(link._greeted.is_set)
    monkeypatch.setattr("pertoken.deadlines.START_OR_STOP_SECONDS", 1)
    monkeypatch.setattr("pertoken.deadlines.GRACE_SECONDS", 1)
    with pytest.raises(HostError, match="did not stop within 1 s"):
        link.close()
    wait_for(lambda: not lab.processes())


@SSH
def test_a_suspended_agent_behind_ssh_stops_its_servers(lab, sshd):
    lab.study({"far": sshd("far").entry})
    controller = lab.held_up(env=IMPATIENT)
    send(lab, signal.SIGSTOP, AGENT)
    status, said = ending(controller)
    assert status == 1
    assert "the agent has been silent for 5 s" in said
    wait_for(lambda: not lab.processes())


@SSH
def test_an_agent_behind_ssh_says_why_it_left_a_suspended_controller(lab, sshd):
    lab.study({"far": sshd("far").entry})
    controller = lab.held_up(env=IMPATIENT)
    controller.send_signal(signal.SIGSTOP)
    lab.hold.unlink()
    wait_for(lambda: not lab.find("engine.py"))
    controller.send_signal(signal.SIGCONT)
    assert "it heard nothing from pertoken for 5 s" in ending(controller)[1]


@SLURM
@pytest.mark.parametrize("part", [AGENT, "hosts.relay", SRUN], ids=["agent", "relay", "srun"])
def test_a_suspended_process_of_a_slurm_host_releases_its_nodes(lab, cluster, part):
    lab.study({"hpc": allocation(gpus_per_node=1)})
    controller = lab.held_up(env=IMPATIENT)
    send(lab, signal.SIGSTOP, part)
    lab.hold.unlink()
    status, said = ending(controller)
    assert status == 1
    assert "has been silent for 5 s" in said
    wait_for(lambda: not lab.processes() and not cluster.jobs())


@SLURM
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_nodes_are_released_without_salloc(lab, cluster, number):
    lab.study({"hpc": allocation(nodes=1, gpus_per_node=1)})
    controller = lab.held_up()
    send(lab, number, "salloc")
    lab.hold.unlink()
    ending(controller)
    wait_for(lambda: not lab.processes() and not cluster.jobs())


@SLURM
@pytest.mark.parametrize("status", [1, 130], ids=["killed-relay", "ctrl-c"])
def test_an_ending_leaves_the_queue(lab, cluster, status):
    lab.study({"hpc": allocation()})
    with subprocess.Popen(["salloc", "-N2", "--exclusive", "cat"], stdin=subprocess.PIPE):
        wait_for(lambda: cluster.jobs() == ["RUNNING"])
        controller = lab.start("run")
        wait_for(lambda: "PENDING" in cluster.jobs())
        send(lab, signal.SIGKILL, "hosts.relay") if status == 1 else controller.terminate()
        ended, said = ending(controller)
        assert (ended, "may still hold" in said) == (status, False)
        wait_for(lambda: cluster.jobs() == ["RUNNING"])


@SLURM
@PODMAN
def test_a_suspended_agent_in_slurm_leaves_no_container(lab, cluster, podman):
    in_podman(lab, podman, slurm={})
    controller = lab.held_up(env=IMPATIENT)
    send(lab, signal.SIGSTOP, AGENT)
    assert ending(controller)[0] == 1
    wait_for(lambda: not podman.containers() and not cluster.jobs())


@PODMAN
def test_containers_are_removed_when_the_agent_and_the_reaper_die_together(lab, podman):
    in_podman(lab, podman)
    controller = lab.held_up()
    assert len(podman.containers()) == 3
    send(lab, signal.SIGKILL, "--entrypoint", AGENT, REAPER)
    assert (ending(controller)[0], podman.containers()) == (1, [])


@PODMAN
def test_a_container_that_cannot_be_removed_fails_the_study(lab, podman, tmp_path):
    (broken := tmp_path / "podman").write_text(
        f'#!/bin/sh\n[ -e {lab.notes}/down ] && exit 1\nexec {shutil.which("podman")} "$@"\n'
    )
    broken.chmod(0o755)
    in_podman(lab, podman)
    controller = lab.held_up(env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    (lab.notes / "down").touch()
    lab.hold.unlink()
    status, said = ending(controller)
    assert (status, lab.statuses()) == (1, [("box", "finished")])
    assert "error: box: could not stop container pertoken-" in said
