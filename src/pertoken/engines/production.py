"""How an engine's settings differ between a measurement and production."""

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from pertoken.engines.args import flags, value_of, without
from pertoken.engines.base import Engine
from pertoken.engines.gguf import GgufEngine
from pertoken.records.run import Run
from pertoken.spec.deployment import Deployment

# With these, an engine is as fast as with a real model, and its answers are nonsense.
_FORCED = re.compile(
    r"load[-_]?format\W+dummy|rejection[-_]sample[-_]method\W+synthetic"
    r"|\b(SGLANG_SIMULATE_\w+|TLLM_SPEC_DECODE_FORCE_\w+|VLLM_MOE_ROUTING_SIMULATION_STRATEGY)"
)
_RELEASE = re.compile(r"\d+\.\d+\.\d+(rc\d+)?(\.post\d+)?(?=$|[-+])|(?<!\w)b\d{4,}")


def replica_command(run: Run) -> list[str]:
    """The words that started the run's first replica, or none if they cannot be read."""
    try:
        return shlex.split(run.commands.get("replica-1", ""))
    except ValueError:
        return []


def with_real_weights(deployment: Deployment) -> Deployment:
    """Remove `--load-format dummy`, however that is abbreviated."""
    found = (flag for flag in flags(deployment.args) if flag.abbreviates("--load-format"))
    dummy = [flag.name for flag in found if flag.value.lower() == "dummy"]
    return replace(deployment, args=without(deployment.args, *dummy))


def forced_setting(deployment: Deployment) -> str | None:
    """A setting that is only for benchmarks."""
    words = (*getattr(deployment.engine, "command", ()), *deployment.args, *deployment.env)
    return found[0] if (found := _FORCED.search(" ".join(words))) else None


def with_fitted_flags(engine: Engine, command: Sequence[str]) -> Deployment:
    """The deployment with the limit on sequences that pertoken added to `command`, if any."""
    deployment, flag = engine.deployment, engine.sequences_flag
    if flag and (limit := value_of(command, flag)) and limit != engine.arg(flag):
        return replace(deployment, args=(*without(deployment.args, flag), flag, limit))
    return deployment


def with_revision(engine: Engine, revision: str) -> Deployment:
    """The deployment pinned to one commit of its model, if the engine takes a revision."""
    if isinstance(engine, GgufEngine):
        return engine.deployment
    args = without(engine.deployment.args, "--revision", "--hf_revision")
    return replace(engine.deployment, args=(*args, "--revision", revision))


def gguf_file(engine: Engine, command: Sequence[str]) -> str | None:
    """The file that the command loaded, which pertoken may have downloaded or converted."""
    paths = (word for word in command if re.fullmatch(r"/.*\.gguf", word))
    own = (path for path in paths if engine.reads_gguf and path not in engine.deployment.args)
    return next(own, None)


def official_image(engine: Engine, version: str | None, *, for_cpu: bool) -> tuple[str, bool]:
    """The engine's pinned image with this version in its tag, and whether that is a release."""
    image, release = engine.image, _RELEASE.match(version or "")
    if for_cpu:
        image = engine.images[0].name.replace(*engine.cpu_image_edit)
    return (_RELEASE.sub(release[0], image), True) if release else (image, False)
