"""Transfers files between the controller and a host that does not share its disk.

A run is written to a spool folder on the host, and sent as it grows. It stays there until the
controller confirms that it has all of it, so a lost connection loses no data.
"""

import contextlib
import fcntl
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from pertoken import store
from pertoken.agent import messages as m
from pertoken.agent.channel import Channel
from pertoken.errors import HostError, PertokenError
from pertoken.store import RunFolder

_SEND_SECONDS = 0.5


class CommandHandler(Protocol):
    def handle(self, command: m.Command) -> Any: ...

    def close(self) -> object: ...


class FileTransfer:
    """Handles the commands that move files, and passes all others to `handler`."""

    def __init__(self, channel: Channel, handler: CommandHandler) -> None:
        self._channel = channel
        self._handler = handler
        self._cleanup = contextlib.ExitStack()
        self._spool: Path | None = None
        self._undelivered: RunFolder | None = None

    def handle(self, command: m.Command) -> Any:
        match command:
            case m.Collect():
                self._collect(_private("runs") / command.study)
            case m.DeleteSpooled():
                self._delete_spooled()
            case m.Upload():
                return _upload(command)
            case m.Measure(folder=None):
                return self._measure(command)
            case _:
                return self._handler.handle(command)
        return None

    def close(self) -> None:
        with self._cleanup, contextlib.closing(self._handler), contextlib.suppress(PertokenError):
            if self._undelivered and self._undelivered.finished:
                self._undelivered.write_logs(self._handler.handle(m.ReadLogs()))

    def _collect(self, spool: Path) -> None:
        spool.mkdir(exist_ok=True)
        self._wait_for_lock(spool.with_suffix(".lock"))
        self._spool = spool
        self._cleanup.callback(_remove_if_empty, spool)
        for folder in store.find(spool):
            if folder.finished:
                files = sorted(path for path in folder.path.rglob("*") if path.is_file())
                self._send_all(_chunks(folder, files, Counter(), whole=True))

    def _wait_for_lock(self, path: Path) -> None:
        """An agent that lost its controller holds the lock until its servers have stopped."""
        lock = self._cleanup.enter_context(path.open("w"))
        while True:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._channel.progress("waiting for an earlier run's last trial to end")
            except OSError:
                return None  # Some cluster file systems have no locks.
            if self._channel.stop.wait(_SEND_SECONDS) or self._channel.lost:
                raise HostError("interrupted while an earlier run's last trial was still going")

    def _delete_spooled(self) -> None:
        self._undelivered = None
        for folder in self._spool.iterdir() if self._spool else ():
            shutil.rmtree(folder, ignore_errors=True)

    def _measure(self, command: m.Measure) -> Any:
        if self._spool is None:
            scratch = tempfile.TemporaryDirectory(prefix="pertoken-")
            self._spool = Path(self._cleanup.enter_context(scratch))
        self._delete_spooled()
        folder = self._undelivered = RunFolder(self._spool / command.run.id)
        files = [folder.path / name for name in store.LINE_FILES.values()]
        sent, done = Counter[Path](), threading.Event()

        def send_new_lines() -> None:
            while not done.wait(_SEND_SECONDS):
                chunks = _chunks(folder, files, sent)
                while self._channel.clear and (chunk := next(chunks, None)):
                    self._channel.send(chunk)

        sender = threading.Thread(target=send_new_lines, daemon=True)
        sender.start()
        try:
            return self._handler.handle(replace(command, folder=str(folder.path)))
        finally:
            done.set()
            sender.join()
            self._send_all(_chunks(folder, files, sent))

    def _send_all(self, chunks: Iterable[m.FileChunk]) -> None:
        for chunk in chunks:
            if not self._channel.wait_until_clear():
                return
            self._channel.send(chunk)


def _chunks(
    folder: RunFolder, files: Iterable[Path], sent: Counter[Path], *, whole: bool = False
) -> Iterator[m.FileChunk]:
    """The data not sent yet, in whole lines, so that several nodes can append to one file."""
    for path in files:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(sent[path])
            while data := file.read(m.CHUNK_BYTES) + file.readline():
                ended = data if whole else data[: data.rfind(b"\n") + 1]
                sent[path] += len(ended)
                if ended:
                    yield m.FileChunk(folder.path.name, str(path.relative_to(folder.path)), ended)
                if len(ended) < len(data):
                    break


def _upload(command: m.Upload) -> str:
    path = _private("files") / command.name
    draft = path.with_name(f".{command.sender}")
    if command.data is not None:
        with draft.open("ab") as file:
            file.write(command.data)
        if not command.data:
            draft.replace(path)
    return str(path) if path.exists() else ""


def _private(name: str) -> Path:
    root = Path.home() / ".cache/pertoken"
    root.mkdir(0o700, parents=True, exist_ok=True)
    (root / name).mkdir(0o700, exist_ok=True)
    return root / name


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
