"""A study picks its number of load workers, and raises it after a client-bound run."""

import pytest

import pertoken
from pertoken.records.finding import Finding
from pertoken.results import run_findings
from pertoken.spec.workload import Random
from pertoken.study import worker_count
from tests.load.fake import FakeServer
from tests.load.running import measured, send

STUDY = """
    hosts: {{box: {{gpu: h100}}}}
    deployments: [{{model: tiny, engine: sim}}]
    workload: {{input_tokens: 20, output_tokens: 10}}
    load: {{{load}, warmup: 0}}
"""


@pytest.fixture
def workers_used(lab, monkeypatch):
    """Runs a study on which the client is the limit with fewer than `enough` workers."""

    def run(load, free_cores, enough=1):
        def client_bound(client):
            return [Finding("client-bound", "warning", "", "")] * (client.workers < enough)

        monkeypatch.setattr(run_findings, "_client_bound", client_bound)
        monkeypatch.setattr(run_findings, "_client_paused", lambda *_: [])
        monkeypatch.setattr(worker_count, "free_cores", lambda run: free_cores)
        (row,) = pertoken.run(lab.write(STUDY.format(load=load)), lab.results)
        assert row.failed == 0
        # The count is no part of a run's identity, so another machine resumes the study.
        assert {stored["trial"]["load"]["workers"] for stored in lab.runs()} == {1}
        return sorted(stored["client"].get("workers", 1) for stored in lab.runs())

    return run


@pytest.mark.parametrize(("free_cores", "workers"), [(8, 3), (2, 2)])
@pytest.mark.slow
def test_the_token_rate_and_the_free_cores_decide(workers_used, free_cores, workers):
    assert workers_used("rate: 6000, requests: 6", free_cores) == [workers]


@pytest.mark.slow
def test_a_client_bound_run_is_measured_again_with_more(workers_used):
    assert workers_used("concurrency: 4, requests: 4", free_cores=8, enough=2) == [1, 2]


def test_a_stated_count_is_kept(workers_used):
    assert workers_used("rate: 6000, requests: 6, workers: 1", free_cores=8, enough=2) == [1]


def test_several_workers_send_and_count_what_one_does():
    workload = Random(input_tokens=40, output_tokens=6, range_ratio=0.5)

    def lengths(workers):
        with FakeServer() as server:
            sent = send(server, workload=workload, concurrency=6, requests=18, workers=workers)
        assert [request.index for request in sent] == list(range(18))
        return [(request.input_tokens, request.output_tokens) for request in sent]

    assert lengths(3) == lengths(1)


def test_the_figures_of_several_workers_are_those_of_the_server():
    with FakeServer() as server:
        row = measured(server, concurrency=6, requests=18, workers=3)
    assert (row.completed, row.total_input_tokens, row.total_output_tokens) == (18, 900, 72)
    served = max(call.token_times[-1] for call in server.calls) - server.calls[0].arrived
    assert row.duration >= served
    assert row.output_throughput == pytest.approx(72 / row.duration)
