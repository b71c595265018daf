"""`run` and `bench` still write every file and key that the release wrote."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import pertoken
from tests.observe.fakes import driver, h100  # noqa: F401
from tests.release.snapshots import RELEASE, check, key_paths, members, read

# Keys that are written only if the timing of a run happens to call for them.
BY_CHANCE = {"merged_chunks"}


@pytest.fixture
def study(driver, models):  # noqa: F811
    """The study that filled release-1/results/run, on a machine with one made-up H100."""
    driver(h100())
    command = shlex.join([sys.executable, str(Path(__file__).with_name("engine.py"))])
    Path("bin/my-server").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    Path("bin/my-server").chmod(0o755)
    shutil.copy(RELEASE / "results/study.yaml", "study.yaml")


@pytest.fixture
def simulator(models):
    words = shlex.split("-m pertoken sim models/dense --gpu h200 --port 0 --max-model-len 256")
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as process:
        try:
            urls = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            yield next(filter(None, urls))[0]
        finally:
            process.kill()


def command(line, status=0):
    words = [sys.executable, "-m", "pertoken", *shlex.split(line)]
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == status, done.stderr
    return done.stdout


def stored_keys(results):
    """By file name, the keys that any run in the folder has."""
    found = {}
    for file in results.glob("*/*.json*"):
        text = file.read_text("utf-8")
        for document in map(json.loads, [text] if file.suffix == ".json" else text.splitlines()):
            # The keys inside extra_body are those of a request, not of the stored format.
            paths = {path for path in key_paths(document) if "extra_body." not in path}
            found |= {f"{file.name}: {path}": True for path in paths - BY_CHANCE}
    return dict(sorted(found.items()))


@pytest.mark.slow
def test_run(study):
    rows = json.loads(command("run --json"))
    results = Path("results/study")
    assert sorted(row["id"] for row in rows) == read("rows-of-run")["id"]
    assert all(row.keys() >= read("rows").keys() for row in rows)
    assert (results / "report.html").exists()
    logs = members(f"logs/{file.name}" for file in results.glob("*/logs/*"))
    # Some sandboxes keep no CPU counters.
    uncounted = {} if any(psutil.cpu_times()) else {"host.jsonl: cpu_share": True}
    check("stored-by-run", stored_keys(results) | logs | uncounted)
    check("terms", json.loads((results / "terms.json").read_text("utf-8")))


def test_a_study_that_the_release_finished_is_not_measured_again(study, other_results):
    rows = pertoken.run("study.yaml", other_results / "run")
    stored = read("rows-of-run")
    assert {row.id: row.date for row in rows} == dict(
        zip(stored["id"], stored["date"], strict=True)
    )
    assert not list(other_results.glob("run/*.attempt-*"))


@pytest.mark.slow
def test_bench(simulator):
    # vLLM's spellings: the word "serve", an underscore, an abbreviation and "=".
    common = f"bench serve --base-url {simulator} --num_prompts 6 --max-conc=3 --output-len 4"
    console = command(
        f"{common} --input-len 32 --random-prefix-len 32 --label fine --gpu h200 --price 2 -o out "
        "--ramp-up-strategy linear --ramp-up-start-rps 50 --ramp-up-end-rps 100 "
        "--goodput ttft:5000 --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 50,99.9 "
        "--save-result --save-detailed --result-filename saved.json --metadata team=a"
    )
    # Some of these prompts are too long for the server, which refuses them.
    too_long = "--input-len 250 --random-range-ratio 0.5 --max-model-len 1000 --label refused"
    row = json.loads(command(f"{common} {too_long} -o out --json", status=1))
    assert row.keys() >= read("rows").keys()
    assert row["completed"] + row["failed"] == 6
    keys = stored_keys(Path("out"))
    # These runs may be too short for a reading of the CPU.
    keys.pop("host.jsonl: cpu_share", None)
    check("stored-by-bench", keys)
    saved = json.loads(Path("saved.json").read_text("utf-8"))
    # Whether a run has findings depends on its timing.
    check("bench-result", members(key_paths(saved | {"findings": []})))
    vllm_block = console[: console.index("=" * 50)]
    check("bench-console", members(re.findall(r"^(\w[^:\n]*): +\S+ *$", vllm_block, re.M)))


def test_bench_from_python(simulator):
    workload, load = {"input_tokens": 16, "output_tokens": 2}, {"requests": 2, "repeats": 2}
    rows = pertoken.bench(simulator, workload=workload, load=load, gpu="h200", prices={"h200": 2})
    found = [(row.repeat, row.completed, row.total_output_tokens, row.usd_per_hour) for row in rows]
    assert found == [(0, 2, 4, 2), (1, 2, 4, 2)]
