"""The agent's main loop, which handles the controller's commands one at a time."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

import pertoken
from pertoken import doctor, engines
from pertoken.agent import messages as m
from pertoken.agent import node
from pertoken.agent.channel import Channel
from pertoken.agent.downloads import Downloads
from pertoken.agent.node_images import NodeImages
from pertoken.agent.servers import NodeServers
from pertoken.agent.transfer import CommandHandler, FileTransfer
from pertoken.deploy import disk, kv_cache, models, mounts
from pertoken.deploy.kv_store import store_of
from pertoken.errors import HostError, PertokenError
from pertoken.observe import inventory, machine
from pertoken.observe.engine import describe_own
from pertoken.records.node import Node
from pertoken.redact import remember, scrub


def serve(new_handler: Callable[[Channel], CommandHandler]) -> NoReturn:
    """Handle commands until the controller is gone, then stop everything that they started."""
    channel = Channel()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, channel.end_on_signal)
    channel.send(m.Greeting(pertoken.__version__, os.environ.get("SLURM_STEP_ID")))
    try:
        with closing(FileTransfer(channel, new_handler(channel))) as handler:
            while command := channel.next_command():
                channel.send(_answer(handler, command))
        status, reason = 0, channel.exit_reason
    except PertokenError as error:
        status, reason = 1, scrub(str(error))
    if reason:
        with suppress(OSError):
            print(reason, file=sys.stderr, flush=True)
    os._exit(status)  # An abandoned download may still have threads.


def _answer(handler: CommandHandler, command: m.Command) -> m.Reply | m.Failed:
    try:
        remember(command)
        return m.Reply(handler.handle(command))
    except (PertokenError, OSError) as error:
        return m.Failed(scrub(str(error)), of_host=isinstance(error, HostError))
    except Exception:
        return m.Failed(f"a bug in pertoken:\n{scrub(traceback.format_exc())}")


class Agent:
    _node: Node
    _images: NodeImages

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._servers: NodeServers | None = None
        self._downloads = Downloads(channel)

    def handle(self, command: m.Command) -> object:
        match command:
            case m.Open():
                self._node = node.inspect(command)
                self._images = NodeImages(self._node, self._channel)
                return m.Opened([self._node])
            case m.PerNode():
                return [self.handle(own) for own in command.commands.values()]
            case m.Diagnose() | m.Preflight() | m.CheckDisk() | m.CheckImages():
                return self._check(command)
            case m.Prepare():
                return self._prepare(command)
            case m.Describe():
                return describe_own(command.url, command.access)
            case m.ReadLogs():
                return self._servers.logs() if self._servers else {}
            case m.ReadClock():
                return time.monotonic()
            case m.Stop():
                return self._stop_servers()
        assert self._servers, "Prepare comes first"
        return self._while_prepared(command, self._servers)

    def close(self) -> None:
        with closing(self._downloads):
            self._stop_servers()

    def _check(self, command: m.Check) -> object:
        match command:
            case m.Diagnose():
                return doctor.examine(Path(self._node.hub_cache))
            case m.Preflight():
                return node.preflight(command, self._node)
            case m.CheckDisk():
                return disk.problems(command.deployments, self._node)
            case m.CheckImages():
                return self._images.problem(engines.of(command.deployment), command.gpus)

    def _while_prepared(self, command: m.Command, servers: NodeServers) -> object:
        match command:
            case m.Measure():
                self._downloads.pause()
                return servers.measure(command, self._channel)
            case m.CheckQuality():
                return servers.check_quality(command, self._channel)
            case m.Prefetch():
                self._downloads.prefetch(command.deployment)
            case m.Start():
                servers.start(command)
        return servers.starting()

    def _stop_servers(self) -> list[str]:
        """Returns a note for each GPU whose memory was not freed."""
        servers, self._servers = self._servers, None
        if servers is None:
            return []
        servers.close()
        return inventory.unfreed_memory(servers.gpus)

    def _prepare(self, command: m.Prepare) -> m.Prepared:
        deployment, engine = command.deployment, engines.of(command.deployment)
        image_digest, model = self._images.fetch(engine), self._downloads.fetch(engine)
        self._node = replace(self._node, machine=machine.inspect(Path(self._node.hub_cache)))
        store = store_of(deployment, command.namespace, self._images.runner(engine))
        kv_bytes = node.kv_bytes_per_token(engine, models.config_of(engine) if store else None)
        self._servers = NodeServers(command, self._node.address, store, kv_bytes)
        processes = self._servers.processes
        if (link := kv_cache.model_link(deployment, command.namespace)) and model.path:
            processes.link(Path(link), model.path)
        prepared = replace(
            self._node,
            model_path=model.path,
            model_link=link,
            folder=str(processes.folder),
            ports=self._servers.ports,
        )
        if prepared.runtime:
            prepared = mounts.with_mounts(prepared, engine, Path.cwd())
        return m.Prepared(prepared, model.tokenizer, model.facts, image_digest)
