"""The controller's side of a host that has `acquire` or `release` commands."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import msgspec

from pertoken import store
from pertoken.deploy.reaper_link import ReaperProcess
from pertoken.errors import HostError, InputError
from pertoken.progress import HostProgress
from pertoken.spec.host import Host
from pertoken.spec.study import Study
from pertoken.study import quality_plan, rental_reaper
from pertoken.study.rental_reaper import Lease, RentalEvent, command_text, still_billing
from pertoken.units import duration_text

COLLECT_SECONDS = RELEASE_SECONDS = 600.0
# For a connection that is being ended at either limit.
_SPARE_SECONDS = 300.0


def check_commands(study: Study) -> None:
    """Refuse, before any machine is rented, a command that could not do its work."""
    quality_plan.check_before_renting(study)
    owners: dict[tuple[str, ...], str] = {}
    for name in study.used_hosts:
        host = study.hosts[name]
        for key, words in _commands(host).items():
            program = rental_reaper.expanded(words)[0]
            if not shutil.which(study.folder / program if "/" in program else program):
                raise InputError(
                    f'host "{name}": {key} runs "{program}", which is not a program on this '
                    "machine; install it, or give the path of an executable file"
                )
        if host.release and (other := owners.setdefault(host.release, name)) != name:
            raise InputError(
                f'hosts "{other}" and "{name}" have the same release command, so the first to '
                "finish would end the other; give each machine a name of its own"
            )


def describe(study: Study) -> Iterator[str]:
    """The commands, as a dry run shows them."""
    for name in study.used_hosts:
        if commands := _commands(study.hosts[name]):
            yield f"Host {name} is rented with commands that a dry run does not run:"
            yield from (f"  {key}: {command_text(words)}" for key, words in commands.items())
            yield ""
    try:
        check_commands(study)
    except InputError as error:
        yield f"The study cannot start yet: {error}\n"


def _commands(host: Host) -> dict[str, tuple[str, ...]]:
    return {key: words for key in ("acquire", "release") if (words := getattr(host, key))}


class Rental:
    """Once `begin` has been called, the host is released, whether or not `end` ever is."""

    def __init__(
        self, study: Study, name: str, progress: HostProgress, stop: threading.Event
    ) -> None:
        self._host, self._progress, self._stop = study.hosts[name], progress, stop
        # Another study may have another name for this machine, but not another command.
        self._reminder = study.folder / f"RENTED-{store.settings_hash(self._host.release)}.txt"
        self._lease = Lease(
            name=name,
            host=self._host,
            folder=str(study.folder),
            reminder=str(self._reminder),
            controller=os.getpid(),
            collect_seconds=COLLECT_SECONDS,
            release_seconds=RELEASE_SECONDS,
        )
        self._files = ExitStack()
        self._reaper: ReaperProcess | None = None
        self._collects = False
        # The time.monotonic() at which it began.
        self.began: float | None = None
        # The message that says so, if the release failed.
        self.still_billing: str | None = None

    def skip(self) -> None:
        self._progress.note("it has nothing left that it could measure, so it is not acquired")
        if self._reminder.exists():
            self._progress.note(
                "an earlier study left it unreleased, so it may be STILL BILLING; see "
                f"{self._reminder}, and delete that file once the machine is gone"
            )

    def begin(self) -> None:
        if self._host.acquire and self._stop.is_set():
            raise HostError("interrupted")
        if self._host.release:
            lock = self._lock_reminder()
            lease = {rental_reaper.VARIABLE: msgspec.json.encode(self._lease).decode()}
            self._reaper = ReaperProcess(rental_reaper.__file__, lease, [lock])
        else:
            self._progress.note("it has no release command, so it bills until you stop it")
        self.began = time.monotonic()
        if self._host.acquire:
            journal = self._reaper.journal if self._reaper else None
            try:
                rental_reaper.run_command(
                    self._host.acquire, self._lease.folder, journal, self._watch
                )
            except HostError as error:
                raise HostError(f"its acquire command {error}") from None

    def collect_before_release(self, results: Path | None) -> None:
        """Have the host's runs copied to `results` first. None means that none is left there."""
        self._collects = results is not None
        if self._reaper:
            folder = str(results.absolute()) if results else ""
            rental_reaper.record(self._reaper.journal, RentalEvent(collect_to=folder))

    def end(self) -> None:
        if self._reaper is None:
            return
        text = "releasing the machine"
        if self._collects:
            longest = duration_text(COLLECT_SECONDS)
            text = f"collecting its runs, for up to {longest}, and then {text}"
        self._progress.phase(text)
        limit = COLLECT_SECONDS + RELEASE_SECONDS + _SPARE_SECONDS
        with self._files, self._reaper.finished(limit):
            # This only reads the outcome, unless the reaper failed.
            notes, failure = rental_reaper.finish(self._lease, self._reaper.journal)
        self._reaper = None
        for note in notes:
            self._progress.note(note)
        if failure:
            self.still_billing = still_billing(self._lease, failure)
            self._progress.alarm(self.still_billing)
        else:
            self._progress.note("released")

    def leave(self) -> None:
        """Say what becomes of the machine, when the user will not wait for it."""
        if self._reaper:
            self._progress.alarm(
                f'host "{self._lease.name}" is being released in the background. It bills until '
                f"{self._reminder} is gone; if that stays, run:\n  "
                + command_text(self._host.release)
            )

    def _watch(self, line: str) -> None:
        if self._stop.is_set():
            raise HostError("was interrupted")
        self._progress.phase(f"acquiring the machine{line and ': '}{line}")

    def _lock_reminder(self) -> int:
        """Wait for the reminder's lock, or an earlier study could release the machine mid-run."""
        while True:
            with ExitStack() as attempt:
                try:
                    file = attempt.enter_context(self._reminder.open("a", encoding="utf-8"))
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    file.truncate(0)
                    reason = "pertoken is using it, or could not release it."
                    print(still_billing(self._lease, reason), file=file, flush=True)
                except BlockingIOError:
                    self._progress.phase("waiting for another pertoken to release the machine")
                except OSError as error:
                    raise HostError(f"cannot write {self._reminder}: {error.strerror}") from None
                else:
                    self._files.push(attempt.pop_all())
                    return file.fileno()
            if self._stop.wait(0.5):
                raise HostError("interrupted")
