"""Runs, waits for and ends child processes. No function here waits without a deadline."""

import fcntl
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from subprocess import PIPE, CompletedProcess, Popen
from typing import Any

import psutil

from pertoken import deadlines
from pertoken.deadlines import TICK, running_time
from pertoken.files import plain
from pertoken.redact import scrub


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether the condition came true in time."""
    deadline = running_time() + seconds
    while not condition():
        if running_time() >= deadline:
            return False
        time.sleep(TICK / 5)
    return True


def ends_within(child: Popen[Any], seconds: float) -> bool:
    """Wait for a child that was told to end. If it is suspended, it is continued."""

    def ended() -> bool:
        child.send_signal(signal.SIGCONT)
        return child.poll() is not None

    return wait_until(ended, seconds)


def terminate(child: Popen[Any]) -> None:
    """SIGTERM, SIGCONT, and then SIGKILL. A process stuck in a driver outlives even that."""
    child.terminate()
    if not ends_within(child, deadlines.GRACE_SECONDS):
        child.kill()
        ends_within(child, deadlines.GRACE_SECONDS)


def signal_on_close(pipe: int, pid: int, number: signal.Signals) -> None:
    """Have Linux send this signal when the pipe's other end is closed, or used."""
    if hasattr(fcntl, "F_SETSIG") and not os.isatty(pipe):
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETSIG, number)
            fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def continue_on_close(pipe: int) -> None:
    """If this process is suspended, it would otherwise never learn that its parent is gone."""
    signal_on_close(pipe, os.getpid(), signal.SIGCONT)


def is_suspended(child: Popen[Any]) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    return False


def allowed_silence(child: Popen[Any], limit: float) -> float:
    """`limit` for a child that is suspended, and longer for one that may only be busy.

    No thread sends heartbeats while a library holds Python's global lock, as a tokenizer can, or
    while the process waits for swap or a slow file system.
    """
    return limit if is_suspended(child) else max(limit, deadlines.START_OR_STOP_SECONDS)


class Watchdog:
    """Tells a child that is suspended from one that is only slow, where it sends no heartbeats."""

    def __init__(self, child: Popen[Any]) -> None:
        self._child, self._limit, self._ran = child, deadlines.silence_limit(), running_time()

    def check(self) -> None:
        """Raises TimeoutError once the child has been suspended for the limit of silence."""
        now = running_time()
        if not is_suspended(self._child):
            self._ran = now
        elif now - self._ran > self._limit:
            raise TimeoutError(f"has been suspended for {self._limit:g} s")


def run(
    command: Sequence[str],
    *,
    input: str = "",
    limit: float = math.inf,
    cancelled: Callable[[], bool] = lambda: False,
) -> CompletedProcess[str]:
    """Raises TimeoutError or InterruptedError, with a text that can follow the program's name."""
    # Ctrl-C is for the controller, which then cancels the command.
    child = Popen(
        command, stdin=PIPE, stdout=PIPE, stderr=PIPE, errors="replace", start_new_session=True
    )
    printed: list[str] = []
    done, deadline = threading.Event(), running_time() + limit

    def communicate() -> None:
        printed.extend(child.communicate(input))
        done.set()

    try:
        threading.Thread(target=communicate, daemon=True).start()
        watchdog = Watchdog(child)
        while not done.wait(TICK):
            watchdog.check()
            if cancelled():
                raise InterruptedError("was interrupted")
            if running_time() > deadline:
                raise TimeoutError(f"gave no answer within {limit:g} s")
    finally:
        terminate(child)
    return CompletedProcess(command, child.returncode, *printed)


def last_lines(errors: str, lines: int = 4) -> str:
    """The end of a program's errors. What comes before may be a banner or a profile's noise."""
    found = [line.strip()[:300] for line in plain(errors).splitlines() if line.strip()]
    return scrub("\n".join(found[-lines:]))
