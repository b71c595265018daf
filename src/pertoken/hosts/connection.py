"""A connected host: one link, behind which an agent runs on each of its nodes."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from pertoken import files, workloads
from pertoken.agent import messages as m
from pertoken.errors import HostError
from pertoken.hosts.link import AgentLink, Expected
from pertoken.progress import HostProgress
from pertoken.records.run import Run
from pertoken.spec.workload import Workload
from pertoken.store import RunFolder
from pertoken.units import counted

_SHORTEST_QUEUE_NOTED = 2.0


class HostConnection:
    """A queued host has no `nodes` until `allocate` is called."""

    def __init__(
        self, link: AgentLink, opening: m.Open, progress: HostProgress, *, shares_disk: bool
    ) -> None:
        self._link, self._opening, self._progress = link, opening, progress
        self._shares_disk = shares_disk
        self.nodes = self._ask(opening, m.Opened).nodes
        # The time.monotonic() at which a queued host got its nodes.
        self.allocated_at: float | None = None
        # Whether the host may hold the only copy of a finished run.
        self.may_hold_runs = not shares_disk

    def close(self) -> None:
        self._link.close()

    def allocate(self) -> None:
        """Wait for the host's nodes, unless it has them already."""
        if not self.nodes:
            opened = self._ask(replace(self._opening, test_only=False), m.Opened)
            self.nodes, self.allocated_at = opened.nodes, time.monotonic()
            if opened.queue_seconds >= _SHORTEST_QUEUE_NOTED:
                self._progress.note(f"waited {opened.queue_seconds:,.0f} s in the queue")

    def ask_all(self, command: m.NodeCommand, expected: type[Expected]) -> list[Expected]:
        return self.ask_each(dict.fromkeys(range(len(self.nodes)), command), expected)

    def ask_each(
        self, commands: Mapping[int, m.NodeCommand], expected: type[Expected]
    ) -> list[Expected]:
        """Send each node its own command, and wait for all the replies."""
        return self._ask(m.PerNode(dict(commands)), list[expected])  # type: ignore[valid-type]

    def logs(self) -> dict[str, str]:
        return self._ask(m.ReadLogs(), dict[str, str])

    def measure(self, command: m.Measure, folder: RunFolder) -> Run:
        """Measure a trial, whose records end up in `folder` on this machine."""
        if self._shares_disk:
            return self._ask(replace(command, folder=str(folder.path.absolute())), Run)
        job = replace(command.job, workload=self._uploaded(command.job.workload))
        self.may_hold_runs = True
        try:
            run = self._ask(replace(command, job=job), Run, lambda _: folder.path)
        except HostError as error:
            folder.write(replace(command.run, status="interrupted", error=str(error)))
            raise
        folder.write(run)
        self.may_hold_runs = False
        self._ask(m.DeleteSpooled(), object)
        return run

    def collect(self, results: Path, name: str, keep: Callable[[RunFolder], bool]) -> None:
        """Fetch the runs that the host finished after an earlier connection was lost.

        `keep` moves a run to its place in `results`, and says whether it was new.
        """
        if self._shares_disk:
            return
        study = hashlib.sha256(repr((str(results.resolve()), name)).encode()).hexdigest()[:16]
        # It is named like an earlier attempt, so that a half-received run is never reported.
        incoming = results / f".{study}.attempt-0"
        shutil.rmtree(incoming, ignore_errors=True)
        try:
            self._ask(m.Collect(study), object, lambda run_id: incoming / run_id)
            kept = sum(keep(RunFolder(path)) for path in list(incoming.glob("*")))
        finally:
            shutil.rmtree(incoming, ignore_errors=True)
        self.may_hold_runs = False
        self._ask(m.DeleteSpooled(), object)
        if kept:
            runs = counted(kept, "run")
            self._progress.note(f"collected {runs} that finished after the connection was lost")

    def _uploaded(self, workload: Workload) -> Workload:
        """The workload with its file on the host. Each version of a file is sent only once."""
        kind = workloads.kind(workload)
        if kind.path is None:
            return workload
        path = Path(kind.path)
        name = f"{kind.file_hash}-{files.file_name(path.name[-40:])}"
        upload, size = m.Upload(name, secrets.token_hex(8)), path.stat().st_size
        with path.open("rb") as file:
            while not (uploaded := self._ask(upload, str)):
                self._progress.phase(f"sending {path.name}", file.tell() >> 20, size >> 20)
                upload = replace(upload, data=file.read(m.CHUNK_BYTES))
        return kind.with_path(uploaded)

    def _ask(
        self,
        command: m.Command,
        expected: type[Expected],
        folder_of: Callable[[str], Path] | None = None,
    ) -> Expected:
        """`folder_of` says where the files of a run with this id go, if any are expected."""

        def on_event(event: m.Progress | m.FileChunk) -> None:
            if isinstance(event, m.Progress):
                self._progress.phase(event.text, event.done, event.total)
            elif folder_of:
                event.append_to(folder_of(event.run))

        return self._link.ask(command, expected, on_event)
