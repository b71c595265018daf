"""How close `pertoken tune` comes to the best of a full grid, and with how many of its starts.

    python benchmarks/tuning.py [--seed N] [--cache FILE]

A start is the simulator's scheduler in virtual time, searched for its highest rate. The planner
would know that exactly, so each case hides a different machine from it: its constants are drawn
at random, more API servers help, a flag of the user's has an unknown effect, and in some cases an
option crashes or gives worse answers. Each try is noisy, and one that is given up is noisier.
"""

import argparse
import itertools
import json
import math
import random
import statistics
from pathlib import Path

from msgspec.structs import asdict, replace
from virtual import Setup

from pertoken import catalog, engines
from pertoken.planner.candidates import plan
from pertoken.planner.constants import fitted
from pertoken.records.machine import Gpu, Machine
from pertoken.records.node import Node
from pertoken.spec.deployment import Deployment
from pertoken.spec.host import Host
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Scenario
from pertoken.spec.workload import Random
from pertoken.study import prediction, schedule
from pertoken.study.tuning.space import Listed, Space
from pertoken.study.tuning.strategy import Strategy, Tried

USER_FLAG = "--attention-backend"
# Model, GPU, how many, tokens in and out, limits on P99 TTFT and TPOT, and what else is the case.
CASES = [
    ("4B", "h100-sxm", 1, 100, 300, 1, 0.03, ""),
    ("4B", "h200", 1, 200, 100, 0.5, 0.02, "user's flag"),
    ("4B", "rtx4090", 1, 1000, 300, 2, 0.05, ""),
    ("8B", "h100-sxm", 1, 1000, 150, 1, 0.025, ""),
    ("8B", "l40s", 1, 1000, 500, 2, 0.06, "FP8 KV is worse"),
    ("8B", "h200", 1, 4000, 200, 3, 0.04, "FP8 weights crash"),
    ("8B", "a100-sxm", 2, 500, 200, 1, 0.03, "user's flag"),
    ("14B", "h200", 1, 1000, 1000, 2, 0.04, "FP8 weights are worse"),
    ("14B", "l40s", 2, 2000, 200, 3, 0.08, ""),
    ("14B", "h100-sxm", 4, 1000, 200, 1, 0.015, "FP8 KV crashes"),
    ("32B", "h100-sxm", 2, 2000, 500, 3, 0.05, ""),
    ("32B", "h200", 1, 4000, 500, 4, 0.06, "user's flag"),
]
START_NOISE, SEARCH_STEP, ESTIMATE_NOISE = 0.02, 0.06, 0.08
CONFIRMING_STARTS = 2
FINDINGS = {"host CPU": "host-bound", "KV capacity": "kv-exhausted"}


