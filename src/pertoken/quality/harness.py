"""Runs lm-evaluation-harness against the servers, and reads the grade of each example."""

import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pertoken import children
from pertoken.errors import ServerError
from pertoken.quality.asking import STORED_CHARACTERS, ServerAccess
from pertoken.records.quality import Answer, Answers
from pertoken.spec.quality import TASK_FILE

INSTALL_HINT = "install pertoken's `lm-eval` extra"
# A server's key reaches lm-eval on its input, since other users can read a command line.
_LAUNCHER = 'read -r OPENAI_API_KEY; export OPENAI_API_KEY; cd "$0" && exec "$@"'


def is_importable() -> bool:
    return importlib.util.find_spec("lm_eval") is not None


def program() -> list[str]:
    """The command that starts lm-eval on this machine. It is empty if there is none."""
    if is_importable():
        return [sys.executable, "-P", "-m", "lm_eval"]
    return [path] if (path := shutil.which("lm_eval")) else []


def evaluate(
    servers: ServerAccess, task: str, limit: int | None, cancelled: Callable[[], bool]
) -> Answers:
    """Run one task. The paths in a task file are relative to that file's folder."""
    settings = {
        "model": servers.model,
        "base_url": f"{servers.urls[0]}/v1/completions",
        "num_concurrent": servers.concurrency,
        # A tokenizer would need transformers. Only tasks that score given text need one.
        "tokenizer_backend": "none",
        "timeout": 3600,
    }
    key = servers.access.headers.get("authorization", "").removeprefix("Bearer ")
    with tempfile.TemporaryDirectory(prefix="pertoken-") as output:
        folder = str(Path(task).parent) if task.endswith(TASK_FILE) else output
        command = ["sh", "-c", _LAUNCHER, folder, *program()]
        command += ["--model", "local-completions", "--model_args", json.dumps(settings)]
        command += ["--tasks", task, "--log_samples", "--output_path", output]
        command += ["--limit", str(limit)] if limit else []
        try:
            done = children.run(command, input=f"{key}\n", cancelled=cancelled)
        except OSError as error:
            raise ServerError(f"lm-eval {error}") from None
        if done.returncode:
            raise ServerError(f"lm-eval failed on {task}: {_cause(done.stderr)}")
        name = Path(task).name.removesuffix(TASK_FILE)
        answers = dict(one for file in Path(output).rglob("samples_*") for one in _read(file, name))
    if not answers:
        raise ServerError(f"lm-eval's task {task} grades no example with a score from 0 to 1")
    return answers


def _cause(log: str) -> str:
    if "okenizer is required" in log:
        return "it scores given text (loglikelihood); choose a task that generates its answers"
    return log.strip().rpartition("\n")[2] or "it printed no error"


def _read(file: Path, task: str) -> Iterator[tuple[str, Answer]]:
    """Read a line for each example and filter. The first metric from 0 to 1 is the score.

    The tasks of a group have a file each, and are judged together.
    """
    with file.open(encoding="utf-8") as lines:
        for sample in map(json.loads, lines):
            scores = (sample[metric] for metric in sample["metrics"])
            score = next((s for s in scores if isinstance(s, int | float) and 0 <= s <= 1), None)
            if score is None:
                continue
            kind = task if sample["filter"] == "none" else f"{task}, {sample['filter']}"
            answer = Answer(
                kind=kind,
                question=sample["arguments"]["gen_args_0"]["arg_0"][-STORED_CHARACTERS:],
                text=_first(sample["resps"])[-STORED_CHARACTERS:],
                score=float(score),
            )
            yield f"{kind} {sample['doc_id']} {sample['prompt_hash'][:8]}", answer


def _first(replies: Any) -> str:
    return _first(replies[0]) if replies and isinstance(replies, list) else str(replies)
