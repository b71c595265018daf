from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pertoken.cli import flags
from pertoken.errors import InputError


class ExportFormat(StrEnum):
    COMPOSE = "compose"
    KUBERNETES = "kubernetes"


def command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Results folders.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT", help="The folder for the files.")
    ],
    kind: Annotated[
        ExportFormat, typer.Option("--format", case_sensitive=False, help="What will run it.")
    ] = ExportFormat.COMPOSE,
    run: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A run's id, or the end of it. Default: the winner."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|PATH", help="Where production finds the model's weights."),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The engine's image. Default: the measured one."),
    ] = None,
    max_model_len: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=flags.LARGEST,
            metavar="N",
            help="The most tokens in a request. Default: the measured length.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="[IP:]PORT", help="For Compose: where it listens. Default: 127.0.0.1:8000."
        ),
    ] = None,
    cache_claim: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For Kubernetes: a PersistentVolumeClaim for the model cache. "
            "Default: a folder on each node.",
        ),
    ] = None,
    price: flags.Price = None,
    prices: flags.Prices = None,
    slo: flags.Slo = None,
    traffic: flags.Traffic = None,
    headroom: flags.Headroom = None,
    utilization: flags.Utilization = None,
    bill: flags.Bill = None,
    api_price: flags.ApiPrice = None,
    input_price_ratio: flags.InputPriceRatio = None,
) -> None:
    """Write the winner as a production deployment. Nothing is started."""
    from pertoken.cli.output import note
    from pertoken.cli.results import note_prices_of, read_folders
    from pertoken.spec.report_settings import from_flags
    from pertoken.study import export
    from pertoken.study.restore import Overrides

    if kind is ExportFormat.COMPOSE and cache_claim is not None:
        raise InputError("--cache-claim needs --format kubernetes")
    if kind is ExportFormat.KUBERNETES and listen is not None:
        raise InputError("--listen is for Compose; in Kubernetes, clients use the Service")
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
    note_prices_of(results, price or ())
    choice, overrides = export.choose(results, run), Overrides(model, image, max_model_len)
    if kind is ExportFormat.COMPOSE:
        made = export.as_compose(choice, overrides, "8000" if listen is None else listen)
    else:
        made = export.as_kubernetes(choice, overrides, cache_claim)
    written = export.write_files(output, made.files)
    for line in made.notes:
        note(line)
    note(f"\nWrote {' and '.join(map(str, written))}. In that folder:")
    for step in made.steps:
        note(f"  {step}")
