"""Searches on the simulator's scheduler in virtual time, and on made-up runs."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.virtual import VirtualRun
from pertoken import store
from pertoken.results.loader import load_results
from pertoken.spec.load import Load
from pertoken.spec.report_settings import from_flags
from pertoken.spec.study import Scenario
from pertoken.spec.workload import Random
from pertoken.study.search import Search
from tests.results.builder import SMALL_SERVER, closed_loop, store_run, trial

RATE = Scenario(Random(input_tokens=200, output_tokens=100), Load(rate=1, steady=True), "rate")
USERS = replace(RATE, load=Load(concurrency=1, steady=True), search="concurrency")


class Server:
    """Measures what is not stored. `spoil` may change the client's facts of each new run."""

    def __init__(self, results, spoil=lambda load, client: client):
        self.results, self.spoil, self.measured = results, spoil, []

    def __call__(self, wanted, plan, search, *, again=False):
        folder = store.RunFolder(self.results / store.run_id(wanted))
        if again or not folder.finished:
            self.measured.append(wanted.load)
            run = self.run(wanted.load, plan)
            store.set_aside(folder)
            store_run(self.results, wanted, run.requests)
            folder.write(replace(folder.read(), client=self.spoil(wanted.load, run.client)))
        folder.write(replace(folder.read(), search=search))
        return folder

    def run(self, load, plan):
        return VirtualRun(SMALL_SERVER, load, len(self.measured), plan).run()


class LongPrompts(Server):
    """At any load, one request in 150 has a long prompt, which takes 600 ms to prefill."""

    def run(self, load, plan):
        run, long = super().run(load, plan), {"input_tokens": 8000, "ttft": 0.6}
        run.requests = [
            replace(each, **long) if each.index % 150 == 149 and not each.cancelled else each
            for each in run.requests
        ]
        return run


def search(measure, scenario, *limits):
    """The conclusion, and the report's ranking."""
    settings = from_flags(["h100=2"], slo=list(limits))
    assignment = SimpleNamespace(predict_if_possible=lambda *_: None)
    assignment.trial = lambda one, repeat, start: trial(load=one.load, repeat=repeat)
    searching = Search(assignment, scenario, settings, measure)
    said = [searching.run(usd_per_hour=2)]
    searching.confirm_answer(0, said.append)
    [ranking] = load_results([measure.results], settings).rankings
    return " ".join(said), ranking


def p99_ttft(rate, minutes=5):
    load = Load(rate=rate, requests=round(rate * 60 * minutes))
    ttfts = sorted(request.ttft for request in VirtualRun(SMALL_SERVER, load, 99).run().requests)
    return ttfts[round(0.99 * len(ttfts))]


def paused(client):
    window = client.window
    return replace(client, pauses=((window.start, (window.start + window.end) / 2),))


@pytest.mark.slow
def test_the_rate_that_is_found_holds_in_a_long_run_and_a_fifth_more_does_not(tmp_path):
    conclusion, ranking = search(Server(tmp_path), RATE, "p99_ttft=1s")
    winner = ranking.winner.row
    assert (winner.search, winner.basis) == ("answer", "steady")
    assert p99_ttft(winner.request_rate) <= 1 < p99_ttft(1.2 * winner.request_rate)
    assert f"it sustains {winner.request_rate:g} requests/s" in conclusion
    assert "users at once" in conclusion
    assert "request lifetimes), which cost $" in conclusion


def test_without_an_slo_the_rate_is_short_of_what_the_server_can_serve(tmp_path):
    _, ranking = search(Server(tmp_path), RATE)
    assert 0.8 * 21 < ranking.winner.row.request_rate < 21


@pytest.mark.slow
def test_a_limit_that_the_longest_prompts_nearly_reach_still_gets_an_answer(tmp_path):
    conclusion, ranking = search(server := LongPrompts(tmp_path), RATE, "p99_ttft=500ms")
    assert "another run at this rate may miss it" in conclusion
    rates = [load.rate for load in server.measured if load.rate]
    assert ranking.winner.row.request_rate == min(rates)


def test_a_search_for_users_answers_with_the_servers_slots(tmp_path):
    conclusion, ranking = search(Server(tmp_path), USERS, "p99_ttft=50ms")
    assert (ranking.winner.row.max_concurrency, ranking.winner.row.basis) == (16, "steady")
    assert "is concurrency 16" in conclusion


@pytest.mark.slow
def test_a_speed_per_user_limits_the_rate(tmp_path):
    _, free = search(Server(tmp_path / "free"), RATE)
    speed = 1.03 * free.winner.row.tokens_per_s_per_user
    _, limited = search(Server(tmp_path / "limited"), RATE, f"tokens_per_s_per_user={speed}")
    assert limited.winner.row.tokens_per_s_per_user >= speed
    assert limited.winner.row.request_rate < free.winner.row.request_rate


