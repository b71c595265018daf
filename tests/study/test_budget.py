"""What a cost limit needs, and when its lack shows."""

import json
import math

import pytest

from pertoken.errors import InputError
from pertoken.study.budget import Budget, Limits
from pertoken.study.reader import read_study

OWNED = {"purchase": 30_000, "lifetime": "3y", "electricity": 0.2}


def study(lab, hpc, prices):
    hosts = {"box": {"gpu": "h100"}, "hpc": {"slurm": {}} | hpc, "unused": {}}
    deployments = [{"model": "tiny", "hosts": ["box", "hpc"]}]
    lab.write(json.dumps({"hosts": hosts, "deployments": deployments, "prices": prices}))
    return read_study(lab.file)


@pytest.mark.parametrize(
    ("hpc", "prices", "remedy"),
    [
        ({"gpu": "b200"}, {"h100": 2}, "list b200"),
        ({}, {"box": 2, "redis": 1}, "list its GPU or the host's name"),
        ({"gpu": "b200"}, {"h100": 2, "b200": OWNED}, "add `watts`"),
    ],
)
def test_a_missing_price_is_refused_from_the_study_alone(lab, hpc, prices, remedy):
    with pytest.raises(InputError, match=f'^--max-cost needs a price for host "hpc".*{remedy}'):
        Budget(Limits(usd=5), study(lab, hpc, prices))


@pytest.mark.parametrize(
    ("hpc", "prices"),
    [({}, {"h100": 2}), ({}, {"box": 2, "HPC": 3}), ({"gpu": "b200"}, {"h100": 2, "hpc": 0})],
)
def test_a_host_that_may_have_a_price_is_not_refused(lab, hpc, prices):
    assert Budget(Limits(usd=5), study(lab, hpc, prices)).reached is None


@pytest.mark.parametrize("limits", [Limits(usd=0), Limits(usd=math.nan), Limits(seconds=-1)])
def test_a_limit_is_above_zero(lab, limits):
    with pytest.raises(InputError, match="must be above 0"):
        Budget(limits, study(lab, {}, {"h100": 2}))


@pytest.mark.parametrize("words", [(), ("--dry-run",)])
def test_the_refusal_comes_before_any_host_is_contacted(lab, words):
    study(lab, {"gpu": "b200"}, {"h100": 2})
    lab.run("--max-cost", "5", *words, status=2)
    assert "needs a price" in lab.said
    assert "checking the host" not in lab.said


@pytest.mark.parametrize("words", [(), ("--dry-run",)])
@pytest.mark.slow
def test_detected_gpus_without_a_price_are_refused_before_any_host_measures(lab, words):
    hosts = {"box": {"gpu": "h100"}, "other": {"gpu_count": 1}}
    deployments = [{"model": "tiny", "engine": {"command": ["false", "{port}"]}}]
    lab.write(json.dumps({"hosts": hosts, "deployments": deployments, "prices": {"h100": 2}}))
    lab.run("--max-cost", "5", *words, status=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert 'needs a price for host "other"' in lab.said
    assert lab.runs() == []


def test_a_dry_run_says_that_a_price_waits_for_the_queue(lab):
    study(lab, {}, {"h100": 2})
    lab.run("--max-cost", "5", "--dry-run")
    assert "hpc: it declares no gpu, so its price is checked after its queue" in lab.said
