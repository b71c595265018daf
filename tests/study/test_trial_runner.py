"""Several searches in one results folder, on the simulator's scheduler in virtual time."""

from threading import Event
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace

from benchmarks.virtual import VirtualRun
from pertoken import store
from pertoken.records.machine import Gpu
from pertoken.results.loader import load_results
from pertoken.spec.host import Host
from pertoken.spec.report_settings import from_flags
from pertoken.study import trial_runner
from pertoken.study.schedule import Assignment
from pertoken.study.stored_runs import StudyRuns
from pertoken.study.trial_runner import TrialRunner
from tests.results.builder import SMALL_SERVER, store_run, trial
from tests.study.test_search import RATE, USERS

CAPPED = replace(RATE, load=replace(RATE.load, concurrency=8))
SETTINGS = from_flags(["h100=2"], slo=["p90_ttft=50ms"])


def assigned(*scenarios):
    gpus = [(Gpu(id="0", name="h100-sxm"),)]
    return Assignment("box", Host(), trial().deployment, scenarios, gpus)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Runs searches, and returns the loads that were measured and those marked as answers."""
    monkeypatch.setattr(trial_runner, "usd_per_hour", lambda host: None)

    def run(*scenarios):
        measured = []

        def measure(self, wanted, plan, search):
            measured.append(wanted.load)
            made = VirtualRun(SMALL_SERVER, wanted.load, 0, plan).run()
            folder = store_run(tmp_path, wanted, made.requests, search=search)
            folder.write(replace(folder.read(), client=made.client))
            return self._runs.conclude(wanted, folder)

        monkeypatch.setattr(TrialRunner, "_measure", measure)
        host = MagicMock(stop=Event(), study=SimpleNamespace(report_settings=SETTINGS))
        TrialRunner(host, assigned(*scenarios), StudyRuns(tmp_path, force=False)).run()
        trials = load_results(store.find(tmp_path), SETTINGS).trials
        return measured, {t.runs[0].run.trial.load for t in trials if t.row.search == "answer"}

    return run


@pytest.mark.parametrize("scenarios", [(USERS, RATE, CAPPED), (CAPPED, RATE, USERS)])
@pytest.mark.slow
def test_each_search_of_a_study_keeps_its_answer(study, scenarios):
    _, answers = study(*scenarios)
    kinds = {(load.concurrency, bool(load.rate)) for load in answers}
    assert kinds == {(16, False), (None, True), (8, True)}
    assert study(*scenarios) == ([], answers)


def test_a_short_probe_of_a_search_for_a_rate_is_measured_again_to_answer_with_users(study):
    steered, _ = study(RATE)
    measured, answers = study(USERS)
    [users] = (load for load in answers if not load.rate)
    assert users in measured
    assert set(steered) & set(measured)


def test_a_search_is_complete_only_for_its_own_slo(study, tmp_path):
    def is_complete(settings, *, force=False):
        return StudyRuns(tmp_path, force, settings).is_complete(assigned(USERS))

    def written():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}

    assert not is_complete(SETTINGS)
    study(USERS)
    before = written()
    assert is_complete(SETTINGS)
    assert not is_complete(SETTINGS, force=True)
    assert not is_complete(from_flags(["h100=2"], slo=["p90_ttft=5s"]))
    assert written() == before
