"""How often the quality check is right, on llama.cpp with the real weights of SmolLM2-135M.

    python benchmarks/quality.py FOLDER [--tries 10] [--samples 4]

Each try is a study with a seed of its own, which starts a baseline, an identical twin and a damaged
variant. One more study compares quantizations with 16-bit weights, and needs llama-quantize. The
studies are kept in FOLDER, so the benchmark resumes. Each server has one thread.
"""

import argparse
import json
import math
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

import gguf
from huggingface_hub import snapshot_download

import pertoken
from pertoken.engines import gguf_conversion
from pertoken.results.loader import load_results
from pertoken.results.quality import verdicts_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATIONS = ("Q8_0", "Q4_K_M", "Q2_K")


def verdicts(folder, name, variants, quality):
    """Runs a study whose first deployment is the baseline. Returns the others' verdicts."""
    shared = {"model": MODEL, "engine": "llama.cpp", "family": "SmolLM2", "args": "--threads 1"}
    study = {
        "deployments": [shared | {"name": key} | own for key, own in variants.items()],
        "workload": {"input_tokens": 126, "output_tokens": 2},
        "load": {"concurrency": 1, "requests": 1, "warmup": 0},
        "quality": quality,
    }
    file = folder / f"{name}.yaml"
    file.write_text(json.dumps(study))
    pertoken.run(file, folder / name)
    runs = load_results([folder / name]).runs
    found = verdicts_of(runs, [])
    by_name = {run.figures.name: found[run.folder] for run in runs}
    return {key: by_name[key] for key in list(variants)[1:]}


def quantized_files(folder):
    files = {name: folder / f"SmolLM2-{name}.gguf" for name in ("F16", *QUANTIZATIONS)}
    if not all(file.exists() for file in files.values()):
        source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
        # pertoken's own converter writes only 8 bits.
        with mock.patch.object(gguf_conversion, "_Q8", gguf.GGMLQuantizationType.F16):
            gguf_conversion._convert(source, [source / "model.safetensors"], files["F16"])
        for name in QUANTIZATIONS:
            command = ["llama-quantize", files["F16"], files[name], name, "1"]
            subprocess.run(command, check=True, capture_output=True)
    return files


def show(name, found):
    def span(values, form):
        return " to ".join(dict.fromkeys(format(end(values), form) for end in (min, max)))

    outcomes = Counter(verdict.outcome for verdict in found)
    cells = [
        name,
        ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()),
        span([math.expm1(one.divergence.mean) for one in found], ".2%"),
        span([math.expm1(one.divergence.noise) for one in found], ".2%"),
        span([one.tasks.variant for one in found], ".0f"),
        span([one.tasks.baseline for one in found], ".0f"),
        span([one.tasks.size for one in found], "d"),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tries", type=int, default=10)
    parser.add_argument("--samples", type=int, default=4, help="of each try; 4 is the fewest")
    asked = parser.parse_args()
    folder = asked.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    print("| Variant | Verdicts | Divergence | Baseline's own | Solved | By the baseline | Tasks |")
    print("|---|---|--:|--:|--:|--:|--:|")

    # A variable that nothing reads makes the twin a deployment of its own.
    variants = {"baseline": {}, "twin": {"env": {"TWIN": "1"}}}
    variants["damaged"] = {"flags": {"rope-freq-base": 100}}
    tries = [
        verdicts(folder, f"try-{seed}", variants, {"seed": seed, "samples": asked.samples})
        for seed in range(1, asked.tries + 1)
    ]
    for name in ("twin", "damaged") if tries else ():
        show(name, [one[name] for one in tries])

    files = quantized_files(folder)
    variants = {name: {"model": str(file)} for name, file in files.items()}
    for name, verdict in verdicts(folder, "quantizations", variants, "auto").items():
        show(f"{name}, {files[name].stat().st_size >> 20} MiB", [verdict])


if __name__ == "__main__":
    main()
