"""vLLM's flags for generated images, and what they mean as the keys of a workload."""

import ast
import json
import math
from argparse import Namespace
from typing import Any

from pertoken.cli.bench.values import Flag, flag, reader, whole
from pertoken.errors import InputError
from pertoken.spec.workload import MOST_IMAGES

# A weight for each height, width and number of frames.
Buckets = dict[tuple[int, int, int], float]


def _buckets(text: str) -> Buckets:
    """As in vLLM, it is a Python dictionary. In JSON, its keys are in quotes."""
    try:
        pairs = dict(ast.literal_eval(text.strip())).items()
        return {
            tuple(ast.literal_eval(key) if isinstance(key, str) else key): float(weight)
            for key, weight in pairs
        }
    except (SyntaxError, OverflowError, MemoryError):
        raise ValueError from None


def _are_buckets(found: Buckets) -> bool:
    shapes = all(len(key) == 3 and all(type(n) is int and n > 0 for n in key) for key in found)
    return shapes and all(0 <= weight < 1e9 for weight in found.values()) and any(found.values())


_BUCKETS = reader(
    _buckets,
    _are_buckets,
    'a weight for each (height, width, frames), like "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"',
)
_LIMITS = reader(
    json.loads,
    lambda given: isinstance(given, dict) and all(type(n) is int for n in given.values()),
    'a count for each kind of item, like {"image": 3, "video": 0}',
)
_RATIO = reader(float, lambda ratio: 0 <= ratio <= 1, "a ratio from 0 to 1")

FLAGS: list[Flag] = [
    flag("--random-mm-base-items-per-request N", "images in a request [1]", whole(0, MOST_IMAGES)),
    flag("--random-mm-num-mm-items-range-ratio R", "draw that number from N × (1 ± R) [0]", _RATIO),
    flag("--random-mm-limit-mm-per-prompt JSON", 'the most images, like {"image": 3}', _LIMITS),
    flag(
        "--random-mm-bucket-config DICT",
        "a weight for each (height, width, 1) [{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}]",
        _BUCKETS,
    ),
]


def image_keys(flags: Namespace) -> dict[str, Any]:
    buckets = flags.random_mm_bucket_config
    sizes = {"image_size": _sizes(buckets)} if buckets else {}
    fewest, most = _counts(flags)
    return {"images": fewest, "max_images": most if most > fewest else None, **sizes}


def _sizes(buckets: Buckets) -> str:
    if videos := [key for key, weight in buckets.items() if key[2] > 1 and weight]:
        raise InputError(
            f"--random-mm-bucket-config: {videos[0]} is a video, and pertoken generates only "
            "images; give it 1 frame, or a weight of 0"
        )
    drawn = ((key, weight) for key, weight in buckets.items() if weight)
    return ", ".join(f"{width}x{height}={weight:g}" for (height, width, _), weight in drawn)


def _counts(flags: Namespace) -> tuple[int, int]:
    base, ratio = flags.random_mm_base_items_per_request, flags.random_mm_num_mm_items_range_ratio
    base = 1 if base is None else base
    spread = math.ceil(round(base * (ratio or 0), 6))
    limit = (flags.random_mm_limit_mm_per_prompt or {}).get("image", MOST_IMAGES)
    if base - spread > limit:
        raise InputError(
            f"--random-mm-limit-mm-per-prompt limits the images to {limit}, and "
            f"--random-mm-base-items-per-request asks for at least {base - spread}"
        )
    return base - spread, min(base + spread, limit, MOST_IMAGES)
