from pathlib import Path
from typing import Annotated

import typer

from pertoken.cli import flags
from pertoken.errors import InputError


def command(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The earlier results folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later results folder.")],
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIGURE=SHARE",
            help="Exit 1 if a row key got this much worse, like output_throughput=5%.",
        ),
    ] = None,
    price: flags.Price = None,
    prices: flags.Prices = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE.md", help="Also write it as Markdown."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Say what changed beyond noise between two results folders."""
    from pertoken import report
    from pertoken.cli.output import note, out, print_json
    from pertoken.cli.results import read_folders
    from pertoken.report.comparison import as_data, as_markdown, render
    from pertoken.results.compare import compare, parse_gates
    from pertoken.spec.report_settings import from_flags

    if output and output.suffix.lower() != ".md":
        raise InputError(f"{output}: a comparison is written as Markdown; name a file like diff.md")
    gates, settings = parse_gates(fail_on or ()), from_flags(price or (), prices)
    comparison = compare(read_folders([base], settings), read_folders([new], settings), gates)
    if output:
        note(f"Wrote {report.save(output, as_markdown(comparison))}")
    if as_json:
        print_json(as_data(comparison))
    else:
        out.print(render(comparison))
    raise typer.Exit(bool(comparison.failures))
