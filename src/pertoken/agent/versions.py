"""Which engine and model a deployment would get on this node, found without starting either."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pertoken import hub
from pertoken.deploy import images, models
from pertoken.engines.args import flags
from pertoken.engines.base import Engine
from pertoken.errors import InputError
from pertoken.files import MIB
from pertoken.observe import timeouts
from pertoken.records.node import Node

# A larger file is hashed by its size and by evenly spaced blocks. Training changes all of them.
_WHOLE_BYTES = 16 * MIB
_BLOCKS, _BLOCK_BYTES = 64, 1 << 14
_ANSWER_SECONDS = 30
_CODE_SUFFIXES = (".py", ".sh", ".js", ".jar", ".yaml", ".yml", ".toml", ".ini", ".conf", ".jinja")
# It imports nothing of the engine, which would take many seconds.
_PRINT_VERSION = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"


def facts(engine: Engine, node: Node) -> dict[str, str]:
    """The set-up's facts, without those that cannot be found. `study.setup` lists the keys."""
    found = {"model_files": _model_files(engine)}
    if node.runtime and not engine.simulated:
        digest = images.local_digest(node.runtime.name, engine.image)
        found |= {"image": engine.image, "image_digest": digest}
    elif not engine.simulated:
        with suppress(OSError):
            found |= _installed(engine, node)
    return {name: value for name, value in found.items() if value}


def _installed(engine: Engine, node: Node) -> dict[str, str | None]:
    """A Python package has a version. Any other program is known by its files."""
    if not (words := engine.program_words(node)):
        return {"engine_build": _package_version(node.python, engine.package)}
    program = shutil.which(words[0], path=engine.deployment.env.get("PATH")) or words[0]
    is_module = words[1:2] == ("-m",) and len(words) > 2
    package = words[2].partition(".")[0] if is_module else Path(program).name
    package = engine.package if engine.package and not engine.libraries else package
    version = _package_version(program if is_module else _interpreter(program), package)
    code = list(_named_code([*words[1:], *engine.deployment.args]))
    if not version:
        code.append(program)
    # A script with an engine's name may only start the real program, which knows its version.
    if not version and engine.programs and _head(program).startswith("#!"):
        version = _version_from(program, "--version")
    contents = (_content(Path(name)) for name in code if os.path.isfile(name))  # noqa: PTH113
    return {
        "engine_version": version.partition("+")[0] if version and engine.programs else None,
        # A server's own answer may differ from this, so the two are never compared.
        "package_version": None if engine.programs else version,
        "engine_build": _hash([version or "", *contents]),
    }


def _named_code(words: Sequence[str]) -> Iterator[str]:
    """The files that a command may read as code or configuration. It may write the others."""
    yield from (word.rpartition("=")[2] for word in words if word.endswith(_CODE_SUFFIXES))
    for name, value, _ in flags(words):
        if name == "-m":
            yield from (value.replace(".", "/") + end for end in (".py", "/__main__.py"))
        elif re.search("conf|template|settings|params", name):
            yield value


def _model_files(engine: Engine) -> str | None:
    with suppress(InputError, OSError):
        if path := hub.local_path(engine.repository or engine.deployment.model):
            used = sorted(models.used_files(engine, path))
            return _hash(f"{file.name} {_content(file)}" for file in used)
        if engine.repository and (ids := models.hub_file_ids(engine, engine.repository)):
            return _hash(ids)
    return None


def _interpreter(program: str) -> str | None:
    """The Python in a script's first lines. pip writes a path with a space on the second."""
    found = re.match(r"#!(?:/bin/sh\n'''exec' ['\"]?)?(/[^\n'\"]*/python[\d.]*)", _head(program))
    return found[1] if found else None


def _head(program: str) -> str:
    with Path(program).open("rb") as file:
        return file.read(1024).decode(errors="replace")


def _package_version(python: str | None, package: str) -> str | None:
    return _version_from(python, "-c", _PRINT_VERSION, package) if python and package else None


@cache
def _version_from(*command: str) -> str | None:
    """The version on the last line that a command prints. A log may come before it."""
    with suppress(TimeoutError):
        printed = timeouts.command_output(command, _ANSWER_SECONDS) or ""
        if found := re.search(r"(\d+\.\d[\w.+-]*)\s*\Z", printed):
            return found[1]
    return None


@cache
def _content(file: Path) -> str:
    """A hash of the file's content alone, so that a copy has the same one."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as source:
        if size <= _WHOLE_BYTES:
            digest.update(source.read())
        for block in range(_BLOCKS if size > _WHOLE_BYTES else 0):
            source.seek((size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
            digest.update(source.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:16]
