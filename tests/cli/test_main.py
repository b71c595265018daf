import subprocess
import sys

import pytest

from pertoken.cli import VERBS, study_command


def test_help_names_every_verb_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pertoken", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {verb} " in done.stdout for verb in VERBS)
    assert "...\n" not in done.stdout.partition("Commands:")[2]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"numpy", "httpx", "jinja2", "huggingface_hub", "rich"}


@pytest.mark.parametrize(("typed", "offered"), [("pl", "plan"), ("init data", "datacenter")])
def test_the_shell_completes(pertoken, typed, offered):
    words = {"COMP_WORDS": f"pertoken {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = pertoken(env=words | {"_PERTOKEN_COMPLETE": "complete_bash"})
    assert done.stdout.split() == [offered]


@pytest.mark.parametrize(
    "words",
    [
        "run missing.yaml",
        "run noise",
        "report .",
        "report . --prices noise",
        "compare . .",
        "import noise -o out",
        "plan noise",
        "sim noise",
        "doctor --nvidia-smi noise",
    ],
)
@pytest.mark.slow
def test_bad_input_gets_a_message_and_no_traceback(pertoken, tmp_path, words):
    (tmp_path / "noise").write_bytes(bytes(range(1, 256)) * 9)
    done = pertoken(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ")


@pytest.mark.parametrize(("simulate", "given"), [(False, True), (False, False), (True, True)])
def test_a_speed_up_without_a_rehearsal_is_not_dropped_silently(tmp_path, capfd, simulate, given):
    (file := tmp_path / "study.yaml").write_text("deployments: [a/b]")
    study_command.read(file, simulate, 50, speed_up_given=given)
    assert ("--speed-up has no effect" in capfd.readouterr().err) == (given and not simulate)
