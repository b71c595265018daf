from pathlib import Path

import pytest

from pertoken.errors import InputError
from tests.load.fake import FakeServer

BOTH = "--plot-timeline --plot-dataset-stats --result-dir out --result-filename r.json"


@pytest.mark.slow
def test_the_charts_get_vllms_names(bench):
    with FakeServer() as server:
        bench(server.url, f"{BOTH} --timeline-itl-thresholds 9000,9500")
    assert {file.name for file in Path("out").iterdir()} == {
        "r.timeline.html",
        "r.dataset_stats.png",
    }
    assert "ITL under 9000 ms" in Path("out/r.timeline.html").read_text("utf-8")
    assert Path("out/r.dataset_stats.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_failed_has_a_timeline_and_a_reason_for_no_lengths(bench):
    with FakeServer(lambda call: call.answer(503, {})) as server:
        outcome = bench(server.url, BOTH)
    assert ">Failed<" in Path("out/r.timeline.html").read_text("utf-8")
    assert "was not drawn: no request has token counts" in " ".join(outcome.err.split())


def test_thresholds_need_a_timeline(bench):
    with FakeServer() as server, pytest.raises(InputError, match="needs --plot-timeline"):
        bench(server.url, "--timeline-itl-thresholds 1,2")
