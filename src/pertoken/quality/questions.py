"""The built-in questions: tasks that can be graded, and text on which to compare probabilities.

Most are few-shot completions. These suit base, chat and reasoning models alike, and no chat
template comes between two engines.
"""

import hashlib
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib import resources
from typing import Any

import msgspec
from msgspec import Struct

from pertoken import workloads
from pertoken.spec.workload import Custom
from pertoken.workloads.prompt import PromptBuilder
from pertoken.workloads.tokenizer import Tokenizer

# Each of these words is one token in the usual vocabularies, so a text's length is known.
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "orange")
_THINGS = ("door", "box", "car", "book", "ship", "house", "table", "train", "clock", "bridge")
_PEOPLE = ("man", "woman", "child", "doctor", "teacher", "driver", "king", "student")
_VERBS = ("found", "sold", "saw", "left", "wanted", "moved", "bought", "lost")
_NAMES = ("Maria", "David", "Sarah", "Ahmed", "Anna", "Peter", "Laura", "Chen")
_CITIES = ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi", "Rome", "Sydney")
_SENTENCE_TOKENS = 7
# What a retrieval prompt holds besides its filler, with its reply.
_RETRIEVAL_TOKENS = 96
# Long prompts are fewer, so that they average this length. It takes a dozen to prove a loss.
_MEAN_RETRIEVAL_TOKENS, _FEWEST_RETRIEVALS = 2048, 12
_TEXTS_PER_SAMPLE = 4
_TEXT_TOKENS = 16


