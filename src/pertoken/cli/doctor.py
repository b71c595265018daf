import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pertoken.errors import InputError

if TYPE_CHECKING:
    from pertoken.doctor import HostReport
    from pertoken.doctor.formats import TextSection

_STYLES = {"ok": "green", "low": "yellow", "warning": "yellow", "fault": "bold red"}


def command(
    study: Annotated[
        Path | None, typer.Argument(metavar="[STUDY]", help="Examine this study's hosts.")
    ] = None,
    kernel_log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A saved dmesg, journal or kmsg log.")
    ] = None,
    sysfs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder to read in place of /sys.")
    ] = None,
    nvidia_smi: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Saved output of `nvidia-smi`, alone or with `-q`, `-q -x` or `topo -m`.",
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")] = False,
    prometheus: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a Prometheus text file.")
    ] = None,
    recover: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Show the steps that may recover this stuck GPU."),
    ] = None,
    execute: Annotated[
        bool, typer.Option("--execute", help="Run the steps that affect only that GPU.")
    ] = False,
    accept_host_risk: Annotated[
        bool, typer.Option("--accept-host-risk", help="Allow --execute while other VMs run.")
    ] = False,
    log: Annotated[
        Path, typer.Option(metavar="FILE", help="Where --execute logs what it does.")
    ] = Path("pertoken-recovery.log"),
) -> None:
    """Diagnose this GPU host, a study's hosts, or saved evidence.

    The command changes nothing unless you give --execute and confirm. It exits 1 on a fault.
    """
    from pertoken.cli.output import print_json
    from pertoken.doctor import formats

    if recover is not None:
        if study or kernel_log or nvidia_smi or json or prometheus:
            raise InputError("--recover takes no study, saved output, --json or --prometheus")
        raise typer.Exit(not _recover(recover, sysfs, log if execute else None, accept_host_risk))
    if execute or accept_host_risk:
        raise InputError("--execute and --accept-host-risk need --recover ADDRESS")
    reports = _examine(study, kernel_log, sysfs, nvidia_smi or [])
    if json:
        print_json(formats.json_document(reports))
    else:
        for report in reports:
            _show(report.host, formats.sections(report), formats.verdict(report))
    if prometheus:
        formats.write_prometheus(reports, prometheus)
    if any(report.error or report.faults for report in reports):
        raise typer.Exit(1)


def _examine(
    study: Path | None, log: Path | None, sysfs: Path | None, outputs: list[Path]
) -> list["HostReport"]:
    from pertoken import doctor

    saved = log or sysfs or outputs
    if study and saved:
        raise InputError("give a study or saved evidence, not both")
    if study:
        from pertoken.study.diagnosis import diagnose_hosts
        from pertoken.study.reader import read_study

        return diagnose_hosts(read_study(study))
    return [doctor.examine_saved(log, sysfs, outputs) if saved else doctor.examine()]


def _recover(address: str, sysfs: Path | None, log: Path | None, accepted: bool) -> bool:
    """Returns whether the GPU is healthy in the end. Without a log, it only shows the plan."""
    from pertoken.cli.output import err, out, shown
    from pertoken.doctor import formats, pci, recovery, recovery_plan
    from pertoken.observe.kernel import pci_address

    plan = recovery_plan.for_card(address, sysfs or pci.SYSFS)
    address, refusal = plan.card.address, plan.refusal(accept_host_risk=accepted)
    sections = formats.recovery_sections(plan)
    _show(f"Recovery of {address}", sections, recovery_plan.NO_CONFIRMED_FIX)
    if log is None:
        outlook = f"would refuse: {refusal}" if refusal else "runs the steps that are not skipped"
        out.print(shown(f"Nothing was changed. --execute {outlook}."), soft_wrap=True)
        return plan.bus_state() in ("responds", "unknown")
    if refusal:
        raise InputError(f"refused: {refusal}")
    err.print(f"Any step can hang this host. To go on, type {address}: ", end="", soft_wrap=True)
    if pci_address(sys.stdin.buffer.readline(100).decode(errors="replace")) != address:
        raise InputError("not confirmed, so nothing was changed")
    # A dropped SSH session must not end the recovery before it has restored the card's settings.
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    err.print(shown(f"Logging to {log}"), soft_wrap=True)
    return recovery.recover(
        plan, log, lambda line: print(shown(line), flush=True), accept_host_risk=accepted
    )


def _show(title: str, sections: Iterable["TextSection"], verdict: str) -> None:
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    from pertoken.cli.output import out, shown

    out.print(shown(title), style="bold underline", soft_wrap=True)
    for heading, rows in sections:
        if not rows:
            continue
        out.print(f"\n{heading}", style="bold")
        if out.is_terminal:
            table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            for label, text in rows:
                table.add_row(Text(label, _STYLES.get(label, "")), Text(shown(text)))
            out.print(Padding(table, (0, 0, 0, 2), expand=False))
            continue
        width = max(len(label) for label, _ in rows)
        for label, text in rows:  # Piped lines are not wrapped, so that grep finds them.
            lines = shown(text).replace("\n", "\n" + " " * (width + 4))
            out.print(f"  {label:{width}}  {lines}", soft_wrap=True)
    out.print(f"\n{shown(verdict)}\n", style="bold", soft_wrap=True)
