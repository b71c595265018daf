"""A closed pipe changes neither the work nor the status, and lost output is an error."""

import os
import subprocess
import sys

import pytest

from tests.study.test_runner import SMALL


def run(lab, words, **streams):
    command = [sys.executable, "-m", "pertoken", *words.split()]
    streams = {"stderr": subprocess.PIPE} | streams
    return subprocess.run(command, cwd=lab.folder, text=True, **streams)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("flags", ["", "--json"])
@pytest.mark.slow
def test_a_study_is_measured_and_reported_into_a_closed_pipe(lab, closed_pipe, flags):
    lab.write(SMALL + "    load: {requests: 2}\n")
    assert run(lab, f"run {flags}", stdout=closed_pipe, stderr=closed_pipe).returncode == 0
    assert [run["status"] for run in lab.runs()] == ["finished"]
    assert (lab.results / "report.html").exists()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("bench --port 1 --model m --num-prompts 1 --skip-tokenizer-init", 1),
        ("bench --no-such-flag", 2),
        ("report missing", 2),
        ("run --no-such-flag", 2),
        ("plan tiny --gpu h100", 0),
        ("--help", 0),
    ],
)
def test_a_closed_pipe_does_not_change_the_status(lab, closed_pipe, words, status):
    assert run(lab, words, stdout=closed_pipe, stderr=closed_pipe).returncode == status


@pytest.mark.parametrize("words", ["plan tiny --gpu h100", "plan tiny --json", "-h", "bench -h"])
@pytest.mark.slow
def test_a_full_disk_gives_a_message(lab, words):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = run(lab, words, stdout=full)
    assert done.returncode == 1
    assert done.stderr.endswith("error: cannot write to standard output: No space left on device\n")
    assert "Traceback" not in done.stderr


def test_streams_that_the_shell_closed_are_no_error(lab):
    command = ["sh", "-c", '"$0" -m pertoken plan tiny --gpu h100 --json >&- 2>&-', sys.executable]
    assert subprocess.run(command, cwd=lab.folder).returncode == 0
