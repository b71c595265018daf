"""Whole studies with `quality`, on the rule-based server."""

import json
import os
import sys

import pytest

from pertoken.errors import InputError
from pertoken.hosts import bootstrap
from pertoken.quality import harness, stored
from pertoken.records.quality import Answer, Replies, StoredCheck
from pertoken.results.loader import load_results
from pertoken.spec.quality import Quality
from pertoken.study.preview import preview
from pertoken.study.quality_check import QualityCheck
from pertoken.study.reader import read_study
from pertoken.study.serving import write_compose
from tests.hosts.conftest import SLURM, SSH, Heard
from tests.quality import engine

SMALL = {"samples": 4}
# A dry run does not connect to it.
UNREACHED = {"box": {"ssh": "box", "gpu": "cpu"}}


def write(lab, *faults, hosts=None, **keys):
    """The first deployment is the baseline. Each is named after its fault."""

    def deployment(fault):
        command = [sys.executable, "-S", engine.__file__, "{host}", "{port}", str(lab.notes), fault]
        return {"model": "/no/model", "name": fault, "engine": {"command": command}}

    deployments = [*map(deployment, faults)]
    hosts = hosts or {"box": {"gpu": "cpu"}}
    keys = {"load": {"requests": 2, "warmup": 0}} | keys
    return lab.study(hosts, deployments=deployments, **keys)


def measured(lab):
    """The verdicts by name, and the deployments that were started."""
    before = len(lab.noted("starts"))
    assert lab.measure().errors == []
    started = [start["words"][0] for start in lab.noted("starts")[before:]]
    return {row.name: row.quality for row in load_results([lab.results]).rows}, started


@pytest.mark.slow
def test_a_study_asks_only_for_the_answers_that_it_lacks(lab):
    write(lab, "sound", "drift")
    assert measured(lab) == ({"sound": None, "drift": None}, ["sound", "drift"])
    runs = lab.runs()

    study = read_study(write(lab, "sound", "drift", quality=SMALL))
    (host,) = preview(study, lab.results, Heard(), force=False)
    assert host.seconds == 2 * (120 + 30)
    assert measured(lab) == ({"sound": "baseline", "drift": "worse"}, ["sound", "drift"])
    assert lab.runs() == runs

    write(lab, "sound", "drift", quality=SMALL | {"tolerance": "3%"})
    assert measured(lab) == ({"sound": "baseline", "drift": "same"}, [])

    # A baseline answers twice, so the new one is started again.
    write(lab, "drift", "sound", quality=SMALL | {"tolerance": "3%"})
    assert measured(lab) == ({"sound": "same", "drift": "baseline"}, ["drift"])


@pytest.mark.parametrize(("first", "seed"), [("sound", 1), ("other", 0)])
@pytest.mark.slow
def test_a_variant_that_left_the_study_stays_worse(lab, first, seed):
    write(lab, "sound", "garbage", quality=SMALL)
    measured(lab)
    write(lab, *dict.fromkeys([first, "sound"]), quality=SMALL | {"seed": seed})
    verdicts = measured(lab)[0]
    assert (verdicts[first], verdicts["garbage"]) == ("baseline", "worse")


def test_the_search_of_a_worse_variant_is_not_made_again(lab):
    load = {"concurrency": "auto", "requests": 4, "warmup": 0}
    write(lab, "sound", "garbage", load=load, slo={"p99_ttft": "60s"}, quality=SMALL)
    verdicts, runs = measured(lab)[0], lab.runs()
    assert measured(lab) == ({"sound": "baseline", "garbage": "worse"}, []) == (verdicts, [])
    assert lab.runs() == runs
    assert not any("no probe was valid" in note for note in lab.heard.notes)


def test_questions_that_the_baseline_refuses_are_counted(lab):
    write(lab, "base", "sound", quality=SMALL)
    assert measured(lab)[0] == {"base": "baseline", "sound": "same"}
    notes = " ".join(trial.quality_note for trial in load_results([lab.results]).trials)
    assert "The baseline refused some questions (conversation: 4, tool call: " in notes


def test_a_failed_check_does_not_replace_one_that_got_further(lab):
    study = read_study(write(lab, "sound", hosts=UNREACHED, quality=SMALL))
    (host,) = preview(study, lab.results, Heard(), force=False)
    check = QualityCheck(lab.results, host.assignments[0].assignment)
    some = Replies(answers={"a": Answer(kind="sums", question="", text="")}, error="lm-eval failed")
    check.keep(some)
    check.keep(Replies(error="the server did not start"))
    assert stored.read(check.file, StoredCheck).replies == some


def test_a_server_that_dies_in_the_check_is_an_error_and_keeps_its_runs(lab):
    write(lab, "sound", "dies", quality=SMALL)
    (error,) = lab.measure().errors
    assert "dies: the quality check failed" in error
    rows = {row.name: row for row in load_results([lab.results]).rows}
    assert (rows["dies"].quality, rows["dies"].completed) == ("inconclusive", 2)


