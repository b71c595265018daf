import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.spec.deployment import Deployment
from pertoken.spec.family import inferred_family

FAMILIES = {
    "Qwen3-32B": [
        *("Qwen/Qwen3-32B", "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-32B-AWQ", "Qwen/Qwen3-32B-GPTQ-Int4"),
        *("RedHatAI/Qwen3-32B-FP8-dynamic", "RedHatAI/Qwen3-32B-quantized.w4a16"),
        *("nvidia/Qwen3-32B-NVFP4", "unsloth/Qwen3-32B-unsloth-bnb-4bit", "/models/Qwen3-32B/"),
        *("unsloth/Qwen3-32B-GGUF:UD-Q4_K_XL", "bartowski/Qwen_Qwen3-32B-GGUF:IQ4_XS"),
        *("./Qwen3-32B-Q4_K_M.gguf", "Qwen3-32B.Q8_0.gguf", "/m/qwen3-32b-q8.gguf"),
        "/m/Qwen3-32B-BF16-00001-of-00002.gguf",
    ],
    "Llama-3.1-8B-Instruct": [
        "meta-llama/Llama-3.1-8B-Instruct",
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4",
    ],
    "phi-4": ["microsoft/phi-4", "other/phi-4-W8A8"],
    "org/model": ["org/model", "org/model-FP8"],
}
APART = [
    *("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base", "Qwen/Qwen3-4B", "Qwen/Qwen3-4B-Instruct-2507-FP8"),
    *("Qwen/Qwen3-4B-Thinking-2507-FP8", "Qwen/Qwen3-30B-A3B", "org/Qwen3-8B-AWQ-abliterated"),
    *("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "llama3:8b", "llama3:70b", "a/model", "b/model"),
    *("/a/checkpoint-500", "/b/checkpoint-500", "/a/ggml-model-f16.gguf", "/b/ggml-model-f16.gguf"),
    *("org/tuned-8B-2026-Q1", "org/tuned-8B-2026-Q2", "org/fp8", "org/awq"),
]


@pytest.mark.parametrize(("family", "models"), FAMILIES.items())
def test_the_checkpoints_of_a_model_share_a_family(family, models):
    assert inferred_family(models[0]) == family
    assert {Deployment(model=model).family_key for model in models} == {family.casefold()}


def test_other_models_do_not():
    assert len({Deployment(model=model).family_key for model in APART}) == len(APART)


def test_a_stated_family_overrules_the_name():
    assert Deployment(model="org/small-FP8", family="Qwen3-32B").family_name == "Qwen3-32B"


@given(st.text("aQ48_-./:", min_size=1))
def test_a_family_is_a_part_of_the_name(model):
    assert inferred_family(model) in model
