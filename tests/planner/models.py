"""Models' configs, and replicas of them."""

import json
from pathlib import Path

from pertoken import catalog
from pertoken.engines.options import EngineOptions
from pertoken.planner.replica import Replica
from pertoken.planner.shape import read_shape

SHAPES = json.loads((Path(__file__).parents[2] / "scripts/fit/shapes.json").read_text())
QWEN3_4B = SHAPES["Qwen3-8B"] | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "tie_word_embeddings": True,
}


def replica(config, gpu, tensor=1, quantization=None, **options):
    shape = read_shape(config, "model", quantization)
    return Replica(shape, catalog.require(gpu), tensor, options=EngineOptions(**options))


def _model(kind, layers, hidden, heads, vocabulary, **keys):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    usual = {"vocab_size": vocabulary, "max_position_embeddings": 131_072}
    return {"model_type": kind, **sizes, **usual, **keys}


# The sizes of public models, from their configs.
# fmt: off
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_KDA = {"head_dim": 128, "short_conv_kernel_size": 4}
_MAMBA = {"conv_kernel": 4, "mamba_head_dim": 64, "n_groups": 8}
_LLAMA4 = _model(
    "llama4_text", 48, 5120, 40, 202_048, num_key_value_heads=8, attention_chunk_size=8192,
    intermediate_size=8192, intermediate_size_mlp=16_384, num_experts_per_tok=1,
)
MODELS = {
    "DeepSeek-V3.2": SHAPES["DeepSeek-R1"] | {
        "model_type": "deepseek_v32", "index_topk": 2048, "index_n_heads": 64,
        "index_head_dim": 128,
    },
    "DeepSeek-V4-Flash": _model(
        "deepseek_v4", 43, 4096, 64, 129_280, head_dim=512, q_lora_rank=1024, o_lora_rank=1024,
        o_groups=8, qk_rope_head_dim=64, sliding_window=128, index_topk=512, index_n_heads=64,
        index_head_dim=128, compress_ratios=[0, 0, *[4, 128] * 20, 4], n_routed_experts=256,
        n_shared_experts=1, num_experts_per_tok=6, moe_intermediate_size=2048,
    ),
    "GLM-5": _model(
        "glm_moe_dsa", 78, 6144, 64, 154_880, kv_lora_rank=512, q_lora_rank=2048, v_head_dim=256,
        qk_nope_head_dim=192, qk_rope_head_dim=64, index_topk=2048, index_n_heads=32,
        index_head_dim=128, first_k_dense_replace=3, intermediate_size=12_288,
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
    ),
    "Gemma-4-31B": _model(
        "gemma4_text", 60, 5376, 32, 262_144, num_key_value_heads=16, attention_k_eq_v=True,
        num_global_key_value_heads=4, sliding_window=1024, intermediate_size=21_504,
    ),
    "Gemma-4-26B-A4B": _model(
        "gemma4_text", 30, 2816, 16, 262_144, num_key_value_heads=8, attention_k_eq_v=True,
        num_global_key_value_heads=2, sliding_window=1024, intermediate_size=2112,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    ),
    "Gemma-4-E2B": _model(
        "gemma4_text", 35, 1536, 8, 262_144, num_key_value_heads=1, sliding_window=512,
        sliding_window_pattern=5, intermediate_size=6144, hidden_size_per_layer_input=256,
        num_kv_shared_layers=20, use_double_wide_mlp=True,
    ),
    "Llama-4-Scout": _LLAMA4 | {"num_local_experts": 16},
    "Llama-4-Maverick": _LLAMA4 | {"num_local_experts": 128, "interleave_moe_layer_step": 2},
    "Nemotron-H-56B": _model(
        "nemotron_h", 118, 8192, 64, 131_072, num_key_value_heads=8, intermediate_size=32_768,
        hybrid_override_pattern="M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, mamba_num_heads=256,
        ssm_state_size=256, **_MAMBA,
    ),
    "Nemotron-3-Nano": _model(
        "nemotron_h", 52, 2688, 32, 131_072, num_key_value_heads=2, head_dim=128,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", mamba_num_heads=64,
        ssm_state_size=128, n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712, **_MAMBA,
    ),
    "Nemotron-3-Ultra": _model(
        "nemotron_h", None, 8192, 64, 131_072, num_key_value_heads=2, mamba_num_heads=256,
        layers_block_type=["mamba", "moe"] * 48 + ["attention"] * 12, ssm_state_size=128,
        n_routed_experts=512, num_experts_per_tok=22, moe_intermediate_size=5120,
        moe_latent_size=2048, moe_shared_expert_intermediate_size=10_240, **_MAMBA,
    ),
    "MiniMax-M3": _model(
        "minimax_m3_text", 60, 6144, 64, 200_064, num_key_value_heads=4, head_dim=128,
        moe_layer_freq=[0] * 3 + [1] * 57, num_local_experts=128, num_experts_per_tok=4,
        intermediate_size=3072, dense_intermediate_size=12_288, shared_intermediate_size=3072,
        sparse_attention_config={
            "sparse_index_dim": 128, "sparse_num_index_heads": 4, "sparse_topk_blocks": 16,
            "sparse_block_size": 128,
        },
    ),
    "Kimi-Linear": _model(
        "kimi_linear", 27, 2304, 32, 163_840, first_k_dense_replace=1, intermediate_size=9216,
        num_experts=256, num_experts_per_token=8, num_shared_experts=1, moe_intermediate_size=1024,
        linear_attn_config=_KDA | {"num_heads": 32, "full_attn_layers": [*range(4, 27, 4), 27]},
        **_LATENT,
    ),
    "Kimi-K3": _model(
        "kimi_linear", 93, 7168, 96, 163_840, first_k_dense_replace=1, intermediate_size=33_792,
        num_experts=896, num_experts_per_token=16, num_shared_experts=2, moe_intermediate_size=3072,
        routed_expert_hidden_size=3584, q_lora_rank=1536, mla_use_output_gate=True, **_LATENT,
        linear_attn_config=_KDA | {
            "num_heads": 96, "use_full_rank_gate": True, "full_attn_layers": [*range(4, 93, 4), 93],
        },
    ),
    "Qwen3.5-27B": _model(
        "qwen3_5_text", 64, 5120, 24, 248_320, num_key_value_heads=4, head_dim=256,
        intermediate_size=17_408, linear_key_head_dim=128, linear_num_key_heads=16,
        linear_value_head_dim=128, linear_num_value_heads=48, linear_conv_kernel_dim=4,
        mamba_ssm_dtype="float32",
    ),
    "MiMo-V2-Flash": _model(
        "mimo_v2_flash", 48, 4096, 64, 152_576, num_key_value_heads=4, swa_num_key_value_heads=8,
        head_dim=192, v_head_dim=128, sliding_window=128, intermediate_size=16_384,
        hybrid_layer_pattern=[0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7, n_routed_experts=256,
        moe_layer_freq=[0] + [1] * 47, num_experts_per_tok=8, moe_intermediate_size=2048,
    ),
    "Step-3.5-Flash": _model(
        "step3p5", 45, 4096, 64, 128_896, num_attention_groups=8, head_dim=128, sliding_window=512,
        layer_types=["full_attention", *["sliding_attention"] * 3] * 12, intermediate_size=11_264,
        attention_other_setting={"num_attention_heads": 96}, moe_num_experts=288, moe_top_k=8,
        moe_layers_enum=",".join(map(str, range(3, 45))), moe_intermediate_size=1280,
        share_expert_dim=1280,
    ),
}
# fmt: on
