"""Multi-turn conversations, in which each user has their own history."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from msgspec.structs import replace

from pertoken.errors import InputError
from pertoken.files import cached_per_file
from pertoken.request_log.bodies import Message, plain
from pertoken.spec.workload import Sessions
from pertoken.workloads.base import SAMPLED_ROWS, WorkloadKind
from pertoken.workloads.context import Context
from pertoken.workloads.datasets import conversations
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.rows import DiskRows
from pertoken.workloads.synthetic_text import SALT_TOKENS, Segment
from pertoken.workloads.tokenizer import Tokenizer

_LOGNORMAL_SIGMA = 1.0
_Content = str | list[Message]


class _Turn(NamedTuple):
    # The user's message: recorded text, or None for synthetic text.
    text: str | None
    input_tokens: int
    output_tokens: int


class SessionsKind(WorkloadKind[Sessions]):
    multi_turn = True
    steady_by_default = False

    def prompts(self, builder: PromptBuilder) -> Iterator[Prompt]:
        """Each user's first turn. `Prompt.next_turn` builds the later ones."""
        workload = self.workload
        users = None if builder.warmup else self._users(builder.kv_cache_tokens)
        for turns in _conversations(workload, builder):
            if builder.accepted == users:
                return
            exchanged = sum(turn.input_tokens + turn.output_tokens for turn in turns)
            if builder.accepts(_opening_tokens(workload) + exchanged):
                kept = turns[:1] if builder.warmup else turns
                yield _User(workload, builder, builder.accepted - 1, kept).first_turn()

    @property
    def endless(self) -> bool:
        return False

    @property
    def made_up(self) -> bool:
        return not self.path

    def size(self, kv_cache_tokens: int | None = None) -> int:
        return self._users(kv_cache_tokens) * self.workload.turns

    def max_concurrency(self) -> int | None:
        return None if self.workload.working_set else self.workload.users

    def mean_lengths(self) -> tuple[int, int]:
        workload = self.workload
        earlier = (workload.turns - 1) * (workload.input_tokens + workload.output_tokens) // 2
        opening = workload.system_tokens + workload.history_tokens + workload.input_tokens
        return opening + earlier, workload.output_tokens

    def longest(self) -> int | None:
        return None if self.path else self.workload.system_tokens + round(self._tokens_per_user())

    def pause_seconds(self) -> float:
        return self.workload.pause * (self.workload.turns - 1) / self.workload.turns

    def _longest_request(self) -> Context:
        if not self.path:
            return super()._longest_request()
        opening, rows = _opening_tokens(self.workload), _recorded(self.path, self.workload.turns)
        return reduce(Context.union, (Context.of_text("\n".join(r), opening) for r in rows.rows()))

    def reusable_tokens(self) -> int:
        workload = self.workload
        return workload.history_tokens or workload.system_tokens + workload.input_tokens

    def stored_tokens(self, requests: Callable[[], int | None], kv_cache_tokens: int | None) -> int:
        workload = self.workload
        if workload.working_set:
            return round(workload.working_set * (kv_cache_tokens or 0))
        return workload.system_tokens + round(workload.users * self._tokens_per_user())

    def outgrows(self, kv_cache_tokens: int, mean_input: float) -> bool:
        multiple = self.workload.working_set
        return multiple > 1 if multiple else self.workload.users * mean_input > kv_cache_tokens

    def sped_up(self, factor: float) -> Sessions:
        return replace(self.workload, pause=self.workload.pause / factor)

    def _length_to_fit(self, skip_long: bool) -> int:
        if self.path:
            # Recorded conversations differ in length, and those that are too long are skipped.
            _recorded(self.path, self.workload.turns)
        return self.longest() or _opening_tokens(self.workload)

    def _label_parts(self) -> list[str]:
        workload = self.workload
        size = workload.working_set and f"{workload.working_set:g}× KV capacity of"
        parts = [
            f"{size or workload.users} sessions",
            f"{workload.turns} turns",
            f"{workload.system_tokens:,}+{workload.history_tokens:,} history",
            self._file_name or f"{workload.input_tokens:,} in",
            f"{workload.output_tokens:,} out",
        ]
        return [*parts, f"{workload.pause:g} s pauses"] if workload.pause else parts

    def _users(self, kv_cache_tokens: int | None) -> int:
        workload = self.workload
        if workload.working_set is None:
            return workload.users
        if kv_cache_tokens is None:
            raise InputError(
                "a working set is a multiple of the KV capacity, which this server does not "
                "report; give the number of users instead"
            )
        room = workload.working_set * kv_cache_tokens - workload.system_tokens
        return max(1, math.ceil(room / self._tokens_per_user()))

    def _tokens_per_user(self) -> float:
        """A user's history, messages and replies. For recorded ones, it is an estimated mean."""
        workload = self.workload
        if not workload.path:
            per_turn = workload.input_tokens + workload.output_tokens
            return workload.history_tokens + workload.turns * per_turn
        sample = itertools.islice(_recorded(workload.path, workload.turns).rows(), SAMPLED_ROWS)
        sizes = [Tokenizer().estimate("".join(texts)) for texts in sample]
        return workload.history_tokens + sum(sizes) / len(sizes)


