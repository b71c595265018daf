"""Any OpenAI-compatible server, started by a command that the study gives."""

import re
import shutil
from pathlib import Path

from pertoken.engines.args import refuse_joined, refuse_secrets, values_by_name
from pertoken.engines.gguf import GgufEngine
from pertoken.engines.launch import Launch
from pertoken.engines.simulator import Simulator
from pertoken.errors import InputError
from pertoken.records.node import Node
from pertoken.spec.deployment import CommandEngine, Deployment

# A GGUF file, a repository of them, or one of its types, as in "org/repo:Q4_K_M".
_GGUF_MODEL = re.compile(r"(?i)[.-]gguf(/?|:\w+)$|^[\w.-]+/[\w.-]+:\w+$")
_INTERPRETER = re.compile(r"python[\d.]*|node|(ba)?sh")


class CustomCommand(GgufEngine):
    name = "command"

    def command(self, launch: Launch) -> list[str]:
        deployment = self.deployment
        values = {
            "model": deployment.model,
            "model_path": launch.model,
            "host": launch.node.address,
            "port": launch.port,
            "tensor_parallel": deployment.tensor_parallel,
            "pipeline_parallel": deployment.pipeline_parallel,
            "data_parallel": deployment.data_parallel,
            "expert_parallel_size": (
                deployment.tensor_parallel * deployment.data_parallel
                if deployment.expert_parallel
                else 1
            ),
            "max_model_len": deployment.max_model_len,
            "memory_share": launch.memory_share,
        }

        def fill(match: re.Match[str]) -> str:
            if values[match[1]] is None:
                raise InputError(f"the engine's command holds {match[0]}, but that key is not set")
            return str(values[match[1]])

        # Other braces stay as they are, since an argument may be JSON.
        pattern = r"\{(" + "|".join(values) + r")\}"
        return [re.sub(pattern, fill, word) for word in self._template]

    def check_installed(self, node: Node) -> None:
        if not shutil.which(self._template[0], path=self.deployment.env.get("PATH")):
            raise InputError(f"the engine's program {self._template[0]} is not on PATH")

    def program_words(self, node: Node) -> tuple[str, ...]:
        return self._template

    def _with_checked_args(self) -> Deployment:
        if not self._mentions("{port}"):
            raise InputError("the engine's command must hold {port}, where the server listens")
        for key, asked in (
            ("{data_parallel}", self.deployment.data_parallel > 1),
            ("{expert_parallel_size}", self.deployment.expert_parallel),
        ):
            if asked and not self._mentions(key):
                raise InputError(f"the engine's command must hold {key}, or it ignores the layout")
        # A later word may be a whole command line that its program passes on.
        refuse_joined(self.deployment.args[:1])
        refuse_secrets(self._template)
        return self.deployment

    def _may_take_on_or_off(self, name: str) -> bool:
        return True

    @property
    def takes_length(self) -> bool:
        return self._mentions("{max_model_len}")

    @property
    def stated_flags(self) -> dict[str, str]:
        return values_by_name(self._template, {})

    @property
    def reads_gguf(self) -> bool:
        return bool(_GGUF_MODEL.search(self.deployment.model))

    @property
    def display_name(self) -> str:
        """Its program, or the script or package that an interpreter is given."""
        program, first, second = (Path(word).name for word in (*self._template, "", "")[:3])
        if _INTERPRETER.fullmatch(program) and first == "-m":
            program = second.partition(".")[0]
        elif _INTERPRETER.fullmatch(program) and first[:1].isalnum():
            program = first
        # A run whose engine has the simulator's name is stored as simulated.
        return f"{self.name} {program}" if program == Simulator.name else program

    @property
    def repository(self) -> str | None:
        model = self.deployment.model
        wanted = self._mentions("{model_path}") or Path(model, "config.json").exists()
        return super().repository if wanted else None

    @property
    def _template(self) -> tuple[str, ...]:
        assert isinstance(self.deployment.engine, CommandEngine)
        return (*self.deployment.engine.command, *self.deployment.args)

    def _mentions(self, placeholder: str) -> bool:
        return any(placeholder in word for word in self._template)
