import os

import pynvml
import pytest

from pertoken.observe import machine
from pertoken.records.machine import Gpu
from tests.observe.fakes import DATA, LOST, h100, mig_slice, uuid


def test_a_machine_without_a_driver_has_its_facts_and_no_gpu(driver, tmp_path):
    driver(init={"error": "DRIVER_NOT_LOADED"})
    found = machine.inspect(tmp_path / "not" / "yet")
    assert (found.gpus, found.driver, found.notes, found.topology) == ((), None, (), None)
    assert 1 <= found.cores <= os.cpu_count()
    assert min(found.memory_gib, found.disk_free_gib) > 0
    assert found.os


def test_cards_slices_and_topology_are_found(driver, tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\ncat '{DATA}/gpu/topo-m_h100.txt'\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    unnamed = mig_slice(
        "b", Name="", Attributes={"gpuInstanceSliceCount": 3, "memorySizeMB": 40448}
    )
    driver(
        h100(0, ComputeRunningProcesses=[77]),
        h100(1, handle={"error": "NO_PERMISSION"}),
        h100(10, MigMode=[1, 1], slices=[mig_slice("a", "1g.10gb+me"), unnamed]),
    )
    found = machine.inspect(tmp_path)
    card, first, second = found.gpus
    assert card == Gpu(
        id=uuid(0),
        name="NVIDIA H100 80GB HBM3",
        index=0,
        pci_address="0000:00:06.0",
        memory_mib=81559,
        memory_used_mib=480,
        pids=(77,),
    )
    assert (first.id, first.parent, first.name) == ("MIG-a", uuid(10), card.name)
    assert (first.memory_mib, first.pci_address) == (9984, "0000:0a:06.0")
    assert (first.mig_profile, second.mig_profile) == ("1g.10gb+me", "3g.40gb")
    assert found.driver == "580.178.04"
    assert found.topology.splitlines()[0] == "\tGPU0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID"
    assert len(found.topology.splitlines()) == 2


@pytest.mark.slow
def test_each_faulty_gpu_says_why_and_hides_no_healthy_one(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("PERTOKEN_PROBE_SECONDS", "2")
    faulty = {
        "no answer within 2 s": {"everything": "hang"},
        "GPU is lost": {"handle": LOST},
        "requires restart": {"PerformanceState": {"error": "RESET_REQUIRED"}},
        "asks for a reboot": {"field GET_GPU_RECOVERY_ACTION": 2},
        "could not remap": {"RemappedRows": [0, 9, 0, 1]},
        "SRAM": {"SramEccErrorStatus": {"bThresholdExceeded": 1}},
        "retired 60 pages": {"RetiredPages 0": 50, "RetiredPages 1": 10},
        "page retirement": {"RetiredPagesPendingStatus": 1},
        "TPC repair": {"RepairStatus": {"bTpcRepairPending": 1}},
        "cannot be repaired": {"UnrepairableMemoryFlag": {"unrepairableMemory": 1}},
        "In Progress": {"GpuFabricInfo": {"state": 2}},
        "error 802": {"GpuFabricInfoV": {"state": 3, "status": 23}},
        "prohibits": {"ComputeMode": 2},
        "no slice": {"MigMode": [1, 1]},
    }
    if not hasattr(pynvml, "nvmlDeviceGetUnrepairableMemoryFlag_v1"):  # An older binding.
        del faulty["TPC repair"], faulty["cannot be repaired"]
    worn = {"TotalEccErrors 1 1": 3, "RemappedRows": [2, 1, 0, 0], "GpuFabricInfoV": {"state": 3}}
    driver(*(h100(n, **changes) for n, changes in enumerate([*faulty.values(), worn])))
    found = machine.inspect(tmp_path)
    *faults, healthy = (gpu.fault for gpu in found.gpus)
    assert found.notes == tuple(f"GPU {n} is left out: {why}" for n, why in enumerate(faults))
    assert healthy is None
    for words, fault in zip(faulty, faults, strict=True):
        assert words in fault


@pytest.mark.parametrize(
    ("init", "words"),
    [("hang", "no answer"), ("crash", "crashed"), ({"error": "LIB_RM_VERSION_MISMATCH"}, "match")],
)
def test_a_broken_driver_is_a_note(driver, tmp_path, monkeypatch, init, words):
    if init == "hang":
        monkeypatch.setenv("PERTOKEN_PROBE_SECONDS", "0.1")
    driver(h100(), init=init)
    found = machine.inspect(tmp_path)
    assert found.gpus == ()
    assert words in found.notes[0]


def test_cuda_visible_devices_is_honoured(driver, tmp_path, monkeypatch):
    driver(h100(0), h100(1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.id for gpu in machine.inspect(tmp_path).gpus] == [uuid(1)]
