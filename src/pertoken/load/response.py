"""Parses one HTTP response as its bytes arrive, and limits its size."""

from collections.abc import Iterable

import httptools

from pertoken.load.chunks import error_message
from pertoken.load.completion import Completion
from pertoken.load.sse import EventStream
from pertoken.records.request import Failure

_MIB = 1 << 20
_HEAD_LIMIT = _MIB
_EVENT_LIMIT = 4 * _MIB
_REPLY_LIMIT = 16 * _MIB
# A server may echo the prompt, as text and as ids.
_ECHOES = 4

# The bytes of one read from a socket, and their arrival time.
Read = tuple[bytes, float]


class HttpResponse:
    def __init__(self, request_bytes: int, completion: Completion) -> None:
        self.completion = completion
        self.status: int | None = None
        self.replica: str | None = None
        self.received = 0
        # When the response ended or failed, and when the client could tell that it had.
        self.ended: float | None = None
        self.settled = self._last_read = 0.0
        # Whether its connection can carry another request.
        self.reusable = False
        self._reply_limit = _REPLY_LIMIT + _ECHOES * request_bytes + completion.room
        self._event_limit = _EVENT_LIMIT + _ECHOES * request_bytes
        if not completion.streams:
            self._event_limit = self._reply_limit
        self._limit = _HEAD_LIMIT
        self._events = EventStream()
        self._streamed = False
        self._body = bytearray()
        self._complete = False
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # httptools calls this without a Python frame.
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def feed(self, reads: Iterable[Read]) -> None:
        """Parse these reads, up to the end of the response."""
        pieces, parse, fault = self._pieces, self._parser.feed_data, None
        times: list[float] = []
        at, received = self._last_read, self.received
        try:
            for data, at in reads:
                received += len(data)
                parse(data)
                while len(times) < len(pieces):
                    times.append(at)
                if self._complete:
                    break
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            times += [at] * (len(pieces) - len(times))
            fault, self.reusable = f"the reply is not valid HTTP: {error}", False
        self._last_read, self.received = at, received
        self._read_pieces(times)
        if fault:
            self.abort("protocol", fault, at)
        elif self._complete or self.completion.failure:
            self._end(at)
        elif received > self._limit:
            self._too_large("the reply" if self.status else "the HTTP header", self._limit, at)
        elif self._events.buffered > self._event_limit or len(self._body) > self._event_limit:
            self._too_large("one event", self._event_limit, at)

    def abort(self, failure: Failure, error: str, at: float) -> None:
        """End the response early. That is a failure, unless it has already said how it ended."""
        if not (
            self.completion.finish_reason or self._body or self._complete or self._is_http_error
        ):
            self.completion.fail(failure, error)
        self._end(at)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-pertoken-replica":
            self.replica = value.decode(errors="replace").strip()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 and self.status is None:  # Interim replies may come first.
            self.status, self._limit = status, self._reply_limit

    def on_message_complete(self) -> None:
        if self.status:
            self._complete, self.reusable = True, self._parser.should_keep_alive()

    @property
    def _is_http_error(self) -> bool:
        return self.status is not None and self.status >= 300

    def _read_pieces(self, times: list[float]) -> None:
        pieces = self._pieces
        if not pieces or not (self._streamed or self._begins_stream(pieces[0])):
            self._body += b"".join(pieces)
        elif payloads := self._events.single_line_payloads(pieces):
            self.completion.add_payloads(payloads, times)
        else:
            self.completion.add(self._events.feed(pieces, times))
        pieces.clear()

    def _begins_stream(self, piece: bytes) -> bool:
        """Decide from the first byte whether the body is SSE. Content-Type is often wrong."""
        whole = self._is_http_error or self._body or piece.startswith((b"{", b"<"))
        self._streamed = self.completion.streams and not whole
        return self._streamed

    def _too_large(self, what: str, limit: int, at: float) -> None:
        self.completion.fail("too-large", f"{what} is larger than {limit / _MIB:,.0f} MiB")
        self._end(at)

    def _end(self, at: float) -> None:
        if self._is_http_error:
            message = error_message(bytes(self._body)).strip()
            self.completion.fail("http", f"HTTP {self.status}: {message}".removesuffix(": "))
        elif self._body:
            self.completion.add([(b"", bytes(self._body), self._last_read)])
        self.completion.close()
        self.ended = self.completion.done or (at if self.completion.failure else self._last_read)
        self.settled = at
        del self._parser  # This breaks a reference cycle, which only the collector would free.
