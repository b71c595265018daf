"""A deployment as containers that run without pertoken, for Compose and Kubernetes to describe."""

import itertools
import re
import shlex
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import yaml
from msgspec.structs import replace

from pertoken import engines, hub
from pertoken.deploy import containers, drivers, nginx
from pertoken.deploy.containers import Container
from pertoken.deploy.nginx import PeakLoad
from pertoken.deploy.placement import Devices
from pertoken.deploy.plan import plan, ports_needed
from pertoken.deploy.service import Service
from pertoken.records.node import LOOPBACK, Node
from pertoken.redact import HIDDEN, is_secret, scrub, without_secrets
from pertoken.spec.deployment import Deployment

# The caches, as the engine's container sees them.
HUB_CACHE, COMPILE_CACHE = "/root/.cache/huggingface/hub", "/root/.cache/compiled"
# How long a server that is being stopped may go on with its requests, in seconds.
DRAIN_TIME = 60
# Below the range from which kernels pick the ports of outgoing connections.
_FIRST_PRIVATE_PORT = 18_001
_STORED_SECRET, _MARK = re.compile(r"<hidden-\d+>"), re.compile(r"<(PERTOKEN_SECRET_\d+)>")
# PyYAML would leave 1e3, 0o7 and y bare, which Go's parsers read as numbers and booleans.
_NEEDS_QUOTES = re.compile(r"[-+.]*\d|[yYnN]$")

Contained = list[tuple[Service, Container]]


class SecretVariables:
    """Puts a variable in the place of each secret. `reference` is like "$({})"."""

    def __init__(self, reference: str) -> None:
        self._reference, self._names = reference, dict[str, str]()

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def put_in(self, words: Iterable[str]) -> list[str]:
        return [
            _MARK.sub(lambda mark: self._reference.format(mark[1]), literal(word))
            for word in self._marked(words)
        ]

    def shell_line(self, words: Iterable[str]) -> str:
        return _MARK.sub(r"""'"$\1"'""", shlex.join(self._marked(words)))

    def _marked(self, words: Iterable[str]) -> list[str]:
        found = (scrub(word, hide=self._mark) for word in without_secrets(list(words), self._mark))
        return [_STORED_SECRET.sub(lambda stored: self._mark(stored[0]), word) for word in found]

    def _mark(self, secret: str) -> str:
        return f"<{self._names.setdefault(secret, f'PERTOKEN_SECRET_{len(self._names) + 1}')}>"


class Environment(NamedTuple):
    values: dict[str, str]
    # The names of its secrets: those that the deployment sets, with its API key, and the others.
    required: list[str]
    optional: list[str]


def with_distinct_secrets(stored: Deployment) -> Deployment:
    """A stored run hides all its secrets alike, yet each needs a variable of its own."""
    numbers, text = itertools.count(1), msgspec.json.encode(stored).decode()
    text = re.sub(HIDDEN, lambda _: f"<hidden-{next(numbers)}>", text)
    return msgspec.json.decode(text, type=Deployment)


def obstacle(deployment: Deployment, node: Node) -> str | None:
    """Why it cannot run without pertoken."""
    model, engine = node.model_path or deployment.model, engines.of(deployment)
    obstacles = {
        "the simulator has no image": engine.simulated,
        "only pertoken's client sends a prompt through a prefill pool": bool(deployment.roles),
        "with balancer: direct, nothing would spread the requests": (
            deployment.balancer == "direct" and deployment.replicas != 1
        ),
        f"{engine.name} needs the path of a GGUF file as its model": (
            engine.reads_gguf and not model.endswith(".gguf")
        ),
        "a model must be a hub name or an absolute path": (
            not hub.is_hub_name(model) and not model.startswith("/")
        ),
    }
    return next((text for text, holds in obstacles.items() if holds), None)


def contained(
    deployment: Deployment,
    node: Node,
    devices: Devices,
    peak: PeakLoad,
    port: int,
    *,
    production_host: str | None = None,
) -> Contained:
    """Each service with its container. Requests go to `port`.

    With `production_host`, the production form of NGINX listens there, even for one replica.
    """
    drivers.check(engines.of(deployment), node.machine)
    deployment, model = drivers.with_image(deployment, node), deployment.model
    nginx_image = node.runtime.nginx_image if node.runtime else None
    ports = (free for free in itertools.count(_FIRST_PRIVATE_PORT) if free != port)
    node = replace(
        node,
        runtime=None,
        root=False,
        programs={"nginx": "nginx"},
        folder="/etc/pertoken",
        hub_cache=HUB_CACHE,
        compile_cache=COMPILE_CACHE,
        model_path=node.model_path or (None if hub.is_hub_name(model) else model),
        ports=tuple(itertools.islice(ports, ports_needed(deployment))),
    )
    if production_host:
        direct = plan(replace(deployment, balancer="direct"), [node], devices, peak, "production")
        pools = {f"{production_host}:{port}": list(direct.replicas)}
        wave = max(service.wave for service in direct.services) + 1
        front = nginx.service(node, pools, deployment, peak, wave, production=True)
        services = (*direct.services, front)
    else:
        services = plan(deployment, [node], devices, peak, "compose", port).services
    made = ((one, containers.container(one, deployment, node, nginx_image)) for one in services)
    return [(service, container) for service, container in made if container]


def environment(
    service: Service, container: Container, deployment: Deployment, variables: SecretVariables
) -> Environment:
    engine, env = engines.of(deployment), container.env
    key = [engine.key_variable] if service.role != "balancer" and engine.takes_key else []
    required = [*dict.fromkeys([*key, *(name for name in env if is_secret(name, env[name]))])]
    values = {name: variables.put_in([env[name]])[0] for name in env if name not in required}
    return Environment(values, required, list(container.inherited))


def health_url(service: Service) -> str:
    return f"http://{LOOPBACK}:{urlsplit(service.url).port}{service.health_path or '/health'}"


def health_check(*services: Service) -> list[str]:
    """A command that succeeds if all of them are healthy."""
    early = ["--fail-early"] if len(services) > 1 else []
    return ["curl", "--fail", *early, "--silent", "--noproxy", "*", *map(health_url, services)]


def literal(text: str) -> str:
    """Compose and Kubernetes both fill in variables, and both read two dollar signs as one."""
    return text.replace("$", "$$")


def yaml_text(*documents: dict[str, Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else "'" if _NEEDS_QUOTES.match(data) else None
        # YAML 1.1 reads these as line breaks, and 1.2 does not. Double quotes escape them.
        style = '"' if re.search("[\x85\u2028\u2029]", data) else style
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
