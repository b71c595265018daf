"""Everything that pertoken knows about each inference engine, in one module per engine."""

from collections.abc import Sequence

from msgspec.structs import replace

from pertoken.engines.base import Engine
from pertoken.engines.command import CustomCommand
from pertoken.engines.llama_cpp import LlamaCpp
from pertoken.engines.reported import GetJson, Metric
from pertoken.engines.sglang import Sglang
from pertoken.engines.simulator import Simulator
from pertoken.engines.tensorrt_llm import TensorRtLlm
from pertoken.engines.vllm import Vllm
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import CommandEngine, Deployment

ENGINES: dict[str, type[Engine]] = {
    engine.name: engine
    for engine in (Vllm, Sglang, TensorRtLlm, LlamaCpp, Simulator, CustomCommand)
}


def of(deployment: Deployment) -> Engine:
    asked = deployment.engine
    return ENGINES[CustomCommand.name if isinstance(asked, CommandEngine) else asked](deployment)


def real(deployment: Deployment) -> Deployment:
    """The deployment that a simulated one stands in for. Any other is returned as it is."""
    engine = of(deployment)
    return engine.rehearsed(ENGINES) if isinstance(engine, Simulator) else deployment


def check_image(deployment: Deployment) -> None:
    """Refuse another engine's official image, which a list of engines easily gets."""
    own, named = of(deployment), (deployment.image or "").removeprefix("docker.io/")
    for other in (one for one in ENGINES.values() if one.images and one.images != own.images):
        repository = other.images[0].name.removeprefix("docker.io/").partition(":")[0]
        if own.programs and named.startswith(f"{repository}:"):
            raise InputError(f"this image is {other.title}'s; give {own.name} its own entry")


def is_known(owner: object) -> bool:
    """Whether a server with this `owned_by` in /v1/models has metrics and a version to ask for."""
    return _by_owner(owner) is not None


def is_simulated(facts: EngineFacts) -> bool:
    return facts.name == Simulator.name


def metrics_path(page: GetJson) -> str:
    """Where a running server has its Prometheus metrics."""
    return (_by_owner(_listed_owner(page)) or Engine).metrics_path


def describe(page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
    """Identify a running server."""
    if not is_known(owner := _listed_owner(page)):
        # The simulator's metrics have vLLM's names, so it says here too what it is.
        simulated = page("/version").get("simulated") is True
        prefix = metrics[0].name.partition(":")[0] if metrics else ""
        owner = Simulator.owner if simulated else prefix
    if engine := _by_owner(owner):
        return replace(engine.describe(page, metrics), name=engine.name)
    return Engine.describe(page, metrics)


def _listed_owner(page: GetJson) -> str | None:
    match page("/v1/models"):
        case {"data": [{"owned_by": str(owner)}, *_]}:
            return owner
    return None


def _by_owner(owner: object) -> type[Engine] | None:
    return next((engine for engine in ENGINES.values() if owner and engine.owner == owner), None)
