from pathlib import Path
from typing import Annotated

import typer

from pertoken.cli import flags


def command(
    context: typer.Context,
    file: flags.StudyFile = Path("study.yaml"),
    out: flags.Out = None,
    max_time: flags.MaxTime = None,
    max_cost: flags.MaxCost = None,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Keep the precision of weights and KV cache.")
    ] = False,
    force: flags.Force = False,
    simulate: flags.Simulate = False,
    speed_up: flags.SpeedUp = 20,
    as_json: flags.JsonRows = False,
) -> None:
    """Find the cheapest settings that keep the SLO and the answers. Run again, it resumes."""
    from pertoken.cli import study_command as shared
    from pertoken.cli.display import progress_display
    from pertoken.cli.output import note, shown
    from pertoken.study.runner import default_results
    from pertoken.study.tuning import summary, tune_study

    limits = shared.limits(max_cost, max_time)
    study = shared.read(
        file, simulate, speed_up, speed_up_given=flags.is_given(context, "speed_up")
    )
    results = out or default_results(study)
    shared.note_study_prices(study)
    with progress_display() as listener:
        outcome, tunings, machine_time = tune_study(
            study, results, listener, limits, force=force, lossless=lossless
        )
    tries = (one for tuning in tunings for one in tuning.latest.values())
    shared.show(outcome, results, as_json, [folder for one in tries for folder in one.shown])
    if machine_time:
        lines = (line for tuning in tunings for line in ("", *summary.lines(tuning)))
        text = "\n".join([*lines, machine_time])
        if as_json:
            note(text)
        else:
            print(shown(text), flush=True)
    # A candidate that crashed or gave worse answers is a result, and no fault.
    found = bool(tunings) and all(tuning.winner is not None for tuning in tunings)
    raise typer.Exit(shared.exit_status(outcome, sound=found))