class Question(Struct, frozen=True, kw_only=True):
    kind: str
    # Text to complete, or the messages of a chat.
    prompt: str | list[dict[str, Any]]
    max_tokens: int
    # The words or the JSON object that a right answer holds. None asks for token probabilities.
    expected: str | dict[str, Any] | None = None
    # The user's later messages. Each follows the model's own reply, and the last one is graded.
    turns: tuple[str, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def id(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def score(self, reply: str) -> float | None:
        if isinstance(self.expected, dict):
            try:
                found, _ = json.JSONDecoder().raw_decode(reply, max(reply.find("{"), 0))
            except (ValueError, RecursionError):
                return 0.0
            return float(found == self.expected)
        if self.expected is None:
            return None
        return float(bool(re.search(rf"(?<!\w){re.escape(self.expected)}(?!\w)", reply)))


def questions(samples: int, seed: int, context: int, prompts: str | None = None) -> list[Question]:
    """A retrieval task fills `context` tokens. Fewer samples give a subset of the questions."""

    def generator(*key: object) -> random.Random:
        return random.Random(repr((seed, *key)))

    found = [task(generator(task.__name__, n)) for task in _TASKS for n in range(samples)]
    count = min(samples, max(_FEWEST_RETRIEVALS, samples * _MEAN_RETRIEVAL_TOKENS // context))
    found += [_retrieval(generator("retrieval", n), context) for n in range(count)]
    count = samples * _TEXTS_PER_SAMPLE
    texts = own_texts(prompts, seed, count) if prompts else _passage_starts(generator())
    for text in itertools.islice(texts, count):
        found.append(Question(kind="text", prompt=text, max_tokens=_TEXT_TOKENS))
    return list({question.id: question for question in found}.values())


def _retrieval(draw: random.Random, length: int) -> Question:
    things = zip(draw.sample(_COLOURS, 3), draw.sample(_THINGS, 3), strict=True)
    facts = {f"The secret number of the {a} {b} is": _digits(draw, 5) for a, b in things}
    sentences = [
        "The {} {} the {} {}.".format(*map(draw.choice, (_PEOPLE, _VERBS, _COLOURS, _THINGS)))
        for _ in range((length - _RETRIEVAL_TOKENS) // _SENTENCE_TOKENS)
    ]
    for fact, number in facts.items():
        sentences.insert(draw.randint(0, len(sentences)), f"{fact} {number}.")
    asked = next(iter(facts))
    prompt = f"{' '.join(sentences)}\n\nA fact from the text above, word for word:\n{asked}"
    return Question(kind="retrieval", prompt=prompt, max_tokens=10, expected=facts[asked])


def _copying(draw: random.Random) -> Question:
    def words(count: int) -> str:
        return " ".join([*draw.sample(_THINGS + _VERBS + _COLOURS, count), _digits(draw, 3)])

    example, text = words(2), words(7)
    prompt = f"Text: {example}\nExact copy: {example}\nText: {text}\nExact copy:"
    return Question(kind="copying", prompt=prompt, max_tokens=16, expected=text)


def _arithmetic(draw: random.Random) -> Question:
    # Sums of every size, so that small and large models both get some right.
    size = draw.randint(1, 4)
    *examples, (a, b) = [(int(_digits(draw, size)), int(_digits(draw, size))) for _ in range(3)]
    prompt = "".join(f"{x} + {y} = {x + y}\n" for x, y in examples) + f"{a} + {b} ="
    return Question(kind="arithmetic", prompt=prompt, max_tokens=8, expected=str(a + b))


def _json(draw: random.Random) -> Question:
    def person() -> tuple[str, dict[str, Any]]:
        name, age, city = draw.choice(_NAMES), draw.randint(18, 90), draw.choice(_CITIES)
        return f"{name}, {age}, lives in {city}.\nJSON:", {"name": name, "age": age, "city": city}

    (example, written), (asked, expected) = person(), person()
    prompt = f"{example} {json.dumps(written)}\n{asked}"
    return Question(kind="JSON", prompt=prompt, max_tokens=32, expected=expected)


def _tool_call(draw: random.Random) -> Question:
    """Half use the API's tools, which a server without a tool parser refuses."""

    def call(city: str) -> dict[str, Any]:
        return {"name": "get_weather", "arguments": {"city": city}}

    example, city = draw.sample(_CITIES, 2)
    asked = f"I am {draw.choice(_NAMES)}. What is the weather in {city}?"
    if draw.random() < 0.5:
        prompt = f"User: Is it cold in {example}?\nCall: {json.dumps(call(example))}\n"
        prompt += f"User: {asked}\nCall:"
        return Question(kind="tool call", prompt=prompt, max_tokens=32, expected=call(city))
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "A city's weather", "parameters": schema}
    return Question(
        kind="tool call",
        prompt=[{"role": "user", "content": asked}],
        max_tokens=48,
        expected=call(city),
        tools=({"type": "function", "function": function},),
    )


def _conversation(draw: random.Random) -> Question:
    number, thing = _digits(draw, 4), draw.choice(_THINGS)
    opening = f"My lucky number is {number}."
    turns = (f"I have a new {thing}.", "What is my lucky number?")
    prompt = [{"role": "user", "content": opening}]
    return Question(kind="conversation", prompt=prompt, turns=turns, max_tokens=16, expected=number)


_TASKS: tuple[Callable[[random.Random], Question], ...] = (
    *(_copying, _arithmetic, _json, _tool_call, _conversation),
)


def _digits(draw: random.Random, count: int) -> str:
    return str(draw.randrange(10 ** (count - 1), 10**count))


@cache
def _passages() -> list[str]:
    text = resources.files("pertoken.quality").joinpath("passages.txt").read_text("utf-8")
    return text.split("\n\n\n")


def _passage_starts(draw: random.Random) -> Iterator[str]:
    """The passages in turn, each time cut at another word."""
    cut = []
    for passage in _passages():
        ends = [found.start() for found in re.finditer(r"(?<=\S) |(?<=[\uff0c\u3001])", passage)]
        ends = ends[len(ends) // 8 :]
        cut.append([passage[:end] for end in draw.sample(ends, len(ends))])
    return (text for texts in itertools.zip_longest(*cut) for text in texts if text)


def own_texts(path: str, seed: int, most: int) -> list[Any]:
    """Different rows of the user's file, drawn at random and read as a custom workload's are."""
    workload = Custom(path=path, endpoint="chat", seed=seed, reuse_prompts=True, oversample=False)
    texts = {}
    for prompt in workloads.prompts(PromptBuilder(workload, Tokenizer())):
        texts[repr(prompt.content)] = prompt.content
        if len(texts) == most:
            break
    return list(texts.values())
