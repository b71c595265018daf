"""Which processes and VMs use a device."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from pertoken.doctor import pci
from pertoken.observe import timeouts
from pertoken.observe.kernel import read_attribute

PROC = Path("/proc")
_VM_PROGRAM = re.compile(r"qemu-system-.*|(qemu-)?kvm|cloud-hypervisor|firecracker|crosvm")
_VM_FILES = {"/dev/kvm", "anon_inode:kvm-vm"}
_VM_NAME = re.compile(r"\0--?name\0(?:guest=)?([^\0,]{1,80})")


class ProcessInfo(Struct, frozen=True):
    label: str
    is_vm: bool
    command: str
    files: frozenset[str]


class ProcessList(Struct, frozen=True):
    processes: tuple[ProcessInfo, ...] = ()
    # Why the list may be incomplete, if it may be.
    incomplete: str | None = None

    @property
    def vms(self) -> list[str]:
        return [process.label for process in self.processes if process.is_vm]

    def users_of(self, devices: Iterable[pci.Device]) -> list[str]:
        labels = []
        for device in devices:
            nodes, named = _device_files(device), _address_pattern(device)
            holders = [
                process.label
                for process in self.processes
                if any(map(nodes.fullmatch, process.files))
                or (process.is_vm and named.search(process.command))
            ]
            # VFIO enables a device only while it is open, which reveals even a hidden process.
            if pci.is_vfio(device.driver) and read_attribute(device.folder / "enable").strip("0"):
                holders = holders or ["a process that has it open through VFIO"]
            labels += holders
        return list(dict.fromkeys(labels))


def list_processes(proc: Path) -> ProcessList:
    try:
        return timeouts.in_thread(_read_processes, proc).result(timeouts.probe_seconds())
    except TimeoutError:  # Reading the command of a process that is stuck in a driver can hang.
        return ProcessList(incomplete="listing the processes timed out")
    except OSError as error:
        return ProcessList(incomplete=f"{proc}: {error.strerror}")


def _read_processes(proc: Path) -> ProcessList:
    processes, incomplete = [], None
    for folder in (entry for entry in proc.iterdir() if entry.name.isdecimal()):
        files = set()
        try:
            for descriptor in (folder / "fd").iterdir():
                with suppress(FileNotFoundError):
                    files.add(os.readlink(descriptor).removesuffix(" (deleted)"))  # noqa: PTH115
        except PermissionError:
            incomplete = "only root can see every process's open files"
        except OSError:  # The process has exited.
            continue
        processes.append(_read_process(folder, frozenset(files)))
    if read_attribute(proc / "2/comm") != "kthreadd":
        incomplete = "the host's processes are hidden here, as they are in a container"
    return ProcessList(tuple(processes), incomplete)


def _read_process(folder: Path, files: frozenset[str]) -> ProcessInfo:
    command = ""
    with suppress(OSError):
        command = (folder / "cmdline").read_text(errors="replace")
    program = command.partition("\0")[0].rpartition("/")[2]
    is_vm = bool(files & _VM_FILES or _VM_PROGRAM.fullmatch(program))
    named = _VM_NAME.search(command) if is_vm else None
    name = named[1] if named else read_attribute(folder / "comm")
    label = f"{name} (process {folder.name})"
    return ProcessInfo(f"VM {label}" if is_vm else label, is_vm, command, files)


def _device_files(device: pci.Device) -> re.Pattern[str]:
    """A pattern for the device's files in /dev."""
    folders = {"vfio-dev/*": "vfio/devices", "drm/*": "dri", "sound/*/*": "snd"}
    nodes = [
        re.escape(f"{folder}/{child.name}")
        for children, folder in folders.items()
        for child in device.folder.glob(children)
    ]
    if device.iommu_group:
        nodes.append(f"vfio/(noiommu-)?{re.escape(device.iommu_group)}")
    if device.driver == "nvidia":
        # Only the driver knows this GPU's number, and asking it can hang, so any number counts.
        nodes.append(r"nvidia\d+")
    return re.compile(f"/dev/({'|'.join(nodes)})")


def _address_pattern(device: pci.Device) -> re.Pattern[str]:
    domain, _, rest = device.address.partition(":")
    start = f"({domain}:)?" if domain == "0000" else f"{domain}:"
    return re.compile(rf"(?<![0-9a-f:]){start}{re.escape(rest)}", re.I)
