"""The sizes of generated images, written like "1280x720" or "256x256=0.7, 1280x720=0.3"."""

import re
from collections import defaultdict
from typing import NamedTuple

from pertoken.errors import InputError

_LONGEST_SIDE = 8192
# Such a request has about 170 MB, which is within what the load balancer takes.
_MOST_PIXELS = 250_000_000
_WEIGHT = r"\d{1,12}(?:\.\d*)?(?:e[-+]?\d\d?)?|\.\d+"
_SIZE = re.compile(rf"(\d{{1,9}})\s*[x×]\s*(\d{{1,9}})(?:\s*=\s*({_WEIGHT}))?", re.IGNORECASE)


class ImageSize(NamedTuple):
    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def __str__(self) -> str:
        return f"{self.width}×{self.height}"


def image_sizes(text: str) -> dict[ImageSize, float]:
    """Each size, with its share of the images."""
    weights = defaultdict[ImageSize, float](float)
    for part in map(str.strip, text.split(",")):
        if not (found := _SIZE.fullmatch(part)):
            raise InputError(
                f'"{part}" is not the size of an image; write WIDTHxHEIGHT, like 1280x720, or '
                'several with weights, like "256x256=0.7, 1280x720=0.3"'
            )
        size = ImageSize(int(found[1]), int(found[2]))
        if not 1 <= min(size) <= max(size) <= _LONGEST_SIDE:
            raise InputError(f"each side of an image has 1 to {_LONGEST_SIDE:,} pixels, not {size}")
        weights[size] += float(found[3] or 1)
    if not (total := sum(weights.values())):
        raise InputError("at least one size of image needs a weight above 0")
    return {size: weight / total for size, weight in sorted(weights.items()) if weight}


def check_images(sizes: str, count: int) -> None:
    largest = max(image_sizes(sizes), key=lambda size: size.pixels)
    if count * largest.pixels > _MOST_PIXELS:
        raise InputError(
            f"a request is limited to {_MOST_PIXELS:,} pixels, and {count} images of {largest} "
            "have more; send fewer or smaller images"
        )
