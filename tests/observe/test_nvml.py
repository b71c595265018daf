"""The health calls must leave out no GPU that can work, whatever the driver answers."""

import struct

import pytest

from pertoken.observe import machine
from tests.observe.fakes import h100


def fabric(state, status=0, summary=None):
    """The bytes of nvml.h's version 1 structure, or version 3, with stray bytes as padding."""
    data = struct.pack("<16sIIB3s", b"u" * 16, status, 7, state, b"\xff" * 3)
    if summary is not None:
        data = struct.pack("<I28sIB3s", 0x3000028, data, 0, summary, b"\xff" * 3)
    return {"hex": data.hex()}


def test_healthy_gpus_of_any_driver_are_used(driver, tmp_path):
    absent = {"error": "FUNCTION_NOT_FOUND"}
    healthy = [
        {},
        {"GpuFabricInfoV": fabric(3, summary=1)},
        {"GpuFabricInfoV": fabric(0, summary=2)},
        {"GpuFabricInfoV": fabric(3, status=3, summary=0)},
        {"GpuFabricInfoV": {"error": "ARGUMENT_VERSION_MISMATCH"}, "GpuFabricInfo": fabric(3)},
        dict.fromkeys(("GpuFabricInfoV", "SramEccErrorStatus", "RepairStatus"), absent),
        {"RemappedRows": {"error": "NO_PERMISSION"}, "TotalEccErrors 1 0": {"error": "UNKNOWN"}},
        {"GpuFabricInfo": {"first": fabric(2), "then": fabric(3)}},
    ]
    driver(*(h100(n, **changes) for n, changes in enumerate(healthy)))
    found = machine.inspect(tmp_path)
    assert ([gpu.fault for gpu in found.gpus], found.notes) == ([None] * len(healthy), ())


def test_the_fabric_is_read_as_the_driver_lays_it_out(driver, tmp_path):
    driver(h100(0, GpuFabricInfo=fabric(3, 23)), h100(1, GpuFabricInfoV=fabric(3, 23, 0)))
    assert ["error 802" in gpu.fault for gpu in machine.inspect(tmp_path).gpus] == [True, True]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"RemappedRows": [1, 0, 1, 0]}, "is used, although it has a pending row remap"),
        ({"TotalEccErrors 1 0": 6}, "is used, although it has had 6 uncorrectable"),
        ({"GpuFabricInfoV": fabric(3, summary=2)}, "is used, although it has an unhealthy"),
        ({"SramEccErrorStatus": "surprise"}, "GPU 0 is unknown: NVML failed with TypeError"),
        ({"SramEccErrorStatus": "hang"}, "GPU 0 is unknown: NVML gave no answer"),
        ({"SramEccErrorStatus": "crash"}, "health is unknown: NVML crashed"),
    ],
)
@pytest.mark.slow
def test_a_gpu_that_can_work_is_used_with_a_note(driver, tmp_path, monkeypatch, changes, words):
    monkeypatch.setenv("PERTOKEN_PROBE_SECONDS", "3")
    driver(h100(0, **changes), h100(1))
    found = machine.inspect(tmp_path)
    (note,) = found.notes
    assert [gpu.fault for gpu in found.gpus] == [None, None]
    assert words in note
