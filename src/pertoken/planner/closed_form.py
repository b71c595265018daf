"""A closed form for a replica in steady state. It picks the loads and layouts to simulate."""

import math
from typing import NamedTuple

from pertoken.planner.step import LARGEST_GRAPH, StepModel, StepTime, Work


class Estimate(NamedTuple):
    """With some number of requests running, whose replies are evenly staggered."""

    # Requests a second, and the mean seconds of a step and of a step with a prompt in it.
    rate: float
    step: float
    mixed_step: float
    # The share of the time in which some prompt is being computed.
    prefill_share: float


class ClosedForm:
    def __init__(self, model: StepModel, input_tokens: float, output_tokens: float) -> None:
        self.model, self._inputs, self._outputs = model, input_tokens, output_tokens
        replica, ranks = model.replica, model.replica.data_parallel
        self.chunks = math.ceil(input_tokens / model.largest_chunk)
        self._steps = self.chunks + output_tokens - 1
        self._context = input_tokens + output_tokens / 2
        self._limits = {
            "KV capacity": ranks * replica.kv_bytes / replica.sequence_bytes(self._context),
            "max-num-seqs": ranks * replica.max_num_seqs,
            # With long prompts and short replies, requests end as fast as they can be started.
            "": self._steps * model.token_budget / (input_tokens + output_tokens - 1),
        }
        self.most_users = max(1, math.floor(min(self._limits.values())))
        # Throughput may fall again where a step is too large for a CUDA graph.
        sizes = min(self.most_users, ranks * LARGEST_GRAPH), self.most_users
        self.highest_rate, self.best_users = max((self.at(users).rate, users) for users in sizes)

    @property
    def fills_kv_cache(self) -> bool:
        """Whether the highest rate needs all of the KV cache."""
        return self._limits["KV capacity"] < self.best_users + 1

    @property
    def prefill_seconds(self) -> float:
        """The time to prefill one prompt on an idle replica."""
        chunk = Work(0, 0, self._inputs / self.chunks, self._inputs / 2, 1)
        return self.chunks * self.model.seconds(chunk)

    def at(self, users: float) -> Estimate:
        users = min(max(1, users), self.most_users)
        share, mixed, decode = self._steps_at(users)
        slow = self.model.seconds(mixed)
        step = share * slow + (1 - share) * self.model.seconds(decode) if share < 1 else slow
        return Estimate(users / self._steps / step, step, slow, share * slow / step)

    def latency(self, name: str, users: float, deviations: float) -> float:
        """A rough latency in seconds, with arrivals so many standard deviations above the mean."""
        # A burst slows the replies down, so more of them overlap than Poisson's law alone says.
        crowd = users + 1.5 * deviations * math.sqrt(users)
        busy = self.at(crowd)
        steps = self.chunks + (1 + deviations * busy.prefill_share)
        ttft = steps * busy.mixed_step + max(0, crowd - self.most_users) / self.highest_rate
        itl = busy.mixed_step if deviations else busy.step
        whole = ttft + busy.step * self._outputs
        return {"tpot": busy.step, "itl": itl, "e2el": whole}.get(name, ttft)

    def least_latency(self, name: str, users: float) -> float:
        """A latency, in seconds, that no statistic of a simulation is much below."""
        users = min(users, self.most_users)
        decode = self.model.seconds(Work(users, self._context))
        # A reply is held up by the others' prompts, and not by its own.
        tpot = decode + (self.at(users).step - decode) * (1 - 1 / users)
        ttft = self.prefill_seconds
        whole = ttft + tpot * (self._outputs - 1)
        return {"tpot": tpot, "itl": decode, "e2el": whole}.get(name, ttft)

    def users_at(self, rate: float) -> int:
        """The fewest running requests that keep up with this rate, or else the best number."""
        low, high = 0, self.best_users
        while high - low > 1 + high // 50:
            middle = (low + high) // 2
            low, high = (low, middle) if self.at(middle).rate >= rate else (middle, high)
        return high

    def bottleneck(self, users: float) -> str:
        """What limits the replica when this many requests want to run."""
        limit = min(self._limits, key=self._limits.__getitem__)
        if limit and users * 0.9 > self.most_users:
            return limit
        share, *works = self._steps_at(min(users, self.most_users))
        parts = zip(*map(self.model.step, works), strict=True)
        spent = [share * mixed + (1 - share) * decode for mixed, decode in parts]
        return StepTime._fields[spent.index(max(spent))].replace("_", " ").replace("cpu", "CPU")

    def _steps_at(self, users: float) -> tuple[float, Work, Work]:
        """The share of the steps that have prompts in them, such a step, and one without."""
        starts = users / self._steps
        chunks = starts * self.chunks
        share = min(1, chunks)
        decodes = max(0, users - chunks / share)
        tokens = starts * self._inputs / share
        mixed = Work(decodes, self._context, tokens, self._inputs / 2, chunks / share)
        return share, mixed, Work(users, self._context)
