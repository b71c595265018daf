"""The architectures that the planner knows, and what each layer of a model consists of."""

import math
import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pertoken import hub
from pertoken.errors import InputError
from pertoken.files import GIB

# The key under which a config may carry the size of its checkpoint's files.
CHECKPOINT_BYTES = "checkpoint_bytes"
_LARGEST_SIZE, _MOST_LAYERS = 10**8, 1000

_TIED = {"tie_word_embeddings": True}
_UNGATED = {"gated_mlp": False}
_SPARSE_MOE = {"moe_module": "block_sparse_moe"}
_GEMMA = _TIED | {"head_dim": 256}
_GEMMA4 = _GEMMA | {"global_head_dim": 512, "sliding_window_pattern": 6, "moe_module": "moe"}
_QWEN3_NEXT = {"attn_output_gate": True, "full_attention_interval": 4}
_LFM2 = _TIED | {"mlp_module": "feed_forward", "moe_module": "feed_forward"}
_PLAIN = """
    llama mistral ministral ministral3 mistral4 phi3 granite olmo2 olmo3 olmoe smollm3 seed_oss
    qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe gpt_oss mimo
    glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_moe_dsa deepseek_v2 deepseek_v3 deepseek_v32
    kimi_k2 internlm2 internlm3 exaone4 hunyuan_v1_dense laguna mimo_v2 mimo_v2_flash dots1
"""
# For each model_type: the class defaults that its configs may leave out, and what only its code
# says, such as the names of its modules.
_ARCHITECTURES: dict[str, Mapping[str, Any]] = {
    **{name: {} for name in _PLAIN.split()},
    **dict.fromkeys(("mixtral", "phimoe", "minimax_m2"), _SPARSE_MOE),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _SPARSE_MOE),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN3_NEXT),
    **dict.fromkeys(("apertus", "nemotron", "phi"), _UNGATED),
    **dict.fromkeys(("cohere", "ernie4_5", "ernie4_5_moe"), _TIED),
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl"), _SPARSE_MOE | {"first_k_dense_replace": 3}),
    **dict.fromkeys(("gemma4", "gemma4_unified"), _GEMMA4),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2),
    **{name: {"moe_module": "moe"} for name in ("step3p5", "step3p7")},
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "deepseek_v4": {"attention_module": "attn", "moe_module": "ffn"},
    "falcon_h1": {"mlp_module": "feed_forward"},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA
    | {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131_072,
    },
    "hunyuan_v1_moe": {"num_shared_expert": 1},
    "kimi_linear": _SPARSE_MOE | {"mamba_ssm_dtype": "float32"},
    "llama4": {
        "mlp_module": "feed_forward",
        "moe_module": "feed_forward",
        "n_shared_experts": 1,
        "sliding_window_pattern": 4,
    },
    "nemotron_h": _UNGATED
    | dict.fromkeys(("attention_module", "mlp_module", "moe_module"), "mixer")
    | {"mamba_ssm_cache_dtype": "float32"},
    "nemotron-nas": {},
    "starcoder2": _TIED | _UNGATED,
}
# What mixes the tokens in a layer, by the names that configs give it.
_MIXERS = {
    **dict.fromkeys(("full_attention", "attention", "*"), "full"),
    **dict.fromkeys(("deepseek_sparse_attention", "indexed_attention"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "sliding"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "linear"),
    **dict.fromkeys(("moe", "mlp", "E", "-"), "none"),
}
# Transformers saves Kimi's linear attention under other keys than Moonshot does.
_KDA_KEYS = {
    "linear_num_heads": "num_heads",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}


class Config(dict[str, Any]):
    """A config whose values are checked as they are read."""

    def size(self, *keys: str, default: int | None = None) -> int:
        """The first of these keys that is set. A list has a value for each layer."""
        for key in keys:
            if value := self.of_layer(key):
                if type(value) is not int or not 0 < value <= _LARGEST_SIZE:
                    raise InputError(f"{key} in its config is {value!r:.40}, not a valid size")
                return value
        if default is None:
            raise InputError(f"its config does not give {keys[0]}")
        return default

    def of_layer(self, key: str) -> Any:
        value = self.get(key)
        if not isinstance(value, list) or not value or "layer" not in self:
            return value
        if self["layer"] >= len(value):
            raise InputError(f"{key} in its config has fewer entries than the model has layers")
        return value[self["layer"]]

    def items_of(self, key: str) -> list[Any]:
        value = self.get(key) or []
        if not isinstance(value, list):
            raise InputError(f"{key} in its config must be a list")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key)
        return Config(value if isinstance(value, dict) else {})

    def module(self, kind: str, usual: str, *leaves: str) -> tuple[str, ...]:
        """The paths that one of this layer's modules may have in a checkpoint."""
        parent = self.get(f"{kind}_module", usual)
        return tuple(f"layers.{self['layer']}.{parent}.{leaf}" for leaf in leaves)


