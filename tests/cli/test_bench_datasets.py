import shlex

import pytest

from pertoken.cli.bench.flags import parse
from pertoken.cli.bench.specs import load
from pertoken.cli.bench.workload import workload
from pertoken.errors import InputError
from pertoken.spec.workload import Hf, Random, RandomMm, Sonnet, SpecBench
from pertoken.study.reader import read_study
from pertoken.study.rehearsal import simulated

URL = "--base-url http://127.0.0.1:1"
IMAGES = "--dataset-name random-mm"
BUCKETS, LIMIT = "--random-mm-bucket-config", "--random-mm-limit-mm-per-prompt"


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
    assert load(parse(shlex.split(f"{flags} --num-prompts 10"))).requests == requests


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
        (f"{IMAGES} --backend openai-embeddings", "embeddings endpoint takes no images"),
        (f"{IMAGES} --endpoint /v1/completions", "completions endpoint takes no images"),
        (f"{IMAGES} {BUCKETS} '{{(9, 9, 16): 0.1}}'", r"\(9, 9, 16\) is a video"),
        (f"{IMAGES} {BUCKETS} '{{(9, 9): 1}}'", "expected a weight for each"),
        (f"{IMAGES} {BUCKETS} '{{(9, 9, 1): 0}}'", "expected a weight for each"),
        (f"{IMAGES} {BUCKETS} '{{(9, 9, 1'", "expected a weight for each"),
        (f"{IMAGES} {BUCKETS} '{{(9, 9000, 1): 1}}'", "1 to 8,192 pixels"),
        (f"{IMAGES} {LIMIT} '{{\"image\": 0}}'", "limits the images to 0"),
        ("--dataset-name sonnet --dataset-path f --sonnet-input-len 200", "must be longer"),
        ("--dataset-name hf --dataset-path rows.parquet", "not Parquet"),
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
        ("{endpoint: rerank, batch_size: 8}", 'study.yaml:2: .*"pertoken bench"'),
        ("{kind: random-mm, image_size: 720p}", "study.yaml:2: .*WIDTHxHEIGHT"),
        ("{kind: random-mm, images: 3, max_images: 2}", "cannot be less than images"),
        ("{kind: random-mm, images: 9, image_size: 8000x8000}", "fewer or smaller images"),
        ("{kind: hf}", "needs the name of a dataset, or a path"),
        ("{range_ratio: 1.0}", "study.yaml:2: .*SGLang"),
        ("{output_range_ratio: 1}", "SGLang"),
    ],
)
def test_refusals_in_a_study(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        study(tmp_path, keys)


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("", {}),
        ("--backend openai-responses", {"endpoint": "responses"}),
        (
            f"{BUCKETS} '{{(720, 1280, 1): 0.7, (64, 64, 1): 0.3, (720, 1280, 16): 0.0}}'",
            {"image_size": "1280x720=0.7, 64x64=0.3"},
        ),
        (f"""{BUCKETS} '{{"(2, 3, 1)": 1e-7}}'""", {"image_size": "3x2=1e-07"}),
        (
            "--random-mm-base-items-per-request 4 --random-mm-num-mm-items-range-ratio 0.5 "
            f"""{LIMIT} '{{"image": 5, "video": 0}}'""",
            {"images": 2, "max_images": 5},
        ),
    ],
)
def test_flags_for_images(flags, keys):
    assert sent(f"{IMAGES} {flags}") == RandomMm(**keys)


@pytest.mark.parametrize(
    ("flags", "kind", "keys"),
    [
        ("sonnet", Sonnet, {}),
        (
            "sonnet --input-len 90 --sonnet-prefix-len 0 --sonnet-output-len 7",
            Sonnet,
            {"input_tokens": 90, "prefix_tokens": 0, "output_tokens": 7},
        ),
        ("spec_bench --spec-bench-category qa", SpecBench, {"category": "qa"}),
        ("spec_bench --spec-bench-output-len 9", SpecBench, {"output_tokens": 9}),
        ("hf --hf-name org/set --no-stream", Hf, {"dataset": "org/set"}),
        ("hf --hf-output-len 9 --disable-shuffle", Hf, {"output_tokens": 9, "shuffle": False}),
    ],
)
def test_flags_for_public_datasets(flags, kind, keys):
    usual = {"path": "f.json", "ignore_eos": False, "extra_body": {"repetition_penalty": 1.0}}
    assert sent(f"--dataset-path f.json --dataset-name {flags}") == kind(**usual, **keys)


def test_the_size_of_images_is_an_axis_of_a_study(tmp_path):
    scenarios = study(tmp_path, "{kind: random-mm, image_size: [64x64, 512x256]}").scenarios
    assert [one.workload for one in scenarios] == [
        RandomMm(image_size="64x64"),
        RandomMm(image_size="512x256"),
    ]


def test_the_responses_endpoint_is_not_simulated(tmp_path):
    study(tmp_path, "{endpoint: responses}")
    with pytest.raises(InputError, match="the simulator has no responses endpoint"):
        simulated(read_study(tmp_path / "study.yaml"), 1)


def test_images_are_not_simulated(tmp_path):
    study(tmp_path, "{kind: random-mm}")
    with pytest.raises(InputError, match="the simulator has no model of images"):
        simulated(read_study(tmp_path / "study.yaml"), 1)
