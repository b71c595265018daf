"""The sizes that decide a model's memory and speed, read from its config.json."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pertoken import files
from pertoken.catalog.quantization import (
    UNQUANTIZED,
    Format,
    Scheme,
    UnknownFormatError,
    named,
    read_scheme,
)
from pertoken.errors import InputError
from pertoken.hub import context_key
from pertoken.planner import checkpoint
from pertoken.planner.architectures import (
    CHECKPOINT_BYTES,
    Config,
    Weights,
    language_model,
    layers_of,
)
from pertoken.planner.attention import Attention, read_mixer, summed
from pertoken.planner.feed_forward import Experts, read_experts, read_feed_forward


class Quantization(Struct, frozen=True, kw_only=True):
    # The format of most of the weights.
    name: str = "none"
    # Many checkpoints leave their attention weights in 16 bits.
    attention: bool = True
    fp8_kv: bool = False
    # The checkpoint's own format, which differs from `name` where the user asked for another.
    stored: str = "none"


class Shape(Struct, frozen=True, kw_only=True):
    name: str
    architecture: str
    # A layer that has only attention, or only a feed-forward part, counts as half.
    layers: int
    hidden: int
    vocabulary: int
    max_model_len: int
    attention: Attention
    experts: Experts
    # The feed-forward parameters that every token uses, in all layers.
    dense_parameters: int
    quantization: Quantization
    attention_bytes: float
    dense_bytes: float
    expert_bytes: float
    # The embeddings, the output head and any image encoder.
    other_bytes: float

    @property
    def weight_bytes(self) -> float:
        return self.attention_bytes + self.dense_bytes + self.expert_bytes + self.other_bytes

    def kv_value_bytes(self, kv_cache_dtype: str = "auto") -> int:
        fp8 = self.quantization.fp8_kv if kv_cache_dtype == "auto" else "fp8" in kv_cache_dtype
        return 1 if fp8 else 2

    def kv_bytes_per_token(self, kv_cache_dtype: str = "auto") -> int:
        """What one token adds to a store outside the GPUs, which keeps every layer."""
        usual = self.kv_value_bytes(kv_cache_dtype)
        return sum(
            layers * cache.heads * cache.width * (cache.value_bytes or usual) // cache.stride
            for cache, layers in self.attention.caches
            if cache.top and not cache.shared
        )

    def splits(self, tensor_parallel: int) -> bool:
        """Whether vLLM can divide the attention heads among this many GPUs."""
        pairs = (sorted((cache.heads, tensor_parallel)) for cache, _ in self.attention.caches)
        even = all(larger % smaller == 0 for smaller, larger in pairs)
        return even and self.attention.heads % tensor_parallel == 0

    def check_length(self, tokens: int, what: str = "a request") -> None:
        """Refuse a length at which vLLM would not start."""
        if tokens > self.max_model_len:
            raise InputError(
                f"{what} of {tokens:,} tokens is longer than the context of {self.name}, which is "
                f"{self.max_model_len:,}; shorten it, or plan a copy of the model's config.json "
                "with its rope scaling and a higher max_position_embeddings"
            )


def load_shape(model: str, quantization: str | None = None) -> Shape:
    """Read the shape of a model given as a Hugging Face name, a folder or a config.json."""
    return read_shape(checkpoint.describe(model), model, quantization)


def read_shape(config: dict[str, Any], name: str, quantization: str | None = None) -> Shape:
    with files.located(f"model {name}"):
        text = language_model(config)
        layers = layers_of(text)
        mixers = [read_mixer(layer) for layer in layers]
        blocks = [*(mixer.weights for mixer in mixers), *map(read_feed_forward, layers)]
        weights = [each for block in blocks for each in block]
        stored = {key: value for key, value in config.items() if value}
        sizes, used = _quantized(weights, text | stored, quantization)
        shape = Shape(
            name=name,
            architecture=text["model_type"],
            layers=-(-sum(map(bool, blocks)) // 2),
            hidden=text.size("hidden_size"),
            vocabulary=text.size("vocab_size"),
            max_model_len=_context(text),
            attention=summed(mixers, layers[0].size("num_attention_heads")),
            experts=read_experts(layers),
            dense_parameters=sum(each.parameters for each in weights if each.part == "dense"),
            quantization=used,
            attention_bytes=sizes["attention"],
            dense_bytes=sizes["dense"],
            expert_bytes=sizes["experts"],
            other_bytes=2 * (_embeddings(layers[0]) + _vision_parameters(Config(config))),
        )
        real = config.get(CHECKPOINT_BYTES)
        as_stored = isinstance(real, int) and used.name == used.stored
        return _with_real_size(shape, config[CHECKPOINT_BYTES], text) if as_stored else shape


def _quantized(
    weights: Sequence[Weights], config: dict[str, Any], override: str | None
) -> tuple[dict[str, float], Quantization]:
    """The bytes of each part. A checkpoint's details still apply if `override` is its format."""
    asked = named(override) if override else None
    try:
        scheme = read_scheme(config)
    except UnknownFormatError:
        if not asked:
            raise
        scheme = Scheme(asked)
    formats = _formats(weights, scheme)
    name = stored = _commonest(formats)
    if asked and asked.name != stored:
        name, scheme = asked.name, Scheme(asked)
        formats = _formats(weights, scheme)
    sizes: dict[str, float] = defaultdict(float)
    for each, kind in formats:
        sizes[each.part] += each.parameters * kind.bits / 8
    attention = sum(each.parameters for each in weights if each.part == "attention")
    mostly = name == "none" or sizes["attention"] < 1.5 * attention
    return sizes, Quantization(name=name, attention=mostly, fp8_kv=scheme.fp8_kv, stored=stored)


