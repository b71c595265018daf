"""Real text from a file: the first exchange of ShareGPT conversations, or a user's own requests."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

from pertoken import files
from pertoken.errors import InputError
from pertoken.files import cached_per_file
from pertoken.request_log import bodies, questions
from pertoken.request_log.bodies import Body, Message
from pertoken.request_log.formats import json_rows
from pertoken.request_log.reader import Entry, Log, Options
from pertoken.request_log.summary import Survey
from pertoken.spec.limits import MOST_TOKENS
from pertoken.spec.workload import Custom, Hf, ShareGpt, SpecBench
from pertoken.workloads import recorded
from pertoken.workloads.base import SAMPLED_ROWS, WorkloadKind, mean_of
from pertoken.workloads.context import Context
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.rows import DiskRows
from pertoken.workloads.tokenizer import Tokenizer

# vLLM's limits on a ShareGPT row, kept so that both tools send the same rows.
FEWEST_TOKENS, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048

_Dataset = TypeVar("_Dataset", ShareGpt, Custom, SpecBench, Hf)


class DatasetKind(WorkloadKind[_Dataset]):
    """A file whose rows are each sent once in a pass."""

    @property
    @abstractmethod
    def _rows(self) -> DiskRows[Any]: ...

    @property
    def endless(self) -> bool:
        return self.workload.oversample

    def size(self, kv_cache_tokens: int | None = None) -> int | None:
        return None if self.workload.oversample else len(self._rows)

    def _length_to_fit(self, skip_long: bool) -> None:
        len(self._rows)

    def _mean(self, lengths: list[tuple[int, int]]) -> tuple[int, int]:
        inputs, outputs = mean_of(lengths)
        return inputs, outputs if self.workload.generates else 0

    def _label_parts(self) -> list[str]:
        parts = [f"{self.workload.__struct_config__.tag} {self._file_name}"]
        if self.workload.output_tokens and self.workload.generates:
            parts.append(f"{self.workload.output_tokens:,} out")
        return parts


class ShareGptKind(DatasetKind[ShareGpt]):
    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, rows, tokenizer = self.workload, self._rows, builder.tokenizer
        tokenizer.prefer_files()
        for _ in builder.epochs(workload.path, repeat=workload.oversample):
            epoch = recorded.Epoch(builder, templated=False)
            for row in rows.rows(workload.seed if workload.shuffle else None):
                tokens = tokenizer.estimate(row.text)
                output = workload.output_tokens or tokenizer.estimate(row.answer or "")
                enough_output = workload.output_tokens or output >= FEWEST_TOKENS
                if not workload.generates:
                    output, enough_output = 0, True
                if _is_too_long(tokens, output):
                    builder.skip()
                elif tokens >= FEWEST_TOKENS and enough_output:
                    yield from epoch.prompt(row, output, templated=len(row.messages) > 1)

    def typical_lengths(self) -> tuple[int, int]:
        count, fixed = Tokenizer().estimate, self.workload.output_tokens
        rows = itertools.islice(self._rows.rows(), SAMPLED_ROWS)
        pairs = [(count(row.text), fixed or count(row.answer or "")) for row in rows]
        return self._mean([pair for pair in pairs if not _is_too_long(*pair)] or pairs)

    def _longest_request(self) -> Context:
        return Context(_LONGEST_EXCHANGE, _LONGEST_EXCHANGE)

    @property
    def _rows(self) -> DiskRows[Body]:
        return _first_exchanges(self.workload.path)


class CustomKind(DatasetKind[Custom]):
    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, rows = self.workload, self._rows
        for _ in builder.epochs(workload.path, repeat=workload.oversample):
            epoch = recorded.Epoch(builder, templated=workload.chat_template)
            for row in rows.rows(workload.seed if workload.shuffle else None):
                yield from epoch.replay(row, workload.output_tokens)

    def settled(self) -> Custom:
        return self._for_messages() if self._survey.rows_with["chat"] else self.workload

    def _notes(self) -> Iterator[str]:
        yield self._survey.text("The file")
        yield from recorded.how_sent(self._survey, self.workload)
        yield from super()._notes()

    @property
    def has_whole_requests(self) -> bool:
        """Whether any row has more than a prompt and an `output_tokens`."""
        return bool(self._survey.rows_with["request"])

    @property
    def _survey(self) -> Survey:
        return _requests(self.workload.path, self._options)[0]

    def typical_lengths(self) -> tuple[int, int]:
        rows, fixed = itertools.islice(self._rows.rows(), SAMPLED_ROWS), self.workload.output_tokens
        return self._mean([recorded.estimated_lengths(row, fixed) for row in rows])

    def _longest_request(self) -> Context:
        return _longest(self.workload.path, self._options, self.workload.output_tokens)

    @property
    def _rows(self) -> DiskRows[Entry]:
        return _requests(self.workload.path, self._options)[1]

    @property
    def _options(self) -> Options:
        return Options(tuple(self.workload.columns.items()), timed=False, most_tokens=MOST_TOKENS)


def conversations(path: str, most: int | None = None) -> Iterator[list[Message]]:
    """The first messages of each conversation in a ShareGPT file."""
    for line, row in json_rows(files.regular_file(path)):
        with files.located(path, line):
            if not isinstance(given := row.get("conversations", row.get("messages")), list):
                raise InputError('a row needs a list of "conversations"; else use kind: custom')
            questions.check_only_text(row)
            messages = [bodies.message(one) for one in given[:most]]
            if Body(messages).has_media:
                raise InputError("a message has a part that is not text; use kind: custom")
        yield messages


def _is_too_long(prompt_tokens: int, output_tokens: int) -> bool:
    return prompt_tokens > _LONGEST_PROMPT or prompt_tokens + output_tokens > _LONGEST_EXCHANGE


@cached_per_file
def _first_exchanges(path: str) -> DiskRows[Body]:
    def read() -> Iterator[Body]:
        for messages in conversations(path, 3):
            system = [one for one in messages[:1] if one["role"] == "system"]
            if len(texts := [bodies.plain([one]) for one in messages[len(system) :]]) >= 2:
                yield Body([*system, {"role": "user", "content": texts[0]}], answer=texts[1])

    if not (rows := DiskRows(read(), Body)):
        raise InputError(f"{path}: found no conversation with a message and a reply")
    return rows


@cached_per_file
def _requests(path: str, options: Options) -> tuple[Survey, DiskRows[Entry]]:
    found = Survey(Log(path, options))

    def read() -> Iterator[Entry]:
        for row in found.log:
            if not row.body:
                raise InputError(
                    f'{path}:{row.line}: a row needs a "prompt" or "messages"; '
                    "for a log that has only lengths, use kind: trace"
                )
            found.add(row)
            yield row

    rows = DiskRows(read(), Entry)
    found.check()
    return found, rows


@cached_per_file
def _longest(path: str, options: Options, output_tokens: int | None) -> Context:
    return recorded.longest(_requests(path, options)[1].rows(), output_tokens)
