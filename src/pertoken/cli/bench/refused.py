"""What `vllm bench serve` takes and `pertoken bench` does not. The manual lists this table."""

from collections.abc import Iterator, Sequence

from pertoken.errors import InputError

_AUDIO = "Audio is not sent."
_OWN_FILE = "Save the prompts as JSON Lines, and use --dataset-name custom."
_OWN_IMAGES = "Put the images in the messages of a custom dataset, or use random-mm."
_TEXT_ONLY = "Only plain text is embedded: use --backend openai-embeddings."

# Each flag, or flag and value, with the reason or what to do instead.
REFUSED: dict[str, str] = {
    "--asr-max-audio-len-sec": _AUDIO,
    "--asr-min-audio-len-sec": _AUDIO,
    "--backend infinity-embeddings-clip": _TEXT_ONLY,
    "--backend openai-audio": _AUDIO,
    "--backend openai-embeddings-chat": _TEXT_ONLY,
    "--backend openai-embeddings-clip": _TEXT_ONLY,
    "--backend openai-embeddings-vlm2vec": _TEXT_ONLY,
    "--backend vllm-pooling": _TEXT_ONLY,
    "--bfcl-categories": _OWN_FILE,
    "--blazedit-max-distance": _OWN_FILE,
    "--blazedit-min-distance": _OWN_FILE,
    "--chat-template-kwargs": "On the chat endpoint, give chat_template_kwargs in --extra-body.",
    "--config": "Give the flags on the command line, or write a study.",
    "--custom-ensure-client-side-data": _OWN_IMAGES,
    "--dataset-name custom_audio": _AUDIO,
    "--dataset-name custom_image": _OWN_IMAGES,
    "--dataset-name custom_mm": _OWN_IMAGES,
    "--dataset-name speed_bench": _OWN_FILE,
    "--enable-multimodal-chat": _OWN_IMAGES,
    "--probe-request-rate": "Run a second `pertoken bench` beside the first.",
    "--speed-bench-category": _OWN_FILE,
    "--speed-bench-dataset-subset": _OWN_FILE,
    "--speed-bench-output-len": _OWN_FILE,
    "--timed-trace-label-hash-ids": "Name the column with --dataset-columns.",
    "--timed-trace-label-input-length": "Name the column with --dataset-columns.",
    "--timed-trace-label-output-length": "Name the column with --dataset-columns.",
    "--timed-trace-label-timestamp": "Name the column with --dataset-columns.",
    "--use-beam-search": "A beam search is not streamed, so its tokens cannot be timed.",
}


def check_supported(words: Sequence[str]) -> None:
    """Raise if a command line has any of them, and name them all."""
    if found := list(dict.fromkeys(name for name in _names(words) if name in REFUSED)):
        reasons = " ".join(dict.fromkeys(REFUSED[name] for name in found))
        raise InputError(f"pertoken lacks vLLM's {', '.join(found)}. {reasons}")


def _names(words: Sequence[str]) -> Iterator[str]:
    """Each flag, alone and with its value."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        yield name
        yield f"{name} {value if equals else following}"
