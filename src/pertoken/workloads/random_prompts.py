"""Prompts of given lengths, made up or cut from a text, with or without shared prefixes."""

import math
import random
from collections.abc import Iterator

from pertoken.spec.workload import Random
from pertoken.workloads import cut_text
from pertoken.workloads.base import WorkloadKind
from pertoken.workloads.prompt import Prompt, PromptBuilder


class RandomKind(WorkloadKind[Random]):
    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        shared = self.workload.prefix_tokens
        draws = zip(self._draws(), prefix_order(self.workload), strict=True)
        for index, ((own, output), prefix) in enumerate(draws):
            if builder.accepts(shared + own + output):
                segments = [builder.segment(shared, "prefix", prefix), builder.segment(own, index)]
                yield builder.synthetic_prompt(segments, output, shared)

    def lengths(self, builder: PromptBuilder) -> Iterator[tuple[int, int]]:
        shared = self.workload.prefix_tokens
        lengths = ((shared + own, output) for own, output in self._draws())
        return (pair for pair in lengths if builder.accepts(sum(pair)))

    @property
    def made_up(self) -> bool:
        return not self.workload.text

    def mean_lengths(self) -> tuple[int, int]:
        return self.reusable_tokens(), self.workload.output_tokens

    def longest(self) -> int:
        return self.workload.prefix_tokens + sum(lengths[-1] for lengths in self._ranges())

    def reusable_tokens(self) -> int:
        return self.workload.prefix_tokens + self.workload.input_tokens

    def _length_to_fit(self, skip_long: bool) -> int:
        if path := self.workload.text:
            cut_text.check(path, max(self.workload.prefix_tokens, self._ranges()[0][-1]))
        typical = self.reusable_tokens() + self.workload.output_tokens * self.workload.generates
        return typical if skip_long else self.longest()

    def _label_parts(self) -> list[str]:
        workload, parts = self.workload, self._length_parts()
        if workload.prefix_tokens:
            parts.append(f"{workload.prefixes}×{workload.prefix_tokens:,} shared")
        return [*parts, f"from {self._file_name}"] if workload.text else parts

    def _length_parts(self) -> list[str]:
        workload = self.workload
        parts = [f"{workload.input_tokens:,} in", f"{workload.output_tokens:,} out"]
        parts += self._spread_parts()
        if self._output_ratio != workload.range_ratio:
            parts.append(f"output ±{self._output_ratio * 100:g}%")
        return parts

    def _spread_parts(self) -> list[str]:
        return [f"±{ratio * 100:g}%"] if (ratio := self.workload.range_ratio) else []

    @property
    def _output_ratio(self) -> float:
        own = self.workload.output_range_ratio
        return self.workload.range_ratio if own is None else own

    def _draws(self) -> Iterator[tuple[int, int]]:
        """Each request's input, without the shared prefix, and its output."""
        (inputs, outputs), rng = self._ranges(), random.Random(self.workload.seed)
        while True:
            yield rng.choice(inputs), rng.choice(outputs)

    def _ranges(self) -> tuple[range, range]:
        """The input and output lengths that can be drawn."""
        return (
            around(self.workload.input_tokens, self.workload.range_ratio),
            around(self.workload.output_tokens, self._output_ratio),
        )


def around(length: int, ratio: float) -> range:
    spread = math.ceil(round(length * ratio, 6))  # 100 × 0.07 is a little over 7 as a float.
    return range(max(1, length - spread), length + spread + 1)


def prefix_order(workload: Random) -> Iterator[int]:
    """Use each prefix equally often. A fixed order could line up with round-robin routing."""
    rng, count = random.Random(f"prefixes {workload.seed}"), workload.prefixes
    while True:
        yield from rng.sample(range(count), count)
