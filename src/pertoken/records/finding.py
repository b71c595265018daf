"""A reason to doubt or act on a run or a host."""

from typing import Literal

from msgspec import Struct

Severity = Literal["info", "warning", "invalid"]
GRAVEST_FIRST = ("invalid", "warning", "info")
Code = Literal[
    # Of a run's requests
    "run-failed",
    "records-damaged",
    "samples-skipped",
    "failed-requests",
    "rate-limited",
    "interrupted",
    "proxy-timeout",
    "client-bound",
    "output-short",
    "output-long",
    "profiled",
    "prompt-drift",
    "buffered-stream",
    "unintended-cache-hits",
    "cache-not-hit",
    "replica-imbalance",
    "queueing",
    "overloaded",
    "not-steady",
    "server-stall",
    "few-samples",
    "tokens-counted-locally",
    "rows-skipped",
    "workload-file",
    "random-weights",
    "synthetic-prompts",
    # Of a comparison
    "unequal-load",
    "version-drift",
    "not-saturated",
    "noisy-repeats",
    "quality-worse",
    # Of the bill
    "unpriced",
    "gpus-unused",
    "gpu-count-assumed",
    # Of the hardware
    "gpu-xid",
    "gpu-reset-failed",
    "gpu-unreachable",
    "gpu-memory-errors",
    "gpu-fabric",
    "gpu-throttled",
    "gpu-power-capped",
    "gpu-shared",
    "gpu-idle",
    "host-bound",
    "gpu-link-degraded",
    "gpu-vfio-risk",
    "kv-exhausted",
    "hardware-mismatch",
    "hardware-unverified",
]


class Finding(Struct, frozen=True):
    code: Code
    severity: Severity
    message: str
    remedy: str
