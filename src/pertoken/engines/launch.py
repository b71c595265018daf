"""Where one replica's process runs: its node, its GPUs and its port."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pertoken.records.machine import Gpu
from pertoken.records.node import LOOPBACK, Node

# The share of a GPU's memory that replicas on it divide. Each also needs a CUDA context and graphs.
SHARED_MEMORY = 0.8


class Launch(NamedTuple):
    # The model's path on the node, or its name where the engine downloads it.
    model: str
    node: Node
    gpus: tuple[Gpu, ...]
    port: int
    # How many replicas share these GPUs, this one included, and how many start before it.
    sharers: int = 1
    turn: int = 0
    # The configuration of a KV connector.
    kv_transfer: Mapping[str, Any] | None = None
    # For a replica that spans nodes: their number, this one's rank, and where they rendezvous.
    nodes: int = 1
    rank: int = 0
    rendezvous: tuple[str, int] | None = None

    @property
    def listen_args(self) -> list[str]:
        return ["--host", self.node.address, "--port", str(self.port)]

    @property
    def gloo_env(self) -> dict[str, str]:
        """Keeps torch.distributed's workers on the interface of the node's address."""
        node = self.node
        linux_loopback = node.address == LOOPBACK and "macOS" not in (node.machine.os or "")
        interface = "lo" if linux_loopback else node.interface
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}

    @property
    def memory_share(self) -> float:
        """This replica's share of each GPU's memory."""
        return math.floor(SHARED_MEMORY / self.sharers * 1000) / 1000 if self.sharers > 1 else 0.9

    @property
    def free_memory_share(self) -> float:
        """The same, as a share of what the replicas that started before it have left free."""
        return round(self.memory_share / (1 - self.turn * self.memory_share), 3)
