from pathlib import Path
from typing import Annotated

import typer

from pertoken.cli import flags


def command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Results folders.")],
    price: flags.Price = None,
    prices: flags.Prices = None,
    slo: flags.Slo = None,
    utilization: flags.Utilization = None,
    bill: flags.Bill = None,
    traffic: flags.Traffic = None,
    headroom: flags.Headroom = None,
    api_price: flags.ApiPrice = None,
    input_price_ratio: flags.InputPriceRatio = None,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Also write .html, .xlsx, .md, .csv, .json, .png or .svg. "
            "An image named like 'charts/{chart}.svg' gives each chart its own file.",
        ),
    ] = None,
    as_json: flags.JsonRows = False,
) -> None:
    """Price and show stored runs. Nothing is measured again."""
    from pertoken import report
    from pertoken.cli.output import note, out, print_json
    from pertoken.cli.results import note_prices_of, read_folders
    from pertoken.report.terminal import render
    from pertoken.report.text import some
    from pertoken.spec.report_settings import from_flags

    for path in output or ():
        report.check(path)
    settings = from_flags(
        price or (),
        prices,
        slo or (),
        utilization=utilization,
        bill=bill,
        api_price=api_price,
        input_price_ratio=input_price_ratio,
        traffic=traffic,
        headroom=headroom,
    )
    results = read_folders(folders, settings)
    # The report itself says how each price was chosen, under "Prices".
    note_prices_of(results, price or (), chosen=as_json)
    written = [file for path in output or () for file in report.write(results, path)]
    if as_json:
        print_json(results.rows)
    else:
        out.print(render(results))
    if written:
        note(f"Wrote {some(map(str, written), 8)}")
