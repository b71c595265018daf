"""Collects evidence from this machine or from saved files, and turns it into a HostReport."""

import os
import resource
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace

from pertoken import files, hub
from pertoken.doctor import diagnosis, kernel_log, pci, smi, smi_errors, topology
from pertoken.doctor.diagnosis import Evidence
from pertoken.doctor.host_report import (
    GpuDetails,
    HostFinding,
    HostReport,
    ReadinessCheck,
    health_findings,
)
from pertoken.engines import ENGINES
from pertoken.errors import InputError
from pertoken.observe import inventory
from pertoken.observe.machine import find_program, free_gib
from pertoken.records.machine import Gpu
from pertoken.results import faults

_SMI_SIZE_LIMIT = 16 * files.MIB
_NEEDS_ROOT = "run as root to include it"
# A thousand requests need four sockets each, if a load balancer is between client and server.
_ENOUGH_FILES = 4096
_ENOUGH_SHARED_GIB = 1
_ENOUGH_DISK_GIB = 20


def examine(disk: Path = Path()) -> HostReport:
    """Examine this machine. `disk` is the folder whose free space is checked."""
    evidence = Evidence(live=True)
    # The log is read first, because probing a failed GPU can hang the host.
    if log := kernel_log.read_live():
        evidence.log = log
    else:
        why = _NEEDS_ROOT if os.geteuid() else "it is hidden, as in most containers"
        evidence.unchecked.append(f"The kernel log, for Xids and failed resets: {why}.")
    try:
        evidence.devices = pci.scan(pci.SYSFS)
    except InputError:
        evidence.unchecked.append("PCI devices, IOMMU groups and ACS: /sys shows no PCI bus here.")
    _query_nvml(evidence)
    evidence.readiness += readiness_checks(disk)
    return _report(socket.gethostname(), evidence)


def examine_saved(
    log: Path | None = None, sysfs: Path | None = None, outputs: Sequence[Path] = ()
) -> HostReport:
    """Examine only these files, which may come from another host. `outputs` are nvidia-smi's."""
    evidence = Evidence(live=False)
    if log:
        evidence.log = kernel_log.read_saved(log)
    if sysfs:
        evidence.devices = pci.scan(sysfs)
    queries = [_read_smi_file(path, evidence) for path in outputs]
    for given, what in (
        (log, "The kernel log, for Xids and failed resets: give --kernel-log."),
        (sysfs, "Whether each GPU responds on the bus: give --sysfs."),
        (any(queries), "Memory errors, throttling and links: give --nvidia-smi the output of -q."),
    ):
        evidence.unchecked += [] if given else [what]
    return _report("saved evidence", evidence)


def _read_smi_file(path: Path, evidence: Evidence) -> bool:
    """Returns whether the file describes the GPUs' state, and not only their links."""
    text = files.read_text(path, _SMI_SIZE_LIMIT)
    with files.located(path):
        output, links = smi.parse(text), topology.parse_matrix(text)
    if output is None and links is None:
        start = text.strip()[:60].partition("\n")[0]
        raise InputError(
            f"{path}: expected the whole output of `nvidia-smi -q -x`, `-q` or `topo -m`, but "
            + (f"the file begins {start!r}" if start else "the file is empty")
        )
    evidence.links = links or evidence.links
    if output:
        known = {gpu.address for gpu in evidence.gpus}
        evidence.gpus += (gpu for gpu in output.gpus if not gpu.address or gpu.address not in known)
        evidence.findings += output.findings
        evidence.unchecked += (f"{path} {gap}" for gap in output.gaps)
        if output.driver:
            evidence.readiness.append(ReadinessCheck("driver", "ok", output.driver))
    return output is not None


def _query_nvml(evidence: Evidence) -> None:
    found = inventory.detect()
    detail = found.driver or found.error or "no NVIDIA driver is loaded; only CPU engines can run"
    evidence.readiness.append(ReadinessCheck("driver", "ok" if found.driver else "absent", detail))
    evidence.gpus += map(_details, found.gpus)
    for card, gpu in {gpu.card: gpu for gpu in found.gpus}.items():
        if health := found.health.get(card):
            evidence.findings += health_findings(health, gpu.pci_address)
        elif gpu.fault:
            evidence.findings.append(_unusable(gpu))
    evidence.unchecked += (f"{why}." for why in found.unchecked)
    if found.error:
        evidence.findings.append(smi_errors.no_gpu(found.error))
    elif found.driver and not found.gpus:
        evidence.findings.append(smi_errors.no_gpu("NVML found no devices"))
    elif not found.hung and (found.gpus or shutil.which("nvidia-smi")):
        _query_smi(evidence)


