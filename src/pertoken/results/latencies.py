"""Keeps a run's latencies, so that percentiles and goodput can be computed again over repeats."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from pertoken.results.intervals import percentile
from pertoken.results.metrics import PER_REQUEST, PERCENTILES
from pertoken.results.request_table import Floats, RequestTable, known
from pertoken.spec.report_settings import LATENCIES, LIMITS, SPECIAL_LATENCIES, latency_limits

_GAP_QUANTILES, _POOLED_GAPS = 2001, 50_000


class Latencies(Struct, frozen=True):
    # Seconds, as packed doubles. There is one for each request, which may be NaN, except that
    # "itl" has evenly spaced quantiles of all the gaps.
    packed: dict[str, bytes] = {}
    gaps: int = 0

    @classmethod
    def of(cls, table: RequestTable) -> "Latencies":
        found = {name: table.latency(name) for name in (*PER_REQUEST, *SPECIAL_LATENCIES)}
        ranks = np.linspace(0, len(table.gaps_us) - 1, min(len(table.gaps_us), _GAP_QUANTILES))
        found["itl"] = np.sort(table.gaps_us)[ranks.round().astype(np.intp)].astype(float) / 1e6
        kept = (name for name in found if name in LATENCIES or len(known(found[name])))
        kept = (name for name in kept if table.generates or name.endswith("e2el"))
        return cls({name: found[name].tobytes() for name in kept}, len(table.gaps_us))

    def __getitem__(self, name: str) -> Floats:
        return np.frombuffer(self.packed.get(name, b""))

    def share_within(self, limits: Mapping[str, float]) -> float | None:
        """The share of requests that kept every limit on TTFT, TPOT and E2EL, if there is one.

        Limits are in seconds, and are keyed like "ttft" or "p99_ttft".
        """
        per_request: dict[str, float] = {}
        for key, limit in latency_limits(limits).items():
            if (name := key.split("_", 1)[-1]) in PER_REQUEST and name in self.packed:
                # Of a median and a P99 limit, the wider one is meant for every request.
                per_request[name] = max(limit, per_request.get(name, 0))
        if not per_request:
            return None
        # A reply that is too short to have a TPOT has NaN, which exceeds no limit.
        late = np.any([self[name] > limit for name, limit in per_request.items()], axis=0)
        return int(np.count_nonzero(~late)) / max(late.size, 1)


def pooled(repeats: Sequence[Latencies], failed_share: float = 0) -> dict[str, float]:
    """Percentiles over the requests of all repeats, under row keys. Imports have none.

    With `failed_share`, they are as an SLO sees them: failed requests rank above all the others,
    and enter a mean as the slowest one.
    """
    found = {}
    for name, ordered in _merged(repeats):
        for statistic, percent in PERCENTILES.items():
            if f"{statistic}_{name}" in LIMITS:
                rank = min(percent / (1 - failed_share), 100)
                found[f"{statistic}_{name}_ms"] = percentile(ordered, rank) * 1000
        if failed_share and name in PER_REQUEST:
            mean = (1 - failed_share) * ordered.mean() + failed_share * ordered[-1]
            found[f"mean_{name}_ms"] = float(mean) * 1000
    if tpot := found.get("median_tpot_ms"):
        found["tokens_per_s_per_user"] = 1000 / tpot
    return found


def _merged(repeats: Sequence[Latencies]) -> Iterator[tuple[str, Floats]]:
    if not all(each.packed for each in repeats):
        return
    scale = min(1, _POOLED_GAPS / max(sum(each.gaps for each in repeats), 1))
    for name in (*LATENCIES, *SPECIAL_LATENCIES):
        parts = [each[name] for each in repeats]
        if name == "itl":
            parts = [_resampled(each[name], round(each.gaps * scale)) for each in repeats]
        if len(ordered := known(np.concatenate(parts))):
            yield name, ordered


def _resampled(quantiles: Floats, count: int) -> Floats:
    return quantiles[np.linspace(0, len(quantiles) - 1, count).round().astype(np.intp)]
