import itertools

import pytest

from pertoken import workloads
from pertoken.errors import InputError
from pertoken.spec.workload import Custom, Random, ShareGpt
from pertoken.workloads.prompt import PromptBuilder
from tests.workloads.samples import common_words, json_lines, sharegpt, take

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 5}


def test_a_batch_has_distinct_texts_of_the_length_each(tokenizer):
    workload = Random(endpoint="embeddings", input_tokens=30, prefix_tokens=10, batch_size=8)
    prompts = take(workload, 3, tokenizer, max_model_len=40)
    texts = [text for prompt in prompts for text in prompt.content]
    assert len(set(texts)) == 24
    assert {tokenizer.count(text, special=True) for text in texts} == {40}
    assert common_words(texts[0], texts[-1]) >= 10
    assert {(one.input_tokens, one.output_tokens) for one in prompts} == {(320, 0)}
    kind = workloads.kind(workload)
    assert (kind.mean_lengths(), kind.label) == ((320, 0), "embeddings, 8×30 in, 1×10 shared")
    with pytest.raises(InputError, match="an input has 40 tokens"):
        kind.check(39, skip_long=True)


@pytest.mark.parametrize(("form", "content"), [("text", str), ("token_ids", list)])
def test_one_text_is_sent_alone(tokenizer, form, content):
    workload = Random(endpoint="embeddings", input_tokens=9, prompt_format=form)
    (prompt,) = take(workload, 1, tokenizer, max_model_len=9)
    assert (type(prompt.content), prompt.input_tokens, prompt.output_tokens) == (content, 9, 0)


@pytest.mark.parametrize("ratio", [0, 0.5])
def test_a_reranker_reads_pairs_of_the_length(tokenizer, ratio):
    workload = Random(endpoint="rerank", input_tokens=41, batch_size=5, range_ratio=ratio)
    lengths = workloads.kind(workload).lengths(PromptBuilder(workload, tokenizer))
    for prompt, expected in zip(take(workload, 9, tokenizer), lengths, strict=False):
        query, *documents = prompt.content
        pairs = [tokenizer.count_pair(query, document) for document in documents]
        assert (sum(pairs), 0) == (prompt.input_tokens, prompt.output_tokens) == expected
        assert len(pairs) == 5
        assert all(abs(pair - 41) <= 22 * ratio for pair in pairs)


def test_without_a_reranker_the_query_is_one_of_the_batch(tokenizer):
    workload = Random(endpoint="rerank", input_tokens=20, batch_size=3, reranker=False)
    (prompt,) = take(workload, 1, tokenizer)
    assert [tokenizer.count(text, special=True) for text in prompt.content] == [20] * 3
    assert prompt.input_tokens is None
    assert workloads.kind(workload).label == "rerank, 3×20 in, no reranker"


def test_shards_together_send_the_same_batches():
    workload = Random(endpoint="rerank", input_tokens=20, batch_size=2, range_ratio=0.3)
    shards = [take(workload, 2, shard=(number, 2)) for number in range(2)]
    assert [*itertools.chain(*zip(*shards, strict=True))] == take(workload, 4)


def test_datasets_embed_their_text_alone(tmp_path, tokenizer):
    same = {"endpoint": "embeddings", "reuse_prompts": True, "output_tokens": 7}
    text = "a b c d e"
    rows = json_lines(tmp_path / "c.jsonl", [{"prompt": text, "temperature": 1}])
    chats = sharegpt(tmp_path / "s.json", [text, "f"])
    for workload in (Custom(path=rows, **same), ShareGpt(path=chats, **same)):
        (prompt,), kind = take(workload, 1, tokenizer, max_model_len=6), workloads.kind(workload)
        assert (prompt.content, prompt.input_tokens, prompt.output_tokens) == (text, 6, 0)
        assert not prompt.settings
        assert "out" not in kind.label
        assert "output_tokens is unused" in kind.note


def test_chat_rows_go_to_responses_but_not_to_embeddings(tmp_path):
    path = json_lines(tmp_path / "c.jsonl", [CHAT])
    workload = workloads.kind(Custom(path=path, endpoint="responses", reuse_prompts=True)).settled()
    assert (workload.endpoint, take(workload, 1)[0].content) == ("responses", CHAT["messages"])
    with pytest.raises(InputError, match="the embeddings endpoint takes only text"):
        workloads.kind(Custom(path=path, endpoint="embeddings")).settled()


def test_responses_get_the_messages_of_chat():
    assert take(Random(endpoint="responses"), 2) == take(Random(endpoint="chat"), 2)
