from pathlib import Path
from typing import Annotated

import typer

from pertoken.cli import flags
from pertoken.cli import study_command as shared


def command(
    file: shared.StudyFile = Path("study.yaml"),
    out: shared.Out = None,
    max_time: shared.MaxTime = None,
    max_cost: shared.MaxCost = None,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Keep the precision of weights and KV cache.")
    ] = False,
    force: shared.Force = False,
    simulate: shared.Simulate = False,
    speed_up: shared.SpeedUp = 20,
    as_json: flags.JsonRows = False,
) -> None:
    """Find the cheapest settings that keep the SLO and the answers. Run again, it resumes."""
    from pertoken.cli.display import progress_display
    from pertoken.cli.output import note, shown
    from pertoken.study.runner import default_results
    from pertoken.study.tuning import summary, tune_study

    limits = shared.limits(max_cost, max_time)
    study = shared.read(file, speed_up if simulate else None)
    results = out or default_results(study)
    shared.note_prices(study)
    with progress_display() as listener:
        outcome, tunings, machine_time = tune_study(
            study, results, listener, limits, force=force, lossless=lossless
        )
    tries = (one for tuning in tunings for one in tuning.latest.values())
    shared.show(outcome, results, as_json, [folder for one in tries for folder in one.shown])
    if machine_time:
        lines = (line for tuning in tunings for line in ("", *summary.lines(tuning)))
        text = "\n".join([*lines, machine_time])
        note(text) if as_json else print(shown(text), flush=True)
    # A candidate that crashed or gave worse answers is a result, and no fault.
    found = bool(tunings) and all(tuning.winner is not None for tuning in tunings)
    raise typer.Exit(shared.exit_status(outcome, sound=found))
