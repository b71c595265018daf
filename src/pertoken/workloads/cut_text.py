"""Passages of a user's text with an exact number of tokens.

Tokenizers split text at spaces first, so the counts of pieces that begin with a space add up. Each
piece is counted once, and only a passage's last piece is tokenized again, to cut it.
"""

import bisect
import itertools
import random
import re
from functools import cache
from pathlib import Path

from pertoken import files
from pertoken.errors import InputError
from pertoken.workloads.synthetic_text import SALT_TOKENS, Segment, SyntheticText
from pertoken.workloads.tokenizer import Tokenizer

SIZE_LIMIT = 64 * files.MIB
_BYTES_PER_TOKEN = 4
# About 200 characters, up to a space between words. Text without spaces is split anywhere.
_PIECE = re.compile(r"\S.{200,1000}?(?<=\S)(?= \S)|\S.{0,1000}", re.DOTALL)


@files.cached_per_file
def pieces(path: str) -> list[str]:
    text = files.read_text(files.regular_file(path), SIZE_LIMIT)
    return [f" {piece.rstrip()}" for piece in _PIECE.findall(text)]


def check(path: str, tokens: int) -> None:
    """Refuse a text that one passage would repeat, which would flatter speculative decoding."""
    held = sum(len(piece.encode()) for piece in pieces(path)) // _BYTES_PER_TOKEN
    if held < tokens:
        raise InputError(
            f"{path}: this has about {held:,} tokens, and a prompt needs {tokens:,}; "
            "give a longer text"
        )


class CutText(SyntheticText):
    """Each segment is a salt and then a passage, which begins at a random place in the file."""

    def __init__(self, tokenizer: Tokenizer, path: str) -> None:
        super().__init__(tokenizer)
        tokenizer.prefer_files()
        if (lead := tokenizer.count("A")) is None:
            raise InputError(
                f"to cut {Path(path).name} to exact lengths, pertoken needs the model's tokenizer, "
                "and found none; name one with --tokenizer, or leave out the text"
            )
        self._lead, self._source = lead, pieces(path)
        self._piece_tokens = cache(self._tokens)

    def ids(self, *segments: Segment) -> list[int]:
        return self._tokenizer.encode(self.text(*segments)) or []

    def text(self, *segments: Segment) -> str:
        text = ""
        for segment in segments:
            salt = segment._replace(tokens=min(segment.tokens, SALT_TOKENS))
            text += self.continuation(salt) if text else super().text(salt)
            text += self._passage(segment._replace(tokens=segment.tokens - salt.tokens))
        return text

    def _passage(self, segment: Segment) -> str:
        source, taken, left = self._source, [], segment.tokens
        start = random.Random(repr(segment.place)).randrange(len(source))
        for index in itertools.count(start):
            piece = source[index % len(source)]
            if (tokens := max(1, self._piece_tokens(piece))) > left:
                break
            taken.append(piece)
            left -= tokens
        ends = range(1, len(piece))
        last = piece[: bisect.bisect(ends, left, key=lambda end: self._tokens(piece[:end]))]
        while (left_over := left - self._tokens(last := last.rstrip())) < 0:
            last = last[:-1]
        # A character of several tokens can leave a few over, which single-token words fill.
        return "".join(taken) + last + self.continuation(segment._replace(tokens=left_over))

    def _tokens(self, piece: str) -> int:
        """The tokens that it adds to a text."""
        return (self._tokenizer.count(f"A{piece}") or self._lead) - self._lead
