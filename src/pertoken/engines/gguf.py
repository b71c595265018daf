"""The model files of an engine that reads GGUF."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pertoken import hub
from pertoken.engines.base import Engine
from pertoken.errors import InputError

_GGUF_TYPE = re.compile(r"(?i)(?<![a-z0-9])(I?Q\d\w*|B?F16|F32|MXFP4)(?=[-.])")


class GgufEngine(Engine):
    answers_while_loading = True

    @property
    def reads_gguf(self) -> bool:
        return True

    @property
    def repository(self) -> str | None:
        """A name like "org/repo:Q4_K_M" picks one of the repository's GGUF files."""
        name = self.deployment.model.partition(":")[0]
        return name if hub.is_hub_name(name) else self.deployment.model

    def weight_files(self, names: Sequence[str]) -> list[str]:
        by_type: dict[str, list[str]] = {}
        for name in sorted(names):
            if name.endswith(".gguf") and "mmproj" not in name:
                by_type.setdefault((_quantization(Path(name)) or name).upper(), []).append(name)
        if not (by_type and self.reads_gguf):
            return super().weight_files(names)
        choice = self.deployment.model.removeprefix(self.repository or "").removeprefix(":").upper()
        if choice in by_type or (not choice and len(by_type) == 1):
            return by_type[choice or next(iter(by_type))]
        raise InputError(
            f"model {self.deployment.model}: name one of its GGUF files, or add a colon and one "
            f"of {', '.join(by_type)}"
        )

    def converted(
        self, folder: Path, weights: list[Path], progress: Callable[[str], None]
    ) -> tuple[list[Path], str | None] | None:
        if not self.reads_gguf:
            return None
        if not (weights and weights[0].suffix == ".gguf"):
            try:
                from pertoken.engines import gguf_conversion
            except ImportError:
                raise InputError("converting to GGUF needs pertoken's `cpu` extra") from None
            weights = [gguf_conversion.converted(folder, weights, progress)]
        return weights, _quantization(weights[0])


def _quantization(file: Path) -> str | None:
    found = _GGUF_TYPE.findall(file.name)
    return str(found[-1]).lower() if found else None
