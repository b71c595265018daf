"""One check of running servers. The agent makes it, beside them."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from pertoken.errors import ServerError
from pertoken.quality import harness
from pertoken.quality.asking import ServerAccess, ask
from pertoken.quality.questions import Question
from pertoken.records.quality import Answers, Replies


class Suite(Struct, frozen=True, kw_only=True):
    questions: list[Question]
    # Whether the questions are asked a second time.
    twice: bool = False
    lm_eval: tuple[str, ...] = ()
    lm_eval_limit: int | None = None


def run_check(
    servers: ServerAccess,
    suite: Suite,
    cancelled: Callable[[], bool],
    progress: Callable[[str, int | None, int | None], None],
) -> Replies:
    """After a failure, it returns what was answered before."""
    count, answers, again = len(suite.questions), Answers(), Answers()
    refused, error = Counter[str](), None

    def report(before: int, done: int) -> None:
        progress("checking answers", before + done, count * (1 + suite.twice))

    try:
        answers = ask(servers, suite.questions, 0, cancelled, partial(report, 0))
        refused.update(one.kind for one in suite.questions if one.id not in answers)
        if suite.twice:
            again = ask(servers, suite.questions, 1, cancelled, partial(report, count))
        for task in suite.lm_eval:
            progress(f"running lm-eval on {task}", None, None)
            answers |= harness.evaluate(servers, task, suite.lm_eval_limit, cancelled)
    except ServerError as failure:
        error = str(failure)
    return Replies(answers=answers, again=again, refused=dict(refused), error=error)
