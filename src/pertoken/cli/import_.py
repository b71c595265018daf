from pathlib import Path
from typing import Annotated

import typer


def command(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Files, or folders to search.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The results folder.")
    ],
    gpu: Annotated[str | None, typer.Option(help="The GPU that served, like h100.")] = None,
    gpu_count: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="How many GPUs are paid for.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model that was served.")] = None,
) -> None:
    """Store other tools' results as runs. It reads vLLM, SGLang, GuideLLM, AIPerf and more."""
    import shlex

    from pertoken.cli.output import note, print_error, shown
    from pertoken.errors import InputError, PertokenError
    from pertoken.importers import import_files
    from pertoken.units import counted

    imported = import_files(files, output, gpu=gpu, gpu_count=gpu_count, model=model)
    for run in imported.runs:
        print(shown(str(output / run.id)))
    for error in imported.errors:
        print_error(error)
    for message in imported.notes:
        note(message)
    if not imported.runs:
        raise typer.Exit(InputError.exit_status)
    runs = counted(len(imported.runs), "run")
    note(f"Imported {runs}. Next: pertoken report {shlex.quote(str(output))} --price GPU=USD")
    if imported.errors:
        raise typer.Exit(PertokenError.exit_status)
