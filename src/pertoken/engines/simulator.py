"""`pertoken sim`, which stands in for vLLM where there is no GPU."""

import operator
import re
import shlex
from collections.abc import Callable, Container, Sequence
from contextlib import suppress

from msgspec.structs import asdict, replace

from pertoken.catalog import quantization
from pertoken.engines.args import Flag, flags, values_by_name, without
from pertoken.engines.base import Engine
from pertoken.engines.launch import Launch
from pertoken.engines.options import KV_CACHE_DTYPES
from pertoken.engines.reported import GetJson, Metric
from pertoken.engines.vllm import Vllm
from pertoken.errors import InputError
from pertoken.records.run import EngineFacts
from pertoken.redact import without_secrets
from pertoken.spec.deployment import CommandEngine, Deployment

# The flags that `pertoken sim` takes, each with a test of the values that it can model.
_MODELLED: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(["--max-num-seqs", "--max-num-batched-tokens"], str.isdecimal),
    **dict.fromkeys(["--quantization", "-q"], quantization.is_known),
    **dict.fromkeys(["--gpu-memory-utilization", "--speed-up", "--gpu", "--gpu-file"], bool),
    **dict.fromkeys(["--enable-prefix-caching", "--no-enable-prefix-caching"], operator.not_),
    **dict.fromkeys(["--enable-expert-parallel", "-ep"], operator.not_),
    "--kv-cache-dtype": lambda value: value.lower() in KV_CACHE_DTYPES,
}
# A rehearsal keeps the real deployment's `engine` and `env` in `args`, under these names.
_ENGINE, _ENV = "--engine", "--env"


