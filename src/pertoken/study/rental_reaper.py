"""Collects a rented host's runs and releases it when its input closes, even after `kill -9`.

It runs as a script, like the reaper of the servers. No other code releases a host, so every run
tests the path that a crash depends on.
"""

import os
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from subprocess import DEVNULL, Popen

import msgspec

from pertoken import children, deadlines, redact
from pertoken.children import last_lines
from pertoken.deploy import reaper
from pertoken.errors import HostError
from pertoken.hosts.backends import BACKENDS
from pertoken.progress import HostProgress, ProgressListener
from pertoken.spec.host import Host
from pertoken.study.stored_runs import StudyRuns

# The variable that holds the Lease. It may have secrets, so it is not written to the journal.
VARIABLE = "PERTOKEN_LEASE"


class Lease(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    host: Host
    # The study's folder, where the commands run.
    folder: str
    # A file that exists, and is locked, until the host is released.
    reminder: str
    controller: int
    collect_seconds: float
    release_seconds: float


class RentalEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of the journal."""

    # A command that was started: its process id, and its start time.
    command: tuple[int, float | None] | None = None
    # The results folder that lacks some of the host's runs, or "" once none does.
    collect_to: str | None = None
    note: str | None = None
    # Why the release command failed, or "" if it succeeded.
    failure: str | None = None


def main(journal: int) -> None:
    lease = msgspec.json.decode(os.environ.pop(VARIABLE), type=Lease)
    redact.remember(lease.host)
    reaper.wait_for_parent()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # A command would inherit an ignored signal.
    if any(event.failure is not None for event in reaper.read_journal(journal, RentalEvent)):
        return  # This is the standby, and the reaper had finished.
    notes, failure = finish(lease, journal)
    if os.getppid() != lease.controller:
        ending = still_billing(lease, failure) if failure else f"{lease.name}: released"
        with suppress(OSError):
            lines = [*(f"{lease.name}: {note}" for note in notes), ending]
            print(redact.shown("\n".join(lines)), file=sys.stderr, flush=True)


def finish(lease: Lease, journal: int) -> tuple[list[str], str]:
    """Do what the journal says is left. Returns notes, and why the release failed if it did."""
    events = reaper.read_journal(journal, RentalEvent)
    if not any(event.failure is not None for event in events):
        results = ""
        for event in events:
            results = results if event.collect_to is None else event.collect_to
            if event.command:
                _stop_orphan(*event.command)
        if results:
            _collect(lease, results, journal)
        reaper.write_journal(journal, RentalEvent(failure=_release(lease, journal)))
        events = reaper.read_journal(journal, RentalEvent)
    return [event.note for event in events if event.note], events[-1].failure or ""


def command_text(words: Sequence[str]) -> str:
    return redact.scrub(shlex.join(redact.without_secrets(tuple(words))))


def still_billing(lease: Lease, reason: str) -> str:
    return (
        f'host "{lease.name}" is STILL BILLING, unless it is gone already: {reason}\n'
        f"Release it yourself, in {lease.folder}:\n  {command_text(lease.host.release)}"
    )


def expanded(words: Sequence[str]) -> list[str]:
    return [f"{Path.home()}{word[1:]}" if word.startswith("~/") else word for word in words]


def run_command(
    words: Sequence[str], folder: str, journal: int | None, watch: Callable[[str], None]
) -> None:
    """`watch` gets the last line of output while it runs, and may raise to end it."""
    # A pipe would be held open by a daemon that it starts, and would break if this process died.
    with tempfile.TemporaryFile() as output:

        def tail(lines: int) -> str:
            start = max(os.fstat(output.fileno()).st_size - (1 << 14), 0)
            text = os.pread(output.fileno(), 1 << 14, start).decode(errors="replace")
            # A secret is not recognised in a line that is only partly written.
            whole = text if child.poll() is not None else text.rpartition("\n")[0]
            return last_lines(redact.scrub(whole), lines)

        try:
            child = Popen(
                expanded(words),
                cwd=folder,
                stdin=DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise HostError(f"could not start: {error.strerror}") from None
        try:
            record(journal, RentalEvent(command=(child.pid, reaper.start_time(child.pid))))
            while child.poll() is None:
                watch(tail(1))
                time.sleep(deadlines.TICK)
        finally:
            if child.poll() is None:
                _stop_group(child.pid, lambda: child.poll() is not None)
        if child.returncode:
            raise HostError(f"ended with status {child.returncode}\n{tail(4)}".strip())


def record(journal: int | None, event: RentalEvent) -> None:
    """A full disk must not keep the host from being released."""
    if journal is not None:
        with suppress(OSError):
            reaper.write_journal(journal, event)


def _stop_orphan(pid: int, started: float | None) -> None:
    """An acquire that outlived the controller could create the machine after its release."""

    def ended() -> bool:
        return not reaper.is_running(pid, started)

    if not ended():
        _stop_group(pid, ended)


def _stop_group(pid: int, ended: Callable[[], bool]) -> None:
    """Only the command's own group is ended, since release may need a daemon that it started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(OSError):
            os.killpg(pid, number)
        children.wait_until(ended, deadlines.GRACE_SECONDS)


def _collect(lease: Lease, results: str, journal: int) -> None:
    stop, listener = threading.Event(), _JournalListener(journal)
    timer = threading.Timer(lease.collect_seconds, stop.set)
    timer.start()
    backend = BACKENDS[lease.host.kind](lease.host, stop)
    progress = HostProgress(listener, lease.name)
    try:
        backend.wait_until_up(deadlines.silence_limit(over_network=True))
        with closing(backend.connect(Path(lease.folder), progress)) as connection:
            runs = StudyRuns(Path(results), force=False)
            connection.collect(runs.results, lease.name, runs.collect)
    except Exception as error:  # Nothing may keep the host from being released.
        progress.note(f"a run that it may have finished could not be collected: {error}")
    finally:
        timer.cancel()


def _release(lease: Lease, journal: int) -> str:
    deadline = deadlines.running_time() + lease.release_seconds

    def check_time(line: str) -> None:
        if deadlines.running_time() > deadline:
            raise HostError(f"did not end within {lease.release_seconds:g} s\n{line}".strip())

    try:
        run_command(lease.host.release, lease.folder, journal, check_time)
    except (HostError, OSError) as error:
        return f"its release command {error}"
    with suppress(OSError):
        Path(lease.reminder).unlink()
    return ""


class _JournalListener(ProgressListener):
    def __init__(self, journal: int) -> None:
        self._journal = journal

    def note(self, text: str) -> None:
        record(self._journal, RentalEvent(note=redact.scrub(text)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
