"""A flag that has no effect is named, and the command still runs, as it does in vLLM."""

import pytest

from pertoken.cli.bench import specs
from pertoken.cli.bench.flags import parse
from pertoken.cli.bench.unused import note_unused
from tests.load.fake import FakeServer

FILE = "--dataset-path missing.jsonl --dataset-name"


@pytest.fixture
def said(capsys):
    def read(line):
        flags = parse(line.split())
        note_unused(flags, specs.options(flags))
        return capsys.readouterr().err

    return read


@pytest.mark.parametrize(
    ("others", "flag", "value", "used_with"),
    [
        ("", "--sonnet-input-len", "900", f"{FILE} sonnet"),
        ("", "--random-mm-base-items-per-request", "2", "--dataset-name random-mm"),
        ("", "--sharegpt-output-len", "9", f"{FILE} sharegpt"),
        ("", "--custom-output-len", "9", f"{FILE} custom"),
        ("", "--no-oversample", "", f"{FILE} spec_bench"),
        ("", "--prefix-repetition-prefix-len", "9", "--dataset-name prefix_repetition"),
        (f"{FILE} sharegpt", "--random-output-len", "9", ""),
        (f"{FILE} sharegpt", "--input-len", "9", "--dataset-name sessions"),
        (f"{FILE} azure", "--output-len", "9", f"{FILE} sharegpt"),
        (f"{FILE} azure --self-timed", "--request-rate", "9", f"{FILE} azure"),
        ("", "--burstiness", "2", "--request-rate 1"),
        ("--backend openai-chat", "--logprobs", "2", ""),
        ("", "--lora-assignment", "round-robin", "--lora-modules a"),
        ("--base-url http://127.0.0.1:1", "--port", "2", ""),
        ("", "--handoff", "1s", "--prefill-url http://127.0.0.1:1"),
        ("", "--result-filename", "a.json", "--plot-timeline"),
        ("", "--save-detailed", "", "--save-result"),
        ("", "--metadata", "a=b", "--append-result"),
    ],
)
def test_a_flag_is_named_only_where_it_has_no_effect(said, others, flag, value, used_with):
    assert said(f"{others} {flag} {value}").startswith(f"Ignoring {flag}, because ")
    assert said(f"{used_with} {flag} {value}") == ""


def test_the_command_says_so_and_runs(bench):
    with FakeServer() as server:
        outcome = bench(server.url, "--sharegpt-output-len 7 --sonnet-input-len 9")
    names = "--sharegpt-output-len, --sonnet-input-len"
    assert outcome.err == f"Ignoring {names}, because --dataset-name is random.\n"
    assert [call.max_tokens for call in server.calls] == [3] * 4
