"""Non-blocking HTTP/1.1 connections, and the servers that they lead to."""

import errno
import fcntl
import os
import socket
import termios
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pertoken.errors import ServerError
from pertoken.load.address import parse_url
from pertoken.load.job import Target
from pertoken.load.response import HttpResponse, Read
from pertoken.load.sockets import READ, WRITE, Poller, enable_timestamps
from pertoken.load.tls import TlsSession, tls_context

_PROBE_SECONDS = 3
# A connection that took this long was held up by the server, and the wait counts as latency.
_SLOW_CONNECTION = 0.75
# If the server closed a connection just as a request was sent, the close arrives within this time.
_RACE_SECONDS = 1.0
_LONG_IDLE = 1.0
# llama.cpp promises to keep a connection, and closes it within this time of a stream's end.
_LATE_CLOSE = 0.25
# A long body is sent in pieces of this size, so that it is never copied or encrypted whole.
_PIECE_BYTES = 1 << 16
_NOTHING = memoryview(b"")


class Upstream:
    """One server, and the pool of idle connections to it."""

    def __init__(self, url: str, target: Target) -> None:
        self.address = parse_url(url)
        self.tls_context = tls_context(target, self.address)
        self.family, self.socket_address = self._resolve()
        # The next to be used is on the right.
        self.idle: deque[Connection] = deque()
        self.in_flight = 0

    def _resolve(self) -> tuple[socket.AddressFamily, Any]:
        host, port = self.address.host, self.address.port
        try:
            found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise ServerError(f'cannot find the host "{host}": {error.strerror}') from None
        choices = [(family, where) for family, _, _, _, where in found]
        # "localhost" may be both ::1 and 127.0.0.1, with the server on only one of them.
        for family, where in choices if len(choices) > 1 else ():
            with suppress(OSError), socket.socket(family) as probe:
                probe.settimeout(_PROBE_SECONDS)
                probe.connect(where)
                return family, where
        return choices[0]


@dataclass(eq=False, slots=True)
class RoundTrip:
    """One HTTP request and its response."""

    server: Upstream
    head: bytes
    body: bytes
    response: HttpResponse
    # The time just before its first byte was sent. Until then, when it began to wait to connect.
    sent: float
    # How long its connection had been idle, or None if it was opened for this request.
    idle_seconds: float | None = None


class Connection:
    def __init__(self, server: Upstream, poller: Poller) -> None:
        self.server = server
        self.trip: RoundTrip | None = None
        # Whether it can carry a request now: connected, past any handshake, and not closed.
        self.ready = False
        # Whether it has carried a whole response.
        self.used = False
        self.closed = False
        self.error: OSError | None = None
        self.tls: TlsSession | None = None
        self.idle_since = time.monotonic()
        # The reads that are not parsed yet. An empty read means that the connection ended.
        self.reads: list[Read] = []
        self._poller = poller
        self._connected = False
        # The bytes that the socket has not taken yet, and the part of the body that follows them.
        self._outgoing = self._rest = _NOTHING
        self._events = READ | WRITE
        self._socket = socket.socket(server.family)
        self.fd, self.receive = self._socket.fileno(), self._socket.recvmsg_into
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        enable_timestamps(self._socket)
        if (code := self._socket.connect_ex(server.socket_address)) not in (0, errno.EINPROGRESS):
            self._socket.close()
            raise OSError(code, os.strerror(code))
        poller.register(self.fd, self._events)

    @property
    def all_sent(self) -> bool:
        return not (self._outgoing or self._rest)

    def assign(self, trip: RoundTrip) -> None:
        self.trip = trip
        trip.idle_seconds = trip.sent - self.idle_since if self.ready else None
        if self.ready:
            self._send_request()

    def closed_before_request(self, trip: RoundTrip, closed_at: float) -> bool:
        """Whether the server was already closing the connection, and so never ran the request."""
        if trip.idle_seconds is None or trip.response.received:
            return False
        if self.used and closed_at - self.idle_since < _LATE_CLOSE:
            return True
        # A tunnel or a TLS layer reads the request anyway, so `_request_unread` cannot tell.
        hidden = trip.idle_seconds > _LONG_IDLE or bool(self.tls and self.tls.closed)
        return closed_at - trip.sent < _RACE_SECONDS and (hidden or self._request_unread())

    def writable(self) -> None:
        if self._connected:
            self._flush()
        elif code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        elif self.server.tls_context:
            self._connected = True
            self.tls = TlsSession(self.server.tls_context, self.server.address)
            self._decrypt(self.tls, b"")
        else:
            self._connected = True
            self._flush()
            self._send_request()

    def take_reads(self) -> tuple[list[Read], float | None]:
        """Remove and decrypt the unparsed reads. Also return when the connection ended, if so."""
        reads, self.reads, closed_at = self.reads, [], None
        while reads and not reads[-1][0]:
            closed_at = reads.pop()[1]
        if not (tls := self.tls):
            return reads, closed_at
        plain = []
        for data, at in reads:
            try:
                if data := self._decrypt(tls, data):
                    plain.append((data, at))
            except OSError as error:
                self.error = error
                return plain, at
            if tls.closed:
                return plain, at
        return plain, closed_at

    def close(self) -> None:
        self.ready, self.closed = False, True
        self._poller.unregister(self.fd)
        self._socket.close()

    def _decrypt(self, tls: TlsSession, data: bytes) -> bytes:
        plain = tls.decrypt(data)
        if pending := tls.encrypt(b""):
            self._write(pending)
        if tls.established and not self.ready:
            self._send_request()
        return plain

    def _request_unread(self) -> bool:
        """Bytes that reach a closed socket are answered by a reset, or never acknowledged."""
        if self.error or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return True
        try:
            return any(fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4)))
        except OSError:  # Only Linux reports unacknowledged bytes.
            return True

    def _send_request(self) -> None:
        self.ready = True
        if trip := self.trip:
            self._rest = memoryview(trip.body)
            data = self._next_piece(trip.head)
            if (now := time.monotonic()) - trip.sent < _SLOW_CONNECTION:
                trip.sent = now
            self._write(data)

    def _next_piece(self, head: bytes = b"") -> bytes:
        data = head + self._rest[:_PIECE_BYTES]
        self._rest = self._rest[_PIECE_BYTES:] or _NOTHING  # An empty slice would keep the body.
        return self.tls.encrypt(data) if self.tls else data

    def _write(self, data: bytes) -> None:
        self._outgoing = memoryview(bytes(self._outgoing) + data if self._outgoing else data)
        self._flush()

    def _flush(self) -> None:
        try:
            while self._outgoing:
                unsent = self._outgoing[self._socket.send(self._outgoing) :]
                self._outgoing = unsent or memoryview(self._next_piece() if self._rest else b"")
        except BlockingIOError:
            pass
        except OSError as error:
            # The next reads report the failure, after any response that explains it.
            self.error, self._outgoing, self._rest = error, _NOTHING, _NOTHING
        if (events := READ | WRITE if self._outgoing else READ) != self._events:
            self._poller.modify(self.fd, events)
            self._events = events
