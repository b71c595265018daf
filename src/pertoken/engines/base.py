"""The interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from pertoken import hub
from pertoken.engines.args import (
    FlagValue,
    expanded,
    flags,
    further_values,
    refuse_joined,
    refuse_repeated,
    refuse_secrets,
    value_of,
    values_by_name,
    without,
    words_of,
)
from pertoken.engines.launch import Launch
from pertoken.engines.options import EngineOptions
from pertoken.engines.reported import GetJson, Metric, version_text
from pertoken.errors import InputError
from pertoken.records.node import Node
from pertoken.records.run import EngineFacts
from pertoken.spec.deployment import Deployment

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
# The precision of the weights and of the KV cache, the most sequences and the most tokens in a
# step, and the number of processes that read requests.
Tunable = Literal["weights", "kv_cache", "sequences", "chunk", "api_servers"]
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Image(NamedTuple):
    """An engine's official container image."""

    name: str
    # The CUDA version that the host's driver must support, and about how much disk it takes.
    cuda: tuple[int, int]
    disk_gib: int


class TunedFlag(NamedTuple):
    """A flag that `tune` may set: its name, and the values to try beside its default."""

    name: str
    values: tuple[str, ...]


class Engine(ABC):
    """One deployment's engine. The defaults suit any OpenAI-compatible server."""

    name: ClassVar[str]
    # The programs and Python libraries that can run it, which the agent looks for.
    programs: ClassVar[tuple[str, ...]] = ()
    libraries: ClassVar[tuple[str, ...]] = ()
    # If it has programs: its usual name, its Python package, and how to install it.
    title: ClassVar[str] = ""
    package: ClassVar[str] = ""
    install_hint: ClassVar[str] = ""
    # Its pinned images. The first is the default, and the others are for older drivers.
    images: ClassVar[tuple[Image, ...]] = ()
    # The variables that make its image use CUDA's forward compatibility libraries.
    compatibility_env: ClassVar[dict[str, str]] = {}
    # The text to replace in its default image's name, and its replacement, for the CPU build.
    cpu_image_edit: ClassVar[tuple[str, str]] = ("", "")
    # Where it keeps compiled kernels and graphs: each folder's variable, and a name for the folder.
    compile_caches: ClassVar[dict[str, str]] = {}
    # The environment variable from which it reads the API key that clients must send.
    key_variable: ClassVar[str] = "OPENAI_API_KEY"
    takes_key: ClassVar[bool] = True
    # The long name of each flag that has a short one, and other flags with two names.
    aliases: ClassVar[dict[str, str]] = {}
    # The switches that are or may be on by default, and that "--no-" turns off.
    on_by_default: ClassVar[tuple[str, ...]] = ()
    # The flags whose value is the word "on" or "off". For any other, those words mean a switch.
    on_or_off_flags: ClassVar[tuple[str, ...]] = ()
    # Flags that cannot be given in `args`, and the reason why.
    reserved_flags: ClassVar[dict[tuple[str, ...], str]] = {}
    # These are reserved too if the deployment has the key `kv_cache`.
    cache_flags: ClassVar[tuple[str, ...]] = ()
    # Flags whose number moves from `args` to a key, by that key.
    key_flags: ClassVar[dict[str, tuple[str, ...]]] = {"max_model_len": ("--max-model-len",)}
    # Its flag for each field of EngineOptions. The planner cannot model an engine with none.
    planner_flags: ClassVar[dict[str, str]] = {}
    # What `tune` may change, unless the study gives that flag.
    tunables: ClassVar[dict[Tunable, TunedFlag]] = {}
    # Flags that turn CUDA graphs off.
    eager_flags: ClassVar[tuple[str, ...]] = ()
    # Flags that turn speculative decoding on.
    speculative_flags: ClassVar[tuple[str, ...]] = ()
    # Flags that change its use of memory in ways that the planner does not model.
    memory_flags: ClassVar[tuple[str, ...]] = ()
    # Flags that give the longest request in another way than max_model_len, or may do so.
    length_flags: ClassVar[tuple[str, ...]] = ()
    # Unless this variable is set, it refuses a max_model_len above the model's limit.
    long_length_variable: ClassVar[str | None] = None

    # It uses no GPU and no weights, and runs as a process even where the host uses containers.
    simulated: ClassVar[bool] = False
    # The values of `kv_cache` that it supports.
    kv_tiers: ClassVar[tuple[str, ...]] = ()
    spans_nodes: ClassVar[bool] = False
    # Its tensor parallel size must divide the model's attention heads.
    splits_heads: ClassVar[bool] = False
    # A connection can carry another request after a stream has ended.
    keeps_connections: ClassVar[bool] = False

    # It may open its port at once, and answer 503 until the model is loaded.
    answers_while_loading: ClassVar[bool] = False
    # Its `owned_by` in /v1/models.
    owner: ClassVar[str | None] = None
    metrics_path: ClassVar[str] = "/metrics"
    # For each field of an EngineSample, the metrics that give it, best first. "name/value" selects
    # by the label `source` or `cache_source`. The key "info" lists those that `describe` reads.
    metrics: ClassVar[dict[str, tuple[str, ...]]] = {}
    # Regular expressions: a log line that gives the cause of a failure as its first group, and
    # advice for the causes that they match.
    log_errors: ClassVar[tuple[str, ...]] = ()
    log_advice: ClassVar[dict[str, str]] = {}
    # The phases of a start, by a regular expression for the log line with which each begins.
    log_phases: ClassVar[dict[str, str]] = {}

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment

    @abstractmethod
    def command(self, launch: Launch) -> list[str]: ...

    def check_installed(self, node: Node) -> None:
        """Raise InputError, saying what to install, unless it can start there as a process."""
        if self.programs and node.programs.keys().isdisjoint([*self.programs, *self.libraries]):
            raise InputError(f"{self.programs[0]} is not on PATH; {self.install_hint}")

    def program_words(self, node: Node) -> tuple[str, ...]:
        """The program that it is started with, or nothing if a Python library runs it."""
        return tuple(node.programs[name] for name in self.programs if name in node.programs)[:1]

    def environment(self, launch: Launch) -> dict[str, str]:
        ids = ",".join(gpu.id for gpu in launch.gpus)
        return {"CUDA_VISIBLE_DEVICES": ids} if ids else {}

    def entrypoint(self, program: str) -> str:
        """Where its image keeps this program."""
        return program

    def validated(self) -> Deployment:
        """Refuse `args` and `env` that cannot work. A flag that has its own key moves there."""
        if "CUDA_VISIBLE_DEVICES" in self.deployment.env:
            raise InputError(
                "CUDA_VISIBLE_DEVICES cannot be given in env, because pertoken gives each replica "
                "its GPUs; set it for pertoken itself instead"
            )
        return self._with_checked_args()

    @property
    def unused_args(self) -> list[str]:
        """A note on each thing that `validated` leaves out."""
        given = sum(flag.name == "--api-key" for flag in flags(self.deployment.args))
        if given + len(further_values(self.deployment.args, "--api-key")) < 2:
            return []
        return [
            f"the servers get only one of the keys after --api-key, in {self.key_variable}, "
            "because other users could read the rest on a command line"
        ]

    def _with_checked_args(self) -> Deployment:
        keyed = (name for names in self.key_flags.values() for name in names)
        tuned = (flag.name for flag in self.tunables.values())
        refuse_repeated(self.deployment.args, *tuned, *self.planner_flags.values(), *keyed)
        deployment = self._with_flags_moved()
        refuse_joined(deployment.args)
        refuse_secrets(deployment.args)
        cache = {self.cache_flags: "the key kv_cache decides it"} if deployment.kv_cache else {}
        for flag in flags(deployment.args):
            for names, reason in (self.reserved_flags | cache).items():
                if any(map(flag.abbreviates, names)):
                    raise InputError(f"{flag.name} cannot be given in args, because {reason}")
        return deployment

    def planner_options(self) -> EngineOptions:
        if not self.planner_flags:
            raise InputError(f"the planner does not model {self.display_name}")
        options = EngineOptions(
            max_model_len=self.deployment.max_model_len,
            kv_cache_dtype=self.kv_cache_dtype,
            enforce_eager=self.arg(*self.eager_flags) is not None,
        )
        for name, flag in self.planner_flags.items():
            if text := self.arg(flag):
                try:
                    read = msgspec.convert({name: expanded(text)}, EngineOptions, strict=False)
                except msgspec.ValidationError:
                    raise InputError(f"the planner does not model {flag} {text}") from None
                options = replace(options, **{name: getattr(read, name)})
        return options

    @property
    def takes_length(self) -> bool:
        """Whether pertoken may choose max_model_len, where the study leaves it out."""
        return self.arg(*self.length_flags) is None

    @property
    def reserves_length(self) -> bool:
        """Whether it starts only if its cache holds a request of the whole max_model_len."""
        return False

    @property
    def sequences_flag(self) -> str | None:
        """The flag that limits running sequences, if that must not exceed the Mamba blocks."""
        return None

    @property
    def unmodelled_flags(self) -> list[str]:
        return [name for name in self.memory_flags if self.arg(name) is not None]

    def context_length(self, config: Mapping[str, Any] | None = None) -> int | None:
        """The longest request that it will take, if known. `config` is the model's config.json."""
        return self.deployment.max_model_len or self.unscaled_length(config)

    def unscaled_length(self, config: Mapping[str, Any] | None) -> int | None:
        """The model's limit, unless a flag or its rope scaling may raise that."""
        text = hub.text_config(config or {})
        rope = text.get("rope_scaling") or text.get("rope_parameters")
        # Llama 3's factor is counted in the limit already.
        scaled = isinstance(rope, dict) and "factor" in rope and rope.get("rope_type") != "llama3"
        if scaled or self.arg("--hf-overrides", *self.length_flags) is not None:
            return None
        limit = text.get(hub.context_key(text))
        return limit if type(limit) is int and limit > 0 else None

    def arg(self, *names: str) -> str | None:
        return value_of(self.deployment.args, *names)

    def spellings(self, name: str) -> list[str]:
        """Every name of one flag, with the long one first. Its dashes may be left out."""
        typed = self._dashed(name).replace("_", "-")
        long = self.aliases.get(typed, typed).replace("--no-", "--", 1)
        names = (long, f"--no-{long[2:]}")
        return [*names, *(alias for alias, other in self.aliases.items() if other in names)]

    def has_flag(self, name: str) -> bool:
        return self.arg(*self.spellings(name)) is not None

    def flag_words(self, name: str, value: FlagValue) -> tuple[str, ...]:
        """The words that give a flag this value."""
        name, (long, negated, *_) = self._dashed(name), self.spellings(name)
        if isinstance(value, bool) and long in self.on_or_off_flags:
            value = "on" if value else "off"
        elif isinstance(value, str) and not self._may_take_on_or_off(long):
            value = {"on": True, "off": False}.get(value.lower(), value)
        if (
            value is False
            and long in self.on_by_default
            and not name.startswith(("--no-", "--no_"))
        ):
            return (negated,)
        if value is None or isinstance(value, bool):
            return (name,) if value else ()
        return words_of(name, value)

    @property
    def stated_flags(self) -> dict[str, str]:
        """The value of each flag that tells it from another deployment, by its bare long name."""
        return values_by_name(self.setup_args, self.aliases)

    @property
    def reads_gguf(self) -> bool:
        return False

    @property
    def display_name(self) -> str:
        """What a run records as its engine until the server has identified itself."""
        return self.name

    @property
    def setup_args(self) -> tuple[str, ...]:
        """The arguments that tell this deployment from another."""
        return self.deployment.args

    @property
    def notes(self) -> list[str]:
        """What the user should know before it starts."""
        return []

    @property
    def image(self) -> str:
        if image := self.deployment.image or next((image.name for image in self.images), None):
            return image
        raise InputError(
            f"there is no container image for {self.display_name}; name one with image:"
        )

    @property
    def repository(self) -> str | None:
        """The hub name or path that pertoken fetches, or None if the engine fetches its own."""
        return self.deployment.model

    @property
    def revision(self) -> str | None:
        """The revision of the repository that was asked for, if any."""
        return self.arg("--revision")

    @property
    def quantization(self) -> str | None:
        """The quantization that was asked for, if any. Otherwise the checkpoint decides."""
        return self.arg("--quantization", "-q")

    @property
    def dtype(self) -> str | None:
        return self.arg("--dtype")

    @property
    def uses_float32(self) -> bool:
        return self.dtype in ("float32", "float")

    @property
    def kv_cache_dtype(self) -> str:
        return self.arg("--kv-cache-dtype") or "auto"

    @property
    def speculates(self) -> bool:
        # vLLM also takes the keys of a JSON flag one by one, as in --speculative-config.method.
        names = [flag.lstrip("-") for flag in self.speculative_flags]
        given = self.stated_flags.items()
        return any(
            name.partition(".")[0] in names and text.lower() != "none" for name, text in given
        )

    @property
    def random_weights(self) -> bool:
        return self.arg("--load-format") == "dummy"

    @property
    def needs_weights(self) -> bool:
        return not (self.simulated or self.random_weights)

    def weight_files(self, names: Sequence[str]) -> list[str]:
        """Which of a repository's files it loads. Many hold the same weights in several formats."""
        top = [name for name in names if "/" not in name and self.needs_weights]
        formats = ([name for name in top if name.endswith(suffix)] for suffix in WEIGHT_SUFFIXES)
        weights: list[str] = next(filter(None, formats), [])
        # Mistral's repositories hold the weights twice, and its own format is "consolidated".
        mistral = "mistral" in (self.arg("--load-format"), self.arg("--config-format"))
        return [name for name in weights if name.startswith("consolidated") == mistral] or weights

    def converted(
        self, folder: Path, weights: list[Path], progress: Callable[[str], None]
    ) -> tuple[list[Path], str | None] | None:
        """The files and quantization that it loads, if it does not load the checkpoint's folder."""
        return None

    @classmethod
    def describe(cls, page: GetJson, metrics: Sequence[Metric]) -> EngineFacts:
        """What a running server says about itself."""
        return EngineFacts(version=version_text(page("/version").get("version")))

    @classmethod
    def relevant_log(cls, log: str) -> str:
        """The log without the prefixes and harmless errors that would hide a failure's cause."""
        return log

    def _may_take_on_or_off(self, name: str) -> bool:
        return name in self.on_or_off_flags

    def _dashed(self, name: str) -> str:
        if name.startswith("-"):
            return name
        return f"-{name}" if len(name) == 1 or f"-{name}" in self.aliases else f"--{name}"

    def _with_flags_moved(self) -> Deployment:
        """Move `key_flags` to their keys, and secrets to `env`, which other users cannot read."""
        deployment = self.deployment
        variables = {"--api-key": self.key_variable, "--hf-token": "HF_TOKEN", "-hft": "HF_TOKEN"}
        keys = {name: value for flag, name in variables.items() if (value := self.arg(flag))}
        args, moved = without(deployment.args, *variables), {}
        for key, names in self.key_flags.items():
            given, own = self.arg(*names), getattr(deployment, key)
            is_set = own != getattr(Deployment(model=""), key)
            if given is not None and is_set and given != str(own):
                raise InputError(f"{names[0]} in args contradicts {key}; keep only the key")
            if given and given.isdecimal() and int(given):
                args, moved[key] = without(args, *names), int(given)
        return replace(deployment, args=args, env=deployment.env | keys, **moved)

    def _free_memory_args(self, launch: Launch, *names: str) -> list[str]:
        """This replica's part of a shared GPU, for a flag that takes a share of the free memory."""
        if not launch.gpus or launch.sharers == 1:
            return []
        if self.arg(*names) is not None:
            raise InputError(
                f"{names[0]} cannot be given in args, because {launch.sharers} replicas share a "
                "GPU; leave it out, and pertoken divides the memory among them"
            )
        return [names[0], f"{launch.free_memory_share:g}"]
