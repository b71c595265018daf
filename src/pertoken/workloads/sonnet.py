"""Prompts made of random lines of a text file, as in the sonnet dataset of vLLM's client."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import cache

from pertoken import files
from pertoken.errors import InputError
from pertoken.request_log.bodies import Body
from pertoken.spec.workload import Sonnet
from pertoken.workloads import recorded
from pertoken.workloads.base import WorkloadKind
from pertoken.workloads.context import Context
from pertoken.workloads.cut_text import SIZE_LIMIT
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.synthetic_text import SALT_TOKENS

_TASK = "Choose as many lines as you can from this poem:\n"
# If the first prompts are all too long for the model, the others will be too.
_TRIES = 100


class SonnetKind(WorkloadKind[Sonnet]):
    """Only whole lines are sent, so a length is off by up to half a line."""

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, epoch = self.workload, recorded.Epoch(builder, templated=True)
        output = workload.output_tokens * workload.generates
        for number, text in enumerate(self._texts(builder)):
            if number == _TRIES and not builder.accepted:
                raise InputError(
                    f"{self.path}: its lines make prompts that are too long for the model; "
                    "shorten the workload, or the lines"
                )
            yield from epoch.prompt(Body([{"role": "user", "content": text}]), output)

    def _texts(self, builder: PromptBuilder) -> Iterator[str]:
        workload, tokenizer, lines = self.workload, builder.tokenizer, _lines(self.workload.path)
        tokenizer.prefer_files()
        tokens = cache(lambda line: max(1, tokenizer.estimate(line, special=False)))
        template = tokenizer.chat_template() if workload.generates else None
        task = template([{"role": "user", "content": _TASK}]) if template else _TASK
        used = tokenizer.estimate(task) + SALT_TOKENS
        prefix = _filled(itertools.cycle(lines), workload.prefix_tokens - used, tokens)
        room = workload.input_tokens - used - sum(map(tokens, prefix))
        rng = random.Random(workload.seed)
        drawn = (rng.choice(lines) for _ in itertools.count())
        while True:
            yield "".join([_TASK, *prefix, *(_filled(drawn, room, tokens) or [next(drawn)])])

    def mean_lengths(self) -> tuple[int, int]:
        return self.workload.input_tokens, self.workload.output_tokens * self.workload.generates

    def longest(self) -> int:
        return sum(self.mean_lengths())

    def reusable_tokens(self) -> int:
        return self.workload.input_tokens

    def _longest_request(self) -> Context:
        return Context.of_text(max(_lines(self.workload.path), key=len), self.longest())

    def _length_to_fit(self, skip_long: bool) -> int:
        _lines(self.workload.path)
        return self.longest()

    def _label_parts(self) -> list[str]:
        (inputs, outputs), shared = self.mean_lengths(), self.workload.prefix_tokens
        lengths = {"in": inputs, "out": outputs, "shared": shared}
        return [f"sonnet {self._file_name}", *(f"{n:,} {of}" for of, n in lengths.items() if n)]


def _filled(lines: Iterator[str], room: int, tokens: Callable[[str], int]) -> list[str]:
    """The next lines, as many as come nearest to this many tokens."""
    taken = []
    while tokens(line := next(lines)) < 2 * room:
        taken.append(line)
        room -= tokens(line)
    return taken


@files.cached_per_file
def _lines(path: str) -> list[str]:
    lines = [f"{text.strip()}\n" for _, text in files.lines(files.regular_file(path), SIZE_LIMIT)]
    if len(set(lines)) < 2:
        raise InputError(f"{path}: a sonnet workload needs a text of several different lines")
    return lines
