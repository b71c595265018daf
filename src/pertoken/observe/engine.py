"""Reads a running server's version and metrics. A missing or malformed value is left unknown."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from statistics import fmean

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from pertoken import engines
from pertoken.engines.reported import Metric
from pertoken.http_client import Access, HttpClient
from pertoken.records.run import EngineFacts

# A server that pertoken did not start may be any engine, so every engine's metrics are read.
_SERIES = [item for engine in engines.ENGINES.values() for item in engine.metrics.items()]
_NAMES = {name.partition("/")[0] for _, names in _SERIES for name in names}
_AVERAGED = ("kv_usage", "acceptance_length")
_LENGTH_GAUGES = {
    name for field, names in _SERIES if field == "acceptance_length" for name in names
}
_WANTED_LINE = re.compile(rf"^(?:{'|'.join(_NAMES)})[{{ \t].{{1,8192}}$", re.M)


def describe(url: str, access: Access) -> EngineFacts:
    """Identify the server whose root URL, without /v1, is `url`."""
    server = HttpClient(url, access)
    page = cache(server.json)
    return engines.describe(page, _parse(server.text(engines.metrics_path(page))))


def describe_own(url: str, access: Access) -> EngineFacts:
    """The same for a server that pertoken started, which is also asked once without its key."""
    facts = describe(url, access)
    if "authorization" not in map(str.lower, access.headers):
        return facts
    server, statuses = HttpClient(url, Access()), []
    # An empty request generates nothing. A server may have only one of the endpoints.
    for path in ("/v1/completions", "/v1/chat/completions"):
        with suppress(OSError):
            statuses.append(server.request(path, {})[0])
    return replace(facts, ignores_key={401, 403}.isdisjoint(statuses))


def sample_fields(metrics: str) -> dict[str, float]:
    """The fields of an EngineSample that a page of Prometheus metrics gives."""
    series = defaultdict(list)
    for name, labels, value in _parse(metrics):
        # Each stage of SGLang's pipeline reports the same requests.
        if labels.get("pp_rank", "0") != "0":
            continue
        if name in _LENGTH_GAUGES and not value:  # This rank has not speculated.
            continue
        series[name].append(value)
        series[f"{name}/{labels.get('source') or labels.get('cache_source')}"].append(value)
    # With data parallelism, one server has a series for each of its engine cores.
    return {
        field: fmean(values) if field in _AVERAGED else math.fsum(values)
        for field, names in _SERIES
        if field != "info" and (values := next((series[n] for n in names if n in series), None))
    }


def _parse(metrics: str) -> list[Metric]:
    """Parse line by line, because few lines matter and a malformed one must not hide the rest."""
    found = []
    for line in _WANTED_LINE.findall(metrics):
        with suppress(ValueError, IndexError, OverflowError):
            for family in text_string_to_metric_families(line):
                found += [Metric(*one[:3]) for one in family.samples if 0 <= one.value < 2**63]
    return found
