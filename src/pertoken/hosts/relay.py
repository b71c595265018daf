"""Runs on a Slurm login node, and forwards commands to an agent on each allocated node.

The controller talks to it as to a single agent. It keeps the nodes in step and releases them, even
if the connection to the controller is lost.
"""

import sys
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from pertoken.agent import messages as m
from pertoken.agent.channel import Channel
from pertoken.agent.commands import serve
from pertoken.agent.node import set_environment
from pertoken.hosts import slurm
from pertoken.hosts.link import AGENT, AgentLink
from pertoken.hosts.node_group import NodeGroup
from pertoken.redact import holds_secret


class Relay:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._cleanup = ExitStack()
        self._nodes = NodeGroup([], channel.send)
        self._load_nodes = 1

    def handle(self, command: m.Command) -> object:
        match command:
            case m.Open():
                return self._open(command)
            case m.Measure():
                return self._nodes.measure(command, self._load_nodes)
            case m.ReadLogs():
                each = self._nodes.ask(dict.fromkeys(range(len(self._nodes.links)), command))
                return {name: text for logs in each for name, text in logs.items()}
        assert isinstance(command, m.PerNode)
        return self._nodes.ask(command.commands)

    def close(self) -> None:
        with self._cleanup:
            self._nodes.close()

    def _open(self, command: m.Open) -> m.Opened:
        spec, channel = command.host.slurm, self._channel
        assert spec
        # Slurm would store a secret with the job, so those go to the nodes only in a message.
        set_environment(dict(each for each in command.env.items() if not holds_secret(*each)))
        if command.test_only:
            slurm.test_request(spec, channel.stop.is_set)
            return m.Opened([])
        allocating = slurm.allocated(
            spec,
            progress=channel.progress,
            cancelled=channel.is_cancelled,
        )
        allocation = self._cleanup.enter_context(allocating)
        channel.progress(f"starting agents in job {allocation.job}")
        end_step = partial(slurm.end_step, allocation.job)
        for node in allocation.nodes:
            argv = slurm.step(spec, allocation.job, node, [sys.executable, *AGENT])
            self._nodes.links.append(
                AgentLink(
                    argv, channel.stop, name=f"node {node}", over_network=True, end_step=end_step
                )
            )
        self._load_nodes = spec.load_nodes
        addresses = enumerate(slurm.addresses(allocation.nodes))
        commands = {node: replace(command, address=address) for node, address in addresses}
        opened = self._nodes.ask(commands, m.Opened)
        return m.Opened([reply.nodes[0] for reply in opened], allocation.queue_seconds)


if __name__ == "__main__":
    serve(Relay)
