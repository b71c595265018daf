"""Turns a deployment into the services that make it up. It has no side effects."""

import itertools
from collections.abc import Iterator, Sequence
from posixpath import basename
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from pertoken import engines
from pertoken.deploy import containers, drivers, kv_cache, nginx
from pertoken.deploy.nginx import PeakLoad
from pertoken.deploy.placement import Devices, Placement, place, used
from pertoken.deploy.service import Service
from pertoken.engines.launch import Launch
from pertoken.errors import InputError
from pertoken.records.node import Node
from pertoken.spec.deployment import Deployment
from pertoken.spec.trial import Gpus

# Shown where no node has been prepared.
_EXAMPLE_PORT = 8000


class ServicePlan(Struct, frozen=True, kw_only=True):
    services: tuple[Service, ...]
    # Where requests go, and where their prompts go first if prefill has its own pool.
    urls: tuple[str, ...]
    prefill_urls: tuple[str, ...] = ()
    used_gpus: tuple[Gpus, ...]
    notes: tuple[str, ...] = ()

    @property
    def replicas(self) -> dict[str, str]:
        """Their URLs, by the name that requests and samples record."""
        urls = [service.url for service in self.services if service.role == "replica"]
        return {_address(url): url for url in urls if url}

    @property
    def commands(self) -> dict[str, str]:
        files = [item for service in self.services for item in service.files.items()]
        lines = {service.name: service.shell_line for service in self.services}
        return lines | {basename(path): text for path, text in files}


def ports_needed(deployment: Deployment) -> int:
    """On any one node: a replica, its rendezvous and its cache server take five; NGINX two."""
    return 5 * (deployment.replicas or 1) + 2


def plan(
    deployment: Deployment,
    nodes: Sequence[Node],
    available: Devices,
    peak: PeakLoad,
    namespace: str = "NAMESPACE",
    port: int | None = None,
) -> ServicePlan:
    """`namespace` is unique to this start, and names its containers and its KV blocks.

    Requests go to `port`, if it is given. All other ports come from the nodes.
    """
    if nodes[0].runtime:
        # The image for an older driver may be an older release, with other flags.
        deployment = drivers.with_image(deployment, nodes[0])
    if port:
        front = urlsplit(plan(deployment, nodes, available, peak).urls[0]).port
        swapped = tuple(port if own == front else own for own in nodes[0].ports)
        nodes = [replace(nodes[0], ports=swapped), *nodes[1:]]
    ports = [iter(node.ports or itertools.count(_EXAMPLE_PORT)) for node in nodes]
    replicas = place(deployment, available)
    services: list[Service] = []
    pools: dict[str, list[str]] = {}
    for number, replica in enumerate(replicas, 1):
        name = f"{'prefill' if replica.pool == 'prefill' else 'replica'}-{number}"
        parts = list(_replica(name, deployment, replica, nodes, ports, namespace))
        pools.setdefault(replica.pool, []).extend(
            part.url for part in parts if part.role == "replica" and part.url
        )
        services += parts
    notes = engines.of(deployment).notes
    if deployment.balancer == "nginx" and any(len(urls) > 1 for urls in pools.values()):
        if "nginx" in nodes[0].programs or nodes[0].runtime:
            fronts = {pool: f"{nodes[0].address}:{next(ports[0])}" for pool in pools}
            upstreams = {fronts[pool]: [*map(_address, urls)] for pool, urls in pools.items()}
            wave = max(service.wave for service in services) + 1
            services.append(nginx.service(nodes[0], upstreams, deployment, peak, wave))
            pools = {pool: [f"http://{front}"] for pool, front in fronts.items()}
        else:
            notes.append("NGINX is not installed, so the client balances (balancer: direct)")
    return ServicePlan(
        services=tuple(
            containers.wrapped(service, deployment, nodes[service.node], namespace)
            for service in services
        ),
        urls=tuple(pools["decode"]),
        prefill_urls=tuple(pools.get("prefill", ())),
        used_gpus=used(replicas),
        notes=tuple(notes),
    )


def _replica(
    name: str,
    deployment: Deployment,
    replica: Placement,
    nodes: Sequence[Node],
    ports: Sequence[Iterator[int]],
    namespace: str,
) -> Iterator[Service]:
    engine, head = engines.of(deployment), min(replica.group)
    port, rendezvous = next(ports[head]), None
    if len(replica.group) > 1:
        if not engine.spans_nodes:
            raise InputError(f"{engine.display_name} cannot spread one replica over several nodes")
        rendezvous = nodes[head].address, next(ports[head])
    cache = kv_cache.attach(name, deployment, head, ports[head], namespace)
    yield from (replace(service, gpus=replica.group[head]) for service in cache.services)
    for rank, (at, gpus) in enumerate(replica.group.items()):
        launch = Launch(
            model=nodes[at].model_link or nodes[at].model_path or deployment.model,
            node=nodes[at],
            gpus=gpus,
            port=port,
            sharers=replica.sharers,
            turn=replica.turn,
            kv_transfer=cache.kv_transfer,
            nodes=len(replica.group),
            rank=rank,
            rendezvous=rendezvous,
        )
        yield Service(
            name=f"{name}-node-{rank + 1}" if rank else name,
            role="worker" if rank else "replica",
            node=at,
            command=tuple(engine.command(launch)),
            env=engine.environment(launch) | cache.env | deployment.env,
            gpus=gpus,
            url=None if rank else f"http://{nodes[at].address}:{port}",
            # An engine sizes its cache by the free memory, so replicas on one GPU start in turn.
            wave=1 + (replica.turn if gpus and not engine.simulated else 0),
            scratch=cache.scratch,
        )


def _address(url: str) -> str:
    return url.removeprefix("http://")
