"""A server that answers the real hub client as the Hugging Face Hub does, and can misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.lab import TINY

MODEL_FILES = {
    "config.json": json.dumps(TINY).encode(),
    "model-00001-of-00002.safetensors": b"first",
    "model-00002-of-00002.safetensors": b"second",
    "pytorch_model.bin": b"the same weights again",
    "README.md": b"A model",
}
_PATH = re.compile(
    r"/api/(models|datasets)/(?P<a>\w+/\w+)(/(?P<kind>revision|tree)/(?P<at>\w+))?"
    r"|(/datasets)?/(?P<b>\w+/\w+)/resolve/(?P<of>\w+)/(?P<file>.+)"
)


def commit(model, revision):
    return hashlib.sha1(f"{model} {revision}".encode()).hexdigest()


class FakeHub(ThreadingHTTPServer):
    """`models` holds each file's bytes, by model and revision."""

    def __init__(self, models, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.fetched = models, []
        # A status for every answer, and a size that it claims for each file of weights.
        self.refusal = self.claimed_size = None
        # Called in the middle of each file, with its model and name.
        self.midway = lambda model, file: None
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
        }
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def weights_fetched(self):
        return [(model, file) for model, file in self.fetched if not file.endswith(".json")]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, asked = self.server, _PATH.fullmatch(urlsplit(self.path).path)
        if hub.refusal or not asked:
            return self.answer(hub.refusal or 404, {"ratelimit": '"api";r=0;t=0'})
        model, revision = asked["a"] or asked["b"], asked["at"] or asked["of"] or "main"
        revisions = hub.models[model]
        name = next((one for one in revisions if revision in (one, commit(model, one))), None)
        if name is None:
            return self.answer(404, {"x-error-code": "RevisionNotFound"})
        files, sha = revisions[name], commit(model, name)
        if asked["file"]:
            return self.send_file(model, asked["file"], files.get(asked["file"]), sha)
        entries = [self.entry(file, data) for file, data in files.items()]
        info = {"id": model, "sha": sha, "siblings": entries}
        return self.answer(
            200, {}, json.dumps(entries if asked["kind"] == "tree" else info).encode()
        )

    def do_HEAD(self):
        self.do_GET()

    def entry(self, file, data):
        size = (file.endswith(".safetensors") and self.server.claimed_size) or len(data)
        oid = hashlib.sha1(data).hexdigest()
        return {"type": "file", "rfilename": file, "path": file, "size": size} | dict.fromkeys(
            ("oid", "blobId"), oid
        )

    def send_file(self, model, file, data, sha):
        if data is None:
            return self.answer(404, {"x-error-code": "EntryNotFound", "x-repo-commit": sha})
        if self.command == "GET":
            self.server.fetched.append((model, file))
        headers = {"etag": hashlib.sha1(data).hexdigest(), "x-repo-commit": sha}
        return self.answer(200, headers, data, lambda: self.server.midway(model, file))

    def answer(self, status, headers, body=b"", midway=lambda: None):
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            midway()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *words):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub of agents that start from now on."""
    held = {f"org/{name}": {"main": MODEL_FILES} for name in "ab"}
    held["org/a"]["v2"] = {"config.json": MODEL_FILES["config.json"], "new.safetensors": b"new"}
    with FakeHub(held, tmp_path / "hf") as made:
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in (made.env | {"HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        yield made
