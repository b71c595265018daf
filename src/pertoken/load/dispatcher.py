"""Sends each queued request when it is due and the concurrency allows, to the right server."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from pertoken.load.completion import Completion
from pertoken.load.connection import RoundTrip, Upstream
from pertoken.load.job import Job
from pertoken.load.request import PreparedRequest, own_headers, request_head
from pertoken.load.response import HttpResponse
from pertoken.load.schedule import RequestQueue
from pertoken.load.steady import SteadyControl
from pertoken.load.transport import Transport
from pertoken.load.window import InFlight

# The requests of a burst are this far apart, and sockets are read between them. If they were sent
# faster, they would only wait in the server's socket buffers, which its own metrics do not see.
_SEND_GAP = 100e-6
# Background work needs this much free time, and late sends may catch up by this much at once.
_SLACK = 0.001
# Against a dead server, a load with a duration would otherwise fail without pause.
_PAUSE_AFTER_REFUSAL = 0.1
_SPARE_CONNECTIONS = 2
# How many records or prompts are built between two passes, and how many records may be pending.
_TASKS_PER_PASS, _MOST_UNREPORTED = 4, 256


class Balancer:
    """Client-side load balancing over servers that have the same role."""

    def __init__(self, job: Job, urls: Sequence[str]) -> None:
        self.servers = [Upstream(url, job.target) for url in urls]
        self.heads = {server: request_head(job, server.address) for server in self.servers}
        self._routing = job.target.routing
        self._rotation = itertools.count(job.shard[0])

    def choose(self, session: int | None) -> Upstream:
        if self._routing == "session" and session is not None:
            return self.servers[session % len(self.servers)]
        turn = next(self._rotation) % len(self.servers)
        if self._routing == "round_robin":
            return self.servers[turn]
        in_turn = self.servers[turn:] + self.servers[:turn]
        return min(in_turn, key=lambda server: server.in_flight)


class Dispatcher:
    """`slots` is the most requests in flight, or None for no limit."""

    def __init__(self, job: Job, slots: int | None, stop: threading.Event) -> None:
        self.transport = Transport(job.load.stall_limit)
        self._job = job
        self._slots = slots
        self._stop = stop
        self._decode = Balancer(job, job.target.urls)
        self._prefill = Balancer(job, job.target.prefill_urls)
        self._requests: dict[RoundTrip, PreparedRequest] = {}
        # Prefilled requests, each after the time at which it may go to a decode server.
        self._prefilled: deque[tuple[float, PreparedRequest, RoundTrip]] = deque()
        # Finished requests. Their slots are refilled first, and their records are built later.
        self._ended: deque[tuple[PreparedRequest, RoundTrip]] = deque()
        # When each free slot became free.
        self._freed: deque[float] = deque()
        self._next_send = 0.0
        self._queue = RequestQueue(job, iter(()), 0, 0)

    def connect(self, count: int, timeout: float) -> None:
        """Open connections for this many requests at once, and wait for them."""
        servers = []
        for balancer in (self._decode, self._prefill):
            servers += balancer.servers
            for server in balancer.servers:
                self.transport.open_ahead(server, math.ceil(count / len(balancer.servers)))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not self._stop.is_set():
            if all(connection.ready for server in servers for connection in server.idle):
                break
            self.transport.poll(deadline)

    def wait(self, until: float) -> None:
        self.transport.poll(0)
        while time.monotonic() < until and not self._stop.is_set():
            self.transport.poll(until)

    def run(
        self,
        queue: RequestQueue,
        start: float,
        duration: float | None,
        report: Callable[[PreparedRequest, RoundTrip], None],
        steady: SteadyControl | None = None,
    ) -> None:
        """Send until the queue is empty or the duration is over, and wait for the replies.

        With `steady`, send until it says to stop, and do not wait.
        """
        free_slots = (self._slots or 0) - (steady.users if steady else 0)
        transport, self._queue, self._freed = self.transport, queue, deque([start] * free_slots)
        self._ended.clear()  # An interrupted warm-up may have left some.
        deadline = math.inf if duration is None else start + duration
        while not self._stop.is_set():
            wake = math.inf
            if steady:
                if (now := time.monotonic()) >= steady.next_check and steady.check(self, now):
                    break
                wake = steady.next_check
                if self._job.load.paced:
                    start = steady.opened or math.inf
            wake = min(wake, self._hand_off(), self._send_due(queue, start, deadline))
            if wake == math.inf and not (self._requests or self._ended):
                break
            if self._background_work(queue, report, wake):
                wake = 0
            for trip in transport.poll(wake):
                self._finish(trip, start, by_clock=bool(duration or steady))

    def send_now(self, request: PreparedRequest) -> int:
        """Send a request that is not in the queue and has a slot of its own. Returns its number."""
        self._queue.number(request)
        self._start(request)
        return request.index

    def in_flight(self) -> list[InFlight]:
        """The requests that have been sent and not reported."""
        self.transport.parse_first_tokens()
        found = []
        for request, trip in [*self._unfinished(), *self._ended]:
            sent, first = request.prefill_sent or trip.sent, trip.response.completion.first
            waits = first is None or trip.server in self._prefill.heads
            found.append(InFlight(request.index, sent, None if waits else (first or sent) - sent))
        return found

    def close(self, *, cancel: bool) -> list[tuple[PreparedRequest, RoundTrip]]:
        """Close all connections, and return the finished requests that were not reported yet.

        With `cancel`, the unfinished ones are returned too.
        """
        for trip in self.transport.close():
            self._finish(trip, 0, by_clock=False)
        return [*self._ended, *(self._unfinished() if cancel else ())]

    def _unfinished(self) -> list[tuple[PreparedRequest, RoundTrip]]:
        sent = [(request, trip) for trip, request in self._requests.items()]
        return sent + [(request, trip) for _, request, trip in self._prefilled]

    def _finish(self, trip: RoundTrip, start: float, *, by_clock: bool) -> None:
        request, response = self._requests.pop(trip), trip.response
        if self._queue_for_decode(request, trip):
            return
        assert response.ended
        request.body = trip.body = b""  # Its record may be built much later.
        if self._slots:
            refused = by_clock and response.completion.failure == "connect"
            self._freed.append(response.settled + (_PAUSE_AFTER_REFUSAL if refused else 0))
        self._ended.append((request, trip))
        if request.prompt.next_turn and not response.completion.failure:
            next_turn = request.prompt.next_turn(response.completion.text.decode())
            self._queue.add_turn(next_turn, response.ended - start)

    def _background_work(
        self, queue: RequestQueue, report: Callable[[PreparedRequest, RoundTrip], None], wake: float
    ) -> bool:
        """Build a few records or prompts if there is time. Return whether more may be left."""
        idle = not self.transport.busy and wake > time.monotonic() + _SLACK
        for _ in range(max(len(self._ended) - _MOST_UNREPORTED, _TASKS_PER_PASS if idle else 0)):
            if self._ended:
                report(*self._ended.popleft())
            elif not queue.build_one():
                return False
        return idle

    def _send_due(self, queue: RequestQueue, start: float, deadline: float) -> float:
        """Send what is due. Return the time of the next send, or inf if it waits for a reply."""
        while (self._freed or not self._slots) and (request := queue.peek()):
            free = max(start + request.due, self._freed[0] if self._slots else start)
            now = time.monotonic()
            if free > deadline:
                break
            if max(free, self._next_send) > now:
                return max(free, self._next_send)
            queue.take(request)
            if self._slots:
                self._freed.popleft()
            if free > start:  # The opening burst is spaced out on purpose, so that is no lag.
                self.transport.client_load.note_send(now - free)
            self._next_send = max(self._next_send, now - _SLACK * (free > start)) + _SEND_GAP
            request.planned = start + request.due if self._job.load.paced else None
            self._start(request)
        return math.inf

    def _start(self, request: PreparedRequest) -> None:
        if request.prefill:
            self._send(self._prefill, request, *request.prefill)
        else:
            self._send(self._decode, request, request.body, request.completion)

    def _send(
        self, balancer: Balancer, request: PreparedRequest, body: bytes, completion: Completion
    ) -> None:
        server = balancer.choose(request.prompt.session)
        head = balancer.heads[server] + own_headers(request, body)
        trip = RoundTrip(server, head, body, HttpResponse(len(body), completion), time.monotonic())
        self._requests[trip] = request
        self.transport.send(trip)
        if self._job.load.paced:
            wanted = server.in_flight + _SPARE_CONNECTIONS
            self.transport.open_ahead(server, min(wanted, self._slots or wanted))

    def _hand_off(self) -> float:
        """Send prefilled requests to decode servers, and return when the next one is due."""
        while self._prefilled and self._prefilled[0][0] <= time.monotonic():
            request = self._prefilled.popleft()[1]
            self._send(self._decode, request, request.body, request.completion)
        return self._prefilled[0][0] if self._prefilled else math.inf

    def _is_prefilled(self, trip: RoundTrip) -> bool:
        return trip.server in self._prefill.heads and not trip.response.completion.failure

    def _queue_for_decode(self, request: PreparedRequest, trip: RoundTrip) -> bool:
        if prefilled := self._is_prefilled(trip):
            request.prefill_sent = trip.sent
            self._prefilled.append((time.monotonic() + self._job.target.handoff, request, trip))
        return prefilled
