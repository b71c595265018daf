"""Random prompts with generated images, for vision models.

An image is a PNG file of noise in 16 colours, at half a byte for each pixel. Images of one size
have the same pattern, and each has its own colours. So all their pixels differ, which keeps them
out of a server's caches, and yet only a few bytes must be generated for each.
"""

import hashlib
import random
import struct
import zlib
from base64 import b64encode
from collections.abc import Iterator
from functools import lru_cache
from typing import cast

from msgspec.structs import replace

from pertoken.request_log.bodies import Message
from pertoken.spec.images import ImageSize, image_sizes
from pertoken.spec.workload import RandomMm
from pertoken.workloads.context import Context
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.random_prompts import RandomKind

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BITS, _COLOURS, _WITH_PALETTE = 4, 16, 3
# Only for the size of the context. Qwen2-VL has a token for each square of 28 pixels, and models
# that cut an image into tiles can spend about 2,000 tokens on the smallest.
_PIXELS_PER_TOKEN, _TILED_TOKENS = 28 * 28, 2048


class RandomMmKind(RandomKind):
    """Its lengths are those of the text, since only the server knows the tokens of an image."""

    workload: RandomMm
    not_modelled = "images"

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        for prompt in super().prompts(builder):
            images = list(self._images(builder))
            yield _with_images(prompt, images) if images else prompt

    def _images(self, builder: PromptBuilder) -> Iterator[str]:
        """Those of the request that the builder has just accepted."""
        workload, request = self.workload, builder.accepted
        rng, sizes = random.Random(f"images {workload.seed} {request}"), self._sizes
        count = rng.randint(workload.images, workload.most_images)
        for number, size in enumerate(rng.choices(list(sizes), list(sizes.values()), k=count)):
            yield data_url(size, builder.segment(0, "image", request, number).key)

    def _longest_request(self) -> Context:
        each = max(_TILED_TOKENS, *(size.pixels // _PIXELS_PER_TOKEN for size in self._sizes))
        return Context(self.longest() + self.workload.most_images * each, None)

    def _length_parts(self) -> list[str]:
        fewest, most, sizes = self.workload.images, self.workload.most_images, self._sizes
        count = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        even = len(set(sizes.values())) == 1
        names = (f"{size}" if even else f"{size} ({share:.1%})" for size, share in sizes.items())
        images = f"{count} image{'s' * (count != '1')} of {' or '.join(names)}"
        return [*super()._length_parts(), images]

    @property
    def _sizes(self) -> dict[ImageSize, float]:
        return image_sizes(self.workload.image_size)


def _with_images(prompt: Prompt, urls: list[str]) -> Prompt:
    """As in vLLM's client, the images follow the text."""
    [message] = cast(list[Message], prompt.content)
    text = {"type": "text", "text": message["content"]}
    parts = [text, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    return replace(prompt, content=[message | {"content": parts}], input_tokens=None)


def data_url(size: ImageSize, key: object) -> str:
    """An image whose colours the key decides."""
    header = struct.pack(">IIBB3x", size.width, size.height, _BITS, _WITH_PALETTE)
    palette = hashlib.shake_128(repr(key).encode()).digest(3 * _COLOURS)
    # These 93 bytes are a multiple of three, so their Base64 can be joined to that of the rest.
    start = _SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"PLTE", palette)
    return f"data:image/png;base64,{b64encode(start).decode()}{_pattern(size)}"


@lru_cache(maxsize=32)
def _pattern(size: ImageSize) -> str:
    """The rest of the file, in Base64."""
    rng, row_bytes = random.Random(str(size)), (size.width * _BITS + 7) // 8
    # The first byte of a row says that it has no filter.
    rows = b"".join(b"\0" + rng.randbytes(row_bytes) for _ in range(size.height))
    return b64encode(_chunk(b"IDAT", zlib.compress(rows, 1)) + _chunk(b"IEND", b"")).decode()


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
