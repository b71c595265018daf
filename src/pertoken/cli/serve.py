from pathlib import Path
from typing import Annotated

import typer

from pertoken.cli import flags


def command(
    file: flags.StudyFile = Path("study.yaml"),
    deployment: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Which one, by its number in a dry run.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The port to listen on. Default: a free one."),
    ] = None,
    compose: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Start nothing; write files for Docker Compose here."),
    ] = None,
) -> None:
    """Bring one deployment up behind its balancer, until interrupted."""
    from pertoken.cli.display import progress_display
    from pertoken.cli.output import note
    from pertoken.study.reader import read_study
    from pertoken.study.serving import serve, write_compose

    study = read_study(file)
    with progress_display() as listener:
        if compose is None:
            serve(study, listener, lambda url: print(url, flush=True), number=deployment, port=port)
        port = port or 8000
        written = write_compose(study, listener, compose, number=deployment, port=port)
    note(f"Wrote {' and '.join(map(str, written))}.")
    note(f"Run `docker compose up` in that folder, and send requests to http://127.0.0.1:{port}")
