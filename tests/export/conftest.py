from pathlib import Path
from typing import NamedTuple

import pytest
import typer
import yaml

from pertoken.cli.app import build_app
from pertoken.records.machine import Gpu, Machine
from pertoken.records.run import EngineFacts, ModelFacts
from tests.results.builder import closed_loop, store_run, trial

H100 = "NVIDIA H100 80GB HBM3"
# Text that YAML, Compose, Kubernetes or a shell would read as something else.
AWKWARD = ("$HOME", "${A:-b}", "$(VLLM_API_KEY)", "$$", "y", "1e3", "0o7", "a: b #c", "'\"\n`id`")


def machine(gpus, name=H100, first=0, **facts):
    cards = (
        Gpu(id=f"GPU-{at}", name=name, index=at, memory_mib=81559, **facts)
        for at in range(first, first + gpus)
    )
    return Machine(hostname="box", cores=16, gpus=tuple(cards))


class Exported(NamedTuple):
    folder: Path
    said: str

    @property
    def services(self):
        return yaml.safe_load((self.folder / "compose.yaml").read_text("utf-8"))["services"]

    @property
    def command(self):
        return self.services["replica-1"]["command"]

    def of_kind(self, kind):
        found = yaml.safe_load_all((self.folder / "kubernetes.yaml").read_text("utf-8"))
        return [one for one in found if one["kind"] == kind]

    @property
    def engine(self):
        return self.of_kind("Deployment")[0]["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture
def measured(tmp_path):
    """Store a run of four users whose requests take 0.3 s: 13.3 requests a second."""

    def store(gpus=1, *, of=None, tpot=0.01, facts=None, **deployment):
        usual = {
            "machines": (machine(gpus),),
            "model": ModelFacts(revision="abc123"),
            "engine": EngineFacts(name="vllm", version="0.26.0"),
        }
        of = of or trial(gpu_count=gpus, **deployment)
        requests = closed_loop(tpot=tpot)
        return store_run(tmp_path / "results", of, requests, **usual | (facts or {})).read().id

    return store


@pytest.fixture
def export(tmp_path, monkeypatch, capfd):
    """Run the command in this process. Each call writes to a new folder."""
    monkeypatch.chdir(tmp_path)
    command, made = typer.main.get_command(build_app(["export"])), []

    def run(*words, price="h100=2", out=None):
        made.append(tmp_path / (out or f"out-{len(made)}"))
        words = ["results", "-o", made[-1], *(["--price", price] if price else []), *words]
        command.main(["export", *map(str, words)], standalone_mode=False)
        return Exported(made[-1], capfd.readouterr().err)

    return run
