"""What a study that is run again measures, and what it keeps."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from pertoken import store
from pertoken.records.run import EngineFacts
from pertoken.spec.host import Host, Slurm
from pertoken.spec.study import Scenario
from pertoken.spec.workload import Random
from pertoken.study import setup
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns
from tests.lab import Lab, wait_for
from tests.results.builder import failure, store_run, trial

# A file named `broken` in the study's folder says how the server fails.
SERVER = (Path(__file__).parents[1] / "release/engine.py").read_text("utf-8")
SERVER = SERVER.replace(
    "        self.send_response(200)\n",
    "        if body['max_tokens'] == 3 and how == 'refuses':\n"
    "            return self.send_error(500)\n"
    "        time.sleep(600 * (body['max_tokens'] == 3 and how == 'hangs'))\n"
    "        self.send_response(200)\n",
).replace(
    "\n\nclass Handler",
    "import os\nhow = open('broken').read() if os.path.exists('broken') else ''\n"
    "assert how != 'dies'\n\nclass Handler",
)
STUDY = f"""
    hosts: {{box: {{env: {{THREADS: 1, HF_TOKEN: first-token}}}}}}
    deployments:
      - {{model: tiny, engine: {{command: [{sys.executable}, server.py, "{{port}}"]}}, replicas: 1}}
    workload: {{kind: custom, path: prompts.jsonl, output_tokens: 3}}
    load: {{concurrency: [1, 2], requests: 4, warmup: 0}}
"""
SSH = Host(ssh="me@one", runtime="docker", env={"A": "1", "REDIS_PASS": "one-password"})


@pytest.fixture
def measured(lab):
    """The dates and durations of a finished study's runs, by id."""
    (lab.folder / "server.py").write_text(SERVER)
    (lab.folder / "prompts.jsonl").write_text('{"prompt": "Hello there"}\n')
    (lab.folder / "tiny/model.safetensors").write_text("weights")
    lab.write(STUDY)
    return durations(lab.run())


def durations(rows):
    return {row["id"]: row["duration"] for row in rows}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("study.yaml", "THREADS: 1", "THREADS: 2", "the host's env changed"),
        ("tiny/model.safetensors", "weights", "Weights", "the model's files changed"),
        ("server.py", "0.02", "0.01", "the engine's program changed"),
    ],
)
@pytest.mark.slow
def test_a_changed_set_up_makes_new_trials_and_the_old_one_resumes(
    lab, measured, file, old, new, said
):
    edit(lab.folder / file, old, new)
    out, _ = lab.start("run", "--dry-run").communicate()
    assert said in out
    assert durations(lab.run()).keys().isdisjoint(measured)
    assert said in lab.said
    assert "finished already" not in lab.said
    edit(lab.folder / file, new, old)
    assert durations(lab.run()) == measured
    table, _ = lab.start("report", lab.results).communicate()
    assert (len(lab.runs()), "setup 2" in table) == (4, True)


@pytest.mark.slow
def test_a_moved_study_with_a_new_token_resumes_and_pools_its_repeats(lab, measured, tmp_path):
    moved = Lab(tmp_path / "moved")
    shutil.copytree(lab.folder, moved.folder, dirs_exist_ok=True, copy_function=shutil.copy)
    edit(moved.file, "first-token", "second-token, REDIS_PASS: a-password")
    edit(moved.file, "replicas: 1", "replicas: 1, env: {HF_TOKEN: third-token}")
    assert durations(moved.run()) == measured
    edit(moved.file, "warmup: 0", "warmup: 0, repeats: 2")
    rows = moved.run()
    assert "2 of 4 trials are finished already" in moved.said
    assert [row["interval_basis"] for row in rows] == ["within one start"] * 4


@pytest.mark.slow
def test_a_password_of_the_shell_that_is_part_of_a_setting_hides_no_change(lab, measured):
    lab.run("--force", env={"SUDO_PASSWORD": "server"})
    edit(lab.folder / "tiny/model.safetensors", "weights", "Weights")
    assert durations(lab.run()).keys().isdisjoint(measured)


@pytest.mark.slow
def test_only_damaged_and_invalid_runs_are_repeated(lab, measured):
    damaged, whole = measured
    file = lab.results / damaged / "requests.jsonl"
    file.write_text(file.read_text() * 2)
    (lab.folder / "broken").write_text("refuses")
    assert [row["failed"] for row in lab.run(status=1)] == [4, 0]
    assert "it repeats 1 run with an invalid result or damaged records" in lab.said
    (lab.folder / "broken").unlink()
    again = durations(lab.run())
    assert (again[whole], again[damaged] != measured[damaged]) == (measured[whole], True)
    assert [path.name for path in sorted(lab.results.glob("*.attempt-*"))] == [
        f"{damaged}.attempt-1",
        f"{damaged}.attempt-2",
    ]


