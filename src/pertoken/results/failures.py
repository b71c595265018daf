"""Findings about failed requests: how many, why, and what to change."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from pertoken.records.finding import Finding, Severity
from pertoken.results import refused_fields
from pertoken.results.request_table import FailedRequest
from pertoken.results.row import Row
from pertoken.spec.workload import Workload
from pertoken.units import time_text

RATE_LIMITED = "HTTP 429"
_MOST_FAILED_SHARE = 0.01
_LONGEST_EXAMPLE = 200
_REMEDY = "Find the cause in the server's log. If it was overloaded, lower the load."
_RATE_LIMIT_REMEDY = (
    "Lower --request-rate or --max-concurrency (`load` in a study) to stay within the quota, or "
    "have the quota raised."
)
_KEY_REMEDY = "Check the API key (OPENAI_API_KEY for bench), and that it may use this model."
# A load cannot cause these.
_REMEDY_OF = {
    "HTTP 401": _KEY_REMEDY,
    "HTTP 403": _KEY_REMEDY,
    "HTTP 404": "Check the URL, the names of the model and its adapters, and that the server has "
    "this endpoint.",
}
_PROXY_REMEDY = "Raise the proxy's read timeout (proxy_read_timeout in NGINX), or lower the load."
_GATEWAY_TIMEOUTS = ("HTTP 504", "HTTP 524")
_USUAL_TIMEOUT_SECONDS = (30, 60, 100, 120, 300, 600, 900, 1800, 3600)


def of_requests(
    workload: Workload, row: Row, every: list[FailedRequest], measured: list[FailedRequest]
) -> Iterator[Finding]:
    """`every` also has the failures outside a steady run's window."""
    yield from counted(row, measured, _remedy(workload, measured))
    inside = set(measured)
    if outside := [each for each in every if each not in inside]:
        message = (
            f"{len(outside):,} requests failed before or after the measured window, and no figure "
            f"counts them.{_commonest_errors(outside)}"
        )
        if all(each.cause == RATE_LIMITED for each in outside):
            yield Finding("rate-limited", "warning", message, _RATE_LIMIT_REMEDY)
        else:
            yield Finding("failed-requests", "warning", message, _remedy(workload, outside))
    yield from _proxy_timeout(measured)


def of_import(row: Row) -> Iterator[Finding]:
    yield from counted(row)
    yield from _imported_proxy_timeout(row)


def counted(
    row: Row, failures: Sequence[FailedRequest] = (), remedy: str = _REMEDY
) -> Iterator[Finding]:
    """The failures that a row counts. `failures` supplies examples of their errors."""
    failed, limited = row.failed or 0, row.rate_limited or 0
    sent = failed + (row.completed or 0)

    def severity(count: int) -> Severity:
        return "invalid" if count / sent > _MOST_FAILED_SHARE else "warning"

    if limited:
        example = _commonest_errors([each for each in failures if each.cause == RATE_LIMITED])
        message = (
            f"{limited:,} of {sent:,} requests hit a rate limit ({limited / sent:.2%}), so the "
            f"figures show the quota, not the server's capacity.{example}"
        )
        yield Finding("rate-limited", severity(limited), message, _RATE_LIMIT_REMEDY)
    if failed > limited:
        message = (
            f"{failed:,} of {sent:,} requests failed ({failed / sent:.2%}), and the latencies "
            f"leave them out.{_commonest_errors(failures)}"
        )
        yield Finding("failed-requests", severity(failed), message, remedy)


def _remedy(workload: Workload, failures: list[FailedRequest]) -> str:
    errors = {each.error for each in failures if each.cause in ("HTTP 400", "HTTP 422")}
    remedies = {_REMEDY_OF.get(each.cause, _REMEDY) for each in failures}
    usual = remedies.pop() if len(remedies) == 1 else _REMEDY
    return refused_fields.remedy(workload, errors) or usual


def _commonest_errors(failures: Sequence[FailedRequest]) -> str:
    examples = {
        each.cause: each.error[:_LONGEST_EXAMPLE].removeprefix(each.cause).lstrip(": ").rstrip()
        for each in reversed(failures)
    }
    return "".join(
        f" {count:,}× {cause}" + (f": {examples[cause].rstrip('.')}." if examples[cause] else ".")
        for cause, count in Counter(each.cause for each in failures).most_common(3)
    )


def _proxy_timeout(failures: list[FailedRequest]) -> Iterator[Finding]:
    refused = [each.silence for each in failures if each.cause in _GATEWAY_TIMEOUTS]
    # Once a reply has begun, a proxy can only close it, which it does after whole seconds.
    cut = [each.silence for each in failures if each.cause == "truncated"]
    timed = [
        seconds for seconds in cut if seconds > 0.9 and -0.02 < seconds - round(seconds) < 0.06
    ]
    if refused:
        evidence = f"{len(refused):,} requests got a gateway timeout after"
    elif len(timed) >= max(2, 0.8 * len(cut)) and max(timed) - min(timed) < 0.5:
        evidence = f"{len(timed):,} replies were cut off, each after a silence of"
    else:
        return
    waited = time_text(float(np.median(refused or timed)))
    message = f"{evidence} {waited}. The slowest requests are missing from the latencies."
    yield Finding("proxy-timeout", "invalid", message, _PROXY_REMEDY)


def _imported_proxy_timeout(row: Row) -> Iterator[Finding]:
    p99 = (row.p99_ttft_ms or 0) / 1000
    for timeout in _USUAL_TIMEOUT_SECONDS:
        if row.failed and 0.97 <= p99 / timeout <= 1.001:
            message = (
                f"{row.failed:,} requests were lost, and P99 TTFT is {p99:,.1f} s, just under a "
                f"usual timeout of {timeout:,} s. A proxy probably cut the slower ones."
            )
            yield Finding("proxy-timeout", "invalid", message, _PROXY_REMEDY)