class Weights(NamedTuple):
    """Matrices of one layer that checkpoints quantize alike. Those with no path never are."""

    part: Literal["attention", "dense", "experts"]
    parameters: int
    paths: tuple[str, ...] = ()


def language_model(config: dict[str, Any]) -> Config:
    """The settings of the text model, with its architecture's defaults."""
    text = hub.text_config(config)
    architecture = str(text.get("model_type") or config.get("model_type")).removesuffix("_text")
    if architecture not in _ARCHITECTURES:
        size = config.get(CHECKPOINT_BYTES)
        known = f"its weights take {size / GIB:,.1f} GiB, but " if isinstance(size, int) else ""
        raise InputError(
            f'{known}the planner does not understand the architecture "{architecture:.60}", and '
            "will not guess its KV cache or its speed; measure it with `pertoken run`"
        )
    outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    return Config({**_ARCHITECTURES[architecture], **outer, **text, "model_type": architecture})


def layers_of(config: Config) -> list[Config]:
    """A config for each layer, with its `mixer` and its `feed_forward`, and its own sizes."""
    pattern = config.get("hybrid_override_pattern")
    blocks = list(pattern) if isinstance(pattern, str) else config.items_of("layers_block_type")
    count = config.size("num_hidden_layers", default=len(blocks) or None)
    if count > _MOST_LAYERS:
        raise InputError(f"num_hidden_layers in its config is {count}, above {_MOST_LAYERS}")
    layers, own = [], config.section("per_layer_config")
    for index in range(count):
        layer = Config(config, layer=index, num_hidden_layers=count)
        layer["layer_types"] = blocks or config.items_of("layer_types")
        layer["mixer"], layer["feed_forward"] = _mixer(layer), _feed_forward(layer)
        given = [own.section(key) for key in own if key.lstrip("0") == str(index).lstrip("0")]
        layers.append(Config(ChainMap(*given, _own_sizes(layer), layer)))
    return layers


def _mixer(layer: Config) -> str:
    number = layer["layer"] + 1
    if layer["model_type"] in ("falcon_h1", "deepseek_v4"):
        return "parallel" if layer["model_type"] == "falcon_h1" else "compressed"
    if kind := layer.of_layer("layer_types"):
        if str(kind) not in _MIXERS:
            raise InputError(f'the planner does not understand its layers of type "{kind!s:.40}"')
        return _MIXERS[kind]
    if linear := layer.section("linear_attn_config"):
        return "full" if number in linear.items_of("full_attn_layers") else "linear"
    if "full_attn_idxs" in layer:
        return "full" if number - 1 in layer.items_of("full_attn_idxs") else "linear"
    if interval := layer.size("full_attention_interval", default=0):
        return "linear" if number % interval else "full"
    if "hybrid_layer_pattern" in layer:
        return "sliding" if layer.of_layer("hybrid_layer_pattern") else "full"
    window = layer.get("sliding_window") or layer.get("attention_chunk_size")
    if not window or layer.get("use_sliding_window") is False:
        return "full"
    if every := layer.size("sliding_window_pattern", default=0):
        return "sliding" if number % every else "full"
    return "sliding" if number > layer.size("max_window_layers", default=0) else "full"


