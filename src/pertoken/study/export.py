"""Chooses a stored run, and writes its deployment as files for production."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pertoken import store
from pertoken.deploy import compose, kubernetes
from pertoken.deploy.nginx import PeakLoad, parse_address
from pertoken.errors import InputError
from pertoken.redact import shown
from pertoken.results import fleet_text
from pertoken.results.analysis import Results
from pertoken.results.ranking import Ranking, may_win
from pertoken.results.row import source_group
from pertoken.results.trials import TrialResult
from pertoken.study.restore import Overrides, Restored

_IDS = "`pertoken report DIR --json` lists the ids"


class ChosenRun(NamedTuple):
    trial: TrialResult
    ranking: Ranking

    @property
    def copies(self) -> int:
        return self.trial.row.copies_needed or 1

    def __str__(self) -> str:
        row = self.trial.row
        return f"{row.model}, {self.trial.label}, {row.workload}"


class Export(NamedTuple):
    # The text of each file, by name.
    files: dict[str, str]
    # What it is and what to bear in mind, and how to start it from the files' folder.
    notes: list[str]
    steps: list[str]


def choose(results: Results, run_id: str | None) -> ChosenRun:
    """The run with this id, or with this start or end of one. Without an id, the winner."""
    if run_id is not None:
        return _named(results, run_id)
    # A hosted API has nothing to deploy, so the best of its rivals stands in for it.
    own = ([t for t in one.trials if not t.row.hosted] for one in results.rankings)
    firsts = [
        ChosenRun(ours[0], one) for ours, one in zip(own, results.rankings, strict=True) if ours
    ]
    if not firsts:
        raise InputError("these runs are of hosted APIs, so there is nothing to deploy")
    # Measured rankings come first, and a rehearsal never stands in for one.
    firsts = [c for c in firsts if source_group(c.trial.row) == source_group(firsts[0].trial.row)]
    limits = results.report_settings.slo
    won = [may_win(trial, limits) and trial.row.ranked_cost is not None for trial, _ in firsts]
    setups = {(store.deployment_key(c.trial.deployment), c.trial.hardware) for c in firsts}
    if len(setups) == 1 and all(won):
        return max(firsts, key=lambda choice: choice.copies)
    problem = "the models and workloads do not share one winner; choose one with --run"
    if not any(won):
        problem = "there is no winner to export; change the prices or the SLO, or give --run"
    lines = [f"{problem} ({_IDS})"]
    for trial, ranking in firsts:
        lines += [f"  {ranking.title}, {ranking.workload}: {ranking.answer}"]
        if may_win(trial, limits):
            lines += [f"    --run {trial.row.id}"]
    raise InputError("\n".join(lines))


def as_compose(choice: ChosenRun, overrides: Overrides, listen: str) -> Export:
    host, port = parse_address(listen)
    one = Restored(choice.trial.runs[0].run, overrides)
    files = compose.files(one.deployment, one.node, one.devices, PeakLoad(), port, host)
    notes = [*_standing(choice), *one.notes]
    if choice.copies > 1:
        notes.append(
            f"The traffic needs {choice.copies:,} copies, and this file is one. Run it on that "
            "many machines behind a load balancer, or use --format kubernetes."
        )
    if any(gpu.mig_profile for gpu in one.devices[0]):
        notes.append("It names the measured host's MIG slices. On another, change device_ids.")
    secrets = compose.secret_variables(files[compose.FILE], required=True)
    steps = [f"export {name}=..." for name in secrets]
    steps += ["docker compose up --detach --wait", f"curl -i http://{host}:{port}/health"]
    return _with_header(Export(files, notes, steps), compose.FILE)


def as_kubernetes(choice: ChosenRun, overrides: Overrides, claim: str | None) -> Export:
    one = Restored(choice.trial.runs[0].run, overrides)
    made = kubernetes.manifests(one.deployment, one.node, one.devices, choice.copies, claim)
    name, notes = made.name, [*_standing(choice), *one.notes]
    if made.pods > 1:
        copies = f", for {choice.copies:,} copies" if choice.copies > 1 else ""
        notes.append(
            f"It has {made.pods:,} pods{copies}. "
            "A Service spreads connections at random, not by load or session, so check the "
            "latency with `pertoken bench`."
        )
    notes.append("An API key does not guard all of an engine's paths. Expose only /v1/ outside.")
    keys = "".join(f" --from-literal={key}=..." for key in made.secrets)
    steps = [f"kubectl create secret generic {name}{keys}"] if keys else []
    steps += [f"kubectl apply -f {kubernetes.FILE}"]
    steps += [f"kubectl rollout status deployment --selector {kubernetes.NAME_LABEL}={name}"]
    steps += [f"kubectl port-forward service/{name} {kubernetes.PORT}"]
    return _with_header(Export({kubernetes.FILE: made.text}, notes, steps), kubernetes.FILE)


def write_files(folder: Path, texts: Mapping[str, str]) -> list[Path]:
    """Write all of them, or none if that would change a file."""
    paths = {folder / name: text.encode() for name, text in texts.items()}
    try:
        for path, data in paths.items():
            if path.exists() and path.read_bytes() != data:
                raise InputError(f"{path} exists, and differs; remove it, or name another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in paths.items():
            path.write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return list(paths)


def _named(results: Results, given: str) -> ChosenRun:
    every = [
        (run, ChosenRun(trial, ranking))
        for ranking in results.rankings
        for trial in ranking.trials
        for run in trial.runs
    ]
    found = [(run, c) for run, c in every if run.run.id == given] or [
        (run, c) for run, c in every if run.run.id.startswith(given) or run.run.id.endswith(given)
    ]
    if not found:
        raise InputError(f'no run has the id "{given}"; {_IDS}')
    if len({choice.trial.folder for _, choice in found}) > 1:
        listing = "".join(f"\n  {run.folder}" for run, _ in found[:8])
        raise InputError(f'"{given}" names {len(found)} runs; give one id and one folder:{listing}')
    return found[0][1]


def _standing(choice: ChosenRun) -> Iterator[str]:
    """Why this run is exported, and what speaks against it."""
    trial, row = choice.trial, choice.trial.row
    yield f"This is {choice} (run {row.id})."
    if row.source == "simulated":
        yield "Warning: it was simulated, so no engine has run these settings. Measure them first."
    if trial is (winner := choice.ranking.winner):
        yield from (choice.ranking.answer, *choice.ranking.caveats)
    elif winner:
        yield f"It is not the winner, which is {winner.label} (run {winner.row.id})."
    else:
        yield f"There is no winner. {choice.ranking.answer}"
    for finding in (finding for finding in row.findings if finding.severity == "invalid"):
        yield f"Warning: the run is invalid ({finding.code}). {finding.message}"
    if row.meets_slo is False or not row.sustained:
        yield f"Warning: it {'misses the SLO' if row.sustained else 'was overloaded'}."
    if choice.ranking.sizing is None:
        yield "It is one copy of what was measured, since no --traffic was given."
    elif row.copies_needed is None:
        yield "Warning: this run sizes no fleet, so it is one copy, whatever the traffic needs."
    elif trial is not winner:
        yield f"Its own fleet is {fleet_text.answer(row)}"


def _with_header(export: Export, name: str) -> Export:
    """The notes stay with the file, for whoever deploys it."""
    wrapper = textwrap.TextWrapper(98, "- ", "  ", break_long_words=False, break_on_hyphens=False)
    notes = (line for note in _lines(export.notes) for line in wrapper.wrap(note))
    lines = ["Written by pertoken export.", *notes, "", *_lines(export.steps)]
    header = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return export._replace(files=export.files | {name: header + export.files[name]})


def _lines(texts: Iterable[str]) -> list[str]:
    """Each on one line, since YAML ends a comment at any kind of line break."""
    return [" ".join(shown(text).split()) for text in texts]
