"""Runs one deployment's services as processes on this node."""

import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pertoken.deploy import images, reaper
from pertoken.deploy.reaper import ReaperTask
from pertoken.deploy.reaper_link import ReaperLink
from pertoken.deploy.service import Service
from pertoken.engines import logs
from pertoken.errors import ServerError
from pertoken.files import MIB, plain
from pertoken.redact import scrub

# How much is kept of each end of a long log.
_LOG_END_BYTES = MIB


class Processes:
    """Owns a private folder. Closing it stops everything that it started."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="pertoken-"))
        self._running: list[tuple[Service, subprocess.Popen[bytes]]] = []
        self._reaper = ReaperLink()
        self._mark = secrets.token_hex(8)
        self._reaper.add(ReaperTask(mark=self._mark, scratch=(str(self.folder),)))

    def close(self) -> None:
        """Raises HostError if something could not be stopped."""
        self._reaper.close()
        for _, process in self._running:
            process.poll()

    @property
    def services(self) -> list[Service]:
        return [service for service, _ in self._running]

    @property
    def groups(self) -> tuple[int, ...]:
        """The services' process groups. A container's is not that of the command that ran it."""
        inside = (
            images.first_process(service.command[0], service.container)
            for service in self.services
            if service.container
        )
        return (*(process.pid for _, process in self._running), *filter(None, inside))

    def link(self, link: Path, target: str) -> None:
        """Make a symbolic link, in a folder of its own that is deleted with the services."""
        self._reaper.add(ReaperTask(scratch=(str(link.parent),)))
        link.parent.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):  # Nodes may share the folder.
            link.symlink_to(target)

    def start(self, service: Service) -> None:
        self._reaper.add(
            ReaperTask(
                cleanup=service.cleanup, container=service.container, scratch=service.scratch
            )
        )
        # podman's own daemons would inherit the mark, and they serve other containers too.
        mark = {} if service.container else {reaper.MARK: self._mark}
        try:
            for path, text in service.files.items():
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(text)
            with self._log_path(service).open("ab") as log:
                process = subprocess.Popen(
                    service.command,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"} | service.env | mark,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            raise ServerError(f"{service.name} cannot start: {error}") from None
        self._reaper.add(ReaperTask(session=(process.pid, reaper.start_time(process.pid))))
        self._running.append((service, process))

    def exited(self) -> dict[str, str]:
        """The services that are no longer running, by name, each with the reason."""
        return {
            service.name: f"{service.name} {_exit_text(status)}: {logs.explain(self.log(service))}"
            for service, process in self._running
            if (status := process.poll()) is not None
        }

    def log(self, service: Service) -> str:
        return scrub(read_log(self._log_path(service)))

    def phase(self, service: Service, phases: Mapping[str, str]) -> str | None:
        """Of the phases, by their regular expressions, the one that its log mentions last."""
        log = read_log(self._log_path(service))
        found = (
            (match.start(), phase)
            for pattern, phase in phases.items()
            for match in re.finditer(pattern, log, re.MULTILINE)
        )
        return max(found, default=(0, None))[1]

    def _log_path(self, service: Service) -> Path:
        return self.folder / f"{service.name}.log"


def read_log(path: Path) -> str:
    """A log, or the beginning and the end of a long one."""
    with path.open("rb") as file:
        data = file.read(_LOG_END_BYTES)
        if path.stat().st_size > 2 * _LOG_END_BYTES:
            file.seek(-_LOG_END_BYTES, os.SEEK_END)
            file.readline()
            data = data.rpartition(b"\n")[0] + b"\n[...]\n"
        return plain((data + file.read(_LOG_END_BYTES)).decode(errors="replace"))


def _exit_text(status: int) -> str:
    if status == -9:
        return "was killed, perhaps because the host ran out of memory"
    return f"ended on signal {-status}" if status < 0 else f"exited with status {status}"
