import os

import pytest

from pertoken.doctor import examine, examine_saved, kernel_log, pci
from pertoken.doctor.collect import readiness_checks
from pertoken.engines import ENGINES
from pertoken.engines.vllm import Vllm
from tests.doctor.host import CASES, GPU, H100
from tests.doctor.test_diagnosis import INIT_FAILED
from tests.observe.fakes import h100

AT_41 = {"busId": "00000000:41:00.0"}


def test_other_peoples_evidence(shared):
    for file in (shared / "gpu").glob("q-x_*.xml"):
        found = examine_saved(outputs=[file])
        assert (len(found.cards), found.faults) == (1, [])
    eight = examine_saved(outputs=[shared / "gpu/topo-m_8xh100_pasted.txt"])
    assert "NVLink joins all 8" in eight.topology[0]
    assert "Xid 119" in examine_saved(shared / "gpu/dmesg_xid119_lines.log").faults[0].message


def test_a_probe_that_hangs_times_out(host, pertoken):
    host.add_card(dead=False)
    (file := host.folder(GPU) / "config").unlink()
    os.mkfifo(file)
    done = pertoken("doctor", "--sysfs", host.sysfs, env={"PERTOKEN_PROBE_SECONDS": "1"})
    assert done.returncode == 1
    assert "could not be read in time" in done.stdout


def test_the_checks_keep_their_names(tmp_path):
    assert [check.name for check in readiness_checks(tmp_path)] == [
        *("vLLM", "SGLang", "TensorRT-LLM", "llama.cpp", "NGINX", "containers"),
        *("open files", "shared memory", "disk for results", "disk for models"),
    ]


def test_the_disk_for_models_is_that_of_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "models"))
    assert str(tmp_path / "models") in readiness_checks(tmp_path)[-1].detail


def test_a_new_engine_is_checked_without_a_change_to_the_doctor(tmp_path, monkeypatch):
    class Other(Vllm):
        title, programs, package, install_hint = "Other", ("other-server",), "", "build it"

    def check():
        return next(check for check in readiness_checks(tmp_path) if check.name == "Other")

    monkeypatch.setitem(ENGINES, "other", Other)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (check().status, check().detail) == ("absent", "no other-server on PATH; build it")
    (tmp_path / "other-server").touch(0o755)
    assert (check().status, check().detail) == ("ok", str(tmp_path / "other-server"))


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("rminit.log", 1, f"GPU {GPU} could not be initialised"),
        ("fabric_in_progress.xml", 1, "error 802"),
        ("ecc_uncorrectable.xml", 1, "6 uncorrectable ECC errors since the driver was loaded, and"),
        ("no_devices.txt", 1, "No devices were found"),
        ("mismatch.txt", 1, "version mismatch"),
        ("xid145_nonfatal.log", 0, "warning  gpu-xid"),
        ("xid45_after_149.log", 1, "Its cause was Xid 149"),
    ],
)
@pytest.mark.slow
def test_the_command_on_saved_files(pertoken, name, status, words):
    flag = "--kernel-log" if name.endswith(".log") else "--nvidia-smi"
    done = pertoken("doctor", flag, CASES / name)
    assert done.returncode == status
    assert words in done.stdout


@pytest.fixture
def live(driver, host, tmp_path, monkeypatch):
    """Examine this machine with a fake driver, bus, kernel log and nvidia-smi."""
    host.add(GPU, H100, driver="nvidia")
    monkeypatch.setattr(pci, "SYSFS", host.sysfs)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def run(*cards, log=(), prints="", status=0, **library):
        driver(*cards, **library)
        monkeypatch.setattr(kernel_log, "read_live", lambda: kernel_log.parse(log))
        (tmp_path / "output").write_text(prints)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat '{tmp_path}/output'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        return examine(tmp_path)

    return run


@pytest.mark.parametrize("prints", ["", (CASES / "ecc_uncorrectable.xml").read_text()], ids=len)
def test_a_live_fault_is_reported_once_with_or_without_nvidia_smi(live, prints):
    (fault,) = live(h100(PciInfo=AT_41, RemappedRows=[0, 2, 1, 0]), prints=prints).faults
    assert (fault.code, fault.address) == ("gpu-memory-errors", GPU)


def test_a_live_gpu_that_failed_to_initialise_is_faulty_until_the_driver_lists_it(live):
    without = live(h100(), log=[INIT_FAILED])
    assert [fault.address for fault in without.faults] == [GPU]
    assert any(f"GPU {GPU}: the driver does not list it" in gap for gap in without.unchecked)
    (found,) = live(h100(PciInfo=AT_41), log=[INIT_FAILED]).findings
    assert found.severity == "warning"


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({}, "RmInitAdapter"),
        ({"init": {"error": "LIB_RM_VERSION_MISMATCH"}, "log": ["NVRM: API mismatch"]}, "updated"),
        (
            {
                "init": {"error": "DRIVER_NOT_LOADED"},
                "prints": "NVIDIA-SMI has failed because it couldn't communicate with the driver.",
                "status": 9,
            },
            "modprobe",
        ),
    ],
)
def test_a_live_driver_that_offers_no_gpu_is_a_fault(live, state, advice):
    (fault,) = live(**state).faults
    assert advice in fault.remedy