def _query_smi(evidence: Evidence) -> None:
    why = "nvidia-smi failed" if shutil.which("nvidia-smi") else "nvidia-smi is not on PATH"
    output = links = None
    try:
        output = smi.parse(inventory.nvidia_smi("-q", "-x", check=False))
        links = topology.parse_matrix(inventory.nvidia_smi("topo", "-m"))
    except (TimeoutError, InputError) as error:
        why = f"from nvidia-smi, {error}"
    if output:
        evidence.findings += output.findings
    if not output or (evidence.gpus and not output.gpus):
        evidence.unchecked.append(f"Throttling and PCIe links: {why}.")
    if links is None and len({gpu.address for gpu in evidence.gpus}) > 1:
        evidence.unchecked.append(f"NVLink: {why}.")
    evidence.links = links or {}


def readiness_checks(disk: Path) -> list[ReadinessCheck]:
    """Whether this machine has what a study may need. Programs are looked for, not started."""
    engines = (engine for engine in ENGINES.values() if engine.programs)
    shared = "tensor parallel needs more (a container's --shm-size sets it)"
    models = hub.cache_folder()
    return [
        *(_installed(e.title, e.programs, e.install_hint, e.package) for e in engines),
        _installed("NGINX", ["nginx"], "it balances the load over several replicas"),
        _installed("containers", ["docker", "podman"], "only a host's `runtime` needs one"),
        _open_files(),
        _free_space("shared memory", Path("/dev/shm"), _ENOUGH_SHARED_GIB, shared),
        _free_space("disk for results", disk, 1, "a long run may fill it"),
        _free_space("disk for models", models, _ENOUGH_DISK_GIB, "set HF_HOME to a larger disk"),
    ]


def _installed(name: str, programs: Sequence[str], hint: str, package: str = "") -> ReadinessCheck:
    found = [find_program(program, str(Path(sys.executable).parent)) for program in programs]
    with suppress(metadata.PackageNotFoundError):
        found.append(package and f"{package} {metadata.version(package)}")
    if any(found):
        return ReadinessCheck(name, "ok", ", ".join(filter(None, found)))
    return ReadinessCheck(name, "absent", f"no {' or '.join(programs)} on PATH; {hint}")


def _open_files() -> ReadinessCheck:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY:
        return ReadinessCheck("open files", "ok", "no hard limit")
    detail = f"{hard:,}" if soft == hard else f"{soft:,}, which a run can raise to {hard:,}"
    if hard < _ENOUGH_FILES:
        hint = "a high concurrency needs more (ulimit -Hn)"
        return ReadinessCheck("open files", "low", f"{detail}; {hint}")
    return ReadinessCheck("open files", "ok", detail)


def _free_space(name: str, folder: Path, enough_gib: float, hint: str) -> ReadinessCheck:
    if (free := free_gib(folder)) is None:
        return ReadinessCheck(name, "absent", f"{folder} does not respond")
    detail = f"{free:,.{1 if free >= 1 else 2}f} GiB free for {folder.absolute()}"
    if free < enough_gib:
        return ReadinessCheck(name, "low", f"{detail}; {hint}")
    return ReadinessCheck(name, "ok", detail)


def _details(gpu: Gpu) -> GpuDetails:
    return GpuDetails(
        address=gpu.pci_address,
        name=f"{gpu.name} MIG {gpu.mig_profile}" if gpu.mig_profile else gpu.name,
        driver="nvidia",
        memory_mib=gpu.memory_mib,
        pids=gpu.pids,
    )


def _unusable(gpu: Gpu) -> HostFinding:
    message = f"{faults.card_name(gpu.pci_address or str(gpu.index))} cannot be used: {gpu.fault}."
    remedy = "pertoken places no replica on it. See `nvidia-smi -q` and the kernel log."
    return HostFinding("gpu-unreachable", "invalid", message, remedy, gpu.pci_address)


def _report(host: str, evidence: Evidence) -> HostReport:
    findings, devices = diagnosis.findings(evidence), evidence.devices
    if (acs := topology.describe_acs(devices)) is None:
        needs_root = evidence.live and os.geteuid()
        why = _NEEDS_ROOT if needs_root else "the bridges' config space is incomplete"
        evidence.unchecked.append(f"ACS: {why}.")
    links = topology.describe_links(evidence.links)
    return HostReport(
        host=host,
        cards=_all_gpus(evidence),
        readiness=tuple(dict.fromkeys(evidence.readiness)),
        topology=(*links, *topology.describe_devices(devices), *(acs or ())),
        findings=findings,
        unchecked=(*evidence.unchecked, *diagnosis.open_questions(evidence)),
    )


def _all_gpus(evidence: Evidence) -> tuple[GpuDetails, ...]:
    """The GPUs that the driver reports and those on the PCI bus, with what sysfs says of them."""
    gpus = [gpu for gpu in evidence.gpus if gpu.address not in evidence.bus_states]
    for device in pci.gpus(evidence.devices):
        reported = [gpu for gpu in evidence.gpus if gpu.address == device.address]
        node, group = topology.numa_node(device), device.iommu_group
        for gpu in reported or [GpuDetails(address=device.address, name=device.name)]:
            gpus.append(replace(gpu, driver=device.driver, numa_node=node, iommu_group=group))
    return tuple(sorted(gpus, key=lambda gpu: gpu.address or ""))
