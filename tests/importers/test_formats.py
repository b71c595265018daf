"""The JSON of each tool, as its versions write it."""

import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.errors import InputError
from pertoken.importers import identity, metadata
from pertoken.importers.runs import as_run
from tests.importers.samples import OTHER_TOOLS, vllm_json
from tests.importers.test_cases import CASES
from tests.importers.test_reading import json_values


def case(name):
    return json.loads((CASES / name).read_text())


@pytest.fixture(scope="module")
def one(read):
    def one(document):
        (result,) = read(json.dumps(document))
        return result

    return one


@pytest.mark.parametrize("tool", OTHER_TOOLS)
def test_every_tool_gives_the_same_run_the_same_figures(one, tool):
    result = one(OTHER_TOOLS[tool])
    assert (result.tool, result.concurrency, result.rate) == (tool, 8, None)
    assert result.model == (None if tool == "inference-perf" else "org/small")
    expected = {"output_throughput": 200, "total_token_throughput": 1200, "p95_ttft_ms": 250}
    if tool != "inferencex":
        expected |= {"completed": 120, "duration": 60, "total_input_tokens": 60000}
    assert {key: result.figures[key] for key in expected} == pytest.approx(expected)


def test_numbers_that_a_spreadsheet_respelled_mean_the_same(one):
    assert one(OTHER_TOOLS["inferencex"] | {"ep": 1.0, "tp": 4.0}) == one(OTHER_TOOLS["inferencex"])
    assert one(OTHER_TOOLS["llmperf"] | {"timestamp": 1770000000000}) == one(OTHER_TOOLS["llmperf"])


def test_only_a_time_that_leaves_out_the_first_token_is_tpot(one):
    tpots = {tool: one(each).figures.get("mean_tpot_ms") for tool, each in OTHER_TOOLS.items()}
    assert (tpots["genai-perf"], tpots["inference-perf"], tpots["llmperf"]) == (39, 39, None)


def test_times_between_stream_events_are_not_tpot(one):
    report = copy.deepcopy(OTHER_TOOLS["inference-perf"])
    halved = {"mean": 0.0195, "p25": 1e-5}
    report["successes"]["latency"] |= {
        "time_per_output_token": halved,
        "inter_token_latency": halved,
    }
    result = one(report)
    assert "mean_tpot_ms" not in result.figures
    assert "stream events" in result.notes[0]


def test_an_old_genai_perf_has_no_count_and_other_units(one):
    summary = {key: v for key, v in OTHER_TOOLS["genai-perf"].items() if key != "request_count"}
    summary["time_to_first_token"] = {"unit": "ns", "avg": 1e8}
    summary["input_config"] = {"model": ["org/old"], "concurrency": None, "request_rate": 2.0}
    result = one(summary)
    assert (result.model, result.rate, result.figures["mean_ttft_ms"]) == ("org/old", 2, 100)
    assert (result.figures["mean_input_tokens"], "completed" in result.figures) == (500, False)


def test_deplodock_bills_the_gpus_of_its_task(one):
    result = one(OTHER_TOOLS["deplodock"])
    assert (result.billed_gpus, result.tensor_parallel, result.pipeline_parallel) == (4, 2, 2)
    assert (result.engine, result.input_tokens, result.output_tokens) == ("sglang", 500, 100)


ROLES = {"disagg": True, "tp": None, "num_prefill_gpu": 4, "num_decode_gpu": 16}


@pytest.mark.parametrize(
    ("changes", "gpus", "output"),
    [
        ({}, 4, 200),
        ({"pp": 2}, 8, 400),
        (ROLES | {"input_tput_per_gpu": 1300.0}, 20, 800),
        (ROLES | {"input_tput_per_gpu": None}, 20, 800),
        (ROLES, 20, 1000),
        ({"tp": None, "decode_tp": 4, "num_prefill_gpu": 4, "num_decode_gpu": 4}, 4, 200),
    ],
)
def test_inferencex_throughput_is_per_gpu_of_the_right_pool(one, changes, gpus, output):
    result = one(OTHER_TOOLS["inferencex"] | changes)
    assert (result.gpu, result.billed_gpus) == ("h200", gpus)
    assert result.figures["output_throughput"] == output
    assert result.figures["total_token_throughput"] == 300 * gpus


@pytest.mark.parametrize("changes", [{"tp": None}, {"input_tput_per_gpu": 900.0}])
def test_inferencex_without_its_gpu_counts_is_refused(one, changes):
    with pytest.raises(InputError, match="num_decode_gpu"):
        one(OTHER_TOOLS["inferencex"] | changes)


REPLAY = {
    "hw": "b200-nv",
    "conc": 8,
    "model": "org/small",
    "scenario_type": "agentic-coding",
    "tp": 4,
    "kv_offloading": "dram",
    "num_requests_successful": 120,
    "request_accounting": {"records_error_dropped": 1},
    "request_metrics": {
        "latency": {"ttft": {"p50": 0.09}, "tpot": {"mean": 0.039}, "itl": {"mean": 0.039}},
        "throughput": {
            "duration_seconds": 60,
            "per_gpu": {"total_tput_tps": 300, "input_tput_tps": 250, "output_tput_tps": 50},
        },
    },
}


@pytest.mark.parametrize(("changes", "gpus"), [({}, 4), (ROLES | {"tp": 8}, 20)])
def test_an_inferencex_replay_of_traces_is_per_gpu_of_all_pools(one, changes, gpus):
    result = one(REPLAY | changes)
    assert (result.billed_gpus, result.metadata) == (gpus, {"kv_offloading": "dram"})
    assert result.figures == {
        "output_throughput": 50 * gpus,
        "total_token_throughput": 300 * gpus,
        "completed": 120,
        "failed": 1,
        "duration": 60,
        "request_throughput": 2,
        "median_ttft_ms": 90,
        "mean_tpot_ms": 39,
    }


