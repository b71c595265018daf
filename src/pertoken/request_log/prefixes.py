"""Finds how much of a prompt begins like an earlier one."""

import itertools
from collections.abc import Collection, Sequence

# A shorter prefix is not noticed.
SHORTEST = 32


class SeenPrefixes:
    """Hashes of earlier texts' prefixes, each longer than the last by 1 / `steps`."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._hashes: set[int] = set()

    def add(self, text: str) -> float:
        """The share of the text that is a prefix of an earlier one. It may be a step too high."""
        seen, start, end, prefix = 0, 0, SHORTEST, 0
        while start < len(text):
            prefix = hash((prefix, text[start:end]))
            start, end = end, end + end // self._steps
            if prefix in self._hashes:
                seen = end
            self._hashes.add(prefix)
        return min(1.0, seen / max(1, len(text)))


def known_blocks(hash_ids: Sequence[str], seen: Collection[str]) -> int:
    return sum(1 for _ in itertools.takewhile(seen.__contains__, hash_ids))
