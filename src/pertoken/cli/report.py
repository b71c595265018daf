from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pertoken.cli import flags
from pertoken.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pertoken.results.analysis import Results
    from pertoken.spec.price_lookup import HostGpu
    from pertoken.spec.report_settings import ReportSettings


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


def note_prices(
    settings: "ReportSettings", hardware: "Sequence[HostGpu]", *, chosen: bool = True
) -> list[str]:
    """Say how prices were chosen, and name the keys that look misspelt. Returns those keys."""
    from pertoken.cli.output import note
    from pertoken.spec.price_lookup import choices, hints

    misspelt = hints(settings.prices, hardware)
    for line in [*misspelt.values(), *(choices(settings.prices, hardware) if chosen else ())]:
        note(line)
    return list(misspelt)


def note_prices_of(results: "Results", flags: "Sequence[str]", *, chosen: bool = True) -> None:
    """As `note_prices`, and name each other --price among `flags` that no run used."""
    from pertoken.cli.output import note
    from pertoken.report.text import some

    misspelt = note_prices(results.report_settings, results.hardware, chosen=chosen)
    typed = {text.rpartition("=")[0].strip() for text in flags}.difference(misspelt)
    if unused := [key for key in results.unused_prices if key in typed]:
        found = some((row.gpu for row in results.rows if row.gpu), 10)
        found = found or "unknown; name them with --gpu when you measure or import"
        note(f"No run is priced by {', '.join(unused)}. The runs' GPUs are {found}.")


def read_folders(folders: list[Path], settings: "ReportSettings") -> "Results":
    from pertoken.cli.output import note
    from pertoken.results.loader import load_results

    results = load_results(folders, settings)
    for reason in results.skipped:
        note(f"Skipped: {reason}")
    if not results.runs:
        raise InputError(
            f"found no runs to show in {', '.join(map(str, folders))}; store some with "
            "`pertoken run`, `pertoken bench -o` or `pertoken import`"
        )
    return results
