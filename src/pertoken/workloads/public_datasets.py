"""Questions from Spec-Bench, and from datasets on the Hugging Face Hub."""

import itertools
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from pertoken.errors import InputError, did_you_mean
from pertoken.files import cached_per_file, column_name
from pertoken.request_log import questions
from pertoken.request_log.bodies import Body
from pertoken.request_log.questions import DatasetLayout, QuestionRow
from pertoken.spec.workload import Hf, SpecBench
from pertoken.workloads import dataset_files, recorded
from pertoken.workloads.base import SAMPLED_ROWS
from pertoken.workloads.context import Context
from pertoken.workloads.datasets import FEWEST_TOKENS, DatasetKind
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.rows import DiskRows
from pertoken.workloads.tokenizer import Tokenizer

_Public = TypeVar("_Public", SpecBench, Hf)


class _File(NamedTuple):
    layout: DatasetLayout
    rows: DiskRows[QuestionRow]
    longest: str


class _QuestionsKind(DatasetKind[_Public]):
    _layouts: tuple[DatasetLayout, ...] = questions.LAYOUTS

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, (layout, rows, _) = self.workload, self._file
        builder.tokenizer.prefer_files()
        for _ in builder.epochs(str(self.path), repeat=workload.oversample):
            epoch = recorded.Epoch(builder, templated=workload.chat_template and layout.templated)
            for row in rows.rows(workload.seed if workload.shuffle else None):
                if (output := self._output(row, layout, builder)) is not None:
                    yield from epoch.prompt(Body([{"role": "user", "content": row.text}]), output)

    def _output(
        self, row: QuestionRow, layout: DatasetLayout, builder: PromptBuilder
    ) -> int | None:
        """The length of the reply, or None if vLLM's client would leave the row out."""
        if not self.workload.generates:
            return 0
        if (fixed := self.workload.output_tokens) or not layout.limits:
            return fixed or layout.output_tokens
        question, answer = map(builder.tokenizer.estimate, (row.text, row.answer))
        if question > layout.limits[0] or question + answer > layout.limits[1]:
            builder.skip()
            return None
        return answer if min(question, answer) >= FEWEST_TOKENS else None

    def typical_lengths(self) -> tuple[int, int]:
        (layout, rows, _), builder = self._file, PromptBuilder(self.workload, Tokenizer())
        pairs = [
            (builder.tokenizer.estimate(row.text), self._output(row, layout, builder))
            for row in itertools.islice(rows.rows(), SAMPLED_ROWS)
        ]
        usable = [(inputs, output) for inputs, output in pairs if output is not None]
        return self._mean(usable or [(1, 1)])

    def _longest_request(self) -> Context:
        layout, _, longest = self._file
        fixed = self.workload.output_tokens or layout.output_tokens
        if fixed or not layout.limits:
            return Context.of_text(longest, fixed or 0)
        return Context(sum(self.typical_lengths()), layout.limits[1])

    @property
    def _rows(self) -> DiskRows[QuestionRow]:
        return self._file.rows

    @property
    def _file(self) -> _File:
        return _read(str(self.path), self._layouts, getattr(self.workload, "category", None))


class SpecBenchKind(_QuestionsKind[SpecBench]):
    _layouts = (questions.TURNS,)

    def _label_parts(self) -> list[str]:
        return [*super()._label_parts(), *filter(None, [self.workload.category])]


class HfKind(_QuestionsKind[Hf]):
    @property
    def path(self) -> str:
        """The first use downloads it. `settled` keeps it, so that no host asks the hub again."""
        workload = self.workload
        if workload.path:
            return dataset_files.on_disk(workload.path, workload.subset, workload.split)
        return dataset_files.from_hub(str(workload.dataset), workload.subset, workload.split)

    def settled(self) -> Hf:
        return self.with_path(self.path)

    @property
    def _file_name(self) -> str:
        workload = self.workload
        source = workload.dataset or PurePath(workload.path or "").name
        return " ".join(filter(None, (source, workload.subset, workload.split)))


@cached_per_file
def _read(path: str, layouts: tuple[DatasetLayout, ...], category: str | None) -> _File:
    layout, longest, categories = layouts[0], "", set[str]()

    def kept() -> Iterator[QuestionRow]:
        nonlocal layout, longest
        for layout, row in questions.read(path, layouts):  # noqa: B007
            categories.add(row.category)
            if not category or column_name(category) == column_name(row.category):
                longest = max(longest, row.text, key=_size)
                yield row

    if rows := DiskRows(kept(), QuestionRow):
        return _File(layout, rows, longest)
    if category and categories:
        hint = did_you_mean(category, sorted(categories - {""})[:30]) if any(categories) else ""
        raise InputError(f'{path}: no row has the category "{category}"{hint}')
    raise InputError(f"{path}: found no question that can be sent")


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
