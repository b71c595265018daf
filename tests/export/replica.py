"""A replica whose streams stay open until the test lets them end.

    replica.py PORT FOLDER [WORD]...

A request whose body begins with "hold" makes the file FOLDER/BODY.PORT, and ends once
FOLDER/release exists. If FOLDER/loading-PORT exists, the next request deletes it and gets 503.
"""

import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, FOLDER = sys.argv[1], Path(sys.argv[2])


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        if (loading := FOLDER / f"loading-{PORT}").exists():
            loading.unlink()
            return self.send_error(503)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.chunk(f"{PORT} ")
        if body.startswith("hold"):
            (FOLDER / f"{body}.{PORT}").touch()
            while not (FOLDER / "release").exists():
                time.sleep(0.02)
        self.chunk("[DONE]")
        return self.chunk("")

    do_GET = do_POST

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def log_message(self, *words):
        pass


ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler).serve_forever()
