"""Reserves the ports on which a deployment's services will listen."""

import random
import socket
from contextlib import ExitStack

from pertoken.errors import HostError
from pertoken.records.node import LOOPBACK

# Below the range from which kernels pick the ports of outgoing connections.
_PORTS = range(20_000, 32_000)


def reserve_ports(count: int, address: str, cleanup: ExitStack) -> tuple[int, ...]:
    """Find free TCP ports that no other pertoken will take while a slow engine starts.

    The UDP port of the same number serves as the lock, since it is freed when a process dies.
    """
    ports: list[int] = []
    for port in random.sample(_PORTS, len(_PORTS)):
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind((LOOPBACK, port))
            with socket.socket() as probe:
                probe.bind((address, port))
        except OSError:
            lock.close()
            continue
        cleanup.enter_context(lock)
        ports.append(port)
        if len(ports) == count:
            return tuple(ports)
    raise HostError(f"cannot find {count} free ports on {address}")
