"""Whole tunings. Most are on servers in virtual time, whose speed follows from their flags."""

import json
import re

import pytest
from msgspec.structs import replace

import pertoken
from benchmarks.virtual import VirtualRun
from pertoken import engines
from pertoken.errors import InputError, ServerError
from pertoken.progress import ProgressListener
from pertoken.records.request import Request
from pertoken.records.written import Written
from pertoken.study import trial_runner
from pertoken.study.budget import NO_LIMITS, Budget
from pertoken.study.reader import read_study
from pertoken.study.search import Search
from pertoken.study.servers import Servers
from pertoken.study.tuning import lanes, summary, tune_study
from pertoken.study.tuning.gain import gain as gain_of
from tests.results.builder import SMALL_SERVER

# Every flag that the engine can tune is given, so that only the study's own axis is searched.
PINNED = "--max-num-seqs 16 --max-num-batched-tokens 2048 --api-server-count 1"
STUDY = f"""
    hosts: {{box: {{gpu: h100, gpu_count: 1}}}}
    prices: {{h100: 2}}
    deployments:
      - model: ./tiny
        engine: sim
        replicas: 1
        args: {PINNED}
        flags: {{kernel: KERNELS}}
    workload: {{input_tokens: 200, output_tokens: 100}}
    slo: {{p90_ttft: 1s}}
"""
SLOWDOWNS = {"usual": 1.0, "twin": 1.0, "fast": 0.6, "slow": 2.0, "lucky": 0.6, "uneven": 0.85}
LATER_STARTS = {"lucky": 4.0, "uneven": 1.07}


@pytest.fixture
def starts(monkeypatch):
    """The kernel of each start. A kernel without a slowdown crashes."""
    started = []

    class VirtualServers(Servers):
        def start(self, port=None, upcoming=None):
            started.append(kernel := engines.of(self._deployment).arg("--kernel"))
            self._phases["start"] = 120
            if kernel not in SLOWDOWNS:
                raise ServerError("no such kernel")

        def measure(self, trial, run, folder, plan, capacity):
            kernel = engines.of(self._deployment).arg("--kernel")
            slowdown = SLOWDOWNS[kernel] * (LATER_STARTS.get(kernel, 1) if trial.start else 1)
            made = VirtualRun(SMALL_SERVER, trial.load, trial.start, plan, slowdown).run()
            with folder.appending(Request) as append:
                list(map(append, made.requests))
            written = sum(map(Written.of, made.requests), Written())
            folder.write(
                run := replace(run, status="finished", client=made.client, written=written)
            )
            return run

    monkeypatch.setattr(trial_runner, "Servers", VirtualServers)
    return started


def tune(lab, text, **options):
    study = read_study(lab.write(text))
    outcome, tunings, _ = tune_study(study, lab.results, ProgressListener(), NO_LIMITS, **options)
    return outcome, tunings[0], "\n".join(summary.lines(tunings[0]))


def tune_kernels(lab, *kernels):
    return tune(lab, STUDY.replace("KERNELS", json.dumps(kernels)), lossless=True)


@pytest.mark.slow
def test_the_fastest_wins_a_crash_is_a_result_and_a_second_tuning_starts_nothing(lab, starts):
    outcome, tuning, said = tune_kernels(lab, "usual", "broken", "slow", "fast")
    assert not outcome.errors
    assert starts == ["usual", "broken", "slow", "fast", "fast", "usual"]
    gain, low, high, _ = gain_of(tuning, tuning.winner)
    assert low < gain < high
    assert gain == pytest.approx(1 / 0.6, rel=0.12)
    for part in (
        f"With kernel fast, a token is {gain:.2f} times cheaper",
        "Both were confirmed on a fresh start",
        "kernel broken: crashed, no such kernel",
        "kernel slow: given up, since it",
        "covers the noise across starts at 95%",
        "between two tries",
        f"{PINNED} --kernel fast",
        "The search took 6 starts",
    ):
        assert part in said
    rows = pertoken.load_runs(lab.results)
    assert pertoken.winner(rows).engine_args.endswith("--kernel fast")
    assert not any(row.request_rate for row in rows if row.engine_args.endswith("slow"))
    starts.clear()
    assert f"--run {pertoken.winner(rows).id}\n\nTries" in said
    again = tune_kernels(lab, "usual", "broken", "slow", "fast")[2]
    assert re.fullmatch(r" It reused \d+ stored runs\.", again.removeprefix(said))
    assert not starts


@pytest.mark.slow
def test_it_says_so_if_nothing_beats_the_defaults(lab, starts):
    *_, said = tune_kernels(lab, "usual", "twin")
    assert "Nothing that was tried beats the defaults" in said
    assert "--kernel usual" in said


