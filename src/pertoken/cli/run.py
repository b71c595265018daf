from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pertoken.cli import flags

if TYPE_CHECKING:
    from pertoken.spec.study import Study
    from pertoken.study.budget import Limits


def command(
    context: typer.Context,
    file: flags.StudyFile = Path("study.yaml"),
    out: flags.Out = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show trials, commands and cost; start nothing.")
    ] = False,
    force: flags.Force = False,
    max_cost: flags.MaxCost = None,
    max_time: flags.MaxTime = None,
    simulate: flags.Simulate = False,
    speed_up: flags.SpeedUp = 20,
    as_json: flags.JsonRows = False,
) -> None:
    """Deploy, load, store and report a study. Run again, it resumes."""
    from pertoken.cli import study_command as shared
    from pertoken.cli.display import progress_display
    from pertoken.study.runner import default_results, run_study

    limits = shared.limits(max_cost, max_time)
    study = shared.read(
        file, simulate, speed_up, speed_up_given=flags.is_given(context, "speed_up")
    )
    results = out or default_results(study)
    if dry_run:
        return _dry_run(study, results, limits, force, as_json)
    shared.note_study_prices(study)
    with progress_display() as listener:
        outcome = run_study(study, results, listener, limits, force=force)
    sound = shared.show(outcome, results, as_json)
    raise typer.Exit(shared.exit_status(outcome, sound=sound))


def _dry_run(study: "Study", results: Path, limits: "Limits", force: bool, as_json: bool) -> None:
    from pertoken.cli import dry_run
    from pertoken.cli import study_command as shared
    from pertoken.cli.display import progress_display
    from pertoken.cli.output import note, print_json, shown
    from pertoken.study import rental
    from pertoken.study.preview import preview

    with progress_display() as listener:
        hosts = preview(study, results, listener, force, limits)
    shared.note_study_prices(study, hosts)
    text = "\n".join([*rental.describe(study), *dry_run.lines(hosts)])
    if as_json:
        assignments = [assignment for host in hosts for assignment in host.assignments]
        previews = [preview for assignment in assignments for preview in assignment.previews]
        note(text)
        print_json([preview.prediction for preview in previews if preview.prediction])
    else:
        print(shown(text))
    raise typer.Exit(any(host.failure for host in hosts))
