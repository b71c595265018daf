"""Random texts for the endpoints that generate nothing: embeddings and rerank."""

import itertools
import random
from collections.abc import Iterator
from typing import cast

from msgspec.structs import replace

from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.random_prompts import RandomKind, around, prefix_order


class EmbeddingsKind(RandomKind):
    """The context must hold each text, not the whole batch."""

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        for index, (lengths, prefix) in enumerate(
            zip(self._batches(), prefix_order(self.workload), strict=True)
        ):
            if builder.accepts(self.workload.prefix_tokens + max(lengths)):
                yield self._prompt(builder, index, lengths, prefix)

    def lengths(self, builder: PromptBuilder) -> Iterator[tuple[int, int]]:
        shared = self.workload.prefix_tokens
        batches = (one for one in self._batches() if builder.accepts(shared + max(one)))
        return ((sum(one) + shared * len(one), 0) for one in batches)

    def mean_lengths(self) -> tuple[int, int]:
        return self.workload.batch_size * self.reusable_tokens(), 0

    def _length_to_fit(self, skip_long: bool) -> int:
        # If long texts were skipped with their batch, hardly any large batch would be sent.
        return super()._length_to_fit(skip_long and self.workload.batch_size == 1)

    def _prompt(
        self, builder: PromptBuilder, index: int, lengths: list[int], prefix: int
    ) -> Prompt:
        start = builder.segment(self.workload.prefix_tokens, "prefix", prefix)
        texts = [
            builder.synthetic_prompt([start, builder.segment(own, index, number)], 0, start.tokens)
            for number, own in enumerate(lengths)
        ]
        if len(texts) == 1:
            return texts[0]
        return Prompt(
            content=[cast(str, text.content) for text in texts],
            input_tokens=sum(text.input_tokens or 0 for text in texts),
            output_tokens=0,
            shared_tokens=sum(text.shared_tokens for text in texts),
        )

    def _batches(self) -> Iterator[list[int]]:
        """The lengths of each request's texts, without the shared prefix."""
        inputs, rng = self._ranges()[0], random.Random(self.workload.seed)
        return (rng.choices(inputs, k=self.workload.batch_size) for _ in itertools.count())

    def _ranges(self) -> tuple[range, range]:
        return super()._ranges()[0], range(1)

    def _length_parts(self) -> list[str]:
        workload = self.workload
        batch = f"{workload.batch_size:,}×" * (workload.batch_size > 1)
        return [f"{batch}{workload.input_tokens:,} in", *self._spread_parts()]


class RerankKind(EmbeddingsKind):
    """Each request has its own query. As in vLLM's client, that is half of a pair."""

    def _prompt(
        self, builder: PromptBuilder, index: int, lengths: list[int], prefix: int
    ) -> Prompt:
        if not self.workload.reranker:
            # Servers disagree on whether the query counts once, or with each document.
            return replace(super()._prompt(builder, index, lengths, prefix), input_tokens=None)
        special = builder.synthetic.pair_tokens
        query = max(1, self._query_tokens - special // 2)
        documents = [max(1, pair - query - special) for pair in lengths]
        tokens = sum(documents) + len(documents) * (query + special)
        return Prompt(
            content=[
                builder.synthetic.text(builder.segment(own, index, number))
                for number, own in enumerate([query, *documents])
            ],
            input_tokens=tokens,
            output_tokens=0,
            shared_tokens=tokens if self.workload.reuse_prompts else query * (len(documents) - 1),
        )

    @property
    def _query_tokens(self) -> int:
        return self.workload.input_tokens // 2 if self.workload.reranker else 0

    def _ranges(self) -> tuple[range, range]:
        query = self._query_tokens
        document = around(self.workload.input_tokens - query, self.workload.range_ratio)
        return range(query + document.start, query + document.stop), range(1)

    def _length_parts(self) -> list[str]:
        return [*super()._length_parts(), *([] if self.workload.reranker else ["no reranker"])]
