"""The commands that put a tuning's winner to use."""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from pertoken import engines
from pertoken.deploy.plan import plan
from pertoken.engines import production
from pertoken.results.loader import load_results
from pertoken.results.ranking import Ranking
from pertoken.study.tuning.strategy import Candidate
from pertoken.study.tuning.tuner import Tuning

_PORT = 8000


def serve_command(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    """The first replica's command as it was measured, and what to change for production."""
    assignment, answer = tuning.space.assignment(winner), tuning.latest[winner].answer
    assert assignment
    assert answer
    deployment, nodes = engines.real(assignment.deployment), tuning.host.nodes
    measured = production.replica_command(answer.runs[0].run)
    if file := production.gguf_file(engines.of(deployment), measured):
        nodes = [replace(node, model_path=file) for node in nodes]
    devices = [
        tuple(replace(gpu, id=gpu.portable_id) for gpu in gpus) for gpus in assignment.devices
    ]
    services = plan(deployment, nodes, devices, assignment.peak_load, "pertoken", _PORT)
    yield services.commands["replica-1"]
    if (replicas := deployment.replicas or 1) > 1:
        yield f"# This is the first of {replicas} replicas."
    if engines.of(deployment).random_weights:
        yield "# It loads random weights, as the study did. Leave that flag out for real answers."
    if deployment.max_model_len != assignment.stated.max_model_len:
        yield (
            f"# pertoken chose a length of {deployment.max_model_len:,} tokens for this workload. "
            "Longer requests will be refused."
        )


def export_command(tuning: Tuning, winner: Candidate) -> Iterator[str]:
    """The command names the run, because the ranking of the whole folder may begin with another."""
    answer = tuning.latest[winner].answer
    assert answer
    yield shlex.join(
        ["pertoken", "export", str(tuning.results), "-o", "deploy", "--run", answer.row.id]
    )
    for ranking in load_results([tuning.results]).rankings:
        first, *others = ranking.trials
        if any(run.folder == answer.folder for other in others for run in other.runs):
            yield f"# `pertoken report` ranks {first.label} first, {_why_first(tuning, ranking)}."


def _why_first(tuning: Tuning, ranking: Ranking) -> str:
    folders = {run.folder for run in ranking.trials[0].runs}
    tries = (*tuning.tries.values(), *tuning.confirmed.values())
    if not any(folder.path in folders for one in tries for folder in one.folders):
        return "which is not among these tries"
    if ranking.sizing:
        return "because it ranks by the monthly bill for the study's traffic"
    return "but fresh starts have not shown that it is clearly cheaper"
