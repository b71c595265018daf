"""Turns recorded requests into prompts, for datasets and for logs that have their text."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce

from pertoken.errors import InputError
from pertoken.request_log.bodies import Body, Message, plain
from pertoken.request_log.prefixes import SHORTEST, SeenPrefixes
from pertoken.request_log.reader import Entry
from pertoken.request_log.summary import Survey, lengths
from pertoken.spec.workload import Custom, Trace
from pertoken.workloads.context import Context
from pertoken.workloads.prompt import Prompt, PromptBuilder
from pertoken.workloads.synthetic_text import SALT_TOKENS
from pertoken.workloads.tokenizer import Template

# The length of a reply, if neither its row nor the workload has one.
DEFAULT_OUTPUT = 256


class Epoch:
    """One pass over a file. A prefix that two of its rows have in common is reported as shared.

    With `templated`, messages for the completions endpoint get the model's chat template.
    """

    def __init__(self, builder: PromptBuilder, *, templated: bool) -> None:
        self._builder, self._templated = builder, templated
        self._chat = builder.workload.sends_messages
        self._prefixes = SeenPrefixes(steps=4)

    def replay(self, entry: Entry, output_tokens: int | None = None) -> Iterator[Prompt]:
        """The row's prompt, unless it is too long or another shard's."""
        builder, body = self._builder, entry.body
        assert body
        builder.tokenizer.prefer_files()
        if not builder.workload.generates:
            return self.prompt(Body(body.messages, endpoint=body.endpoint), 0)
        # A logged count is that of all the choices together.
        logged = math.ceil((entry.output_tokens or 0) / body.choices)
        recorded = logged or (body.answer and builder.tokenizer.estimate(body.answer))
        can_force = builder.workload.ignore_eos and not body.constrained
        if not output_tokens and body.max_tokens and not (recorded and can_force):
            # A limit is often far above the reply's length, so the model decides when to stop.
            return self.prompt(body, body.max_tokens, entry.time, forced=False)
        output = output_tokens or recorded or DEFAULT_OUTPUT
        return self.prompt(body, output, entry.time, forced=not body.constrained)

    def prompt(
        self,
        body: Body,
        output_tokens: int,
        time: float | None = None,
        *,
        forced: bool = True,
        templated: bool = False,
    ) -> Iterator[Prompt]:
        builder = self._builder
        if body.endpoint == "chat" and not self._chat:
            raise InputError("the rows are chat requests; send them to the chat endpoint")
        reused = builder.run_key is None
        messages = body.messages if reused else self._salted(body.messages)
        wrapped = not (self._chat or body.endpoint) and (self._templated or templated)
        template = self._template if wrapped and builder.workload.generates else None
        text = template(messages) if template else Body(messages, body.settings).text
        counted = builder.tokenizer.count(text, special=True)
        tokens = builder.tokenizer.estimate(text) if counted is None else counted
        shared = 1.0 if reused else self._prefixes.add(text)
        if builder.accepts(tokens + output_tokens):
            yield Prompt(
                content=messages if self._chat else text,
                input_tokens=counted if body.is_only_text else None,
                output_tokens=output_tokens,
                shared_tokens=round(tokens * shared),
                time=time,
                settings=body.settings,
                forced=forced,
            )

    @cached_property
    def _template(self) -> Template | None:
        return self._builder.tokenizer.chat_template()

    def _salted(self, messages: list[Message]) -> list[Message]:
        """Rows that begin alike get the same salt, so that they still share their prefix."""
        opening = self._builder.segment(SALT_TOKENS, plain(messages[:1])[:SHORTEST])
        salt = self._builder.synthetic.text(opening) + "\n"
        content = messages[0].get("content") or ""
        if isinstance(content, list):
            content = [{"type": "text", "text": salt}, *content]
        else:
            content = salt + content
        return [messages[0] | {"content": content}, *messages[1:]]


def estimated_lengths(entry: Entry, output_tokens: int | None = None) -> tuple[int, int]:
    """A request's input and output tokens, without a tokenizer."""
    inputs, outputs = lengths(entry)
    limit = entry.body and entry.body.max_tokens
    return inputs or 1, output_tokens or outputs or limit or DEFAULT_OUTPUT


def longest(entries: Iterable[Entry], output_tokens: int | None = None) -> Context:
    def needed(entry: Entry) -> Context:
        inputs, output = estimated_lengths(entry, output_tokens)
        if not (body := entry.body):
            return Context(inputs + output, inputs + output)
        likely, most = Context.of_text(
            body.text, output_tokens or max(output, body.max_tokens or 0)
        )
        # Images and tool calls take tokens that the text does not show.
        known = body.is_only_text and not body.answer
        return Context(max(likely, inputs + output), most if known else None)

    return reduce(Context.union, map(needed, entries))


def how_sent(found: Survey, workload: Custom | Trace) -> Iterator[str]:
    """What a user could not tell from the file about how its rows are sent."""
    rows, output_tokens = found.rows_with, getattr(workload, "output_tokens", None)

    def some(trait: str) -> str:
        return "every row" if rows[trait] == found.rows else f"{rows[trait]:,} of the rows"

    if not workload.generates:
        yield "Only the text of each row is sent."
        return
    if rows["chat"]:
        endpoint = workload.endpoint if workload.sends_messages else "chat"
        yield f"The requests are sent to the {endpoint} endpoint."
    if rows["text"] and rows["lengths_only"]:
        yield f"There is no text in {some('lengths_only')}, so made-up words are sent for those."
    if rows["cut_text"]:
        yield (
            f"The text of {some('cut_text')} is too short for the recorded tokens, as if it was "
            "cut. To send made-up words of those lengths, give kind: trace and send: lengths."
        )
    if rows["own_end"] and not output_tokens:
        yield (
            f"The model decides the reply's length for {some('own_end')}, up to max_tokens, "
            "so measure with real weights."
        )
    if rows["no_length"] and not output_tokens:
        yield f"The reply's length defaults to {DEFAULT_OUTPUT} tokens for {some('no_length')}."
