import shlex

import pytest

from pertoken.cli.bench.flags import parse
from pertoken.cli.bench.workload import requests_for, workload
from pertoken.errors import InputError
from pertoken.spec.workload import Random
from pertoken.study.reader import read_study

URL = "--base-url http://127.0.0.1:1"


def sent(flags):
    return workload(parse(shlex.split(flags)))


def study(folder, keys):
    path = folder / "study.yaml"
    path.write_text(f"deployments: [org/model]\nworkload: {keys}\n")
    return read_study(path).experiments[0]


@pytest.mark.parametrize(
    ("flags", "endpoint"),
    [
        ("--backend openai-responses", "responses"),
        ("--backend infinity-embeddings --endpoint /embeddings", "embeddings"),
        ("--backend vllm-rerank --dataset-name random-rerank --endpoint /v2/rerank", "rerank"),
        ("--backend openai-embeddings --endpoint /embed", "embeddings"),
        ("--endpoint embeddings/?api-version=1", "embeddings"),
        (f"{URL}/v1/openai/chat/completions", "chat"),
        (f"{URL}/v1/responses,http://127.0.0.1:2", "responses"),
        ("--base-url http://embeddings", "completions"),
    ],
)
def test_the_endpoint_comes_from_the_backend_or_a_path(flags, endpoint):
    assert sent(flags).endpoint == endpoint


def test_flags_about_replies_are_ignored_aloud_for_embeddings(capsys):
    plain = sent("--backend openai-embeddings --random-batch-size 8")
    assert plain == Random(endpoint="embeddings", batch_size=8, ignore_eos=False)
    assert not capsys.readouterr().err
    more = "--random-output-len 0 --ignore-eos --temperature 0"
    assert sent(f"--backend openai-embeddings --random-batch-size 8 {more}") == plain
    assert "Ignoring --random-output-len, --ignore-eos, --temperature" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "requests"),
    [("", 10), ("--random-batch-size 4", 3), ("--random-batch-size 2 --no-reranker", 9)],
)
def test_the_number_of_prompts_counts_texts(flags, requests):
    assert requests_for(parse(shlex.split(flags)), 10) == requests


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend vllm-rerank --endpoint /v1/embeddings", "needs --endpoint /v1/rerank"),
        (f"--backend openai-chat {URL}/v1/embeddings", "ends in /embeddings, but --backend"),
        (f"--endpoint /v1/completions {URL}/rerank", "ends in /rerank, but --endpoint"),
        ("--dataset-name random-rerank", "needs --backend vllm-rerank"),
        ("--random-batch-size 2", "only the embeddings and rerank endpoints"),
        ("--backend vllm-rerank --no-reranker", "batch size of at least 2"),
        ("--backend vllm-rerank --dataset-name custom --dataset-path f", "a query and documents"),
        ("--backend openai-embeddings --dataset-name sessions", "need replies"),
        ("--backend openai-responses --prompt-token-ids", "responses endpoint takes no token ids"),
        ("--output-len 0", "--output-len must be at least 1"),
        ("--random-range-ratio 1.0", "In SGLang and older vLLM, 1 means fixed lengths"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(InputError, match=message):
        sent(flags)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{endpoint: embeddings}", 'study.yaml:2: .*"pertoken serve".*"pertoken bench"'),
        ("{range_ratio: 1.0}", "study.yaml:2: .*SGLang"),
        ("{output_range_ratio: 1}", "SGLang"),
    ],
)
def test_refusals_in_a_study(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        study(tmp_path, keys)
