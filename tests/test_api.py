import asyncio

import pytest

import pertoken
from tests.results.builder import closed_loop, store_run, trial

STUDY = """
    hosts: {box: {gpu: h100}}
    deployments: [{model: tiny, engine: sim}]
    workload: {input_tokens: 20, output_tokens: 10}
    load: {requests: 3}
"""


def test_a_study_is_run_and_priced_again(lab):
    (row,) = pertoken.run(lab.write(STUDY))
    assert (row.completed, row.usd_per_hour) == (3, None)
    (priced,) = pertoken.load_runs(lab.results, prices={"h100": 2.5}, slo={"p99_ttft": "1h"})
    assert (priced.usd_per_hour, priced.meets_slo) == (2.5, True)
    assert pertoken.to_dicts([priced])[0]["total_output_tokens"] == 30
    pertoken.write_report(lab.folder / "rows.csv", lab.results)
    assert row.id in (lab.folder / "rows.csv").read_text()


def test_bench_works_inside_a_notebooks_event_loop(lab):
    async def cell():
        workload = {"input_tokens": 8, "output_tokens": 4}
        return pertoken.bench(
            url, workload=workload, load={"requests": 2}, gpu="h100", prices={"h100": 2}
        )

    lab.write(STUDY)
    with lab.start("serve") as server:
        url = server.stdout.readline().strip()
        try:
            (row,) = asyncio.run(cell())
        finally:
            server.terminate()
            server.communicate()
    assert (row.total_output_tokens, row.usd_per_hour) == (8, 2)


def test_a_plan_is_marked_as_predicted(lab):
    best, *_ = pertoken.plan(lab.folder / "tiny", gpus=["h100"], gpu_count=1, prices={"h100": 2})
    assert (best.source, best.fits, best.usd_per_hour) == ("predicted", True, 2)


def test_a_mistake_is_an_input_error(tmp_path):
    with pytest.raises(pertoken.InputError, match='did you mean "prices"'):
        pertoken.load_runs(tmp_path, price={"h100": 1})
    with pytest.raises(pertoken.InputError, match='did you mean "concurrency"'):
        pertoken.bench("http://127.0.0.1:9", load={"concurency": 1})
    with pytest.raises(pertoken.InputError, match="found no runs"):
        pertoken.load_runs(tmp_path)


def test_the_winner_meets_the_slo_and_is_given_once(tmp_path):
    for repeat in 0, 1:
        store_run(tmp_path, trial(repeat=repeat))
    store_run(tmp_path, trial(concurrency=40), closed_loop(concurrency=40, ttft=1))
    terms = {"prices": {"h100": 2}, "slo": {"p99_ttft": "500ms"}}
    assert pertoken.winner(pertoken.load_runs(tmp_path, **terms)).max_concurrency == 4
    store_run(tmp_path, trial(model="acme/Other-1B"))
    rows = pertoken.load_runs(tmp_path, traffic={"peak": 20, "mean": 5}, headroom="50%", **terms)
    assert [row.copies_needed for row in pertoken.winners(rows)] == [3, 3]
    with pytest.raises(pertoken.InputError, match="2 winners"):
        pertoken.winner(rows)
    with pytest.raises(pertoken.InputError, match="has a price"):
        pertoken.winner(pertoken.load_runs(tmp_path))
    with pytest.raises(pertoken.InputError, match="valid and meets the SLO"):
        pertoken.winner(pertoken.load_runs(tmp_path, slo={"p99_ttft": "1ms"}))


def test_two_folders_are_compared(tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    store_run(base)
    store_run(new, requests=closed_loop(tpot=0.025))
    found = pertoken.compare(base, new, fail_on={"output_throughput": "5%"})
    change = found["matches"][0]["changes"][0]
    assert (found["outcome"], change["share"]) == ("failed", pytest.approx(-0.5))
    assert pertoken.compare(base, base)["outcome"] is None


def test_a_warning_names_the_line_that_called_the_api(tmp_path):
    store_run(tmp_path, trial(), closed_loop())
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "run.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged") as warned:
        pertoken.load_runs(tmp_path)
    assert [each.filename for each in warned] == [__file__]
