"""When a try is given up."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pertoken.records.run import SearchFacts
from pertoken.spec.report_settings import from_flags
from pertoken.study.tuning import tries
from tests.results.builder import closed_loop, store_run, trial


@pytest.mark.parametrize(("share_to_beat", "given_up"), [(0.9, False), (1.1, True)])
def test_a_slow_miss_does_not_give_up_a_try_whose_lower_load_leads(
    tmp_path, monkeypatch, share_to_beat, given_up
):
    settings = replace(from_flags(), slo={"median_tpot": 0.02})
    held, missed = (
        tries.pooled(
            [store_run(tmp_path, trial(concurrency=users), closed_loop(120, users, tpot=tpot))],
            settings,
        )
        for users, tpot in ((4, 0.01), (8, 0.05))
    )
    assert missed.row.output_throughput < 0.9 * held.row.output_throughput
    monkeypatch.setattr(tries, "TrialRunner", lambda *_: None)
    host = SimpleNamespace(study=SimpleNamespace(report_settings=settings))
    to_beat = share_to_beat * held.row.output_throughput
    runner = tries.TryRunner(host, None, SimpleNamespace(matched=lambda one: one), to_beat=to_beat)
    runner._probes = {"held": held, "missed": missed}
    assert runner._gives_up(trial(concurrency=6), SearchFacts(goal="concurrency")) == given_up
