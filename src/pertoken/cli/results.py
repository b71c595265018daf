"""What the verbs that price runs share: reading results folders, and the notes on prices."""

from collections.abc import Sequence
from pathlib import Path

from pertoken.cli.output import note
from pertoken.errors import InputError
from pertoken.report.text import some
from pertoken.results.analysis import Results
from pertoken.results.loader import load_results
from pertoken.spec.price_lookup import HostGpu, choices, hints
from pertoken.spec.report_settings import ReportSettings


def note_prices(
    settings: ReportSettings, hardware: Sequence[HostGpu], *, chosen: bool = True
) -> list[str]:
    """Say how prices were chosen, and name the keys that look misspelt. Returns those keys."""
    misspelt = hints(settings.prices, hardware)
    for line in [*misspelt.values(), *(choices(settings.prices, hardware) if chosen else ())]:
        note(line)
    return list(misspelt)


def note_prices_of(results: Results, flags: Sequence[str], *, chosen: bool = True) -> None:
    """As `note_prices`, and name each other --price among `flags` that no run used."""
    misspelt = note_prices(results.report_settings, results.hardware, chosen=chosen)
    typed = {text.rpartition("=")[0].strip() for text in flags}.difference(misspelt)
    if unused := [key for key in results.unused_prices if key in typed]:
        found = some((row.gpu for row in results.rows if row.gpu), 10)
        found = found or "unknown; name them with --gpu when you measure or import"
        note(f"No run is priced by {', '.join(unused)}. The runs' GPUs are {found}.")


def read_folders(folders: list[Path], settings: ReportSettings) -> Results:
    results = load_results(folders, settings)
    for reason in results.skipped:
        note(f"Skipped: {reason}")
    if not results.runs:
        raise InputError(
            f"found no runs to show in {', '.join(map(str, folders))}; store some with "
            "`pertoken run`, `pertoken bench -o` or `pertoken import`"
        )
    return results
