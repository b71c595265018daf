"""The agent's end of the pipe. Threads read and write, so that work never waits for the network."""

import contextlib
import math
import os
import queue
import signal
import threading
import time

import msgspec

from pertoken import children, deadlines
from pertoken.agent import messages
from pertoken.agent.messages import Cancel, Command, Heartbeat, LeaveBarrier, Message
from pertoken.deadlines import running_time

_TICK = 0.02
_BACKLOG = 4


class Channel:
    """Takes over stdin and stdout, so that no library or child process can use them.

    When the input closes, the controller is dead and all work stops. But if heartbeats were
    missed first, the network was at fault, and the current command is finished.
    """

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._barrier_exits: queue.SimpleQueue[LeaveBarrier] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._ended = False
        # Why it ended, if the controller did not ask for that.
        self.exit_reason = ""
        self._silence_limit = math.inf
        self._last_input, self._gap_ended = running_time(), -math.inf
        self._input, self._output = os.dup(0), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        # The input would not do, since each of the controller's heartbeats would continue it too.
        children.continue_on_close(self._output.fileno())
        for work in (self._read, self._write, self._keep_time):
            threading.Thread(target=work, daemon=True).start()

    @property
    def lost(self) -> bool:
        """Whether the controller is gone. Once true, it stays true."""
        if not self._ended and running_time() - self._last_input > self._silence_limit:
            self._ended = True
            self.exit_reason = (
                f"it heard nothing from pertoken for {self._silence_limit:g} s; "
                "the next run collects a trial that it finished"
            )
        return self._ended

    def is_cancelled(self) -> bool:
        """Whether work that only the controller can use should stop."""
        return self.stop.is_set() or self.lost

    @property
    def clear(self) -> bool:
        """Whether more could be sent without piling up."""
        return self._outbox.qsize() < _BACKLOG and not self._is_gap(self._last_input)

    def send(self, message: Message) -> None:
        if not self._ended:
            self._outbox.put(message)

    def progress(self, text: str, done: int | None = None, total: int | None = None) -> None:
        self.send(messages.Progress(text, done, total))

    def next_command(self) -> Command | None:
        while not self.lost:
            with contextlib.suppress(queue.Empty):
                return self._commands.get(timeout=10 * _TICK)
        return None

    def wait_at_barrier(self) -> float | None:
        """The time at which all nodes leave the barrier, or None if one has dropped out."""
        while not self.is_cancelled():
            with contextlib.suppress(queue.Empty):
                return self._barrier_exits.get(timeout=10 * _TICK).at
        return None

    def wait_until_clear(self) -> bool:
        while not (self.lost or self.clear):
            time.sleep(_TICK)
        return not self._ended

    def end_on_signal(self, number: int, frame: object) -> None:
        self.exit_reason = f"it received {signal.Signals(number).name}"
        self._ended = True
        self.stop.set()

    def _is_gap(self, since: float) -> bool:
        return running_time() - since > self._silence_limit / messages.GAPS_PER_LIMIT

    def _note_input(self) -> None:
        now = running_time()
        if self._is_gap(self._last_input):
            self._gap_ended = now
        self._last_input = now

    def _read(self) -> None:
        decoder = msgspec.json.Decoder(Command)
        try:
            for line in messages.lines(self._input, self._note_input):
                self._take(messages.decode(line, decoder))
        finally:
            # A connection that recovers just before it closes delivers its delayed heartbeats.
            after_gap = self._gap_ended > -math.inf and not self._is_gap(self._gap_ended)
            self._ended = True
            if not (self._is_gap(self._last_input) or after_gap):
                self.stop.set()

    def _take(self, command: Command | None) -> None:
        if isinstance(command, Heartbeat):
            self._silence_limit = command.silence_limit
        elif isinstance(command, Cancel):
            self.stop.set()
        elif isinstance(command, LeaveBarrier):
            self._barrier_exits.put(command)
        elif command:
            self._commands.put(command)

    def _keep_time(self) -> None:
        """Send heartbeats, and exit if work goes on long after the controller has left."""
        last_heartbeat = last_needed = running_time()
        while running_time() - last_needed < deadlines.START_OR_STOP_SECONDS:
            time.sleep(2 * deadlines.TICK)
            now, abandoned = running_time(), self._ended and self.stop.is_set()
            if not abandoned:
                last_needed = now
            if now - last_heartbeat >= deadlines.HEARTBEAT_SECONDS and self._outbox.empty():
                last_heartbeat = now
                self._outbox.put(Heartbeat())
        os._exit(1)  # The reaper stops the servers.

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._output.write(messages.encode(self._outbox.get()))
                self._output.flush()