def _formats(weights: Sequence[Weights], scheme: Scheme) -> list[tuple[Weights, Format]]:
    present = [each for each in weights if each.parameters]
    return [(each, scheme.format_of(each.paths) if each.paths else UNQUANTIZED) for each in present]


def _commonest(formats: Sequence[tuple[Weights, Format]]) -> str:
    parameters = Counter[str]()
    for each, kind in formats:
        parameters[kind.name] += 0 if kind == UNQUANTIZED else each.parameters
    return max(parameters, key=parameters.__getitem__, default="none")


def _with_real_size(shape: Shape, real: float, config: Config) -> Shape:
    """Correct the arithmetic by the size of the checkpoint's files."""
    layers_bytes = shape.weight_bytes - shape.other_bytes
    table, quantized = 2 * shape.vocabulary * shape.hidden, shape.quantization.name != "none"
    if not quantized and real > 1.8 * shape.weight_bytes:
        real /= 2  # vLLM loads 32-bit weights in 16 bits.
    # Files may hold what vLLM does not load: layers for speculation, and a copy of a tied head.
    keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    layer = shape.attention.parameters + shape.dense_parameters + shape.experts.parameters
    spare = config.size(*keys, default=0) * 2 * (layer / shape.layers + table)
    spare += table if config.get("tie_word_embeddings") else 0
    difference = min(real, max(shape.weight_bytes, real - spare)) - shape.weight_bytes
    if difference < -layers_bytes / 2:
        return shape  # These are not the weights, but placeholders such as Git LFS pointers.
    if not quantized:
        return replace(shape, other_bytes=shape.other_bytes + difference)
    scale = 1 + difference / layers_bytes
    return replace(
        shape,
        attention_bytes=shape.attention_bytes * scale,
        dense_bytes=shape.dense_bytes * scale,
        expert_bytes=shape.expert_bytes * scale,
    )


def _context(config: Config) -> int:
    """The longest max-model-len that vLLM accepts. Most rope scalings are already counted in it."""
    length = config.size(context_key(config))
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    stretched = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
    factor = rope.get("factor") if stretched and config["model_type"] != "gemma3" else 1
    return int(length * factor) if isinstance(factor, int | float) and 1 < factor < 1e6 else length


def _embeddings(config: Config) -> int:
    hidden, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    tables = 1 if config.get("tie_word_embeddings") else 2
    # The small Gemma 4 models also have an embedding for each layer.
    per_layer = config.size("hidden_size_per_layer_input", default=0) * (vocabulary + 3 * hidden)
    return tables * vocabulary * hidden + config.size("num_hidden_layers") * per_layer


def _vision_parameters(model: Config) -> int:
    """An image encoder takes memory even when only text is sent."""
    config = model.section("vision_config")
    hidden = config.size("vt_hidden_size", "embed_dim", "hidden_size", default=0)
    inner = config.size("vt_intermediate_size", "intermediate_size", default=4 * hidden)
    layers = config.size("vt_num_hidden_layers", "depth", "num_hidden_layers", default=0)
    return layers * hidden * (4 * hidden + 2 * inner)
