"""An OpenAI-compatible server that does what a test's script says, and records what it did.

def script(call):
    call.start()
    call.token(" a")
    call.finish()

with FakeServer(script) as server:
    ...  # server.url, server.calls, server.peak
"""

import json
import socket
import threading
import time
from contextlib import suppress


class Call:
    """One request, and the means to answer it. Times are those of time.monotonic()."""

    def __init__(self, server, sock, connection, method, path, headers, raw):
        self.server, self.sock, self.connection = server, sock, connection
        self.method, self.path, self.headers = method, path, headers
        self.body = json.loads(raw) if raw else {}
        self.arrived = time.monotonic()
        self.number = None
        # When each token was about to be written, and when the write had returned.
        self.token_times, self.token_written = [], []
        self.keep_open = True
        self._in_flight = False

    @property
    def chat(self):
        return "messages" in self.body

    @property
    def prompt(self):
        return self.body["messages" if self.chat else "prompt"]

    @property
    def max_tokens(self):
        return self.body.get("max_tokens") or self.body["max_completion_tokens"]

    @property
    def prompt_tokens(self):
        """Its ids, or else its words."""
        if self.chat:
            return sum(len(message["content"].split()) for message in self.prompt)
        return len(self.prompt.split() if isinstance(self.prompt, str) else self.prompt)

    def write(self, data):
        self.sock.sendall(data)

    def start(self, **headers):
        extra = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        self.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n%b\r\n" % extra.encode()
        )

    def chunk(self, data):
        self.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, **fields):
        self.chunk(b"data: %b\n\n" % json.dumps(fields).encode())

    def token(self, text=" a", finish_reason=None, delta=None, **fields):
        chat = self.chat or delta is not None
        part = {"delta": delta or {"content": text}} if chat else {"text": text}
        self.token_times.append(time.monotonic())
        self.event(choices=[{"index": 0, **part, "finish_reason": finish_reason}], **fields)
        self.token_written.append(time.monotonic())

    def finish(self, reason="length", usage=True, **counts):
        """A finish reason, the usage (`counts` replace its figures), [DONE] and the end."""
        self.event(choices=[{"index": 0, "delta": {}, "finish_reason": reason}])
        if usage:
            true = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.token_times)}
            self.event(choices=[], usage=true | counts)
        self.end(b"e\r\ndata: [DONE]\n\n\r\n")

    def end(self, last=b""):
        self.leave()
        self.write(last + b"0\r\n\r\n")

    def answer(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.leave()
        self.write(b"HTTP/1.1 %d -\r\ncontent-length: %d\r\n\r\n%b" % (status, len(data), data))

    def hang_up(self):
        self.keep_open = False

    def stall(self):
        """Say nothing more until the server closes."""
        self.server.closing.wait()
        self.hang_up()

    def enter(self):
        with self.server.lock:
            self.number, self._in_flight = len(self.server.calls), True
            self.server.calls.append(self)
            self.server.in_flight += 1
            self.server.peak = max(self.server.peak, self.server.in_flight)

    def leave(self):
        with self.server.lock:
            self.server.in_flight -= self._in_flight
            self._in_flight = False


def steady(ttft=0.0, itl=0.0, **finish):
    """A script that streams the tokens asked for."""

    def script(call):
        call.start()
        for number in range(call.max_tokens):
            time.sleep(itl if number else ttft)
            call.token()
        call.finish(**finish)

    return script


def models(call):
    """The script for all that is no completion."""
    if call.path.endswith("/v1/models"):
        call.answer(200, {"object": "list", "data": [{"id": "fake", "owned_by": "fake"}]})
    else:
        call.answer(404, {"detail": "Not Found"})


class FakeServer:
    def __init__(
        self, script=None, *, other=models, host="127.0.0.1", port=0, tls=None, idle_limit=None
    ):
        self.script, self.other = script or steady(), other
        self.tls, self.idle_limit = tls, idle_limit
        # Completion requests, in the order of their arrival, and the most that were open at once.
        self.calls, self.in_flight, self.peak = [], 0, 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.sockets = []
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=2048)
        self.port = self._listener.getsockname()[1]
        self.name = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.name}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        for sock in (self._listener, *self.sockets):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.sockets.append(sock)
                work = {"sock": sock, "connection": len(self.sockets)}
                threading.Thread(target=self._serve, kwargs=work, daemon=True).start()

    def _serve(self, sock, connection):
        with suppress(OSError):
            sock = self.tls.wrap_socket(sock, server_side=True) if self.tls else sock
            with sock, sock.makefile("rb") as source:
                while (call := self._read(sock, source, connection)) and self._answer(call):
                    pass

    def _read(self, sock, source, connection):
        sock.settimeout(self.idle_limit)
        if not (line := source.readline()).endswith(b" HTTP/1.1\r\n"):
            return None
        sock.settimeout(None)
        method, path, _ = line.decode().split()
        headers = {}
        while header := source.readline().decode().strip():
            name, _, value = header.partition(":")
            headers[name.lower()] = value.strip()
        raw = source.read(int(headers.get("content-length", 0)))
        return Call(self, sock, connection, method, path, headers, raw)

    def _answer(self, call):
        if call.body.keys().isdisjoint({"stream", "input", "query"}):
            self.other(call)
            return call.keep_open
        call.enter()
        try:
            self.script(call)
        finally:
            call.leave()
        return call.keep_open