class Case:
    def __init__(self, row, seed):
        size, self.gpu, count, inputs, outputs, ttft, tpot, self.twist = row
        self.name = f"{size} on {count}×{self.gpu}, {inputs}/{outputs}"
        self.rng = random.Random(f"{seed} {row}")
        self.settings = ReportSettings(slo={"p99_ttft": ttft, "p99_tpot": tpot})
        self.constants = self._drawn_constants()
        self.flag_effects = {"b": self.rng.gauss(0, 0.1), "c": self.rng.gauss(0, 0.1)}
        workload = Random(input_tokens=inputs, output_tokens=outputs)
        scenarios, nodes = (
            (Scenario.searching(workload, endless=True),),
            [Node(machine=Machine(hostname="box"))],
        )
        devices = [tuple(Gpu(id=str(n), name=self.gpu) for n in range(count))]
        config, listed = Setup(size, self.gpu, inputs, outputs).config, []
        for args in [(USER_FLAG, value) for value in "abc"] if "flag" in self.twist else [()]:
            asked = Deployment(model=size, args=args)
            one = schedule.Assignment("box", Host(), asked, scenarios, devices, config)
            listed.append(Listed(asked, schedule.settled(one, nodes)))
        self.space = Space(listed, nodes, self.settings)

    def _drawn_constants(self):
        drawn, host = {}, self.rng.lognormvariate(0, 0.5)
        for name, value in asdict(fitted().constants).items():
            if name.endswith("seconds"):
                drawn[name] = value * self.rng.lognormvariate(0, 0.3)
            elif name != "slowdown":
                drawn[name] = min(1, value * self.rng.lognormvariate(0, 0.2))
        drawn |= {name: drawn[name] * host for name in ("request_seconds", "token_seconds")}
        return replace(fitted().constants, **drawn)

    def grid(self):
        """Every candidate that fits, since a grid would not start the others either."""
        everyone = itertools.product(*(range(len(axis)) for axis in self.space.axes))
        return [candidate for candidate in everyone if self.space.assignment(candidate)]

    def truth(self, candidate):
        """Its speed, or None; whether its answers are worse; and its findings."""
        one = self.space.assignment(candidate)
        engine, constants = engines.of(one.deployment), self.constants
        lossy = {"FP8 weights": engine.quantization, "FP8 KV": engine.kv_cache_dtype != "auto"}
        twisted = any(used and self.twist.startswith(name) for name, used in lossy.items())
        if twisted and "crash" in self.twist:
            return None, False, []
        if engine.has_flag("api-server-count"):
            # The engine's own process still does a part of the work for each token.
            host = constants.request_seconds / 3, constants.token_seconds / 2
            constants = replace(constants, request_seconds=host[0], token_seconds=host[1])
        slowdown = math.exp(self.flag_effects.get(engine.arg(USER_FLAG), 0))
        hidden = {catalog.require(self.gpu).id: {"vllm": replace(constants, slowdown=slowdown)}}
        query = prediction.query_of(
            one.deployment, one.scenarios[0], one.devices, one.config, self.settings
        )
        row = plan(replace(query, calibrations=hidden))[0]
        speed = self.space.speed(row.output_throughput, one, candidate) if row.meets_slo else None
        return speed, twisted, [FINDINGS[row.limited_by]] if row.limited_by in FINDINGS else []

    def tune(self, truths):
        """The candidate that tuning ends with, and how many starts it took."""
        tries, rng = [], self.rng
        while (
            one := Strategy(self.space.axes, self.space.predict, tries).next_candidate()
        ) is not None:
            speed, worse, findings = truths[one]
            best = max((each.speed for each in tries if each.may_win), default=0)
            if speed:
                speed *= rng.lognormvariate(0, START_NOISE) * rng.uniform(1 - SEARCH_STEP, 1)
            if given_up := bool(speed) and speed < best:
                speed = min(speed * rng.lognormvariate(0, ESTIMATE_NOISE), best / (1 + SEARCH_STEP))
            checked = bool(speed) and not given_up
            tries.append(
                Tried(one, speed, checked and not worse, checked and worse, frozenset(findings))
            )
        winner = max((each for each in tries if each.may_win), key=lambda each: each.speed)
        return winner.candidate, len(tries) + CONFIRMING_STARTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path)
    flags = parser.parse_args()
    known = json.loads(flags.cache.read_text()) if flags.cache and flags.cache.exists() else {}
    excesses, shares = [], []
    print("| Case | Also | Grid | Starts | The defaults cost | Tuned costs |")
    print("|---|---|--:|--:|--:|--:|")
    for case in (Case(row, flags.seed) for row in CASES):
        grid = case.grid()
        if (key := f"{flags.seed} {case.name}") not in known:
            known[key] = [case.truth(candidate) for candidate in grid]
            if flags.cache:
                flags.cache.write_text(json.dumps(known))
        truths = dict(zip(grid, known[key], strict=True))
        best = max(speed for speed, worse, _ in truths.values() if speed and not worse)
        winner, starts = case.tune(truths)
        excesses.append(best / truths[winner][0] - 1)
        shares.append(starts / len(grid))
        defaults = truths[case.space.defaults][0]
        before = f"{best / defaults - 1:+.0%}" if defaults else "misses the SLO"
        figures = f"{len(grid)} | {starts} | {before} | {excesses[-1]:+.1%}"
        print(f"| {case.name} | {case.twist} | {figures} |", flush=True)
    print(f"\n{sum(each <= 0.05 for each in excesses)} of {len(CASES)} are within 5% ", end="")
    print(f"of the grid's best cost. The mean is {statistics.fmean(excesses):+.1%}.")
    print(f"Tuning took {min(shares):.0%} to {max(shares):.0%} of the grid's starts.")


if __name__ == "__main__":
    main()
