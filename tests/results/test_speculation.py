import pytest
from msgspec.structs import replace

from pertoken.records.request import Window
from pertoken.records.run import ModelFacts
from pertoken.spec.load import Load
from pertoken.spec.workload import Custom, Random
from tests.results.builder import closed_loop, engine_samples, store_run, trial

REQUESTS = closed_loop()
SAMPLES = engine_samples(REQUESTS)


def test_acceptance_length_covers_the_window_and_weighs_replicas_by_their_drafts(tmp_path, report):
    def sample(replica, step, drafts, accepted):
        return replace(SAMPLES[step], replica=replica, drafts=drafts, accepted_tokens=accepted)

    # Outside the window, which runs from the third sample to the eighth, far more is accepted.
    accepted = [0, 900, 1800, 1900, 2000, 2100, 2200, 2300, 3200, 4100, 5000]
    samples = [sample("a", n, 100 * n, accepted[n]) for n in range(11)]
    samples += [sample("b", n, 300 * n, 900 * n) for n in range(11)]
    client = {"window": Window(start=SAMPLES[2].time, end=SAMPLES[7].time)}
    store_run(tmp_path, trial(load=Load(concurrency=4, steady=True)), REQUESTS, samples, client)
    (row,) = report().rows
    assert row.acceptance_length == pytest.approx(1 + (500 + 4500) / (500 + 1500))
    assert row.has("synthetic-prompts")


def test_a_gauge_counts_only_while_its_replica_works(tmp_path, report):
    idle = [replace(one, running=0, acceptance_length=9) for one in SAMPLES[:4]]
    busy = [replace(one, acceptance_length=2.5) for one in SAMPLES[4:]]
    store_run(tmp_path, samples=idle + busy)
    assert report().rows[0].acceptance_length == 2.5


def test_counters_that_stand_still_give_no_length(tmp_path, report):
    store_run(tmp_path, samples=[replace(one, drafts=0, accepted_tokens=0) for one in SAMPLES])
    (row,) = report().rows
    assert (row.acceptance_length, row.has("synthetic-prompts")) == (None, False)


@pytest.mark.parametrize(
    ("keys", "has_experts", "cause"),
    [
        ({"args": ("-sc", '{"method": "ngram"}')}, False, "speculative"),
        ({"args": ("--speculative_config.method=ngram",)}, False, "speculative"),
        ({"engine": "sglang", "args": ("--speculative-algorithm", "EAGLE")}, False, "speculative"),
        ({"engine": "llama.cpp", "args": ("-md", "draft.gguf")}, None, "speculative"),
        ({"engine": "llama.cpp", "args": ("--spec-type", "none")}, None, None),
        ({}, True, "experts"),
        ({"model": "org/Qwen3-30B-A3B-GGUF:Q4_K_M"}, None, "experts"),
        ({"model": "org/Dense-from-8x7B"}, False, None),
        ({"model": "org/DeepSeek-R1-Distill-Qwen-7B"}, None, None),
        ({"workload": Custom(path="mine.jsonl")}, True, None),
        ({"workload": Random(input_tokens=100, output_tokens=21, text="mine.txt")}, True, None),
    ],
)
def test_made_up_words_are_a_warning_where_speed_depends_on_the_text(
    tmp_path, report, keys, has_experts, cause
):
    store_run(tmp_path, trial(**keys), model=ModelFacts(has_experts=has_experts))
    found = [one for one in report().rows[0].findings if one.code == "synthetic-prompts"]
    assert [cause in one.message for one in found] == ([True] if cause else [])
