"""Finds a model's files on disk or on the Hugging Face Hub, and explains the hub's errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pertoken import files
from pertoken.errors import InputError

if TYPE_CHECKING:
    from huggingface_hub.hf_api import RepoSibling

# The index of a large mixture of experts names several hundred thousand tensors.
_JSON_LIMIT = 64 * files.MIB
# The keys of Mistral's params.json, and their names in a config.json.
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "num_experts": "num_local_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "tied_embeddings": "tie_word_embeddings",
}


def local_path(model: str) -> Path | None:
    """The model's folder or file, or None where `model` is a hub name."""
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    try:
        if path.exists():
            return path
    except (OSError, ValueError) as error:
        raise InputError(f"model {model}: {error}") from None
    if not is_hub_name(model):
        raise InputError(
            f"model {model}: no such file or folder, and not a hub name like org/model"
        )
    return None


def is_hub_name(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model, re.ASCII))


def model_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """The config.json of a hub name, a folder, or that file itself. No weights are fetched."""
    if path := local_path(model):
        file = path / "config.json" if path.is_dir() else path
        if not file.exists() and (path / "params.json").exists():
            file = path / "params.json"
    else:
        file = _hub_config(model, revision)
    config = files.read_json_object(file, _JSON_LIMIT)
    return _from_mistral(config) if file.name == "params.json" else config


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of the language model. A multimodal model nests them in its config."""
    sections = (config.get(key) for key in ("text_config", "llm_config"))
    return next((one for one in sections if one and isinstance(one, dict)), config)


def context_key(config: Mapping[str, Any]) -> str:
    """The key of a config that vLLM and SGLang read as the model's context length."""
    return "model_max_length" if config.get("model_max_length") else "max_position_embeddings"


def read_json(model: str, name: str, revision: str | None = None) -> dict[str, Any] | None:
    """One of a model's small JSON files. None if it has none, or only the hub could say."""
    file = _file(model, name, revision)
    return files.read_json_object(file, _JSON_LIMIT) if file else None


def file_sizes(model: str, revision: str | None = None) -> dict[str, int]:
    """Bytes by file name, 0 where the hub gives none. If the hub is down, the cache's files."""
    if path := local_path(model):
        return sizes_on_disk(path)
    try:
        return sizes_on_hub(model, revision)
    except InputError:
        if snapshot := cached_snapshot(model, revision):
            return sizes_on_disk(snapshot)
        raise


def sizes_on_disk(path: Path) -> dict[str, int]:
    found = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    base = path if path.is_dir() else path.parent
    return {str(file.relative_to(base)): file.stat().st_size for file in found}


def sizes_on_hub(model: str, revision: str | None) -> dict[str, int]:
    return {file.rfilename: file.size or 0 for file in files_on_hub(model, revision)}


def files_on_hub(model: str, revision: str | None) -> list["RepoSibling"]:
    from huggingface_hub import HfApi

    with explained(model):
        info = HfApi().model_info(model, revision=revision, files_metadata=True, timeout=20)
    return info.siblings or []


def cache_folder() -> Path:
    """Where the hub's client keeps models. It reads the environment when it is first imported."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).resolve()  # The client returns resolved paths too.


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    """The revision's folder in the hub's cache, however few of its files are there."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        # Without a pattern, the client refuses a snapshot that lacks any file of the repository.
        return Path(
            snapshot_download(model, revision=revision, local_files_only=True, ignore_patterns="*")
        )
    return None


def download(model: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    with explained(model):
        return Path(hf_hub_download(model, name, revision=revision))


def _file(model: str, name: str, revision: str | None) -> Path | None:
    if path := local_path(model):
        file = (path if path.is_dir() else path.parent) / name
        return file if file.is_file() else None
    with suppress(InputError):
        return download(model, name, revision)
    return None


def _hub_config(model: str, revision: str | None) -> Path:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return download(model, "config.json", revision)
    except InputError as error:
        if isinstance(error.__cause__, RemoteEntryNotFoundError):
            _file(model, "params.json", revision)  # This brings it into the cache.
        snapshot = cached_snapshot(model, revision)
        if snapshot and (snapshot / "params.json").exists():
            return snapshot / "params.json"
        raise


def _from_mistral(params: dict[str, Any]) -> dict[str, Any]:
    experts = params.get("moe")
    given = params | (experts if isinstance(experts, dict) else {})
    # The length is the one that vLLM assumes where the file gives none.
    assumed = {"model_type": "mistral", "max_position_embeddings": 128_000}
    return assumed | {_MISTRAL_KEYS.get(key, key): value for key, value in given.items()}


@contextmanager
def explained(model: str) -> Iterator[None]:
    """Turn any error of the hub's client into an InputError that says what to do."""
    from huggingface_hub import utils

    utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        yield
    except InputError:
        raise
    # Its transport errors come from whichever HTTP library that release uses.
    except Exception as error:
        raise InputError(f"model {model}: {_explain(model, error)}") from error


def _explain(model: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    # "Not in the cache" wraps the error that made the client fall back to its cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if constants.HF_HUB_OFFLINE:
        return "it is not in the local cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated; ask for access at {constants.ENDPOINT}/{model}, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision; check --revision"
    if isinstance(error, errors.EntryNotFoundError):
        return f"a file is missing from it: {str(error).strip().splitlines()[-1]}"
    if status in (401, 403, 404):
        return f"not found on the hub ({status}); check the name, or set HF_TOKEN if it is private"
    if status == 429:
        return "the hub's rate limit was reached; wait some minutes, or set HF_TOKEN"
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"cannot fetch it from {constants.ENDPOINT}: {error or type(error).__name__}"
