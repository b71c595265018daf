"""The messages between the controller and an agent, each one line of JSON.

The agent sends a Greeting first. It answers each command with any number of Progress and FileChunk
messages, and then one Reply or Failed. Heartbeat, Cancel and LeaveBarrier may come at any time.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from pertoken import files, store
from pertoken.deploy.service import Service
from pertoken.http_client import Access
from pertoken.load.job import Job, Target
from pertoken.quality.asking import ServerAccess
from pertoken.quality.check import Suite
from pertoken.records.machine import Gpu
from pertoken.records.node import LOOPBACK, Node
from pertoken.records.run import ModelFacts, Run
from pertoken.spec.deployment import Deployment
from pertoken.spec.host import Host
from pertoken.spec.workload import Endpoint

# It begins each message. Other output, such as a login banner, is ignored.
MARK = b"\x1epertoken "
CHUNK_BYTES = 1 << 20
# A link is given up after a limit of silence. These divide that limit into the interval between
# heartbeats, and into the shortest silence that counts as a network fault.
HEARTBEATS_PER_LIMIT = 30
GAPS_PER_LIMIT = 6
Kind = TypeVar("Kind")
# A rented host must not be able to name a place outside the folder that is meant for it.
FolderName = Annotated[str, msgspec.Meta(pattern=r"^[\w-][\w.-]*$")]
FileName = Annotated[str, msgspec.Meta(pattern=r"^(logs/)?[\w-][\w.-]*$")]


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Greeting(Message, frozen=True):
    version: str
    # The Slurm step that the agent runs in, if any.
    step: str | None = None


class Heartbeat(Message, frozen=True):
    """The agent always sends these. The controller does on a link that can fail without closing."""

    # The controller's: after this long without input, the agent takes the link for lost.
    silence_limit: float = 0.0


class Reply(Message, frozen=True):
    """A command's result. Its type depends on the command, so the controller checks it."""

    value: Any = None


class Open(Message, frozen=True):
    host: Host
    env: dict[str, str]
    address: str = LOOPBACK
    # Only ask Slurm whether it would grant the allocation.
    test_only: bool = False


class Opened(msgspec.Struct, frozen=True):
    nodes: list[Node]
    queue_seconds: float = 0.0


class Diagnose(Message, frozen=True):
    """Run `doctor` on the node. The reply is a HostReport."""


class Preflight(Message, frozen=True):
    """Check that this deployment could start here, without fetching weights or starting it."""

    deployment: Deployment
    # How many tokens' KV blocks its store must hold.
    stored_tokens: int = 0


class PreflightResult(msgspec.Struct, frozen=True):
    config: dict[str, Any] | None
    problem: str | None
    # The versions of the engine and the model, as far as they are known.
    setup: dict[str, str] = {}


class CheckDisk(Message, frozen=True):
    """Check the room for all their models and images. The reply has each one's problem, or None."""

    deployments: tuple[Deployment, ...]


class CheckImages(Message, frozen=True):
    """Pull the deployment's images, and try the engine's. The reply is the problem, or ""."""

    deployment: Deployment
    gpus: tuple[Gpu, ...]


class Prefetch(Message, frozen=True):
    """Download this deployment's model in the background, until the next Measure."""

    deployment: Deployment


class Prepare(Message, frozen=True):
    """Check the GPUs' health, fetch the model and images, and reserve a folder and ports."""

    deployment: Deployment
    namespace: str
    ports: int


class Prepared(msgspec.Struct, frozen=True):
    node: Node
    tokenizer: str | None
    model: ModelFacts
    image_digest: str | None = None


class Start(Message, frozen=True):
    services: tuple[Service, ...]
    # For the completion that shows a replica to be ready, and the seconds that it may take.
    target: Target
    endpoint: Endpoint
    limit: float


class Poll(Message, frozen=True):
    """The reply to this and to Start gives the phase of each service that is not ready yet."""


class Describe(Message, frozen=True):
    url: str
    access: Access


class Measure(Message, frozen=True):
    """The reply is the Run. In a group of nodes, each first replies None at every barrier."""

    run: Run
    job: Job
    replicas: dict[str, str]
    stored_tokens: int = 0
    # The run's folder on the agent's machine. None sends the run in chunks.
    folder: str | None = None
    # Whether it is one node's part of a run. `job.shard` then says which.
    in_group: bool = False


class CheckQuality(Message, frozen=True):
    """Ask the running servers these questions. The reply is their Replies."""

    servers: ServerAccess
    suite: Suite


class LeaveBarrier(Message, frozen=True):
    # By the node's own clock. None if another node has dropped out.
    at: float | None


class ReadClock(Message, frozen=True):
    """The reply is the node's time.monotonic()."""


class FileChunk(Message, frozen=True):
    """Data to append to one of a run's files."""

    run: FolderName
    file: FileName
    data: bytes

    def append_to(self, folder: Path) -> None:
        path = folder / self.file
        with store.as_store_error(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            # One unbuffered write, since several nodes' chunks may come at once.
            with path.open("ab", buffering=0) as file:
                files.write_all(file, self.data)


class Collect(Message, frozen=True):
    """Send the finished runs in this study's spool folder, and spool further runs there."""

    study: FolderName


class DeleteSpooled(Message, frozen=True):
    """The controller has received the spooled runs."""


class Upload(Message, frozen=True):
    """Part of a workload's file. The reply is its path once the host has all of it, or else ""."""

    name: FolderName
    sender: FolderName
    # None only asks whether the host has the file already, and b"" ends it.
    data: bytes | None = None


class ReadLogs(Message, frozen=True):
    """The reply is each service's log, by its name."""


class Stop(Message, frozen=True):
    """Undo Prepare and Start. The reply has a note for each GPU whose memory was not freed."""


class Cancel(Message, frozen=True):
    """Cancel the current command, and any later download or load. It has no reply of its own."""


class Progress(Message, frozen=True):
    text: str
    done: int | None = None
    total: int | None = None


class Failed(Message, frozen=True):
    error: str
    # Whether the host is of no further use.
    of_host: bool = False


Check = Diagnose | Preflight | CheckDisk | CheckImages
NodeCommand = Check | Prefetch | Prepare | Start | Poll | Describe | CheckQuality | Stop


class PerNode(Message, frozen=True):
    """A command for each node. They run in parallel, and the reply lists their replies."""

    commands: dict[int, NodeCommand]


_FileCommand = Collect | DeleteSpooled | Upload
_Signal = Heartbeat | Cancel | LeaveBarrier
Command = NodeCommand | PerNode | Open | Measure | ReadLogs | ReadClock | _FileCommand | _Signal
AgentMessage = Reply | Failed | Greeting | Heartbeat | Progress | FileChunk


def encode(message: Message) -> bytes:
    return MARK + msgspec.json.encode(message) + b"\n"


def decode(line: bytes, decoder: msgspec.json.Decoder[Kind]) -> Kind | None:
    _, marked, body = line.partition(MARK)
    return decoder.decode(body) if marked else None


def lines(descriptor: int, on_read: Callable[[], None]) -> Iterator[bytes]:
    """Yield whole lines. `on_read` is called for every read, since a long line may come slowly."""
    begun = bytearray()
    while data := os.read(descriptor, 1 << 16):
        on_read()
        *ended, rest = data.split(b"\n")
        for line in ended:
            yield bytes(begun + line)
            begun.clear()
        begun += rest
