import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Random
from pertoken.workloads.prompt import PromptBuilder
from pertoken.workloads.tokenizer import Tokenizer
from tests.lab import TEST_MODEL
from tests.workloads.samples import common_words, take, write_tokenizer


def lengths(prompts):
    return [(prompt.input_tokens, prompt.output_tokens) for prompt in prompts]


@given(own=st.integers(2, 300), prefix=st.integers(0, 100), salt=st.integers())
def test_text_has_exactly_the_tokens_asked_for_with_bos(tokenizer, own, prefix, salt):
    [prompt] = take(Random(input_tokens=own, prefix_tokens=prefix), 1, tokenizer, salt)
    assert tokenizer.count(prompt.content, special=True) == prompt.input_tokens == own + prefix


@pytest.mark.real(uses="a real model's tokenizer")
def test_lengths_are_exact_for_a_real_tokenizer():
    real = Tokenizer(TEST_MODEL)
    real.require_files()
    for prompt in take(Random(input_tokens=1000, range_ratio=0.9, prefix_tokens=7), 200, real):
        assert real.count(prompt.content, special=True) == prompt.input_tokens


def test_a_length_of_one_is_not_used_up_by_bos(tokenizer, tmp_path):
    [prompt] = take(Random(input_tokens=1), 1, tokenizer)
    assert (tokenizer.count(prompt.content), prompt.input_tokens) == (1, 2)
    [prompt] = take(Random(input_tokens=1), 1, Tokenizer(write_tokenizer(tmp_path, bos=False)))
    assert (len(prompt.content.split()), prompt.input_tokens) == (1, 1)


def test_token_ids_are_ordinary_ones_of_the_vocabulary(tokenizer):
    [prompt] = take(Random(input_tokens=5000, prompt_format="token_ids"), 1, tokenizer)
    assert len(prompt.content) == 5000
    assert 1 < min(prompt.content) < max(prompt.content) < 700


def test_a_range_reaches_both_of_its_ends_and_no_further():
    prompts = take(Random(input_tokens=100, output_tokens=10, range_ratio=0.07), 500)
    inputs, outputs = zip(*lengths(prompts), strict=True)
    assert (min(inputs), max(inputs), min(outputs), max(outputs)) == (93, 107, 9, 11)


def test_a_seed_decides_the_lengths_and_a_salt_only_the_text():
    workload = Random(input_tokens=50, range_ratio=0.5)
    first, second = take(workload, 50, salt=1), take(workload, 50, salt=2)
    assert lengths(first) == lengths(second)
    assert lengths(first) != lengths(take(Random(input_tokens=50, range_ratio=0.5, seed=1), 50))
    warmup = take(workload, 50, salt=1, warmup=True)
    assert len({tuple(p.content.split()[:4]) for p in first + second + warmup}) == 150


def test_prompts_are_reused_when_asked_but_never_by_the_warm_up():
    workload = Random(input_tokens=20, reuse_prompts=True)
    assert take(workload, 5, salt=1) == take(workload, 5, salt=2)
    assert take(workload, 1)[0].shared_tokens == 20
    assert take(workload, 1)[0].content != take(workload, 1, warmup=True)[0].content


def test_prefixes_are_shared_evenly_within_a_run_and_not_between_runs():
    workload = Random(input_tokens=10, prefix_tokens=30, prefixes=4)
    prompts = take(workload, 12)
    assert list(Counter(tuple(p.content.split()[:30]) for p in prompts).values()) == [3] * 4
    assert len({prompt.content for prompt in prompts}) == 12
    later = take(workload, 12, salt=2)
    assert max(common_words(a.content, b.content) for a in prompts for b in later) < 4


@given(shards=st.integers(1, 5))
def test_shards_deal_out_one_stream(shards):
    workload = Random(input_tokens=20, output_tokens=20, range_ratio=0.5)
    whole = take(workload, 4 * shards, max_model_len=45)
    for shard in range(shards):
        assert take(workload, 4, shard=(shard, shards), max_model_len=45) == whole[shard::shards]


def test_draws_too_long_for_the_model_are_skipped_and_counted():
    workload = Random(input_tokens=100, output_tokens=10, range_ratio=0.5)
    drawn = [sum(pair) for pair in lengths(take(workload, 100))]
    fitting = [tokens for tokens in drawn if tokens <= 120]
    builder = PromptBuilder(workload, Tokenizer(), max_model_len=120)
    stream = workloads.prompts(builder)
    assert [sum(lengths([next(stream)])[0]) for _ in fitting] == fitting
    last = max(number for number, tokens in enumerate(drawn) if tokens <= 120)
    assert builder.skipped_rows == last + 1 - len(fitting) > 0


def test_lengths_that_cannot_fit_are_refused():
    with pytest.raises(InputError, match="reaches 2,128 tokens, and max_model_len is 2,048"):
        workloads.kind(Random(input_tokens=2000)).check(2048)


def test_chat_takes_messages_and_no_ids():
    [prompt] = take(Random(input_tokens=9, endpoint="chat"), 1)
    assert [message["role"] for message in prompt.content] == ["user"]
    with pytest.raises(InputError, match="takes no token ids"):
        Random(endpoint="chat", prompt_format="token_ids")


@pytest.mark.parametrize(
    ("ratios", "longest"),
    [
        ({"output_range_ratio": 0.5}, 250),
        ({"range_ratio": 0.5, "output_range_ratio": 0}, 250),
        ({"range_ratio": 0.5}, 300),
    ],
)
def test_the_length_check_uses_the_range_of_each_side(ratios, longest):
    kind = workloads.kind(Random(input_tokens=100, output_tokens=100, **ratios))
    kind.check(longest)
    kind.check(200, skip_long=True)
    with pytest.raises(InputError, match=f"reaches {longest} tokens"):
        kind.check(longest - 1)


@pytest.mark.parametrize("form", ["text", "token_ids"])
def test_a_long_prompt_begins_like_a_short_one_and_has_its_length(tokenizer, form):
    short, long = (
        take(Random(input_tokens=length, prompt_format=form), 1, tokenizer)[0].content
        for length in (1000, 20_000)
    )
    assert long[: len(short)] == short
    assert (tokenizer.count(long, special=True) if form == "text" else len(long)) == 20_000


def test_prompts_that_were_built_are_not_kept():
    stream = workloads.prompts(PromptBuilder(Random(input_tokens=128_000), Tokenizer()))
    size = len(next(stream).content)
    tracemalloc.start()
    try:
        for _ in range(10):
            next(stream)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 2 * size
    assert peak < 6 * size