@dataclass(frozen=True)
class _User:
    """Builds one user's turns. The salt changes only how the system prompt and history begin."""

    workload: Sessions
    builder: PromptBuilder
    number: int
    turns: list[_Turn]

    def first_turn(self) -> Prompt:
        workload, synthetic, first = self.workload, self.builder.synthetic, self.turns[0]
        special = synthetic.special_tokens
        system = self.salted(workload.system_tokens, "system")
        own = _opening_tokens(workload) - workload.system_tokens
        own += 0 if first.text else first.input_tokens
        history = self.salted(max(1, own - special), "history", self.number)
        question = f"\n{first.text}" if first.text else ""
        content: _Content
        if workload.endpoint == "completions":
            content = synthetic.text(*system, *history) + question
        else:
            content = [{"role": "user", "content": synthetic.text(*history) + question}]
            if workload.system_tokens:
                content.insert(0, {"role": "system", "content": synthetic.text(*system)})
        tokens = _opening_tokens(workload) + first.input_tokens
        return self.prompt(0, content, tokens, workload.system_tokens)

    def later_turn(self, turn: int, before: _Content, context: int, reply: str) -> Prompt:
        text, tokens, _ = self.turns[turn]
        synthetic = self.builder.synthetic
        segment = Segment((self.workload.seed, self.number, turn), tokens)
        content: _Content
        if isinstance(before, str):
            content = before + reply + (f"\n{text}" if text else synthetic.continuation(segment))
        else:
            question = {"role": "user", "content": text or synthetic.text(segment)}
            content = [*before, {"role": "assistant", "content": reply}, question]
        return self.prompt(turn, content, context + tokens, context)

    def prompt(self, turn: int, content: _Content, tokens: int, shared: int) -> Prompt:
        output = self.turns[turn].output_tokens
        next_turn = partial(self.later_turn, turn + 1, content, tokens + output)
        return Prompt(
            content=content,
            # A reply's text may tokenize to a different length than was generated.
            input_tokens=None if turn or self.turns[0].text else tokens,
            output_tokens=output,
            shared_tokens=tokens if self.workload.reuse_prompts else shared,
            session=self.number,
            turn=turn,
            pause=self.pause(turn) if turn else 0.0,
            next_turn=next_turn if turn + 1 < len(self.turns) else None,
        )

    def salted(self, tokens: int, *key: object) -> list[Segment]:
        same, salt = (self.workload.seed, self.builder.warmup, *key), min(tokens, SALT_TOKENS)
        return [Segment((self.builder.run_key, *same), salt), Segment(same, tokens - salt)]

    def pause(self, turn: int) -> float:
        rng = random.Random(f"pause {self.workload.seed} {self.number} {turn}")
        mean = self.workload.pause
        if self.workload.pause_distribution == "lognormal":
            return mean * rng.lognormvariate(-(_LOGNORMAL_SIGMA**2) / 2, _LOGNORMAL_SIGMA)
        return mean if self.workload.pause_distribution == "constant" else mean * rng.expovariate(1)


def _opening_tokens(workload: Sessions) -> int:
    # Users who are given the same recorded conversation must still differ.
    least_history = SALT_TOKENS if workload.path else 0
    return workload.system_tokens + max(workload.history_tokens, least_history)


def _conversations(workload: Sessions, builder: PromptBuilder) -> Iterator[list[_Turn]]:
    if not workload.path:
        turn = _Turn(None, workload.input_tokens, workload.output_tokens)
        yield from itertools.repeat([turn] * workload.turns)
        return
    builder.tokenizer.prefer_files()
    count, rows = builder.tokenizer.estimate, _recorded(workload.path, workload.turns)
    for _ in builder.epochs(workload.path, repeat=True):
        for texts in rows.rows(workload.seed):
            exchanges = zip(texts[::2], texts[1::2], strict=True)
            yield [_Turn(text, count(text), max(1, count(reply))) for text, reply in exchanges]


@cached_per_file
def _recorded(path: str, turns: int) -> DiskRows[list[str]]:
    if not (rows := DiskRows(_exchanges(path, turns), list[str])):
        raise InputError(f"{path}: no conversation has {turns} messages with replies; lower turns")
    return rows


def _exchanges(path: str, turns: int) -> Iterator[list[str]]:
    for messages in conversations(path):
        pairs = (
            (plain([message]), plain([reply]))
            for message, reply in itertools.pairwise(messages)
            if message["role"] == "user" != reply["role"]
        )
        texts = [text for pair in pairs if all(pair) for text in pair]
        if len(texts) >= 2 * turns:
            yield texts[: 2 * turns]
