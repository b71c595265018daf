"""Runs a load against the simulator's scheduler in virtual time, so ten minutes take seconds.

The arrivals, the first replies of a steady run and its window come from pertoken's own code. Only
the sockets are left out.
"""

import bisect
import itertools
import math
import random
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from pertoken import catalog
from pertoken.engines.options import EngineOptions
from pertoken.load.schedule import arrival_times
from pertoken.load.steady import OPENING_GROUPS, SNAPSHOT_SECONDS
from pertoken.load.window import InFlight, Snapshot, WindowTracker, opening_output
from pertoken.planner.constants import fitted
from pertoken.planner.replica import Replica
from pertoken.planner.scheduler import Generation, Scheduler
from pertoken.planner.shape import read_shape
from pertoken.planner.step import StepModel
from pertoken.records.request import ClientFacts, Request

# Layers, hidden size, attention heads and MLP size.
QWEN3 = {"4B": (36, 2560, 32, 9728), "8B": (36, 4096, 32, 12288)}
QWEN3 |= {"14B": (40, 5120, 40, 17408), "32B": (64, 5120, 64, 25600)}
LOG_NORMAL_SIGMA = 0.7
# A log-normal length is cut at this many times its mean.
LONGEST = 5
TOKENS_PER_CHUNK = 8


