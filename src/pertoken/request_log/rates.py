"""The rate of requests by hour of the day, from their times."""

import math
from collections import Counter
from datetime import UTC, datetime, tzinfo
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

_HOUR = 3600
# Less of an hour than this, at either end of a log, says too little about that hour's rate.
_ENOUGH = _HOUR / 2


class Rates(NamedTuple):
    """Requests a second."""

    hourly: tuple[float, ...]
    peak: float
    # When the busiest hour began. None if the log is too short to have one.
    peak_hour: datetime | None
    # How many hours of the day the log covers. The others are given the mean of these.
    hours: int


class Arrivals:
    """Counts requests by the minute, so that its memory does not grow with their number."""

    def __init__(self) -> None:
        self.minutes: Counter[int] = Counter()
        self.first, self.last = math.inf, -math.inf
        # The most by which a request was earlier than one before it.
        self.disorder = 0.0

    def add(self, time: float) -> None:
        self.minutes[int(time // 60)] += 1
        self.disorder = max(self.disorder, self.last - time)
        self.first, self.last = min(self.first, time), max(self.last, time)

    @property
    def seconds(self) -> float:
        return max(0.0, self.last - self.first)

    @property
    def longest_pause(self) -> float:
        return 60 * max((b - a for a, b in pairwise(sorted(self.minutes))), default=0)

    def rates(self, zone: tzinfo | None) -> Rates:
        """Without a zone, the times are not dates, and the first request is taken as midnight."""
        if self.seconds < _HOUR:
            # N requests have N - 1 gaps between them.
            rate = (self.minutes.total() - 1) / self.seconds
            return Rates((rate,) * 24, rate, None, 0)
        offset = datetime.fromtimestamp(self.first, zone).utcoffset() if zone else None
        shift = -(self.first // 60 * 60) if offset is None else offset.total_seconds()
        counts = Counter[int]()
        for minute, requests in self.minutes.items():
            counts[int((minute * 60 + shift) // _HOUR)] += requests
        covered = self._covered(counts, shift)
        peak, busiest = max((n / covered.get(hour, _HOUR), -hour) for hour, n in counts.items())
        requests_by, seconds_by = [0] * 24, [0.0] * 24
        for hour, seconds in covered.items():
            requests_by[hour % 24] += counts[hour]
            seconds_by[hour % 24] += seconds
        known = {hour: requests_by[hour] / total for hour, total in enumerate(seconds_by) if total}
        hourly = tuple(known.get(hour, fmean(known.values())) for hour in range(24))
        began = datetime.fromtimestamp(-busiest * _HOUR - shift, zone or UTC)
        return Rates(hourly, peak, began, len(known))

    def _covered(self, counts: Counter[int], shift: float) -> dict[int, float]:
        """The seconds that the log covers of each hour, where they are enough."""
        first, last = min(counts), max(counts)
        covered = dict.fromkeys(range(first, last + 1), float(_HOUR))
        covered[first] = _HOUR - (self.first + shift) % _HOUR
        # The log is taken to go on for one more gap after its last request.
        gaps = max(1, counts[last] - 1)
        covered[last] = min(_HOUR, (self.last + shift) % _HOUR * (gaps + 1) / gaps)
        return {hour: seconds for hour, seconds in covered.items() if seconds >= _ENOUGH}
