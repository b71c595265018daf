"""Recorded traffic in order of time: a user's request log, or a published trace.

A row that has its text is sent as it is. For one that has only lengths, the text is synthetic.
"""

import itertools
from array import array
from collections.abc import Iterator

from msgspec.structs import replace

from pertoken.errors import InputError
from pertoken.files import cached_per_file
from pertoken.request_log.prefixes import known_blocks
from pertoken.request_log.reader import Entry, Log, Options
from pertoken.request_log.summary import DISORDER, Survey, survey
from pertoken.spec.limits import MOST_TOKENS
from pertoken.spec.workload import Trace
from pertoken.workloads import recorded
from pertoken.workloads.base import SAMPLED_ROWS, WorkloadKind, mean_of
from pertoken.workloads.context import Context
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.rows import DiskRows

# A published trace may hold tens of millions of rows. Those after these are checked when sent.
CHECKED_ROWS = 100_000
_MOONCAKE = Trace(path="-")


class TraceKind(WorkloadKind[Trace]):
    steady_by_default = False
    too_long = "the shortest row has {:,} tokens"

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        workload, block_tokens = self.workload, self._survey.log.layout.block_tokens
        for _ in builder.epochs(workload.path, repeat=workload.shuffle):
            epoch, made_up = recorded.Epoch(builder, templated=True), _MadeUp(builder, block_tokens)
            for index, row in enumerate(self._rows()):
                if builder.warmup:
                    row.time = None
                yield from epoch.replay(row) if row.body else made_up.prompt(row, index)

    @property
    def endless(self) -> bool:
        return self.workload.shuffle

    @property
    def made_up(self) -> bool:
        return self.workload.send != "requests"

    def settled(self) -> Trace:
        rows = self._survey.rows_with
        workload = self._for_messages() if rows["chat"] else self.workload
        if rows["text"]:
            workload = replace(workload, send="requests", prompt_format="text")
        return workload

    def _notes(self) -> Iterator[str]:
        yield self._survey.text("The file")
        yield from recorded.how_sent(self._survey, self.workload)

    def size(self, kv_cache_tokens: int | None = None) -> int | None:
        if self.workload.shuffle:
            return None
        return self._survey.rows if self._survey.whole else _size(self.workload.path, self._options)

    def typical_lengths(self) -> tuple[int, int]:
        inputs, outputs = self._survey.mean("input"), self._survey.mean("output")
        if inputs and outputs:
            return round(inputs), round(outputs)
        head = itertools.islice(self._rows(), SAMPLED_ROWS)
        return mean_of([recorded.estimated_lengths(row) for row in head])

    def recorded_seconds(self, requests: int | None) -> float | None:
        found = self._survey
        if self.workload.shuffle or "time" not in found.log.fields:
            return None
        if found.whole and (requests or found.rows) >= found.rows:
            return found.arrivals.seconds
        return max(row.time or 0 for row in itertools.islice(self._rows(), requests))

    def _rows(self) -> Iterator[Entry]:
        """The requests in the order in which they are sent, with times from the first."""
        path, found = self.workload.path, self._survey
        if self.workload.shuffle:
            yield from _on_disk(path, self._options).rows(self.workload.seed)
            return
        rows = (_sorted if found.needs_sorting else Log)(path, self._options)
        latest = found.arrivals.first
        for row in rows:
            if row.time is not None:
                if row.time < latest - DISORDER:
                    raise InputError(
                        f"{path}:{row.line}: earlier than the row above; to have the whole file "
                        "read and sorted first, give format: log"
                    )
                latest = max(latest, row.time)
                row.time = round(latest - found.arrivals.first, 6)
            yield row

    def _longest_request(self) -> Context:
        found = self._survey
        if found.rows_with["text"]:
            return _longest(self.workload.path, self._options)
        return Context(found.longest, found.longest if found.whole else None)

    def _length_to_fit(self, skip_long: bool) -> int:
        """The shortest row, since longer rows are skipped."""
        found = self._survey
        if self.workload.send == "requests" and not found.rows_with["text"]:
            raise InputError(f"{self.path}: found no request to send{found.naming('body')}")
        for kind in ("input", "output"):
            if found.rows_with[f"without_{kind}"]:
                advice = found.naming(f"{kind}_tokens")
                raise InputError(
                    f"{self.path}: found no text and no column of {kind} tokens{advice}"
                )
        return found.shortest

    def _label_parts(self) -> list[str]:
        model, only_lengths = self.workload.model, self.workload.send == "lengths"
        parts = [f"trace {self._file_name}", *([f"rows of {model}"] if model else [])]
        return [*parts, "lengths only"] if only_lengths else parts

    @property
    def _survey(self) -> Survey:
        checked = None if self.workload.format == "log" else CHECKED_ROWS
        return survey(self.workload.path, self._options, checked)

    @property
    def _options(self) -> Options:
        """Mooncake's units are the defaults. They hold only if the file does not show others."""
        trace = self.workload
        stated = trace.format == "mooncake"
        without_text = {"body": "", "prompt": ""} if trace.send == "lengths" else {}
        return Options(
            columns=tuple((trace.columns | without_text).items()),
            model=trace.model,
            timed=not trace.shuffle,
            time_unit=trace.time_unit if stated or trace.time_unit != _MOONCAKE.time_unit else None,
            block_tokens=None
            if trace.block_tokens == _MOONCAKE.block_tokens
            else trace.block_tokens,
            most_tokens=MOST_TOKENS,
        )