def test_random_weights_and_the_simulator_are_not_asked(lab):
    models = [{"engine": "sim"}, {"args": "--load-format dummy"}]
    hosts = {"box": {"ssh": "box", "gpu": "h100", "gpu_count": 1}}
    deployments = [{"model": str(lab.folder / "tiny")} | one for one in [*models, {}]]
    study = read_study(lab.study(hosts, deployments=deployments, quality="auto"))
    (host,) = preview(study, lab.results, Heard(), force=False)
    sim, dummy, real = (one.assignment for one in host.assignments)
    assert (sim.quality, dummy.quality) == (None, None)
    assert real.quality.is_baseline(real.stated)


@pytest.mark.parametrize("rented", [False, True])
def test_a_missing_lm_eval_is_found_before_anything_is_rented_or_started(lab, monkeypatch, rented):
    monkeypatch.setattr(harness, "is_importable", lambda: False)
    monkeypatch.setenv("PATH", os.defpath)
    commands = {"ssh": "box", "acquire": f"touch {lab.notes}/rented", "release": "true"}
    hosts = {"box": {"gpu": "cpu"} | (commands if rented else {})}
    write(lab, "sound", hosts=hosts, quality={"lm_eval": ["gsm8k"]})
    with pytest.raises(InputError, match="`lm-eval` extra"):
        lab.measure()
    assert list(lab.notes.iterdir()) == []


def test_serving_needs_nothing_of_the_quality_check(lab):
    deployments = [{"model": "/no/model", "image": "a/b", "engine": {"command": "serve {port}"}}]
    hosts = {"box": {"ssh": "box", "gpu": "h100", "gpu_count": 1}}
    file = lab.study(hosts, deployments=deployments, quality={"prompts": "missing.jsonl"})
    written = write_compose(read_study(file), Heard(), lab.folder / "out", number=None, port=8000)
    assert "compose.yaml" in [path.name for path in written]


def test_an_ssh_host_gets_the_controllers_version_of_lm_eval(monkeypatch):
    without = bootstrap._requirements()
    monkeypatch.setattr(harness, "is_importable", lambda: True)
    monkeypatch.setattr(bootstrap.metadata, "version", {"lm-eval": "0.4.99"}.get)
    assert set(bootstrap._requirements()) - set(without) == {"lm-eval[api]==0.4.99"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("none", ""), ("few", "at least 8 .* has 7"), ("odd", '.*call the text "prompt"')],
)
def test_a_dry_run_finds_a_file_of_prompts_that_cannot_be_used(lab, name, cause):
    (lab.folder / "odd.jsonl").write_text('{"frage": "Wie geht es?"}')
    rows = (json.dumps({"prompt": f"Question {number % 7}"}) for number in range(20))
    (lab.folder / "few.jsonl").write_text("\n".join(rows))
    study = read_study(write(lab, "sound", hosts=UNREACHED, quality={"prompts": f"{name}.jsonl"}))
    with pytest.raises(InputError, match=rf"{name}\.jsonl.*{cause}"):
        preview(study, lab.results, Heard(), force=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("auto", Quality()),
        ("true", Quality()),
        ("off", None),
        ("", None),
        ("{tolerance: 0.5 %}", Quality(tolerance=0.005)),
        ("{tolerance: 0.01, lm_eval: gsm8k}", Quality(tolerance=0.01, lm_eval=("gsm8k",))),
        ("\n  lm_eval: gsm8k, ifeval", Quality(lm_eval=("gsm8k", "ifeval"))),
        ("strict", "auto, off, or keys"),
        ("{tolerance: 1}", "percentage"),
        ("{tolerance: [1%, 2%]}", "one value"),
        ("{tolerence: 1%}", "tolerance"),
        ("{lm_eval: [none.yaml]}", "no such task file"),
        ("{lm_eval: [--help]}", "neither a task's name"),
        ("{lm_eval_limit: 5}", "needs tasks"),
        ("{samples: 1}", "at least 4"),
    ],
)
def test_the_key_is_read(tmp_path, text, expected):
    (file := tmp_path / "study.yaml").write_text(f"deployments: [a/b]\nquality: {text}\n")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=rf"study\.yaml:2: .*{expected}"):
            read_study(file)
    else:
        assert read_study(file).quality == expected


@SSH
def test_over_ssh_with_the_users_prompts(lab, sshd):
    rows = (json.dumps({"prompt": f"Question {number}"}) for number in range(20))
    (lab.folder / "own.jsonl").write_text("\n".join(rows))
    quality = SMALL | {"prompts": "own.jsonl"}
    write(lab, "sound", "drift", hosts={"far": sshd("far").entry}, quality=quality)
    assert measured(lab)[0] == {"sound": "baseline", "drift": "worse"}


@SLURM
def test_on_two_slurm_nodes_behind_nginx_and_a_key(lab, cluster):
    hosts = {"hpc": {"slurm": {"nodes": 2, "gpus_per_node": 1}, "gpu": "h100"}}
    write(lab, "sound", "garbage", hosts=hosts, quality=SMALL)
    assert measured(lab)[0] == {"sound": "baseline", "garbage": "worse"}