def test_guidellm_tokens_from_the_warm_up_are_not_throughput(one):
    report = case("guidellm_incomplete.json")
    metrics = report["benchmarks"][0]["metrics"]
    metrics["output_token_count"] = {"successful": {"total_sum": 190_000}}
    assert one(report).figures["output_throughput"] == 3200


def test_guidellm_without_a_rate_counts_the_requests_that_were_cut_off(one):
    report = case("guidellm_incomplete.json")
    report["benchmarks"][0]["metrics"]["output_tokens_per_second"] = {"successful": {"mean": 1684}}
    assert one(report).figures["output_throughput"] == 3200


@pytest.mark.parametrize(
    ("phases", "load"),
    [
        ([{"name": "warmup", "concurrency": 2}, {"name": "main", "rate": 5}], (None, 5)),
        ([{"exclude_from_results": True, "concurrency": 2}, {"concurrency": 9}], (9, None)),
        ({"warmup": {"concurrency": 2}, "profiling": {"concurrency": 9}}, (9, None)),
        ([{"concurrency": 2}, {"concurrency": 9}], (None, None)),
    ],
)
def test_aiperf_load_is_that_of_its_measured_phases(one, phases, load):
    summary = case("aiperf_phases/c4.json")
    summary["input_config"]["phases"] = phases
    result = one(summary)
    assert (result.concurrency, result.rate) == load


@pytest.mark.parametrize(
    ("server", "gpus"),
    [
        ({"tp_size": 4, "dp_size": 2}, 8),
        ({"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, 8),
        ({"prefill": [{"tp_size": 2}], "decode": [{"tp_size": 4}, {"tp_size": 4}]}, 10),
        ({"prefill": [], "decode": [{"tp_size": 4}]}, None),
    ],
)
def test_sglang_servers_give_the_number_of_gpus(one, server, gpus):
    assert one(case("sglang_prefill_decode.jsonl") | {"server_info": server}).billed_gpus == gpus


@pytest.mark.parametrize(
    ("server", "layout"),
    [
        ({"tp_size": 4, "dp_size": 2}, (4, 1, False, 2)),
        ({"tp_size": 8, "dp_size": 4, "enable_dp_attention": True, "ep_size": 8}, (2, 4, True, 1)),
        ({"tp_size": 8, "dp_size": 1, "attn_dp_size": 8, "ep_size": 1}, (1, 8, False, 1)),
        ({"tp": 8, "dp_attention": "true"}, (1, 8, False, 1)),
        ({"tp": 8, "dp_attention": "false"}, (8, 1, False, 1)),
        ({"tp": 2, "data_parallel_size": 4, "enable_expert_parallel": "True"}, (2, 4, True, 1)),
    ],
)
def test_every_engines_parallel_sizes_get_one_meaning(server, layout):
    got = metadata.layout(server)
    keys = ("tensor_parallel", "data_parallel", "expert_parallel", "replicas")
    assert (tuple(got[key] for key in keys), got["layout_gpus"]) == (layout, 8)


def places(document, path=()):
    children = document.items() if isinstance(document, dict) else ()
    for key, child in enumerate(document) if isinstance(document, list) else children:
        yield (*path, key)
        yield from places(child, (*path, key))


SAMPLES = {
    **OTHER_TOOLS,
    "sweep": json.loads(vllm_json(run_number=0, label="a", tp=2, gpu="h100", dataset_name="x")),
    "replay": REPLAY,
    "guidellm": case("guidellm_incomplete.json"),
    "aiperf": case("aiperf_phases/c4.json"),
    "sglang": case("sglang_prefill_decode.jsonl"),
}


@pytest.mark.parametrize("tool", SAMPLES)
@given(data=st.data())
@pytest.mark.slow
def test_any_value_anywhere_gives_a_run_or_an_input_error(read, tool, data):
    inner = document = copy.deepcopy(SAMPLES[tool])
    *parents, last = data.draw(st.sampled_from(list(places(document))))
    for key in parents:
        inner = inner[key]
    inner[last] = data.draw(json_values)
    with suppress(InputError):
        for result in read(json.dumps(document)):
            run = as_run(result, identity.identities(result)[0], CASES)
            assert all(0 <= figure <= 1e15 for figure in run.reported.figures.values())


def test_aiperf_says_that_a_run_is_incomplete_and_how_many_drafts_were_accepted(one):
    changes = {"is_complete": False, "spec_decode_acceptance_length": {"avg": 2.5}}
    result = one(case("aiperf_phases/c4.json") | changes)
    assert (result.interrupted, result.figures["acceptance_length"]) == (True, 2.5)


@pytest.mark.parametrize(("sent", "length"), [(530, 500), (4500, None)])
def test_prompts_with_a_prefix_or_earlier_turns_lack_the_length_that_was_set(one, sent, length):
    measured = {"input_sequence_length": {"avg": sent}}
    config = {"input_config": {"datasets": [{"prompts": {"isl": {"mean": 500}}}]}}
    for summary in (OTHER_TOOLS["genai-perf"], case("aiperf_phases/c4.json") | config):
        assert one(summary | measured).input_tokens == length


@pytest.mark.parametrize(("tag", "version"), [(":v0.11.0", "0.11.0"), ("", None)])
def test_the_digest_of_an_image_is_not_its_version(one, tag, version):
    image = f"vllm/vllm-openai{tag}@sha256:{'12ab' * 16}"
    assert one(OTHER_TOOLS["inferencex"] | {"image": image}).engine_version == version