@dataclass(frozen=True)
class Setup:
    size: str
    gpu: str
    input_tokens: int
    output_tokens: int
    log_normal: bool = False
    max_num_seqs: int | None = None

    def __str__(self):
        lengths = f"{self.input_tokens}/{self.output_tokens}{' log-normal' * self.log_normal}"
        slots = f", {self.max_num_seqs} slots" if self.max_num_seqs else ""
        return f"{self.size} on {self.gpu}{slots}, {lengths}"

    @property
    def config(self):
        layers, hidden, heads, mlp = QWEN3[self.size]
        config = {"model_type": "qwen3", "num_hidden_layers": layers, "hidden_size": hidden}
        config |= {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
        config |= {"intermediate_size": mlp, "vocab_size": 151936, "max_position_embeddings": 40960}
        return config

    @property
    def replica(self):
        options = EngineOptions(max_num_seqs=self.max_num_seqs)
        return Replica(
            read_shape(self.config, self.size), catalog.require(self.gpu), options=options
        )

    def lengths(self, seed):
        rng = random.Random(f"lengths {seed}")

        def draw(mean):
            factor = rng.lognormvariate(-(LOG_NORMAL_SIGMA**2) / 2, LOG_NORMAL_SIGMA)
            return max(2, round(mean * min(factor, LONGEST))) if self.log_normal else mean

        while True:
            yield draw(self.input_tokens), draw(self.output_tokens)


@dataclass(eq=False)
class _Sent:
    number: int
    sent: float
    planned: float | None
    generation: Generation
    # The step in which it got its first token, and when that ended.
    first_step: int | None = None
    first: float | None = None


class VirtualRun:
    """One run. `slowdown` stretches every step, as a slower start of the servers would."""

    def __init__(self, setup, load, seed, plan=None, slowdown=1.0):
        self.requests, self.now = [], 0.0
        self._load, constants = load, replace(fitted().constants, slowdown=slowdown)
        self._scheduler = Scheduler(StepModel(setup.replica, constants))
        self._lengths, self._numbers = setup.lengths(seed), itertools.count()
        self._in_flight, self._waiting = {}, []
        # How many steps had been taken at each of these times.
        self._steps, self._times = [0], [0.0]
        self._tracker = plan and WindowTracker(load, plan)
        self._users = plan.opening_users(load) if plan else 0
        self._unopened, self._group = list(range(self._users)), set()
        self._opened = None if plan else 0.0
        self._left = math.inf if plan else load.requests
        times = arrival_times(load, load.requests, seed, plan, setup.lengths(seed))
        self._arrivals = times if load.rate else iter(())
        self._next_arrival = next(self._arrivals, math.inf)
        if not (plan or load.rate):
            for _ in range(load.concurrency):
                self._send(0.0)

    def run(self, give_up=lambda run: False):
        next_snapshot = 0.0
        while self._in_flight or self._tracker or self._next_arrival < math.inf:
            self._send_due()
            self._step()
            if self.now >= next_snapshot and self._opened is not None:
                next_snapshot = self.now + SNAPSHOT_SECONDS
                if give_up(self) or (self._tracker and self._tracker.update(self._snapshot())):
                    break
        for sent in self._in_flight.values():
            self.requests.append(self._record(sent, cancelled=True))
        return self

    @property
    def client(self):
        window = self._tracker.window if self._tracker else None
        return ClientFacts(started=0.0, ended=self.now, window=window)

    def waiting_longer_than(self, seconds):
        return sum(self.now - sent.sent > seconds for sent in self._waiting)

    def _send_due(self):
        if self._opened is None and not any(sent.number in self._group for sent in self._waiting):
            size = math.ceil(self._users / OPENING_GROUPS)
            group, self._unopened = self._unopened[:size], self._unopened[size:]
            self._group = {self._send(self.now, user=user) for user in group}
            self._opened = None if group else self.now
        while self._opened is not None and (due := self._opened + self._next_arrival) <= self.now:
            self._send(due, planned=due)
            self._next_arrival = next(self._arrivals, math.inf)

    def _send(self, time, planned=None, user=None):
        inputs, outputs = next(self._lengths)
        outputs = outputs if user is None else opening_output(outputs, user, self._users)
        sent = _Sent(next(self._numbers), time, planned, Generation(inputs, outputs))
        self._scheduler.submit(sent.generation, time)
        self._in_flight[sent.generation] = sent
        self._waiting.append(sent)
        self._left -= 1
        return sent.number

    def _step(self):
        due = math.inf if self._opened is None else self._opened + self._next_arrival
        scheduler = self._scheduler
        if not (scheduler.running or scheduler.waiting):
            queued = scheduler.incoming[0].queued if scheduler.incoming else math.inf
            if queued > self.now:
                self.now = min(due, queued, self.now + SNAPSHOT_SECONDS)
                self._mark(0)
                return
        batch = scheduler.next_batch(self.now, SNAPSHOT_SECONDS)
        steps = max(1, math.ceil(min(batch.repeats, (due - self.now) / batch.seconds)))
        self.now += steps * batch.seconds
        ended = scheduler.finish(batch, steps, self.now)
        self._mark(steps)
        if batch.chunks:
            for sent in (sent for sent in self._waiting if sent.generation.generated):
                sent.first_step, sent.first = self._steps[-1], self.now
            self._waiting = [sent for sent in self._waiting if sent.first is None]
        for generation in ended:
            self._finish(self._in_flight.pop(generation))

    def _mark(self, steps):
        self._steps.append(self._steps[-1] + steps)
        self._times.append(self.now)

    def _finish(self, sent):
        self.requests.append(request := self._record(sent))
        if self._tracker:
            self._tracker.add(request)
        if not self._load.rate and self._left > 0:
            self._send(self.now)

    def _snapshot(self):
        requests = [
            InFlight(sent.number, sent.sent, sent.first and sent.first - sent.sent)
            for sent in self._in_flight.values()
        ]
        return Snapshot(self.now, requests, self._opened)

    def _record(self, sent, cancelled=False):
        generation, times = sent.generation, {}
        self._scheduler.count_tokens(generation)
        if sent.first is not None:
            times = {"ttft": sent.first - sent.sent, "e2el": self.now - sent.sent}
            times["gaps_us"] = self._gaps_us(sent, generation.generated)
        counts = {"input_tokens": generation.prompt_tokens, "output_tokens": generation.generated}
        return Request(
            index=sent.number,
            sent=sent.sent,
            ended=self.now,
            planned=sent.planned,
            asked_input_tokens=generation.prompt_tokens,
            asked_output_tokens=generation.max_tokens,
            cancelled=cancelled,
            **times,
            **({} if cancelled else counts),
        )

    def _gaps_us(self, sent, tokens):
        """Its tokens are spread evenly over the steps since its first, several to a chunk."""
        chunks = min(tokens, 1 + math.ceil(tokens / TOKENS_PER_CHUNK))
        since = bisect.bisect_left(self._steps, sent.first_step)
        steps = np.linspace(sent.first_step, self._steps[-1], chunks)
        times = np.interp(steps, self._steps[since:], self._times[since:])
        return np.rint(np.diff(times) * 1e6).astype(int).tolist()
