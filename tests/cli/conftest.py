import json
import shlex
from typing import NamedTuple

import pytest

from pertoken.cli.bench.flags import parse
from pertoken.cli.bench.run import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def row(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def codes(self):
        return {finding["code"] for finding in self.row["findings"]}


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def bench(tmp_path, monkeypatch, capfd):
    """Run the command in this process, in a scratch folder, with a small default load."""
    monkeypatch.chdir(tmp_path)

    def call(url, flags=""):
        small = "" if "--dataset-name" in flags else "--num-prompts 4 --input-len 9 --output-len 3"
        status = run(parse(["--base-url", url, *shlex.split(f"{small} {flags}")]))
        return Outcome(status, *capfd.readouterr())

    return call
