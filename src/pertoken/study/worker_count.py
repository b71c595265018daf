"""How many processes send a trial's load, where the study does not say."""

import math

from pertoken import workloads
from pertoken.records.run import Run
from pertoken.results.loader import load_results
from pertoken.spec.limits import MOST_WORKERS
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.study import Scenario
from pertoken.spec.trial import Trial
from pertoken.store import RunFolder
from pertoken.study.schedule import Assignment

# The output tokens a second for one worker, which take a third to a half of a core.
# See docs/performance.md.
_TOKENS_PER_WORKER = 25_000
# No user's stream is faster, so a few users need no prediction.
_FASTEST_STREAM = 500


class WorkerCount:
    """Once a run was client-bound, the assignment's later runs keep the higher count."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._fewest = assignment, 1

    def choose(self, trial: Trial, run: Run) -> int:
        """`run` is not measured yet, and is read only for its machine and its replicas."""
        if (most := self._most(trial, run)) == 1:
            return trial.load.workers
        needed = math.ceil(self._tokens_per_second(trial) / _TOKENS_PER_WORKER)
        return min(max(needed, self._fewest), most)

    def raise_after(self, trial: Trial, folder: RunFolder, used: int) -> bool:
        """Double the count if this run was client-bound and a core is free. Says if it did."""
        if not folder.finished or used >= self._most(trial, run := folder.read()):
            return False
        # A client that was paused would have been so with any number of workers.
        if run.client and run.client.pauses:
            return False
        bound = any(row.has("client-bound") for row in load_results([folder], quality=False).rows)
        self._fewest = 2 * used if bound else self._fewest
        return bound

    def _most(self, trial: Trial, run: Run) -> int:
        load = trial.load
        stated = (
            one.states_workers
            and (one.workload, one.load.workers) == (trial.workload, load.workers)
            for one in self._assignment.scenarios
        )
        if any(stated) or run.engine.speed_up != 1:
            return 1
        useful = min(load.concurrency or MOST_WORKERS, load.requests or MOST_WORKERS, MOST_WORKERS)
        return max(1, min(free_cores(run), useful))

    def _tokens_per_second(self, trial: Trial) -> float:
        load = trial.load
        if rate := max(load.ramp.start, load.ramp.end) if load.ramp else load.rate:
            return rate * workloads.kind(trial.workload).typical_lengths()[1]
        if (load.concurrency or load.requests or math.inf) * _FASTEST_STREAM <= _TOKENS_PER_WORKER:
            return 0
        row = self._assignment.predict_if_possible(Scenario(trial.workload, load), ReportSettings())
        return (row and row.output_throughput) or 0


def free_cores(run: Run) -> int:
    """A node's cores, less one for each GPU and replica, and two for NGINX and the agent."""
    nodes = len(run.machines) or 1
    gpus = sum(each.count or 0 for each in run.used_gpus)
    taken = math.ceil((max(gpus, len(run.replicas)) + len(run.replicas)) / nodes) + 2
    return min((machine.cores or 0 for machine in run.machines), default=0) - taken
