"""The stored runs of studies/hopper-tuning.yaml, from real vLLM on an H100."""

import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from pertoken.results.loader import load_results
from pertoken.study.tuning.gain import gain
from pertoken.study.tuning.tries import Try

ARCHIVE = Path(__file__).parents[2] / "studies/runs/hopper-tuning.tar.xz"


def test_fp8_wins_clearly_and_says_that_its_answers_were_not_checked(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    [ranking] = load_results([tmp_path]).rankings
    winner, defaults, *_ = ranking.trials
    assert winner.label == "1×H100 SXM, quantization fp8, kv-cache-dtype fp8 at concurrency 108"
    assert defaults.label == "1×H100 SXM at concurrency 76"
    assert [row.verdict for row in ranking.rows if row.verdict] == ["winner"]
    assert defaults.row.ranked_cost / winner.row.ranked_cost == pytest.approx(1.46, abs=0.005)
    tries = {at: Try(None, "answered", [], [], answer=one) for at, one in enumerate(ranking.trials)}
    tuning = SimpleNamespace(
        latest=tries,
        space=SimpleNamespace(defaults=1),
        speed=lambda _, one: one.answer.row.output_throughput,
    )
    # Two starts of each differ by 2 to 3%, and Student's t is about 4.3 for so few.
    assert gain(tuning, 0) == pytest.approx((1.46, 1.35, 1.58, True), abs=0.005)
    _, lossy = ranking.caveats  # The label names the quantization, so no caveat repeats it.
    assert lossy.startswith("It is lossy (fp8 weights and fp8 KV cache)")