class _MadeUp:
    """One pass of synthetic prompts, which share the prefixes that the rows record."""

    def __init__(self, builder: PromptBuilder, block_tokens: int) -> None:
        self._builder, self._block_tokens = builder, block_tokens
        self._sent_blocks: set[str] = set()
        self._longest_cached = 0

    def prompt(self, row: Entry, index: int) -> Iterator[Prompt]:
        builder, accepted = self._builder, self._builder.accepted
        inputs, outputs = recorded.estimated_lengths(row)
        # A count of cached tokens does not say whose they were, so one prefix stands for all.
        cached = 0 if row.hash_ids else min(inputs, row.cached_tokens or 0)
        if builder.accepts(inputs + outputs):
            segments, left = [builder.segment(cached, "cached")], inputs - cached
            for block in row.hash_ids:
                segments.append(builder.segment(min(left, self._block_tokens), "block", block))
                left -= segments[-1].tokens
            known = known_blocks(row.hash_ids, self._sent_blocks) * self._block_tokens
            shared = min(inputs, known) + min(cached, self._longest_cached)
            segments.append(builder.segment(left, index))
            yield builder.synthetic_prompt(segments, outputs, shared, row.time)
        if builder.accepted > accepted:
            self._sent_blocks.update(row.hash_ids)
            self._longest_cached = max(self._longest_cached, cached)


def blocks_fit(path: str, block_tokens: int) -> bool:
    """Whether the first rows have enough hash ids for blocks of this size."""
    head = itertools.islice(Log(path, Options(timed=False)), 20)
    return all(
        (row.input_tokens or 0) <= (len(row.hash_ids) + 1) * block_tokens
        for row in head
        if row.hash_ids
    )


def _sorted(path: str, options: Options) -> Iterator[Entry]:
    return _on_disk(path, options).at(_time_order(path, options))


@cached_per_file
def _on_disk(path: str, options: Options) -> DiskRows[Entry]:
    return DiskRows(Log(path, options), Entry)


@cached_per_file
def _time_order(path: str, options: Options) -> "array[int]":
    import numpy as np  # The load generator starts faster without it.

    times = np.fromiter((row.time for row in _on_disk(path, options).rows()), float)
    return array("I", times.argsort(kind="stable").astype(np.uintc).tobytes())


@cached_per_file
def _longest(path: str, options: Options) -> Context:
    return recorded.longest(Log(path, options))


@cached_per_file
def _size(path: str, options: Options) -> int:
    return sum(1 for _ in Log(path, options))
