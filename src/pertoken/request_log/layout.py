"""What the first rows of a file show about all of it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pertoken.errors import ColumnsError, InputError
from pertoken.files import column_name
from pertoken.request_log.bodies import as_request
from pertoken.request_log.cells import count
from pertoken.request_log.columns import decoded

_MOONCAKE_UNIT, _MOONCAKE_BLOCK = 0.001, 512
# Published traces, by the columns of their time and input, with the seconds per unit of time.
_PUBLISHED = {
    ("timestamp", "contexttokens"): 1.0,  # Azure
    ("timestamp", "requesttokens"): 1.0,  # BurstGPT
    ("timestamp", "inputlength"): _MOONCAKE_UNIT,
    ("timestamp", "textinput"): _MOONCAKE_UNIT,  # AIPerf
}


class LogLayout:
    """`fields` has the columns of each field that the rows in `head` have, the best first."""

    def __init__(
        self, head: list[dict[str, Any]], fields: dict[str, list[str]], block_tokens: int | None
    ) -> None:
        self._head, self._fields = head, fields
        self.time, *other_times = fields.get("time", [""])
        # The column of dates, if the time's column has only the time of day.
        self.date = next((name for name in other_times if name.lower() == "date"), None)
        inputs = column_name([*fields.get("input_tokens", ()), *fields.get("prompt", ()), ""][0])
        unit = _PUBLISHED.get((column_name(self.time), inputs))
        self.has_text = "prompt" in fields or any(map(as_request, self._cells("body")))
        self.is_published = bool(unit) and not self.has_text
        # In a plain file of prompts, a column such as "error" is part of the data.
        self.is_log = bool(fields.keys() & {"time", "body", "input_tokens"})
        self.block_tokens = block_tokens or self._fitting_block()
        other_blocks = not block_tokens and self.block_tokens != _MOONCAKE_BLOCK
        # The seconds per unit of time, where the layout tells it.
        self.unit = None if unit == _MOONCAKE_UNIT and self._in_doubt(other_blocks) else unit
        # Azure's times are in UTC, and only its later traces say so.
        self.time_options = {"time_zone": "UTC"} if inputs == "contexttokens" else {}
        self._check_text()

    def _cells(self, field: str) -> Iterator[Any]:
        names = self._fields.get(field, [])[:1]
        return (row.get(name) for name in names for row in self._head)

    def _check_text(self) -> None:
        texts = [str(cell) for cell in self._cells("prompt") if cell]
        if texts and self.is_log and all(map(str.isdigit, texts)):
            name = self._fields["prompt"][0]
            raise ColumnsError(
                f'"{name}" holds numbers, not text. Are they tokens? Say so with columns: '
                f'{{input_tokens: {name}}}, or leave it out with {{prompt: ""}}'
            )

    def _fitting_block(self) -> int:
        """Hash ids may cover only the start of a prompt, but cannot go on after its end."""
        block = _MOONCAKE_BLOCK
        for tokens, ids in zip(self._cells("input_tokens"), self._cells("hash_ids"), strict=False):
            # A bad cell is reported with its line when its row is read.
            with suppress(InputError, TypeError):
                while block > 1 and 0 < count(tokens) <= (len(decoded(ids)) - 1) * block:
                    block //= 2
        return block

    def _in_doubt(self, other_blocks: bool) -> bool:
        """Mooncake's times are whole milliseconds, but other traces in its layout have seconds."""
        times = [cell for cell in self._cells("time") if isinstance(cell, int | float)]
        # As milliseconds, these would be over ten requests a second.
        dense = bool(times) and 0 < max(times) - min(times) < 100 * len(times)
        return not times or (dense and (other_blocks or any(isinstance(t, float) for t in times)))
