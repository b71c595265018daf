"""The one exception tree. A message says what is wrong, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches

from pertoken.redact import scrub


class PertokenError(Exception):
    """An error that is shown to the user as a message, without a traceback."""

    exit_status = 1

    def __str__(self) -> str:
        return scrub(super().__str__())


class InputError(PertokenError):
    """A file, flag or value is wrong, and nothing was started."""

    exit_status = 2


class ColumnsError(InputError):
    """A file's columns are unclear. The message advises the key `columns`, which not all take."""


class HostError(PertokenError):
    """A host cannot be reached or used. Only its own trials fail."""


class ServerError(PertokenError):
    """A server did not start, or cannot be loaded."""


class StoreError(PertokenError):
    """A stored run cannot be read or written."""


class NewerRunError(StoreError):
    """A stored run is intact, but only a newer version of pertoken can read it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the likely one, or else all of them."""
    choices = list(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f'; did you mean "{close[0]}"?'
    return f"; choose from {', '.join(choices)}"
