"""Synthetic text with an exact number of tokens, built without tokenizing each prompt.

Tokenizers split text at spaces first, so n words that are one token each make n tokens. The words
are checked once. A prompt is then a list of segments, and a segment's key seeds its words.
"""

import hashlib
import itertools
import string
from array import array
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pertoken.workloads.tokenizer import Tokenizer

# These are ordinary tokens in any vocabulary of 32,000 or more. Special tokens are at either end.
_USUAL_IDS = range(1000, 31_000)
_FEWEST_WORDS = 8
# The length of the salt. Two runs get the same four tokens once in ten billion times.
SALT_TOKENS = 4
# From this many tokens, prompts are built with numpy, whose import would delay a small run.
_LONG_PROMPT = 4096

T = TypeVar("T")


class Segment(NamedTuple):
    """A piece of a prompt. Segments with the same key share a prefix, and others share nothing."""

    key: object
    tokens: int
    # Decides where in a user's text it begins. Unlike the key, it is the same in every run.
    place: object = None


class _Pool(Generic[T]):
    """The words or ids that 16-bit numbers stand for."""

    def __init__(self, items: Sequence[T]) -> None:
        self._items = items

    def pick(self, numbers: "array[int]") -> list[T]:
        if len(numbers) >= _LONG_PROMPT:
            picked: list[T] = self._table.take(numbers).tolist()
            return picked
        items, size = self._items, len(self._items)
        return [items[number % size] for number in numbers]

    @cached_property
    def _table(self) -> Any:
        import numpy as np

        return np.fromiter(itertools.cycle(self._items), object, count=1 << 16)


class SyntheticText:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._candidates = Path(__file__).with_name("words.txt").read_text().split()

    def ids(self, *segments: Segment) -> list[int]:
        return self._ids.pick(_random_numbers(segments))

    def text(self, *segments: Segment) -> str:
        """Text to begin a prompt or a message with."""
        numbers, initials = _random_numbers(segments), self._pieces[0]
        return initials[numbers[0] % len(initials)] + self._words(numbers[1:]) if numbers else ""

    def continuation(self, *segments: Segment) -> str:
        """Text to follow other text."""
        return self._words(_random_numbers(segments))

    @cached_property
    def special_tokens(self) -> int:
        """How many tokens, such as BOS, the server adds to a text."""
        plain, whole = self._tokenizer.count("A"), self._tokenizer.count("A", special=True)
        return whole - plain if whole and plain else 0

    @cached_property
    def pair_tokens(self) -> int:
        """How many it adds to a query and a document. Most models add one more than to a text."""
        plain, whole = self._tokenizer.count("A"), self._tokenizer.count_pair("A", "A")
        if plain and whole:
            return whole - 2 * plain
        return self.special_tokens + bool(self.special_tokens)

    def _words(self, numbers: "array[int]") -> str:
        return "".join(self._word_pool.pick(numbers))

    @cached_property
    def _word_pool(self) -> _Pool[str]:
        return _Pool(self._pieces[1])

    @cached_property
    def _ids(self) -> _Pool[int]:
        ids = self._tokenizer.encode(" ".join(self._candidates)) or []
        enough = len(set(ids)) >= _FEWEST_WORDS
        return _Pool(range(min(ids), max(ids) + 1) if enough else _USUAL_IDS)

    @cached_property
    def _pieces(self) -> tuple[list[str], list[str]]:
        """The single-token pieces that may begin a text, and those that may follow.

        A word without its space is often two tokens, so a single letter comes first.
        """
        letters = list(string.ascii_uppercase)
        words = [f" {word}" for word in self._candidates]
        if (lead := self._tokenizer.count("A")) is None:
            return letters, words

        def single_tokens(pieces: list[str]) -> list[str]:
            """The pieces that are one token each, by bisection: a count may be an HTTP call."""
            if self._tokenizer.count("A" + "".join(pieces)) == (lead or 1) + len(pieces):
                return pieces
            half = len(pieces) // 2
            return single_tokens(pieces[:half]) + single_tokens(pieces[half:]) if half else []

        initials = [piece.strip() for piece in single_tokens([f" {each}" for each in letters])]
        # A byte-level or character-level tokenizer has no single-token words.
        for pieces in (words, list(string.ascii_lowercase), list(string.digits)):
            if len(single := single_tokens(pieces)) >= _FEWEST_WORDS:
                return initials or letters, single
        return letters, words


def _random_numbers(segments: Sequence[Segment]) -> "array[int]":
    streams = (hashlib.shake_128(repr(one.key).encode()).digest(2 * one.tokens) for one in segments)
    return array("H", b"".join(streams))
