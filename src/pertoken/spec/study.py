"""A study as it was read: every list of values is expanded, and no host has been contacted."""

from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from pertoken.spec.deployment import Deployment, with_details
from pertoken.spec.host import Host
from pertoken.spec.load import Load
from pertoken.spec.quality import Quality
from pertoken.spec.report_settings import ReportSettings
from pertoken.spec.values import Spec
from pertoken.spec.workload import Workload

LOCAL = "local"
Searched = Literal["concurrency", "rate"]
# A study file has these keys, and the fields of ReportSettings.
STUDY_KEYS = {
    "name": "The name of the results folder. Type: text. Default: the file's name.",
    "hosts": (
        "The machines to measure on, each under a name of your choice. Type: map of hosts. "
        "Default: this machine."
    ),
    "deployments": (
        "What to start. An entry may be only a model's name. Type: list of deployments. Default: "
        "required."
    ),
    "workload": "Which prompts are sent. Type: map. Default: `random`.",
    "load": (
        "When they are sent. With `auto`, pertoken searches for the highest load that meets the "
        "SLO. Type: map or `auto`. Default: a burst."
    ),
    "quality": (
        "Whether to check that answers did not get worse. Type: map, `auto` or `off`. Default: "
        "`off`, but `auto` in `pertoken tune`."
    ),
}
# An entry of `deployments` has these keys, and the fields of Deployment.
DEPLOYMENT_KEYS = {
    "flags": (
        "The engine's flags without their dashes, like `{max-num-seqs: [128, 256]}`. Each value "
        "in a list is measured. Type: map."
    ),
    "hosts": "The names of the hosts that it runs on. Type: list of text. Default: all.",
    "workload": "A workload for this deployment alone. Type: map. Default: the study's.",
    "load": "A load for this deployment alone. Type: map or `auto`. Default: the study's.",
}


class Scenario(Spec, frozen=True):
    """A workload and a load."""

    workload: Workload
    load: Load
    # The key of the load that is searched for, instead of given.
    search: Searched | None = None
    # Unless it does, the study chooses how many processes send the load.
    states_workers: bool = False

    @classmethod
    def searching(cls, workload: Workload, *, endless: bool) -> "Scenario":
        """`load: auto`. Only a workload without an end can be sent at a steady rate."""
        if endless:
            return cls(workload, Load(rate=1, steady=True), "rate")
        return cls(workload, Load(concurrency=1), "concurrency")

    def at(self, level: float) -> "Scenario":
        """The scenario with this value for the key that is searched."""
        value = {"rate": level} if self.search == "rate" else {"concurrency": round(level)}
        return replace(self, load=replace(self.load, **value))


class Experiment(Spec, frozen=True, kw_only=True):
    """One deployment, the hosts that it runs on, and the scenarios measured on it."""

    deployment: Deployment
    hosts: tuple[str, ...]
    scenarios: tuple[Scenario, ...]
    search_layout: bool = False
    # Where the model does not fit one GPU, take the least tensor parallel size at which it does.
    grow_to_fit: bool = False
    notes: tuple[str, ...] = ()
    # "study.yaml:12", for errors that show only once the hosts are known.
    place: str
    # What tells it from the study's deployments of the same model, engine and layout.
    variant: str = ""

    @property
    def label(self) -> str:
        return with_details(str(self.deployment), self.deployment.name or self.variant)


class Study(Spec, frozen=True, kw_only=True):
    name: str
    folder: Path
    # Where its results folder goes, counted from `folder`.
    results: str = "results"
    hosts: dict[str, Host]
    experiments: tuple[Experiment, ...]
    report_settings: ReportSettings
    # None leaves the answers unchecked.
    quality: Quality | None = None

    @property
    def used_hosts(self) -> list[str]:
        """The names of the hosts that some deployment runs on."""
        used = {name for experiment in self.experiments for name in experiment.hosts}
        return [name for name in self.hosts if name in used]
