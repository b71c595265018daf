"""Tells from a checkpoint's name which model it is a copy or a quantization of."""

import re

# Only words that change how the weights are stored. "Instruct", a size or a date stay in the name.
_FORMAT = (
    r"gguf|awq|gptq|marlin|bnb|hqq|autoround|quantized|mlx|(unsloth-)?bnb-\dbit"
    r"|(mx|nv)?fp[48](a16)?|e4m3|e5m2|b?fp?16|fp?32|int[348]|[2-8]-?bits?|w[48]a(fp)?(4|8|16)"
    r"|(ud-)?[it]?q[1-8](_[0-9a-z]{1,3}){1,3}|q[1-8]\.gguf|mxfp4_moe"
)
# These words qualify a format, and say nothing without one before them.
_DETAIL = r"dynamic|static|block|kv|g\d+|\d+g|gemm|sym|asym"
_SUFFIX = re.compile(rf"(?i)([-._:]({_FORMAT})([-._]({_DETAIL}))*|-\d{{5}}-of-\d{{5}})$")
# Meta has dropped its prefix, and some publishers of GGUF files keep the first owner's name.
_PREFIX = re.compile(
    r"(?i)^((qwen|google|meta-llama|mistralai|microsoft|nvidia|openai|deepseek-ai)_(?=[a-z]))?"
    r"(meta-(?=llama))?"
)
# A model's name has a version or a size in it. Many models are called "final" or "checkpoint-500".
_GENERIC = re.compile(r"(?i)\D*|(checkpoint|ckpt|(global_)?step|epoch|iter|run|model|v)?[-_\d.]+")
_LONGEST_NAME = 255


def inferred_family(model: str) -> str:
    """Like "Qwen3-32B" for "unsloth/Qwen3-32B-GGUF:Q4_K_M"."""
    folder, slash, name = model.rstrip("/").rpartition("/")
    while suffix := _SUFFIX.search(name[:_LONGEST_NAME], 1):
        name = name[: suffix.start()]
    return folder + slash + name if _GENERIC.fullmatch(name) else _PREFIX.sub("", name)
