"""Reads the questions of public datasets, such as Spec-Bench, GSM8K and InstructCoder."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from pertoken import files
from pertoken.errors import InputError
from pertoken.files import column_name
from pertoken.request_log import bodies
from pertoken.request_log.columns import decoded
from pertoken.request_log.formats import rows

_MEDIA = ("image", "images", "audio", "video")


class DatasetLayout(NamedTuple):
    """How vLLM's client sends one family of datasets, so that both tools do the same work."""

    # The first of these has the question.
    columns: tuple[str, ...]
    # None for the length of the recorded answer.
    output_tokens: int | None = 256
    # With recorded answers: the most tokens of a question, and of a question and its answer.
    limits: tuple[int, int] | None = None
    templated: bool = True


TURNS = DatasetLayout(("turns",))
_CONVERSATIONS = DatasetLayout(("conversations",), None, (1024, 2048), templated=False)
_PROBLEMS = DatasetLayout(("problem", "solution"), None, (2048, 32_000), templated=False)
_EDITS = DatasetLayout(("instruction", "input"), 200)
LAYOUTS = (
    TURNS,
    _CONVERSATIONS,
    _PROBLEMS,
    _EDITS,
    DatasetLayout(("question",)),
    DatasetLayout(("prompt",)),
)


class QuestionRow(Struct, omit_defaults=True):
    text: str
    answer: str = ""
    category: str = ""


def read(
    path: str, layouts: Sequence[DatasetLayout]
) -> Iterator[tuple[DatasetLayout, QuestionRow]]:
    """The rows of a file, whose first row shows which of the layouts it has."""
    known = {column for layout in layouts for column in layout.columns} | {"category"}
    source = rows(files.regular_file(path), lambda names: len(known & {*map(column_name, names)}))
    layout = None
    for line, given in source:
        row = {column_name(key): cell for key, cell in given.items()}
        if not any(row.values()):
            continue
        with files.located(path, line):
            layout = layout or _layout(row, layouts)
            question = _question(row, layout)
        if question:
            yield layout, question


def _layout(row: dict[str, Any], layouts: Sequence[DatasetLayout]) -> DatasetLayout:
    if found := next((one for one in layouts if row.keys() >= set(one.columns)), None):
        return found
    wanted = " or ".join(" with ".join(f'"{name}"' for name in one.columns) for one in layouts)
    raise InputError(
        f"a row needs {wanted}, and this one has {', '.join(list(row)[:20])}; "
        "for other files of prompts, use the custom dataset"
    )


def check_only_text(row: dict[str, Any]) -> None:
    """Without its image, a row would be measured as far cheaper than it is."""
    if media := [name for name in _MEDIA if row.get(name)]:
        raise InputError(
            f'pertoken sends only the text of such a dataset, and this row has "{media[0]}"; '
            "for images, use random-mm, or put them in the messages of a custom dataset"
        )


def _question(row: dict[str, Any], layout: DatasetLayout) -> QuestionRow | None:
    """None for a row that lacks the answer which would give its reply's length."""
    check_only_text(row)
    column, answer = layout.columns[0], ""
    if layout is _CONVERSATIONS:
        messages = [bodies.message(one) for one in _items(row.get(column), column)[:3]]
        texts = [bodies.plain([one]) for one in messages if one["role"] != "system"]
        return QuestionRow(*texts[:2]) if len(texts) > 1 and all(texts[:2]) else None
    cell = row.get(column)
    if layout is TURNS or isinstance(cell, list):
        cell = next(iter(_items(cell, column)), None)
    if not (isinstance(cell, str) and cell.strip()):
        raise InputError(f'"{column}" must hold the text of a question')
    if layout is _EDITS:
        cell = f"{row.get('input') or ''}\n\n{cell} Reply with only the code, and explain nothing."
    if layout is _PROBLEMS and not (answer := str(row.get("solution") or "")):
        return None
    return QuestionRow(cell, answer, str(row.get("category") or "").strip())


def _items(cell: Any, column: str) -> list[Any]:
    """In a CSV file, a list is JSON, or as Python prints it."""
    cell = decoded(cell)
    if isinstance(cell, str) and cell.startswith("["):
        try:
            cell = ast.literal_eval(cell)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = None
    if not isinstance(cell, list):
        raise InputError(f'"{column}" must be a list')
    return cell
