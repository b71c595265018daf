"""Finds, sizes and fetches a deployment's model on this node."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pertoken import hub
from pertoken.engines.base import Engine
from pertoken.errors import InputError
from pertoken.files import GIB, MIB
from pertoken.planner import checkpoint
from pertoken.planner.architectures import Config, expert_count
from pertoken.records.run import ModelFacts

_SMALL_FILE = re.compile(r"[^/]*\.(json|txt|model(\.v\w+)?|jinja|tiktoken|py)")
_SHARD = re.compile(r"-\d+-of-(\d+)\.\w+$")
_PRECISIONS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
}


class FetchedModel(NamedTuple):
    path: str | None
    # A folder with tokenizer.json, if the model has one.
    tokenizer: str | None
    facts: ModelFacts


def config_of(engine: Engine) -> dict[str, Any] | None:
    """The model's config and size. None for a GGUF model, or where the engine fetches its own."""
    if (name := engine.repository) is None:
        return None
    if engine.reads_gguf and any(
        file.endswith(".gguf") for file in hub.file_sizes(name, engine.revision)
    ):
        return None
    return checkpoint.describe(name, engine.revision)


def missing_files(engine: Engine) -> dict[str, int]:
    """The files that are still to be downloaded, and their sizes."""
    if (name := engine.repository) is None or hub.local_path(name):
        return {}
    return _missing(engine, name, _hub_files(engine, name))


def is_small(file: str) -> bool:
    return bool(_SMALL_FILE.fullmatch(file))


def download(engine: Engine, name: str, files: Iterable[str]) -> Path:
    """Returns the snapshot's folder."""
    from huggingface_hub import snapshot_download

    with hub.explained(name):
        return Path(snapshot_download(name, allow_patterns=list(files), revision=engine.revision))


def fetch(engine: Engine, progress: Callable[[str], None]) -> FetchedModel:
    if (name := engine.repository) is None:
        return FetchedModel(None, None, ModelFacts())
    path, speed, revision = hub.local_path(name), None, None
    if path is None:
        path, speed = _download(engine, name, progress)
        revision = path.name
    # A container is given the real folder. A file keeps its own name, since that may be a link.
    folder = (path if path.is_dir() else path.parent).resolve()
    path = folder if path.is_dir() else folder / path.name
    weights = [folder / file for file in engine.weight_files(list(hub.sizes_on_disk(path)))]
    if converted := engine.converted(folder, weights, progress):
        weights, quantization = converted
        path, has_experts = weights[0], None
    else:
        config = hub.model_config(str(path))
        quantization, has_experts = _quantization(config, engine), _has_experts(config)
    facts = ModelFacts(
        quantization=quantization,
        weights_gib=sum(file.stat().st_size for file in weights) / GIB or None,
        revision=revision,
        has_experts=has_experts,
        random_weights=engine.random_weights,
        download_mib_per_s=speed,
    )
    tokenizer = str(folder) if (folder / "tokenizer.json").exists() else None
    return FetchedModel(str(path.absolute()), tokenizer, facts)


def used_files(engine: Engine, path: Path) -> list[Path]:
    """The files that the engine reads of a model's folder, or that one file."""
    if not path.is_dir():
        return [path]
    return [path / name for name in _wanted(engine, hub.sizes_on_disk(path))]


def hub_file_ids(engine: Engine, name: str) -> list[str]:
    """The hub's hashes of the files that the engine reads. A new README changes none of them."""
    ids = {file.rfilename: file.blob_id for file in hub.files_on_hub(name, engine.revision)}
    return [f"{file} {ids[file]}" for file in sorted(_wanted(engine, dict.fromkeys(ids, 0)))]


def _hub_files(engine: Engine, name: str) -> dict[str, int]:
    """The files that the engine reads, with their sizes. Without the hub, a whole cached copy."""
    try:
        return _wanted(engine, hub.sizes_on_hub(name, engine.revision))
    except InputError:
        snapshot = hub.cached_snapshot(name, engine.revision)
        cached = _wanted(engine, hub.sizes_on_disk(snapshot)) if snapshot else {}
        if cached and _has_all_weights(engine, list(cached)):
            return cached
        raise


def _has_all_weights(engine: Engine, files: list[str]) -> bool:
    """A dry run leaves only the config in the cache, and a broken download only some shards."""
    weights = engine.weight_files(files)
    shards = max((int(found[1]) for found in map(_SHARD.search, weights) if found), default=1)
    return len(weights) >= shards or not engine.needs_weights


def _wanted(engine: Engine, files: dict[str, int]) -> dict[str, int]:
    return {
        name: files[name] for name in (*filter(is_small, files), *engine.weight_files([*files]))
    }


def _missing(engine: Engine, name: str, files: dict[str, int]) -> dict[str, int]:
    snapshot = hub.cached_snapshot(name, engine.revision)
    return {file: files[file] for file in files if not (snapshot and (snapshot / file).exists())}


def _download(
    engine: Engine, name: str, progress: Callable[[str], None]
) -> tuple[Path, float | None]:
    """Returns the snapshot's folder, and the download's MiB per second."""
    files = _hub_files(engine, name)
    missing = _missing(engine, name, files)
    if size := sum(missing.values()):
        progress(f"downloading {name}, {size / GIB:.1f} GiB")
    started = time.monotonic()
    folder = download(engine, name, files)
    fetched = sum((folder / file).stat().st_size for file in missing if (folder / file).exists())
    # A few small files would measure the hub's latency, and not the link's speed.
    return folder, fetched / MIB / (time.monotonic() - started) if fetched > 50 * MIB else None


def _has_experts(config: dict[str, Any]) -> bool | None:
    """Any architecture may be measured, so this reads no more than one key."""
    with suppress(InputError):
        return expert_count(Config(hub.text_config(config))) > 1
    return None


def _quantization(config: dict[str, Any], engine: Engine) -> str | None:
    if engine.quantization:
        return engine.quantization
    text = hub.text_config(config)
    if settings := config.get("quantization_config") or text.get("quantization_config"):
        groups = list((settings.get("config_groups") or {}).values())
        weights = (groups[0].get("weights") or {}) if groups else {}
        method = str(settings.get("quant_algo") or settings.get("quant_method")).lower()
        if bits := settings.get("bits"):
            return f"{method}-int{bits}"
        if method == "compressed-tensors" and weights:
            return f"{'int' if weights.get('type') == 'int' else 'fp'}{weights.get('num_bits')}"
        return method
    stored = [source.get(key) for source in (config, text) for key in ("dtype", "torch_dtype")]
    dtypes = [engine.dtype, *stored]
    return next((_PRECISIONS[dtype] for dtype in dtypes if dtype in _PRECISIONS), None)