@pytest.mark.slow
def test_a_lead_within_the_noise_of_starts_keeps_the_defaults_and_explains_the_ranking(lab, starts):
    text = f"{STUDY}    load: {{concurrency: auto}}".replace("KERNELS", "[usual, uneven]")
    *_, said = tune(lab, text, lossless=True)
    verdicts = {
        row.engine_args.split()[-1]: row
        for row in pertoken.load_runs(lab.results)[::-1]
        if row.verdict
    }
    assert (verdicts["uneven"].verdict, verdicts["usual"].verdict) == ("winner", "tie")
    assert "Nothing that was tried clearly beats the defaults" in said
    assert "--kernel usual" in said
    assert "ranks 1×H100 SXM, kernel uneven at concurrency" in said


@pytest.mark.slow
def test_an_answer_that_a_fresh_start_disproved_does_not_win_when_time_runs_out(
    lab, starts, monkeypatch
):
    replace_answer = Search._replace_answer

    def stop_there(search, old, new):
        replace_answer(search, old, new)
        search._measure.__self__._stored_only = True

    monkeypatch.setattr(Search, "_replace_answer", stop_there)
    *_, said = tune_kernels(lab, "usual", "lucky")
    assert "Nothing that was tried so far beats the defaults" in said
    assert "kernel lucky: unfinished" in said


def test_a_tuning_that_ends_early_does_not_blame_the_slo(lab, starts, monkeypatch):
    monkeypatch.setattr(Budget, "seconds_left", lambda _: 0)
    assert "It ended before any candidate had a result" in tune_kernels(lab, "usual")[2]


def test_it_says_so_if_there_was_time_for_nothing_but_the_defaults(lab, starts, monkeypatch):
    monkeypatch.setattr(Budget, "seconds_left", lambda _: 300)
    *_, said = tune_kernels(lab, "usual", "fast")
    assert "There was time to try only the defaults" in said


@pytest.mark.slow
def test_time_is_kept_back_for_the_confirmation_and_a_later_tuning_goes_on(
    lab, starts, monkeypatch
):
    with monkeypatch.context() as limited:
        limited.setattr(Budget, "seconds_left", lambda _: 10_000 if len(starts) < 2 else 300)
        *_, said = tune_kernels(lab, "usual", "fast", "slow")
    assert starts == ["usual", "fast", "fast", "usual"]
    assert "Both were confirmed" in said
    assert "run it again to try them" in said
    tune_kernels(lab, "usual", "fast", "slow")
    assert starts[4:] == ["slow"]


def test_defaults_that_crash_end_it_and_are_tried_again_next_time(lab, starts):
    for _ in range(2):
        outcome, _, said = tune_kernels(lab, "broken", "fast")
        assert "the defaults crashed: no such kernel" in outcome.errors[0]
        assert "worth a start" not in said
    assert starts == ["broken", "broken"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("deployments: [a/One-8B, a/Other-8B]", "tune takes one model"),
        ("deployments: [m]\nworkload: {input_tokens: [10, 20]}", "tune takes one workload"),
        ("deployments: [m]\nload: [{rate: auto}, {concurrency: auto}]", "tune takes one search"),
    ],
)
def test_a_study_with_more_than_one_thing_to_tune_is_refused(lab, text, error):
    with pytest.raises(InputError, match=error):
        pertoken.tune(lab.write(text))


@pytest.mark.real(uses="several simulators at once")
def test_candidates_run_side_by_side_and_the_winner_is_confirmed_on_the_whole_host(
    lab, monkeypatch
):
    monkeypatch.setattr(lanes, "count", lambda *_: 2)
    text = """
        hosts: {box: {gpu: rtx4090, gpu_count: 2}}
        deployments:
          - model: ./tiny
            engine: sim
            args: --max-num-batched-tokens 2048 --api-server-count 1 --speed-up 2
            flags: {max-num-seqs: [1, 16], gpu-memory-utilization: 0.9}
        workload: {input_tokens: 32, output_tokens: 32}
        load: {concurrency: auto, requests: 8}
    """
    _, tuning, said = tune(lab, text, lossless=True)
    first, second, *_ = tuning.tries.values()
    assert [[gpu.id for gpu in one.assignment.devices[0]] for one in (first, second)] == [
        ["0"],
        ["1"],
    ]
    for one, gpu in ((first, 0), (second, 1)):
        assert f"CUDA_VISIBLE_DEVICES={gpu} " in one.folders[0].read().commands["replica-1"]
    assert "max-num-seqs 16" in tuning.space.label(tuning.winner)
    assert tuning.confirmed[tuning.winner].answer.row.gpus_used == 2
    assert "Both were confirmed" in said
    answers = [row for row in pertoken.load_runs(lab.results) if row.search == "answer"]
    assert {row.gpu_count for row in answers} == {2}
