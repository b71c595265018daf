"""The controller's end of the pipe to one agent."""

import contextlib
import math
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

import pertoken
from pertoken import children, deadlines
from pertoken.agent import messages as m
from pertoken.deadlines import TICK, running_time
from pertoken.deploy import reaper
from pertoken.errors import HostError, ServerError
from pertoken.hosts import ssh
from pertoken.spec.host import Host

AGENT = ("-P", "-m", "pertoken.agent")
Expected = TypeVar("Expected")
Listener = Callable[[m.Progress | m.FileChunk], None]
_DECODER = msgspec.json.Decoder(m.AgentMessage)
_KEPT_ERRORS = 1 << 16


class AgentExitedError(HostError):
    """The host can be reached, but the agent is not running on it."""


class AgentLink:
    """Setting `stop` cancels the agent's work. An agent that falls silent is ended.

    `over_network` has the agent watch for silence too. A local one waits, as it must after Ctrl-Z.
    `end_step` asks the agent to end, if it is in a Slurm step of its own.
    """

    def __init__(
        self,
        argv: Sequence[str],
        stop: threading.Event,
        *,
        name: str = "the agent",
        over_network: bool = False,
        folder: Path | None = None,
        over_ssh: Host | None = None,
        end_step: Callable[[str], None] | None = None,
    ) -> None:
        self._name, self._stop, self._over_ssh = name, stop, over_ssh
        self._over_network = over_network or bool(over_ssh)
        self._limit = deadlines.silence_limit(over_network=self._over_network)
        # By running_time(): its last output, and the start of the wait for it to stop.
        self._heard = self._answered = running_time()
        self._failure: HostError | None = None
        self._inbox: queue.SimpleQueue[m.AgentMessage | HostError | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[m.Command | None] = queue.SimpleQueue()
        self._greeted = threading.Event()
        self._end_step = end_step
        self._step: str | None = None
        self._closed = False
        self._errors, self._errors_ended = b"", threading.Event()
        try:
            self._process = subprocess.Popen(
                ssh.command(over_ssh, argv) if over_ssh else argv,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Ctrl-C is for the controller, which then stops the agent cleanly.
                start_new_session=True,
            )
        except OSError as error:
            raise HostError(f"cannot start {argv[0]}: {error.strerror}") from None
        for work in (self._read, self._read_errors, self._write):
            threading.Thread(target=work, daemon=True).start()

    def send(self, command: m.Command) -> None:
        self._outbox.put(command)

    def ask(
        self, command: m.Command, expected: type[Expected], on_event: Listener = lambda event: None
    ) -> Expected:
        self.send(command)
        return self.receive(expected, on_event)

    def receive(self, expected: type[Expected], on_event: Listener) -> Expected:
        self._answered = running_time()
        while not self._failure:
            try:
                message = self._inbox.get(timeout=TICK)
                self._answered = running_time()
                match message:
                    case m.Progress() | m.FileChunk() as event:
                        on_event(event)
                    case m.Failed(error, of_host):
                        raise HostError(error) if of_host else ServerError(error)
                    case m.Reply(value):
                        return msgspec.convert(value, expected)
                    case HostError() | None as failure:
                        self._failure = failure or self._exit_error()
            except queue.Empty:
                self._check_deadlines()
            except msgspec.ValidationError as error:
                self._failure = self._other_build(error)
        raise self._failure

    def close(self) -> None:
        """Return once the agent has stopped all that it started. Raises HostError if it has not."""
        if self._closed:
            return
        self._closed, self._answered, known = True, running_time(), self._failure
        self._outbox.put(None)
        if not self._greeted.is_set():
            children.terminate(self._process)
            return
        while self._process.poll() is None and not self._check_deadlines():
            time.sleep(TICK / 5)
        # ssh's own failure at this point says nothing about the servers.
        if not self._failure and self._process.returncode not in (0, ssh.FAILED):
            self._failure = self._exit_error()
        if self._failure and not known:
            raise self._failure

    def _other_build(self, error: Exception) -> HostError:
        return HostError(f"{self._name} runs a different build of pertoken: {error}")

    def _exit_error(self) -> HostError:
        children.ends_within(self._process, deadlines.GRACE_SECONDS)
        errors, status = self._end(), self._process.returncode
        if self._over_ssh and status == ssh.FAILED:
            return HostError(ssh.explain(self._over_ssh, errors))
        stderr = children.last_lines(errors, 2)
        return AgentExitedError(f"{self._name} ended with status {status}{stderr and ': '}{stderr}")

    def _end(self) -> str:
        """End the agent, and return its stderr. That stays open until its reaper has finished."""
        if self._end_step and self._step and self._process.poll() is None:
            self._end_step(self._step)
            children.ends_within(self._process, 3 * deadlines.GRACE_SECONDS)
        children.terminate(self._process)
        # A shared SSH connection may hold it open, and the reaper is on another machine.
        limit = 1 if self._over_network else deadlines.START_OR_STOP_SECONDS
        children.wait_until(self._errors_ended.is_set, limit)
        return self._errors.decode(errors="replace")

    def _check_deadlines(self) -> bool:
        """End an agent that is overdue, and return whether it was."""
        if reason := self._overdue():
            left = reaper.PROBLEM.search(self._end())
            self._failure = self._failure or HostError(f"{reason}; {left[0]}" if left else reason)
        return bool(reason)

    def _overdue(self) -> str | None:
        """Why the agent must be ended, if it must."""
        now, cancelled = running_time(), self._stop.is_set()
        silence, longest = now - self._heard, deadlines.START_OR_STOP_SECONDS
        if not self._greeted.is_set():
            if cancelled:
                return "interrupted"
            late = f"{self._name} did not start; does a shell profile wait?"
            return late if silence > longest else None
        limit = self._limit
        # srun can be slow to exit after its agent, and a relay's `stop` is set at every ending.
        if cancelled and not (self._closed and self._over_network):
            limit = min(limit, deadlines.GRACE_SECONDS)
        elif silence > limit and not self._over_network:
            limit = children.allowed_silence(self._process, limit)
        if silence > limit:
            kept = "if the network failed, it finishes its trial, and the next run collects it"
            outcome = f"; {kept}" if self._over_ssh else ", so it was ended"
            return f"{self._name} has been silent for {limit:g} s{outcome}"
        if not (cancelled or self._closed):
            self._answered = now  # A download, a queue or a trial may take any time.
        elif now - self._answered > longest:
            return f"{self._name} did not stop within {longest:g} s, so it was ended"
        return None

    def _note_input(self) -> None:
        self._heard = running_time()

    def _read_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as errors:
            while data := os.read(errors.fileno(), _KEPT_ERRORS):
                self._errors = (self._errors + data)[-_KEPT_ERRORS:]
        self._errors_ended.set()

    def _read(self) -> None:
        """It never stops reading, since srun passes no input on while its output is held up."""
        assert self._process.stdout
        with self._process.stdout as output:
            for line in m.lines(output.fileno(), self._note_input):
                try:
                    self._take(m.decode(line, _DECODER))
                except msgspec.DecodeError as error:
                    self._inbox.put(self._other_build(error))
        self._inbox.put(None)

    def _take(self, message: m.AgentMessage | None) -> None:
        if isinstance(message, m.Greeting) and message.version != pertoken.__version__:
            self._inbox.put(
                HostError(
                    f"the host's python has pertoken {message.version}, and this is "
                    f"{pertoken.__version__}; install the same version there, or leave python: out"
                )
            )
        elif isinstance(message, m.Greeting):
            self._step = message.step
            self._greeted.set()
        elif message and not isinstance(message, m.Heartbeat):
            self._inbox.put(message)

    def _write(self) -> None:
        """Nothing is written before the agent's greeting, or a shell profile could read it."""
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as input:
            while not self._greeted.wait(TICK) and self._process.poll() is None:
                pass
            for command in self._commands():
                input.write(m.encode(command))
                input.flush()

    def _commands(self) -> Iterator[m.Command]:
        cancelled, last_heartbeat = False, -math.inf
        while True:
            if self._stop.is_set() and not cancelled:
                cancelled = True
                yield m.Cancel()
            due = last_heartbeat + self._limit / m.HEARTBEATS_PER_LIMIT
            if self._over_network and time.monotonic() > due:
                last_heartbeat = time.monotonic()
                yield m.Heartbeat(self._limit)
            with contextlib.suppress(queue.Empty):
                if (command := self._outbox.get(timeout=TICK)) is None:
                    return
                yield command
