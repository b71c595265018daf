import json
import re
from pathlib import Path

import numpy as np
import pytest

from pertoken.importers import import_files
from tests.load.fake import FakeServer, steady

ALL = "--percentile-metrics ttft,tpot,itl,e2el"


def skeleton(text):
    """The lines of the result block, with each number as its count of decimals."""
    block = re.search(r"(?s)=+ Serving Benchmark Result.*={50}", text)[0]
    return [
        (len(line), re.sub(r"(?<= )\d+(\.\d+)? *$", lambda n: str(len(n[1] or "")), line))
        for line in block.splitlines()
    ]


def saved(bench, flags, script=None):
    with FakeServer(script or steady(0.002, 0.001)) as server:
        outcome = bench(server.url, f"--save-result --result-filename r.json {flags}")
    return outcome, json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)


def test_the_block_and_the_file_are_laid_out_as_real_ones(bench, shared):
    outcome, result = saved(bench, f"--max-concurrency 2 {ALL}")
    real = shared / "results" / "h100-qwen2.5" / "c256"
    assert skeleton(outcome.out) == skeleton(real.with_suffix(".txt").read_text())
    theirs = json.loads(real.with_suffix(".json").read_text())
    assert {key: type(result[key]) for key in theirs} == {k: type(v) for k, v in theirs.items()}


def test_the_detailed_file_has_every_key_of_a_real_one(bench, shared):
    theirs = json.loads((shared / "results" / "vllm_result_0.32_detailed.json").read_text())
    percents = ",".join(key[1:-8] for key in theirs if re.fullmatch(r"p[\d.]+_ttft_ms", key))
    assert set(theirs) <= set(saved(bench, f"--save-detailed {ALL} --metric-perc {percents}")[1])


def test_a_request_queues_while_those_before_it_are_served(bench):
    _, result = saved(bench, "--save-detailed --max-concurrency 1")
    lists = (result[key] for key in ("ttfts", "itls", "latencies"))
    for ttft, gaps, latency in zip(*lists, strict=True):
        assert latency == pytest.approx(ttft + sum(gaps), abs=1e-5)
    assert all(np.diff(result["queue_times"]) > np.array(result["latencies"][:-1]) - 1e-5)


def test_summaries_follow_from_the_details(bench):
    def second_fails(call):
        return call.answer(503, {"error": "busy"}) if call.number == 1 else steady(0, 0.002)(call)

    flags = "--save-detailed --max-concurrency 1 --metric-percentiles 50,99.9 --goodput e2el:60000"
    latencies = "--percentile-metrics ttft,itl,client_queue_time"
    outcome, result = saved(bench, f"{flags} {latencies}", second_fails)
    assert result["output_lens"] == [3, 0, 3, 3]
    assert result["generated_texts"] == [" a a a", "", " a a a", " a a a"]
    assert ["busy" in error for error in result["errors"]] == [False, True, False, False]
    for name, seconds in [
        ("ttft", np.delete(result["ttfts"], 1)),
        ("itl", np.concatenate(result["itls"])),
        ("client_queue_time", np.delete(result["queue_times"], 1)),
    ]:
        assert result[f"p99.9_{name}_ms"] == pytest.approx(np.percentile(seconds, 99.9) * 1000)
        assert result[f"std_{name}_ms"] == pytest.approx(np.std(seconds) * 1000)
    assert result["request_goodput"] == pytest.approx(3 / result["duration"])
    assert f"{'P99.9 TTFT (ms):':<40} {result['p99.9_ttft_ms']:.2f}" in outcome.out
    assert "TPOT" not in outcome.out.partition("=" * 50)[0]


def test_goodput_counts_only_requests_within_every_limit(bench):
    outcome, result = saved(bench, "--goodput ttft:60000 e2el:1 --json")
    assert result["request_goodput"] == outcome.row["request_goodput"] == 0


def test_the_file_is_named_as_vllm_names_it_and_can_be_added_to(bench):
    with FakeServer() as server:
        flags = "--request-rate 500 --max-concurrency 2 --label a --metadata tp=2 --model ./org/m"
        bench(server.url, f"--save-result --result-dir new/dir {flags}")
        [file] = Path("new/dir").iterdir()
        bench(server.url, f"--append-result --result-filename {file} --repeats 2")
    assert re.fullmatch(r"a-500\.0qps-concurrency2-m-\d{8}-\d{6}\.json", file.name)
    results = [json.loads(line) for line in file.read_text().split("\n")]
    assert [result["request_rate"] for result in results] == [500, "inf", "inf"]
    assert (results[0]["tp"], results[0]["label"], results[0]["num_prompts"]) == ("2", "a", 4)


def test_a_script_that_searches_for_a_label_finds_one_line(bench):
    outcome, _ = saved(bench, f"--request-rate 500 --gpu h100 --price 2 --slo p99_ttft=60s {ALL}")
    block, _, additions = outcome.out.partition("=" * 50)
    labels = re.findall(r"(?m)^([A-Z][^(:]+?)(?: \(.*\))?:", block)
    assert len(labels) == 24
    assert "Planned arrivals" in additions
    assert [label for label in labels if label in additions] == []


def test_our_own_importer_reads_both_back(bench, tmp_path):
    outcome, result = saved(bench, "")
    Path("console.txt").write_text(outcome.out)
    for name in ("console.txt", "r.json"):
        [run] = import_files([Path(name)], tmp_path / f"from-{name}").runs
        speed = run.reported.figures["output_throughput"]
        assert speed == pytest.approx(result["output_throughput"], abs=0.01)
