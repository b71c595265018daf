"""What a quality check records: one deployment's answers, their grades and token probabilities."""

from msgspec import Struct


class Answer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Like "retrieval", or the name of a task of lm-eval.
    kind: str
    # The end of the prompt, and the reply.
    question: str
    text: str
    # From 0 for wrong to 1 for right. None if the question has no right answer.
    score: float | None = None
    # The reply's tokens, and at each of them the log probabilities of the likeliest tokens.
    tokens: tuple[str, ...] = ()
    top: tuple[dict[str, float], ...] = ()


# By the question's id. A question that the server refused has no answer.
Answers = dict[str, Answer]


class CheckHeader(Struct, frozen=True, kw_only=True):
    """What a study asked of a check. A later study may change these without a new check."""

    # The key of the family's first deployment as the study gives it, and whether this is that one.
    baseline: str
    is_baseline: bool
    tolerance: float
    host: str
    # ISO 8601.
    date: str
    # A hash of the settings that decide the questions.
    suite: str


class Replies(Struct, frozen=True, kw_only=True):
    answers: Answers = {}
    # A baseline answers again in another order, which shows how much it disagrees with itself.
    again: Answers = {}
    # How many questions of each kind the servers refused.
    refused: dict[str, int] = {}
    # Why the check did not finish.
    error: str | None = None


class StoredCheck(CheckHeader, frozen=True, kw_only=True):
    replies: Replies
