import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pertoken.http_client import Access
from pertoken.observe import engine
from pertoken.records.run import EngineFacts
from pertoken.records.samples import EngineSample
from tests.observe.fakes import DATA

IDLE = {"running": 0, "waiting": 0}


def page(name):
    return (DATA / "metrics" / f"{name}.txt").read_text()


@pytest.mark.parametrize(
    ("name", "prompt", "computed", "local", "external"),
    [
        ("vllm-0.26", 86900, 86484, 416, 0),
        ("vllm-0.32", 1147, 891, 256, 0),
        ("vllm-0.32-lmcache", 6240, 96, 1536, 4608),
    ],
)
def test_real_vllm_pages(name, prompt, computed, local, external):
    assert engine.sample_fields(page(name)) == IDLE | {
        "kv_usage": 0,
        "preemptions": 0,
        "prompt_tokens": prompt,
        "computed_tokens": computed,
        "local_hit_tokens": local,
        "external_hit_tokens": external,
    }


def test_llama_cpp_tells_only_what_it_computed():
    assert engine.sample_fields(page("llama.cpp")) == IDLE | {"computed_tokens": 3524}


def test_the_engines_of_one_server_add_up_and_broken_lines_cost_only_themselves():
    text = """vllm:prompt_tokens_total{engine="0"} 1.2345678e+07\r
vllm:prompt_tokens_total{engine="1"} 1.0 1798173101137
vllm:gpu_cache_usage_perc{engine="0"} 0.5
vllm:gpu_cache_usage_perc{engine="1"} 1
vllm:num_requests_running{engine="0} 3
vllm:num_requests_waiting NaN
vllm:num_preemptions_total -4
vllm:prefix_cache_hits_total 7"""
    expected = {"prompt_tokens": 12345679, "kv_usage": 0.75, "local_hit_tokens": 7}
    assert engine.sample_fields(text) == expected


@given(st.lists(st.sampled_from(["vllm:num_requests_running", *'{}=",\\# \n1e', "+Inf", "a"])))
def test_nonsense_reads_as_nothing_or_as_numbers(pieces):
    readings = engine.sample_fields("vllm:num_requests_running" + "".join(pieces))
    running = EngineSample(time=0, replica="r", **readings).running
    assert running is None or 0 <= running < float("inf")


def test_vllm_is_described_behind_a_path_and_a_key(server):
    server.pages = {"/a/metrics": page("vllm-0.26"), "/a/version": {"version": "0.26.0"}}
    facts = engine.describe(
        f"{server.url}/a", Access({"Authorization": "Bearer secret", "X-Team": "blue"})
    )
    assert facts == EngineFacts(name="vllm", version="0.26.0", kv_cache_tokens=467936)
    sent = {(headers["Authorization"], headers["X-Team"]) for _, headers in server.asked}
    assert sent == {("Bearer secret", "blue")}


def test_llama_cpp_is_described_without_its_metrics(server):
    slots = {"total_slots": 4, "default_generation_settings": {"n_ctx": 2048}}
    server.pages = {
        "/v1/models": {"data": [{"owned_by": "llamacpp"}]},
        "/props": slots | {"build_info": "b1-3c585b3"},
    }
    expected = EngineFacts(name="llama.cpp", version="b1-3c585b3", kv_cache_tokens=8192)
    assert engine.describe(server.url, Access()) == expected


def test_the_simulator_is_not_taken_for_vllm(server):
    version = {"version": "0.1.0", "simulated": True, "speed_up": 100}
    server.pages = {"/metrics": page("vllm-0.32"), "/version": version}
    facts = engine.describe(server.url, Access())
    assert (facts.name, facts.speed_up, facts.kv_cache_tokens) == ("sim", 100, 23296)


@pytest.mark.parametrize(
    "body",
    [None, b"\xff\x00", "[" * 9999, {"version": "\x1b[2J", "data": [3]}, b"x" * (17 << 20)],
    ids=["404", "binary", "deep", "odd", "huge"],
)
def test_a_server_that_says_nothing_useful_is_unknown(server, body):
    server.pages = dict.fromkeys(["/metrics", "/version", "/v1/models"], body)
    assert engine.describe(server.url, Access()) == EngineFacts()


def test_a_server_that_is_down_is_unknown():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert (
            engine.describe(f"http://127.0.0.1:{closed.getsockname()[1]}", Access())
            == EngineFacts()
        )


def test_the_acceptance_length_of_a_server_is_the_mean_of_the_ranks_that_speculated():
    lines = (f'sglang:spec_accept_length{{dp_rank="{n}"}} {v}' for n, v in enumerate((2, 3, 0)))
    assert engine.sample_fields("\n".join(lines)) == {"acceptance_length": 2.5}


def test_vllm_counts_drafts_and_accepted_tokens_once():
    text = """vllm:spec_decode_num_drafts_total{engine="0"} 39.0
vllm:spec_decode_num_draft_tokens_total{engine="0"} 117.0
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 5.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="0"} 4.0"""
    assert engine.sample_fields(text) == {"drafts": 39, "accepted_tokens": 5}
