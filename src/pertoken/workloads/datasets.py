"""Real text from a file: the first exchange of ShareGPT conversations, or a user's own prompts."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import Any, TypeVar

from msgspec import Struct, field

from pertoken.errors import InputError
from pertoken.files import cached_per_file
from pertoken.spec.workload import Custom, Length, ShareGpt
from pertoken.workloads.base import SAMPLED_ROWS, WorkloadKind, mean_of
from pertoken.workloads.context import Context
from pertoken.workloads.prompt import SALT_TOKENS, Prompt, PromptBuilder
from pertoken.workloads.rows import DiskRows, json_rows
from pertoken.workloads.tokenizer import Message, Template, Tokenizer

# vLLM's limits on a ShareGPT row, kept so that both tools send the same rows.
_FEWEST_TOKENS, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048
_CUSTOM_OUTPUT_TOKENS = 256
# Rows that begin with this many equal characters get the same salt, so they still share a prefix.
_SALT_KEY_CHARACTERS = 32


class _ShareGptMessage(Struct):
    value: str
    speaker: str = field(name="from", default="")


class Conversation(Struct):
    conversations: list[_ShareGptMessage]


class _CustomRow(Struct):
    prompt: str | None = None
    messages: list[Message] | None = None
    output_tokens: Length | None = None

    def request(self, output_tokens: int | None) -> tuple[list[Message], int]:
        messages = self.messages or [{"role": "user", "content": self.prompt}]
        return messages, output_tokens or self.output_tokens or _CUSTOM_OUTPUT_TOKENS


_Dataset = TypeVar("_Dataset", ShareGpt, Custom)


class _DatasetKind(WorkloadKind[_Dataset]):
    @staticmethod
    @abstractmethod
    def _rows(path: str) -> DiskRows[Any]: ...

    @property
    def endless(self) -> bool:
        return self.workload.oversample

    def size(self, kv_cache_tokens: int | None = None) -> int | None:
        return None if self.workload.oversample else len(self._rows(self.workload.path))

    def _length_to_fit(self, skip_long: bool) -> None:
        self._rows(self.workload.path)

    def _label_parts(self) -> list[str]:
        parts = [f"{self.workload.__struct_config__.tag} {self._file_name}"]
        if self.workload.output_tokens:
            parts.append(f"{self.workload.output_tokens:,} out")
        return parts


class ShareGptKind(_DatasetKind[ShareGpt]):
    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, rows, tokenizer = self.workload, self._rows(self.workload.path), builder.tokenizer
        tokenizer.prefer_files()
        for _ in builder.epochs(workload.path, repeat=workload.oversample):
            epoch = _Epoch(builder)
            for text, reply in rows.rows(workload.seed if workload.shuffle else None):
                tokens = tokenizer.estimate(text)
                output = workload.output_tokens or tokenizer.estimate(reply)
                enough_output = workload.output_tokens or output >= _FEWEST_TOKENS
                if _is_too_long(tokens, output):
                    builder.skip()
                elif tokens >= _FEWEST_TOKENS and enough_output:
                    yield from epoch.prompt([{"role": "user", "content": text}], output)

    def typical_lengths(self) -> tuple[int, int]:
        count, fixed = Tokenizer().estimate, self.workload.output_tokens
        rows = itertools.islice(self._rows(self.workload.path).rows(), SAMPLED_ROWS)
        pairs = [(count(text), fixed or count(reply)) for text, reply in rows]
        return mean_of([pair for pair in pairs if not _is_too_long(*pair)] or pairs)

    def _longest_request(self) -> Context:
        return Context(_LONGEST_EXCHANGE, _LONGEST_EXCHANGE)

    @staticmethod
    @cached_per_file
    def _rows(path: str) -> DiskRows[list[str]]:
        """The first message and reply of each conversation."""
        messages = (row.conversations for _, row in json_rows(path, Conversation))
        pairs = ([each[0].value, each[1].value] for each in messages if len(each) >= 2)
        if not (rows := DiskRows(pairs, list[str])):
            raise InputError(f"{path}: found no conversation with a message and a reply")
        return rows


class CustomKind(_DatasetKind[Custom]):
    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, rows = self.workload, self._rows(self.workload.path)
        builder.tokenizer.prefer_files()
        wrapped = workload.chat_template and workload.endpoint == "completions"
        template = builder.tokenizer.chat_template() if wrapped else None
        for _ in builder.epochs(workload.path, repeat=workload.oversample):
            epoch = _Epoch(builder, template)
            for row in rows.rows(workload.seed if workload.shuffle else None):
                yield from epoch.prompt(*row.request(workload.output_tokens))

    def typical_lengths(self) -> tuple[int, int]:
        rows = itertools.islice(self._rows(self.workload.path).rows(), SAMPLED_ROWS)
        requests = (row.request(self.workload.output_tokens) for row in rows)
        return mean_of([(Tokenizer().estimate(_plain(sent)), out) for sent, out in requests])

    def _longest_request(self) -> Context:
        return _longest_custom(self.workload.path, self.workload.output_tokens)

    @staticmethod
    @cached_per_file
    def _rows(path: str) -> DiskRows[_CustomRow]:
        if not (rows := DiskRows(_read_custom(path), _CustomRow)):
            raise InputError(f'{path}: found no row; write lines like {{"prompt": "Hello"}}')
        return rows


class _Epoch:
    """One pass over a file. A prefix that two of its rows have in common is reported as shared."""

    def __init__(self, builder: PromptBuilder, template: Template | None = None) -> None:
        self.builder, self.template = builder, template
        self.prefixes: set[int] = set()

    def prompt(self, messages: list[Message], output_tokens: int) -> Iterator[Prompt]:
        """The row's prompt, unless it is too long or another shard's."""
        builder = self.builder
        reused = builder.run_key is None
        messages = messages if reused else self.salted(messages)
        text = self.template(messages) if self.template else _plain(messages)
        counted = builder.tokenizer.count(text, special=True)
        tokens = builder.tokenizer.estimate(text) if counted is None else counted
        shared = 1.0 if reused else self.seen_fraction(text)
        if builder.accepts(tokens + output_tokens):
            yield Prompt(
                content=messages if builder.workload.endpoint == "chat" else text,
                input_tokens=counted,
                output_tokens=output_tokens,
                shared_tokens=round(tokens * shared),
            )

    def salted(self, messages: list[Message]) -> list[Message]:
        opening = self.builder.segment(SALT_TOKENS, _plain(messages)[:_SALT_KEY_CHARACTERS])
        salt = self.builder.synthetic.text(opening) + "\n"
        content = messages[0].get("content") or ""
        if isinstance(content, list):
            content = [{"type": "text", "text": salt}, *content]
        else:
            content = salt + content
        return [messages[0] | {"content": content}, *messages[1:]]

    def seen_fraction(self, text: str) -> float:
        """The share of the text that is a prefix of an earlier row. It may be 25% too high."""
        seen, end = 0, _SALT_KEY_CHARACTERS
        while True:
            prefix, following = hash(text[:end]), end + end // 4
            if prefix in self.prefixes:
                seen = following
            self.prefixes.add(prefix)
            if end >= len(text):
                return min(1.0, seen / max(1, len(text)))
            end = following


def _is_too_long(prompt_tokens: int, output_tokens: int) -> bool:
    return prompt_tokens > _LONGEST_PROMPT or prompt_tokens + output_tokens > _LONGEST_EXCHANGE


@cached_per_file
def _longest_custom(path: str, output_tokens: int | None) -> Context:
    def needed(row: _CustomRow) -> Context:
        messages, output = row.request(output_tokens)
        context = Context.of_text(_plain(messages), output)
        # Images and tool calls take tokens that the text does not show.
        plain = all(isinstance(one.get("content"), str) and len(one) == 2 for one in messages)
        return context if plain else context._replace(most=None)

    return reduce(Context.union, map(needed, CustomKind._rows(path).rows()))


def _plain(messages: list[Message]) -> str:
    return "\n\n".join(_text(message.get("content")) for message in messages)


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")


def _read_custom(path: str) -> Iterator[_CustomRow]:
    for line, row in json_rows(path, _CustomRow):
        if not row.prompt and not row.messages:
            raise InputError(f'{path}:{line}: a row needs a "prompt" or "messages", not empty')
        for message in row.messages or ():
            if "role" not in message or not isinstance(message.get("content"), str | list | None):
                raise InputError(f'{path}:{line}: a message needs a "role", and text as "content"')
        yield row
