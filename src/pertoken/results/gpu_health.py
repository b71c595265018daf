"""Judges what the driver says of a GPU's memory, NVLink fabric and need for recovery.

NVML and nvidia-smi both give a GpuHealth, so a study and `doctor` judge by the same rules.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pertoken.records.finding import Code, Severity
from pertoken.records.machine import GpuHealth
from pertoken.units import counted

RESET = "Stop its work, and reset it with `nvidia-smi --gpu-reset`, or restart the host."
REPLACE = "Have the GPU checked by its supplier."
_START_FABRIC = (
    "Check `systemctl status nvidia-fabricmanager`: it must run, at the driver's version. On a "
    "host that has just started, wait a minute. In a VM, ask the host's operator."
)
_CHECK_FABRIC = "See the Fabric Manager's log and `nvidia-smi nvlink -s`."
# From this many retired pages, a GPU meets NVIDIA's conditions for a replacement.
_MOST_RETIRED_PAGES = 60


class Problem(NamedTuple):
    code: Code
    severity: Severity
    # A predicate, whose subject is the GPU.
    words: str
    remedy: str


def problems(health: GpuHealth) -> list[Problem]:
    return [*_recovery(health), *_memory(health), *_fabric(health)]


def all_faults(health: GpuHealth) -> str | None:
    faults = [f"it {each.words}" for each in problems(health) if each.severity == "invalid"]
    return "; ".join(faults) or None


def fault(health: GpuHealth) -> str | None:
    """Why no replica may be given this GPU.

    Work still runs after a contained ECC error, with a pending row remap, and on a fabric that is
    up but rated unhealthy. Someone who rents the GPU often cannot reset it.
    """
    rest = replace(health, volatile_uncorrectable=0, remap_pending=False, fabric_health=None)
    return all_faults(rest)


def _recovery(health: GpuHealth) -> Iterator[Problem]:
    if action := re.search("reboot|reset", (health.recovery_action or "").lower()):
        words = f"needs recovery: its driver asks for a {action[0]}"
        remedy = "Restart the host." if action[0] == "reboot" else RESET
        yield Problem("gpu-unreachable", "invalid", words, remedy)
    if health.compute_prohibited:
        remedy = "Allow work with `nvidia-smi --compute-mode=DEFAULT`."
        words = "has a compute mode that prohibits all work"
        yield Problem("gpu-unreachable", "invalid", words, remedy)


def _memory(health: GpuHealth) -> Iterator[Problem]:
    """All the signs make one problem. Those that a reset cannot clear come first."""
    pages, errors = health.retired_pages, _errors(health.volatile_uncorrectable)
    signs = (
        (health.remap_failed, "could not remap a failed row of its memory", REPLACE),
        (health.unrepairable, "has memory that cannot be repaired", REPLACE),
        (health.sram_threshold_exceeded, "is over its threshold of SRAM errors", REPLACE),
        (pages >= _MOST_RETIRED_PAGES, f"has retired {pages:,} pages of memory", REPLACE),
        (health.volatile_uncorrectable, f"has had {errors} since the driver was loaded", RESET),
        (health.remap_pending, "has a pending row remap", RESET),
        (health.retirement_pending, "has a pending page retirement", RESET),
        (health.repair_pending, "has a pending channel or TPC repair", RESET),
    )
    if found := [(words, remedy) for shown, words, remedy in signs if shown]:
        all_words = ", and ".join(words for words, _ in found)
        yield Problem("gpu-memory-errors", "invalid", all_words, found[0][1])
    elif health.aggregate_uncorrectable:
        words = f"has had {_errors(health.aggregate_uncorrectable)} in its life, with no repair due"
        remedy = "No action is needed, unless the count grows."
        yield Problem("gpu-memory-errors", "info", words, remedy)


def _errors(count: int) -> str:
    return counted(count, "uncorrectable ECC error")


def _fabric(health: GpuHealth) -> Iterator[Problem]:
    state, rating = (health.fabric_state or "").lower(), (health.fabric_health or "").lower()
    # The status means nothing until the GPU's registration with the fabric has completed.
    waiting = health.fabric_state if state in ("not started", "in progress") else None
    if why := health.fabric_error if state == "completed" else waiting:
        words = f'has an NVLink fabric that is not ready ("{why}"): CUDA will fail with error 802'
        yield Problem("gpu-fabric", "invalid", words, _START_FABRIC)
    elif rating == "unhealthy":
        yield Problem("gpu-fabric", "invalid", "has an unhealthy NVLink fabric", _CHECK_FABRIC)
    elif rating in ("limited capacity", "degraded"):
        words = "has an NVLink fabric with reduced bandwidth"
        yield Problem("gpu-fabric", "warning", words, _CHECK_FABRIC)
    elif state not in ("completed", "not supported", "n/a", ""):
        words = f'has an NVLink fabric in an unknown state ("{health.fabric_state}")'
        yield Problem("gpu-fabric", "warning", words, _CHECK_FABRIC)
