"""One host, deployment, workload and load."""

from pathlib import PurePath

from msgspec.structs import replace

from pertoken.spec.deployment import Deployment
from pertoken.spec.load import Load
from pertoken.spec.values import Spec
from pertoken.spec.workload import Workload

# These settings cannot change what a run measures, so they are no part of its identity.
NO_EFFECT = (
    *("load.repeats", "load.stall_limit"),
    *("deployment.starts", "deployment.start_limit", "deployment.check_fit"),
    *("deployment.name", "deployment.family"),
)


class Gpus(Spec, frozen=True):
    """Devices of one kind: a catalogue id, else the name as found, or "cpu". None if unknown."""

    kind: str | None
    count: int | None


class Trial(Spec, frozen=True, kw_only=True):
    host: str
    gpus: tuple[Gpus, ...] = ()
    runtime: str = "process"
    deployment: Deployment
    workload: Workload
    # A hash of the workload's file, where it has one.
    workload_digest: str | None = None
    load: Load
    repeat: int = 0
    # Which start of the servers it is measured on, from 0.
    start: int = 0
    # A steady run of a search. Its length is the search's choice, and it may be stopped early.
    probe: bool = False
    # It counts up in a results folder whenever the host, the engine or the model's files change.
    setup: int = 1

    def without_paths(self) -> "Trial":
        """With its workload's file given by name alone, since the digest identifies it."""
        if not (self.workload_digest and (file := self.workload.file)):
            return self
        return replace(self, workload=self.workload.with_file(PurePath(file).name))