class Simulator(Vllm):
    name = "sim"
    programs = ()
    simulated = True
    kv_tiers = ("none", "gpu")
    spans_nodes = random_weights = False
    # It is not given --max-model-len auto or a --config, so it needs a length from pertoken.
    length_flags = ("--hf-overrides",)
    reserves_length = True
    owner = "pertoken-sim"
    metrics = {**Vllm.metrics, "late_seconds": ("vllm:simulator_late_seconds_total",)}

    @staticmethod
    def check_speed_up(factor: float) -> None:
        if not 0.001 <= factor <= 1e6:
            raise InputError("--speed-up must be between 0.001 and 1000000")

    @classmethod
    def standing_in_for(cls, real: Engine, speed_up: float) -> Deployment:
        """The deployment that rehearses `real`.

        It keeps even the settings that the simulator ignores, so that deployments which differ
        only in those are still separate trials.
        """
        deployment = real.deployment
        if deployment.kv_tier and deployment.kv_tier not in cls.kv_tiers:
            raise InputError(f"the simulator has no {deployment.kv_tier} cache tier")
        if isinstance(real, Vllm):
            args = _one_word_each(deployment.args)
        else:
            words = getattr(deployment.engine, "command", [real.name])
            args = [f"{_ENGINE}={shlex.join([*words, *deployment.args])}", *_as_vllm(real)]
        args += [f"{_ENV}={name}={text}" for name, text in without_secrets(deployment.env).items()]
        return replace(deployment, engine="sim", env={}, args=(*args, f"--speed-up={speed_up:g}"))

    def rehearsed(self, engine_names: Container[str]) -> Deployment:
        """The deployment that `standing_in_for` was given. For a plain `engine: sim`, vLLM's."""
        deployment, env = self.deployment, self.deployment.env | self._rehearsed_env
        if real := self.arg(_ENGINE):
            name, *args = words = shlex.split(real)
            if name in engine_names and "{port}" not in real:
                return replace(deployment, engine=name, args=tuple(args), env=env)
            return replace(deployment, engine=CommandEngine(command=tuple(words)), args=(), env=env)
        own = without(deployment.args, _ENV, "--speed-up", "--gpu", "--gpu-file")
        return replace(deployment, engine=Vllm.name, args=_values_apart(own), env=env)

    @property
    def _rehearsed_env(self) -> dict[str, str]:
        settings = (flag.value for flag in flags(self.deployment.args) if flag.name == _ENV)
        return {name: text for name, _, text in (one.partition("=") for one in settings)}

    def command(self, launch: Launch) -> list[str]:
        if not launch.gpus:
            raise InputError(
                "the simulator needs a GPU to imitate; declare gpu and gpu_count for the host"
            )
        deployment = self.deployment
        words = [
            *[launch.node.python, "-m", "pertoken", "sim", launch.model],
            *[f"--served-model-name={deployment.model}", "--gpu", launch.gpus[0].kind],
            *launch.listen_args,
            *["--tensor-parallel", str(deployment.tensor_parallel)],
            *["--pipeline-parallel", str(deployment.pipeline_parallel)],
            *self._data_and_expert_args,
            *self._memory_args(launch),
        ]
        if launch.sharers > 1:
            words += ["--replicas-per-gpu", str(launch.sharers)]
        # Its effect on speed is a guess that no run has checked, so `notes` still names it.
        if self.arg(*self.eager_flags) is not None:
            words += ["--enforce-eager"]
        return [*words, *self.modelled_args]

    @property
    def modelled_args(self) -> list[str]:
        """The deployment's flags that the simulator is given."""
        modelled = filter(_is_modelled, flags(self.deployment.args))
        pairs = ((self.aliases.get(name, name), value) for name, value, _ in modelled)
        return [word for pair in pairs for word in pair if word]

    def environment(self, launch: Launch) -> dict[str, str]:
        return Engine.environment(self, launch)

    @property
    def setup_args(self) -> tuple[str, ...]:
        # Another engine's flags are all in one word, and the modelled ones only repeat them.
        return without(
            self.deployment.args, "--speed-up", *(_MODELLED if self.arg(_ENGINE) else ())
        )

    @property
    def stated_flags(self) -> dict[str, str]:
        """The flags and the variables of the deployment that it rehearses."""
        own = values_by_name(without(self.setup_args, _ENV), self.aliases)
        if real := own.pop("engine", None):
            with suppress(ValueError):
                own |= values_by_name(shlex.split(real), {})
        return own | {f"env {name}": text for name, text in self._rehearsed_env.items()}

    @property
    def rehearses_another_engine(self) -> bool:
        """Whether it stands in for an engine other than vLLM, whose flags are then in one word."""
        return bool(self.arg(_ENGINE))

    @property
    def notes(self) -> list[str]:
        ignored = [_ignored_text(f) for f in flags(self.deployment.args) if not _is_modelled(f)]
        ignored += [f"image {self.deployment.image}"] if self.deployment.image else []
        return [f"the simulator does not model {', '.join(ignored)}"] if ignored else []

    @classmethod
    def describe(cls, page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
        facts, factor = super().describe(page, metrics), page("/version").get("speed_up")
        is_valid = isinstance(factor, float | int) and 0 < factor < 1e9
        return replace(facts, speed_up=factor) if is_valid else facts


def _as_vllm(engine: Engine) -> list[str]:
    """Another engine's settings as the simulator's flags, if the planner can read them."""
    with suppress(InputError):
        options = asdict(replace(engine.planner_options(), max_model_len=None, enforce_eager=False))
        settings = (options | {"quantization": engine.quantization}).items()
        return [f"--{k.replace('_', '-')}={v}" for k, v in settings if v and v != "auto"]
    return []


def _is_modelled(flag: Flag) -> bool:
    return flag.name in _MODELLED and _MODELLED[flag.name](flag.value)


def _ignored_text(flag: Flag) -> str:
    """Like "--enforce-eager", "--kv-cache-dtype nvfp4", "engine llama.cpp" or "env NCCL_DEBUG"."""
    if flag.name in (_ENGINE, _ENV):
        return f"{flag.name.lstrip('-')} {re.split('[= ]', flag.value)[0]}"
    return f"{flag.name} {flag.value}" if flag.name in _MODELLED else flag.name


def _one_word_each(args: Sequence[str]) -> list[str]:
    """Flags as --name=value. Further values of a flag that takes several stay as they are."""
    words: list[str | None] = list(args)
    for name, value, positions in flags(args):
        words[positions[-1]] = None
        words[positions[0]] = f"{name}={value}" if value else name
    return [word for word in words if word is not None]


def _values_apart(args: Sequence[str]) -> tuple[str, ...]:
    """Undo `_one_word_each`, since a flag with several values cannot have its first after "="."""
    words: list[str] = []
    for word in args:
        joined = re.fullmatch(r"(?s)(--?[A-Za-z][^=]*)=([^-].*)", word)
        words += joined.groups() if joined else [word]
    return tuple(words)
