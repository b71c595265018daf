"""When it is sent."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from pertoken.errors import InputError
from pertoken.spec import limits
from pertoken.spec.values import Count, Natural, Positive, Rate, Repeats, Seconds, Spec, Users

FEWEST_REQUESTS = 16
_REQUESTS_PER_USER = 4
# A sustained rate is at most this share of a closed loop's throughput, or no backlog would clear.
HIGHEST_SHARE = 0.95


class Ramp(Spec, frozen=True, kw_only=True):
    """A rate that changes during the run."""

    start: Rate
    """The rate at the first request, in requests a second."""
    end: Rate
    """The rate at the last request, in requests a second."""
    strategy: Literal["linear", "exponential"] = "linear"
    """How the rate moves from one to the other."""


class Load(Spec, frozen=True, kw_only=True):
    """When requests are sent. With no concurrency, rate, ramp or trace times, they are all sent at
    once, in a burst."""

    concurrency: Users | None = None
    """The most requests in flight. Without a rate, it is the number of users in a closed loop. With
    `auto`, pertoken searches for the highest number that meets the SLO."""
    rate: Rate | None = None
    """Requests a second. With `auto`, pertoken searches for the highest rate that meets the SLO.
    `inf` is the same as no rate."""
    arrivals: Literal["poisson", "constant", "gamma", "trace"] = "poisson"
    """How the gaps between requests are drawn. `trace` sends each row of a trace at its own
    time."""
    burstiness: Positive = 1.0
    """The shape of `gamma` arrivals. 1 is Poisson, and less is burstier."""
    ramp: Ramp | None = None
    """A changing rate, in place of `rate`."""
    time_scale: Positive = 1.0
    """Multiplies a trace's times: 0.5 replays it twice as fast."""
    requests: Count | None = None
    """How many requests to send. With neither this nor `duration`, a whole run sends four times the
    concurrency (at least 16), a minute at the rate, a burst of 100, or the whole trace."""
    duration: Seconds | None = None
    """How long to send for."""
    steady: bool = False
    """Whether to measure only a window in steady state, after the load has ramped up. `requests` or
    `duration` is then the window's size. Default: `true` for a concurrency or a rate with neither
    of those keys, unless the workload is a trace, has conversations or runs out of rows."""
    warmup: Natural | None = None
    """How many requests are sent first, and not measured. Default: a few waves with short
    replies."""
    repeats: Repeats = 1
    """How many runs are made on each start of the servers, each with its own seed."""
    workers: Annotated[Count, Meta(extra={"range": (1, limits.MOST_WORKERS)})] = 1
    """How many processes send the load. Default: `auto`, which chooses by the load."""
    stall_limit: Seconds = 3600.0
    """A request fails after this long without a token."""

    def __post_init__(self) -> None:
        if bool(self.rate) + bool(self.ramp) + (self.arrivals == "trace") > 1:
            raise InputError("a rate, a ramp and a trace's times each set the pace; give only one")
        if self.duration == 0 or self.stall_limit == 0:
            raise InputError("a duration or a stall limit must be longer than 0 s")
        if self.duration and not (self.paced or self.concurrency or self.requests):
            raise InputError("a duration needs a concurrency or a rate beside it")
        if self.steady and not self.can_be_steady:
            raise InputError(
                "a steady load needs a concurrency or a fixed rate; a burst, a ramp and a trace's "
                "times have no steady state"
            )

    def check_in_flight(self) -> None:
        """Refuse a load that would have more requests in flight than a client can hold."""
        counted = self.requests if self.requests and not self.steady else math.inf
        if self.concurrency or counted <= limits.MOST_CONCURRENCY:
            return
        if self.requests and not self.paced:
            raise InputError(
                f"a burst sends all its requests at once, and is limited to "
                f"{limits.MOST_CONCURRENCY:,}; give a concurrency or a rate"
            )
        rates = (self.ramp.start, self.ramp.end) if self.ramp else (self.rate or 0,)
        if max(rates) > limits.MOST_UNBOUNDED_RATE:
            raise InputError(
                f"a rate is limited to {limits.MOST_UNBOUNDED_RATE:,} requests a second, unless a "
                "concurrency or a number of requests bounds what is in flight"
            )

    @property
    def can_be_steady(self) -> bool:
        return bool(self.rate or (self.concurrency and not self.paced))

    @property
    def needs_steady_state(self) -> bool:
        """Whether a study would make it steady by default."""
        return self.can_be_steady and not (self.steady or self.requests or self.duration)

    @property
    def paced(self) -> bool:
        """Whether requests have times of their own to leave at."""
        return bool(self.rate or self.ramp) or self.arrivals == "trace"


def closed_loop_requests(concurrency: int) -> int:
    """How many requests a closed loop sends if nothing else sets its length."""
    return max(FEWEST_REQUESTS, _REQUESTS_PER_USER * concurrency)