def _feed_forward(layer: Config) -> str:
    index = layer["layer"]
    if layer["model_type"] == "nemotron_h":
        kinds = {"E": "moe", "moe": "moe", "-": "dense", "mlp": "dense"}
        return kinds.get(str(layer.of_layer("layer_types")), "none")
    if not expert_count(layer):
        return "dense"
    if kind := layer.of_layer("mlp_layer_types"):
        return "dense" if kind == "dense" else "moe"
    if isinstance(layer.get("moe_layer_freq"), list):
        return "moe" if layer.of_layer("moe_layer_freq") else "dense"
    if listed := layer.get("moe_layers_enum"):
        return "moe" if str(index) in re.findall(r"\d+", str(listed)) else "dense"
    first = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    every = ("decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step")
    dense = index < layer.size(*first, default=0) or index in layer.items_of("mlp_only_layers")
    return "dense" if dense or (index + 1) % layer.size(*every, default=1) else "moe"


def expert_count(layer: Config) -> int:
    keys = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    return layer.size(*keys, default=0)


def _own_sizes(layer: Config) -> dict[str, Any]:
    """The settings in which this layer differs from the config's, under the usual keys."""
    sliding = layer["mixer"] == "sliding"
    match layer["model_type"]:
        case "gemma4" | "gemma4_unified":
            return _gemma4(layer)
        case "mimo_v2" | "mimo_v2_flash" if sliding:
            return {key[4:]: value for key, value in layer.items() if key.startswith("swa_")}
        case "step3p5" | "step3p7" if sliding:
            other = layer.section("attention_other_setting")
            return {key: other[key] for key in other.keys() & {"num_attention_heads", "head_dim"}}
        case "lfm2" if layer.get("block_auto_adjust_ff_dim", True):
            return {
                "intermediate_size": _two_thirds(layer.size("block_ff_dim", "intermediate_size"))
            }
        case "deepseek_v4" if rates := layer.section("compress_rates"):
            return {"compress_ratios": rates.get(str(layer.of_layer("layer_types")))}
        case "kimi_linear" if "linear_num_heads" in layer:
            return {"linear_attn_config": {_KDA_KEYS[key]: layer.get(key) for key in _KDA_KEYS}}
        case "nemotron-nas":
            return _searched(layer)
    return {}


def _gemma4(layer: Config) -> dict[str, Any]:
    """Global layers have fewer and wider heads. The last layers may use earlier ones' caches."""
    sizes: dict[str, Any] = {}
    if layer["mixer"] == "full":
        sizes["head_dim"] = layer["global_head_dim"]
        if layer.get("attention_k_eq_v") and layer.get("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = layer["num_global_key_value_heads"]
    if layer["layer"] >= layer["num_hidden_layers"] - layer.size("num_kv_shared_layers", default=0):
        sizes["shares_cache"] = True
        if layer.get("use_double_wide_mlp"):
            sizes["intermediate_size"] = 2 * layer.size("intermediate_size")
    return sizes


def _searched(layer: Config) -> dict[str, Any]:
    """Llama Nemotron gives each layer its own sizes, and leaves some blocks out."""
    block = Config(entry=layer.of_layer("block_configs")).section("entry")
    group = block.section("attention").size("n_heads_in_group", default=0)
    multiple = block.section("ffn").get("ffn_mult") or 0
    if not block or not isinstance(multiple, int | float) or not 0 <= multiple < _MOST_LAYERS:
        raise InputError("block_configs in its config does not give every layer's sizes")
    return {
        "mixer": "full" if group else "none",
        "feed_forward": "dense" if multiple else "none",
        "num_key_value_heads": layer.size("num_attention_heads") // max(1, group),
        "intermediate_size": _two_thirds(multiple * layer.size("hidden_size")),
    }


def _two_thirds(width: float) -> int:
    """The width of a gated layer that has the parameters of an ungated one, as Llama rounds it."""
    return math.ceil(int(2 * width / 3) / 256) * 256