@pytest.mark.parametrize("scenario", [RATE, USERS])
def test_a_search_that_is_run_again_measures_nothing(tmp_path, scenario):
    first, _ = search(Server(tmp_path), scenario, "p99_ttft=200ms")
    again, _ = search(server := Server(tmp_path), scenario, "p99_ttft=200ms")
    assert (again, server.measured) == (first, [])


def test_a_probe_that_a_tighter_slo_stopped_early_is_measured_again(tmp_path):
    _, tight = search(Server(tmp_path), USERS, "p99_ttft=50ms")
    stopped = {row.max_concurrency for row in tight.rows if row.stopped_early}
    search(server := Server(tmp_path), USERS, "p99_ttft=1s")
    assert stopped & {load.concurrency for load in server.measured}


def test_a_client_bound_probe_gets_one_more_try(tmp_path):
    server = Server(tmp_path, lambda _, client: client if server.measured[1:] else paused(client))
    conclusion, ranking = search(server, RATE, "p99_ttft=1s")
    assert server.measured[0] == server.measured[1] != server.measured[2]
    assert ranking.winner
    assert "client-bound" not in conclusion


@pytest.mark.slow
def test_an_interrupted_attempt_does_not_use_up_the_second_try(tmp_path):
    search(earlier := Server(tmp_path / "earlier"), RATE, "p99_ttft=1s")
    first = trial(load=earlier.measured[0], repeat=0)
    store_run(tmp_path / "again", replace(first, probe=True), [], status="interrupted")
    server = Server(tmp_path / "again", lambda _, c: c if server.measured[1:] else paused(c))
    search(server, RATE, "p99_ttft=1s")
    assert server.measured[0] == server.measured[1] == first.load


@pytest.mark.slow
def test_an_answer_that_its_repeats_do_not_bear_out_is_lowered(tmp_path):
    class SlowerLater(Server):
        def run(self, load, plan):
            slowdown = 1.1 if self.measured.count(load) > 1 else 1
            return VirtualRun(SMALL_SERVER, load, len(self.measured), plan, slowdown).run()

    repeated = replace(RATE, load=replace(RATE.load, repeats=2))
    said, ranking = search(SlowerLater(tmp_path), repeated, "p99_ttft=1s")
    [answer] = [trial for trial in ranking.trials if trial.row.search == "answer"]
    assert (answer, len(answer.runs)) == (ranking.winner, 2)
    assert "does not hold after all, with P99 TTFT" in said
    assert said.endswith(f"goes down to {answer.row.request_rate:g} requests/s")
    again, _ = search(server := SlowerLater(tmp_path), repeated, "p99_ttft=1s")
    assert (again, server.measured) == (said, [])


@pytest.mark.slow
def test_a_rate_that_stays_client_bound_is_not_the_answer(tmp_path):
    server = Server(
        tmp_path, lambda load, client: paused(client) if (load.rate or 0) > 13 else client
    )
    conclusion, ranking = search(server, RATE, "p99_ttft=1s")
    assert ranking.winner.row.request_rate <= 13
    assert "was client-bound" in conclusion


def test_a_search_that_can_trust_no_probe_names_no_winner(tmp_path):
    conclusion, ranking = search(Server(tmp_path, lambda _, c: paused(c)), RATE, "p99_ttft=1s")
    assert "were client-bound and cannot be trusted" in conclusion
    assert ranking.winner is None


def test_an_slo_that_nothing_meets_is_said_to_be_so(tmp_path):
    conclusion, ranking = search(Server(tmp_path), RATE, "p99_tpot=1ms")
    assert conclusion.startswith("even one user misses P99 TPOT ≤ 1 ms")
    assert ranking.winner is None


def test_the_search_and_the_report_agree_on_an_slo_whose_figure_is_unknown(tmp_path):
    """Replies of one token have no TPOT."""
    probed = []

    def measure(wanted, plan, facts):
        probed.append(wanted)
        return store_run(tmp_path, wanted, closed_loop(120, wanted.load.concurrency, outputs=1))

    measure.results = tmp_path
    scenario = Scenario(workload=Random(output_tokens=1), load=Load(), search="concurrency")
    conclusion, ranking = search(measure, scenario, "p99_ttft=1s", "p99_tpot=1s")
    assert "these runs have no P99 TPOT" in conclusion
    assert len(probed) == 1
    assert (ranking.winner, ranking.rows[0].meets_slo) == (None, None)
    assert "P99 TPOT is unknown" in ranking.answer
