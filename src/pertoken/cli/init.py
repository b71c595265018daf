from pathlib import Path
from typing import Annotated

import typer

from pertoken.errors import InputError, did_you_mean

EXAMPLES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("examples/*.yaml"))}


def command(
    example: Annotated[
        str,
        typer.Argument(help=f"One of {', '.join(EXAMPLES)}.", autocompletion=lambda: [*EXAMPLES]),
    ] = "quickstart",
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write.")] = Path(
        "study.yaml"
    ),
    force: Annotated[bool, typer.Option("--force", help="Replace that file.")] = False,
) -> None:
    """Write a commented study to start from."""
    import shlex

    from pertoken.cli.output import note
    from pertoken.study.schema import FILE_NAME, schema_text

    if example not in EXAMPLES:
        raise InputError(f'unknown example "{example}"{did_you_mean(example, EXAMPLES)}')
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w" if force else "x", encoding="utf-8") as study:
            study.write(f"# yaml-language-server: $schema={FILE_NAME}\n")
            study.write(EXAMPLES[example].read_text("utf-8"))
        out.with_name(FILE_NAME).write_text(schema_text(), "utf-8")
    except FileExistsError as error:
        raise InputError(f"{error.filename} exists; choose another with -o, or --force") from None
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
    name = "" if out == Path("study.yaml") else f" {shlex.quote(str(out))}"
    note(f"Wrote {out}, and {FILE_NAME} for your editor. Next: pertoken run{name}")
