"""llama.cpp's server from the xllamacpp library, behind the llama-server flags that matter here."""

import argparse
import os
import threading

_CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")


def flag_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("llama-server (xllamacpp, which takes only these flags)")
    for flag in ("--model", "--alias", "--host"):
        parser.add_argument(flag, required=True)
    for flags in (["--port"], ["--ctx-size"], ["--parallel", "-np"], ["--threads", "-t"]):
        parser.add_argument(*flags, type=int, required=True)
    parser.add_argument("--metrics", action="store_true")
    parser.add_argument("--rope-freq-base", type=float, default=0.0)  # 0 keeps the model's own.
    parser.add_argument("--ubatch-size", "-ub", type=int, default=512)
    for flags in (["--cache-type-k", "-ctk"], ["--cache-type-v", "-ctv"]):
        parser.add_argument(*flags, choices=_CACHE_TYPES, default="f16")
    return parser


def main() -> None:
    asked = flag_parser().parse_args()

    import xllamacpp

    settings = xllamacpp.CommonParams()
    settings.model.path = asked.model
    settings.model_alias = {asked.alias}
    settings.hostnames = [asked.host]
    settings.port = asked.port
    settings.n_ctx = asked.ctx_size
    settings.n_parallel = asked.parallel
    settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = asked.threads
    settings.n_ubatch = asked.ubatch_size
    settings.cache_type_k = xllamacpp.ggml_type[f"GGML_TYPE_{asked.cache_type_k.upper()}"]
    settings.cache_type_v = xllamacpp.ggml_type[f"GGML_TYPE_{asked.cache_type_v.upper()}"]
    settings.endpoint_metrics = asked.metrics
    settings.rope_freq_base = asked.rope_freq_base
    if key := os.environ.get("LLAMA_API_KEY"):
        settings.api_keys = [key]
    _server = xllamacpp.Server(settings)  # It serves for as long as it is referred to.
    threading.Event().wait()


if __name__ == "__main__":
    main()
