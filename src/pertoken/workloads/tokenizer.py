"""A model's tokenizer and chat template, from local files, the server or the hub."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from pertoken import files, hub
from pertoken.errors import InputError
from pertoken.files import cached_per_file
from pertoken.http_client import HttpClient
from pertoken.request_log.bodies import Message, estimated_tokens

SIZE_LIMIT = 256 * files.MIB
_TEMPLATE_SIZE_LIMIT = 16 * files.MIB
_TOKENIZER_FILE = "tokenizer.json"

# Its arguments are a text or a pair, and whether to add special tokens such as BOS.
Encoder = Callable[[str | tuple[str, str], bool], list[int] | None]
# Turns messages into text for the completions endpoint.
Template = Callable[[list[Message]], str]


class Tokenizer:
    """A tokenizer that is loaded on first use. A count is None if none could be loaded.

    `name` is a hub name, a folder or a tokenizer.json. `model` is its name on the `server`.
    """

    def __init__(
        self, name: str | None = None, server: HttpClient | None = None, model: str | None = None
    ) -> None:
        self.name, self._http, self._model = name, server, model

    def encode(self, text: str, *, special: bool = False) -> list[int] | None:
        encoder = self._local or self._server or self._downloaded
        return encoder(text, special) if encoder else None

    def count(self, text: str, *, special: bool = False) -> int | None:
        ids = self.encode(text, special=special)
        return None if ids is None else len(ids)

    def count_pair(self, first: str, second: str) -> int | None:
        """With the special tokens between and around them. Only the model's files can tell."""
        encoder = self._local or self._downloaded
        return len(encoder((first, second), True) or ()) if encoder else None

    def estimate(self, text: str, *, special: bool = True) -> int:
        """The count, or without a tokenizer an estimate."""
        count = self.count(text, special=special)
        return estimated_tokens(text) if count is None else count

    def prefer_files(self) -> None:
        """Try the hub before the server, since tokenizing every prompt would add to its load."""
        self._local = self._local or self._downloaded

    def require_files(self) -> None:
        """Raise InputError if no tokenizer can be loaded from the name that the user gave."""
        name = self.name or ""
        if name.endswith(".gguf"):
            return
        file = self._on_disk(_TOKENIZER_FILE)
        if not file and hub.local_path(name):
            raise InputError(
                f"{name}: found no {_TOKENIZER_FILE} there; leave the tokenizer out, "
                "and the server's own is used"
            )
        _load(str(file or hub.download(name, _TOKENIZER_FILE)))

    def chat_template(self) -> Template | None:
        """The template in the model's files, or else llama.cpp's /apply-template."""
        return self._template_from_files() or self._template_from_server()

    def _template_from_files(self) -> Template | None:
        if not (file := self._file("tokenizer_config.json")):
            return None
        config = files.read_json_object(file, _TEMPLATE_SIZE_LIMIT)
        try:
            text = config.get("chat_template")
            if isinstance(text, list):
                text = {entry["name"]: entry["template"] for entry in text}["default"]
        except (TypeError, KeyError) as error:
            raise InputError(f"{file}: not a tokenizer's configuration: {error}") from None
        if not text and (own_file := self._file("chat_template.jinja")):
            text = files.read_text(own_file, _TEMPLATE_SIZE_LIMIT)
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and token
        }
        return _compiled(text, tokens, str(self.name)) if text else None

    def _template_from_server(self) -> Template | None:
        def render(messages: list[Message]) -> str:
            text = self._ask("/apply-template", {"messages": messages}, "prompt")
            if not isinstance(text, str):
                raise InputError("the server's chat template fails on a row; use the chat endpoint")
            return text

        try:
            return render if "Hello" in render([{"role": "user", "content": "Hello"}]) else None
        except InputError:
            return None

    def _file(self, name: str) -> Path | None:
        return self._on_disk(name) or self._download(name)

    def _ask(self, path: str, body: dict[str, Any], key: str) -> Any:
        """POST to the server, and return one key of its JSON reply, or None."""
        return self._http and self._http.json(path, {"model": self._model} | body).get(key)

    @cached_property
    def _local(self) -> Encoder | None:
        return _if_readable(self._on_disk(_TOKENIZER_FILE))

    @cached_property
    def _downloaded(self) -> Encoder | None:
        return _if_readable(self._download(_TOKENIZER_FILE))

    @cached_property
    def _server(self) -> Encoder | None:
        def encode(text: str | tuple[str, str], special: bool) -> list[int] | None:
            vllm = {"prompt": text, "add_special_tokens": special}
            llama_cpp = {"content": text, "add_special": special}
            ids = self._ask("/tokenize", vllm | llama_cpp, "tokens")
            return ids if isinstance(ids, list) and all(type(n) is int for n in ids) else None

        short = encode("one", False)
        longer = short and encode("one two three", False)
        return encode if short and longer and len(longer) > len(short) else None

    def _on_disk(self, name: str) -> Path | None:
        with suppress(InputError, OSError):
            path = self.name and (hub.local_path(self.name) or _snapshot(self.name))
            if path and path.suffix == ".json" and path.is_file():
                path = path if name == _TOKENIZER_FILE else path.with_name(name)
            elif path:
                path /= name
            return path if path and path.is_file() else None
        return None

    def _download(self, name: str) -> Path | None:
        with suppress(InputError):
            # A name without an owner is a served model's alias, so the hub is not asked for it.
            if self.name and "/" in self.name and not hub.local_path(self.name):
                return hub.download(self.name, name)
        return None


def _snapshot(model: str) -> Path:
    """A model's folder in the hub's cache. The hub's own lookup takes 0.2 s to import."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    return folder / "snapshots" / (folder / "refs" / "main").read_text().strip()


def _if_readable(file: Path | None) -> Encoder | None:
    with suppress(InputError):
        return _load(str(file)) if file else None
    return None


@cached_per_file
def _load(file: str) -> Encoder:
    import tokenizers

    with files.opened(Path(file), SIZE_LIMIT) as source:
        text = source.read()
    try:
        loaded = tokenizers.Tokenizer.from_str(text)
        if compiled := hasattr(loaded, "compile"):
            loaded.truncation = loaded.padding = None
            loaded = loaded.compile()
        else:  # Before tokenizers 1.0.
            loaded.no_truncation()
            loaded.no_padding()
    except Exception as error:  # Before 1.0, tokenizers raised only plain Exception.
        raise InputError(f"{file}: not a tokenizer that can be read: {error}") from None

    def encode(text: str | tuple[str, str], special: bool) -> list[int]:
        given = [text] if compiled or isinstance(text, str) else text
        ids: list[int] = loaded.encode(*given, add_special_tokens=special).ids
        return ids

    return encode


def _compiled(text: str, tokens: dict[str, Any], model: str) -> Template:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: object) -> NoReturn:
        raise InputError(
            f"the chat template of {model} fails: {reason}; use the chat endpoint, or no template"
        ) from None

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    environment.globals.update(tokens, raise_exception=refuse, strftime_now=datetime.now().strftime)
    try:
        template = environment.from_string(text)
    except Exception as error:
        refuse(error)

    def render(messages: list[Message]) -> str:
        try:
            return template.render(messages=messages, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            refuse(error)

    return render
