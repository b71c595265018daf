import base64
import random
import struct
import zlib
from collections import Counter
from contextlib import suppress

import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.images import ImageSize, image_sizes
from pertoken.spec.workload import RandomMm
from pertoken.workloads.images import data_url
from tests.workloads.samples import take

SMALL = {"input_tokens": 8, "image_size": "6x4"}


def decoded(url):
    """The rows of a PNG file, with the colour of each pixel."""
    data = base64.b64decode(url.removeprefix("data:image/png;base64,"), validate=True)
    assert data[:8] == b"\x89PNG\r\n\x1a\n"
    at, chunks = 8, {}
    while at < len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4])
        assert zlib.crc32(data[at + 4 : end]) == int.from_bytes(data[end : end + 4])
        chunks[data[at + 4 : at + 8]], at = data[at + 8 : end], end + 4
    assert list(chunks) == [b"IHDR", b"PLTE", b"IDAT", b"IEND"]
    width, _, *form = struct.unpack(">II5B", chunks[b"IHDR"])
    assert form == [4, 3, 0, 0, 0]
    colours = list(struct.iter_unpack("3B", chunks[b"PLTE"]))
    rows = struct.iter_unpack(f"x{(width + 1) // 2}s", zlib.decompress(chunks[b"IDAT"]))
    return [[colours[int(digit, 16)] for digit in row.hex()[:width]] for [row] in rows]


def urls(prompt):
    content = prompt.content[0]["content"]
    return [] if isinstance(content, str) else [part["image_url"]["url"] for part in content[1:]]


@pytest.mark.parametrize("size", [(1, 1), (7, 3), (64, 48)])
def test_two_images_have_their_size_and_no_pixel_in_common(size):
    one, other = (decoded(data_url(ImageSize(*size), key)) for key in "ab")
    assert (len(one[0]), len(one)) == size
    assert all(a != b for rows in zip(one, other, strict=True) for a, b in zip(*rows, strict=True))


def test_no_image_is_sent_twice_unless_prompts_are_reused():
    def sent(workload, **options):
        return [url for prompt in take(workload, 20, **options) for url in urls(prompt)]

    fresh, reused = RandomMm(images=2, **SMALL), RandomMm(reuse_prompts=True, **SMALL)
    assert len({*sent(fresh), *sent(fresh, salt=2), *sent(fresh, warmup=True)}) == 120
    assert sent(reused) == sent(reused, salt=2)


def test_the_text_comes_first_and_no_length_is_expected_of_the_server(tokenizer):
    [prompt] = take(RandomMm(**SMALL), 1, tokenizer)
    text, image = prompt.content[0]["content"]
    assert tokenizer.count(text["text"], special=True) == 8
    assert (image["type"], prompt.input_tokens) == ("image_url", None)


def test_counts_and_sizes_are_drawn_as_asked_whatever_the_shards():
    workload = RandomMm(input_tokens=8, images=0, max_images=2, image_size="1x1=3, 1x2, 1x3=0")
    prompts = take(workload, 600)
    assert {len(urls(one)) for one in prompts} == {0, 1, 2}
    heights = Counter(len(decoded(url)) for one in prompts for url in urls(one))
    assert heights.keys() == {1, 2}
    assert heights[1] / heights.total() == pytest.approx(0.75, abs=0.05)
    assert take(workload, 10, shard=(1, 3)) == prompts[1:30:3]


def test_the_label_names_the_images_and_the_context_has_room_for_them():
    kind = workloads.kind(RandomMm(images=2, max_images=3, image_size="2800x2800=3, 64x64"))
    assert kind.label == "1,024 in, 128 out, 2 to 3 images of 64×64 (25.0%) or 2800×2800 (75.0%)"
    assert kind.context().likely > 3 * 10_000
    assert kind.context().most is None
    assert workloads.kind(RandomMm()).label.endswith("1 image of 256×256 or 1280×720")


def test_any_text_gives_shares_of_valid_sizes_or_is_refused():
    rng, read = random.Random(1), 0
    pieces = ["64x48", "1 × 9", "0x4", "=", "=0", "=.5", "=2e99", ",", ", ", "9", "-", "nan", ""]
    for _ in range(3000):
        with suppress(InputError):
            sizes = image_sizes("".join(rng.choices(pieces, k=rng.randint(1, 5))))
            assert sum(sizes.values()) == pytest.approx(1)
            assert all(size.pixels for size in sizes)
            read += 1
    assert read > 100