@pytest.mark.parametrize("how", ["dies", "refuses"])
@pytest.mark.slow
def test_force_with_a_broken_engine_keeps_the_good_runs(lab, measured, how):
    (lab.folder / "broken").write_text(how)
    assert durations(lab.run("--force", status=1)) == measured
    assert lab.said.count("is kept, because the new one failed or is invalid") == 2
    assert len(list(lab.results.glob("*.attempt-1/logs/replica-1.log"))) == 2
    assert durations(lab.run()) == measured


@pytest.mark.slow
def test_force_that_is_killed_keeps_the_good_runs(lab, measured):
    (lab.folder / "broken").write_text("hangs")
    with lab.start("run", "--force") as process:
        wait_for(lambda: list(lab.results.glob("*.attempt-0/requests.jsonl")))
        process.send_signal(signal.SIGKILL)
        process.communicate()
    wait_for(lambda: not lab.processes())
    out, _ = lab.start("report", lab.results, "--json").communicate()
    assert durations(json.loads(out)) == measured
    (lab.folder / "broken").unlink()
    assert durations(lab.run("--force")).items().isdisjoint(measured.items())
    assert not list(lab.results.glob("*.attempt-0"))


def assignment(host=SSH, **facts):
    scenario = Scenario(trial().workload, trial().load)
    facts = setup.host_facts(host) | facts
    return Assignment("box", host, trial().deployment, (scenario,), [()], setup_facts=facts)


def stored(results, of, *requests, **facts):
    return store_run(results, of.trials[0], *requests, **{"setup": dict(of.setup_facts)} | facts)


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        ({"ssh": "me@two"}, True),
        ({"ssh_port": 2222}, True),
        ({"container_args": ("--cpus", "2")}, True),
        ({"nginx_image": "nginx:2"}, True),
        ({"slurm": Slurm(partition="other")}, True),
        ({"env": {"REDIS_PASS": "one-password"}}, True),
        ({"env": {"REDIS_PASS": "another-password", "A": "1", "HF_TOKEN": "added"}}, False),
        ({"ssh_key": "/moved/key", "ssh_config": "/moved/config", "ssh_port": 22}, False),
    ],
)
def test_the_settings_of_a_host_that_make_a_new_set_up(tmp_path, change, is_new):
    stored(tmp_path, assignment())
    now = StudyRuns(tmp_path, force=False).matched(assignment(replace(SSH, **change)))
    assert now.setup == 1 + is_new


@pytest.mark.parametrize(
    ("facts", "number"),
    [
        ({}, 1),
        ({"engine_version": "0.32.0", "image_digest": "a", "model_files": "any"}, 1),
        ({"engine_version": "0.33.0"}, 2),
        ({"image_digest": "b"}, 2),
    ],
)
def test_a_run_without_a_set_up_is_held_to_what_it_recorded(tmp_path, facts, number):
    engine = EngineFacts(name="vllm", version="0.32.0+cpu", image_digest="a")
    stored(tmp_path, assignment(), setup={}, engine=engine)
    runs = StudyRuns(tmp_path, force=False)
    now = runs.matched(assignment(**facts))
    assert (now.setup, bool(runs.usable(now.trials[0]))) == (number, number == 1)
    assert ("an earlier version stored 1 run" in next(runs.notes(now))) == (number == 1)


def test_an_id_that_hashed_a_secret_is_still_recognised(tmp_path):
    wanted = trial(workload=Random(extra_body={"api_key": "a-new-api-key"}))
    file = store_run(tmp_path, wanted, id="as_the_first_release_named_it").path / store.RUN_FILE
    edit(file, "<hidden>", "the-old-api-key")
    assert StudyRuns(tmp_path, force=False).usable(wanted).path == file.parent


def test_a_collected_run_replaces_only_what_is_no_better(tmp_path):
    results, runs = tmp_path / "results", StudyRuns(tmp_path / "results", force=False)
    place = store_run(results)
    assert not runs.collect(store_run(tmp_path / "same"))
    assert runs.collect(store_run(tmp_path / "invalid", requests=[failure()], date="later"))
    assert (place.attempts, place.read().date == "later") == (1, False)
    assert runs.collect(store_run(tmp_path / "valid", date="later"))
    assert (place.attempts, place.read().date) == (2, "later")
