"""The limit on open files."""

import json
import resource
import subprocess
import sys

import pytest

from tests.load.fake import FakeServer


@pytest.mark.parametrize(("hard", "status"), [(1024, 0), (256, 2)])
@pytest.mark.slow
def test_a_low_file_limit_is_raised_or_named(hard, status):
    flags = "--max-concurrency 400 --num-prompts 400 --input-len 5 --output-len 1 --json"
    with FakeServer() as server:
        done = subprocess.run(
            [sys.executable, "-m", "pertoken", "bench", "--base-url", server.url, *flags.split()],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)),
            capture_output=True,
            text=True,
        )
    assert (done.returncode, len(server.calls)) == (status, 0 if status else 400)
    assert "ulimit -n" in done.stderr if status else json.loads(done.stdout)["failed"] == 0
