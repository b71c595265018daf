"""What `run` and `tune` share: reading the study and its limits, and showing the outcome."""

import re
from collections.abc import Sequence
from pathlib import Path

from pertoken import catalog, report
from pertoken.cli import INTERRUPTED
from pertoken.cli.output import note, out, print_error, print_json
from pertoken.cli.results import note_prices
from pertoken.deploy.placement import tally
from pertoken.errors import InputError, PertokenError
from pertoken.report.terminal import render
from pertoken.results.loader import load_results
from pertoken.spec.study import Study
from pertoken.spec.values import parse_seconds
from pertoken.store import RunFolder
from pertoken.study.budget import Limits
from pertoken.study.preview import HostPreview
from pertoken.study.reader import read_study
from pertoken.study.rehearsal import simulated
from pertoken.study.runner import Outcome

PAGE = "report.html"


def read(file: Path, simulate: bool, speed_up: float, *, speed_up_given: bool) -> Study:
    """The study, or with `simulate` its rehearsal on the simulator."""
    study = read_study(file)
    if simulate:
        hosts, study = study.hosts, simulated(study, speed_up)
        for name, host in hosts.items():
            if variables := ", ".join(host.env):
                note(f'the simulator does not model the env of host "{name}": {variables}')
    elif speed_up_given:
        note("--speed-up has no effect without --simulate, so this is not a rehearsal.")
    return study


def note_study_prices(study: Study, previews: Sequence[HostPreview] = ()) -> None:
    """Check the prices against the GPUs that a dry run found, or else the declared ones."""
    kinds = {name: host.gpu and catalog.kind(host.gpu) for name, host in study.hosts.items()}
    for host in (host for host in previews if host.assignments):
        kinds[host.name] = tally(host.assignments[0].assignment.devices[0], 1)[0].kind
    note_prices(study.report_settings, list(kinds.items()))


def limits(usd: str | None, time: str | None) -> Limits:
    if usd is not None and not re.fullmatch(r"\$?(\d+\.?\d*|\.\d+)", usd):
        raise InputError(f'--max-cost takes dollars, like 12.50, not "{usd}"')
    return Limits(
        usd=None if usd is None else float(usd.lstrip("$")),
        seconds=None if time is None else parse_seconds(time),
    )


def show(
    outcome: Outcome, folder: Path, as_json: bool, tabled: Sequence[RunFolder] | None = None
) -> bool:
    """Print the rows and write the page. Returns whether every run is whole and valid.

    The terminal shows only the runs that are `tabled`, if those are given.
    """
    results = load_results(outcome.folders)
    if as_json:
        print_json(results.rows)
    elif results.runs:
        out.print(render(load_results(tabled) if tabled else results))
    for damage in results.skipped:
        note(f"skipped: {damage}")
    if results.runs:
        try:
            report.write(results, folder / PAGE)
            note(f"Wrote {folder / PAGE}, beside the runs.")
        except PertokenError as error:
            note(f"The runs are in {folder}. {error}")
    return not results.skipped and all(row.valid for row in results.rows)


def exit_status(outcome: Outcome, *, sound: bool) -> int:
    """Print what went wrong, last of all."""
    for reason in outcome.errors:
        print_error(reason)
    if outcome.interrupted or outcome.errors:
        note("Run it again to measure what is missing.")
    for reason in outcome.still_billing:  # It is said again, so that the report does not bury it.
        print_error(reason)
    faults = outcome.errors or outcome.still_billing or not sound
    return INTERRUPTED if outcome.interrupted else int(bool(faults))
