"""NGINX as the load balancer in front of the replicas.

In a measurement it must show every failure. In production it must hide as many as it can.
"""

from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

import jinja2
from msgspec import Struct

from pertoken import engines
from pertoken.deploy.service import Service
from pertoken.errors import InputError
from pertoken.records.node import LOOPBACK, Node
from pertoken.spec.deployment import Deployment

_TEMPLATE = """\
daemon off;
worker_processes {{ workers }};
worker_rlimit_nofile {{ 2 * connections }};
pid nginx.pid;
error_log stderr warn;
{% if as_root %}
# Otherwise the workers run as nobody, who cannot write to this private folder.
user root;
{% endif %}

events {
    worker_connections {{ connections }};
}

http {
    access_log {{ "/dev/stdout" if production else "off" }};
{% for use in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"] %}
    {{ use }}_temp_path {{ use }};
{% endfor %}
    client_max_body_size 256m;
    client_body_buffer_size 1m;
    keepalive_requests 1000000;
    keepalive_timeout 1h;
{% for listen, servers in pools.items() %}

    upstream pool{{ loop.index }} {
        # Without a shared zone, each worker counts connections alone.
        zone pool{{ loop.index }} 1m;
{% if routing == "least_connections" %}
        least_conn;
{% elif routing == "session" %}
        hash $http_x_pertoken_session consistent;
{% endif %}
{% for server in servers %}
        server {{ server }} {{ "max_fails=1 fail_timeout=5s" if production else "max_fails=0" }};
{% endfor %}
        keepalive {{ connections // 2 }};
        # vLLM closes an idle connection after 5 s, which would race with its reuse.
        keepalive_timeout 3s;
{% if not reuse %}
        # llama.cpp promises to keep a connection, yet closes it after a stream. Others may too.
        keepalive_requests 1;
{% endif %}
    }

    server {
        listen {{ listen }} backlog={{ connections }};
{% if production %}
        # An engine checks its API key only under these prefixes, and its other paths are open.
        location / {
            return 404;
        }
        location ~ ^/(v1/|v2/|health$) {
{% else %}
        location / {
{% endif %}
            proxy_pass http://pool{{ loop.index }};
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
{% if not production %}
            # A retry would hide a failure, and count its wait as latency.
            proxy_next_upstream off;
{% elif answers_while_loading %}
            # A replica that is loading its model answers 503, so the next one gets the request.
            proxy_next_upstream error timeout http_503 non_idempotent;
{% else %}
            # A request that reached a replica is not sent again, since it may be what crashed it.
            proxy_next_upstream error timeout;
{% endif %}
            proxy_read_timeout {{ timeout }}s;
            proxy_send_timeout {{ timeout }}s;
{% if not production %}
            add_header X-Pertoken-Replica $upstream_addr always;
{% endif %}
        }
    }
{% endfor %}
}
"""


class PeakLoad(Struct, frozen=True):
    """The heaviest load that NGINX must be configured for."""

    streams: int = 4096
    stall_limit: float = 3600.0


def parse_address(text: str) -> tuple[str, int]:
    """An address to listen on, as "[IP:]PORT". Nothing else may enter the configuration."""
    host, _, port = text.rpartition(":")
    with suppress(ValueError):
        if 0 < int(port) < 65536 and "%" not in host:
            if host[:1] + host[-1:] == "[]":
                return f"[{IPv6Address(host[1:-1])}]", int(port)
            return str(IPv4Address(host or LOOPBACK)), int(port)
    raise InputError(f'"{text}" is not an address to listen on, like 8000 or 0.0.0.0:8000')


def service(
    node: Node,
    pools: dict[str, list[str]],
    deployment: Deployment,
    peak: PeakLoad,
    wave: int,
    *,
    production: bool = False,
) -> Service:
    """NGINX on the first node. `pools` maps each address to listen on to those of its replicas."""
    engine = engines.of(deployment)
    text = jinja2.Template(_TEMPLATE, trim_blocks=True, keep_trailing_newline=True).render(
        pools=pools,
        production=production,
        answers_while_loading=engine.answers_while_loading,
        routing=deployment.routing,
        reuse=engine.keeps_connections,
        # Two for each stream, and any one worker may be handed them all.
        connections=2 * peak.streams * len(pools) + 256,
        # The client must time out first, or its failures would be blamed on the proxy.
        timeout=round(peak.stall_limit) + 60,
        workers=min(max(1, (node.machine.cores or 1) // 4), 8),
        as_root=node.root,
    )
    prefix = f"{node.folder}/nginx"
    program = node.programs.get("nginx", "nginx")
    return Service(
        name="nginx",
        role="balancer",
        node=0,
        command=(program, "-e", "stderr", "-p", prefix, "-c", "nginx.conf"),
        files={f"{prefix}/nginx.conf": text},
        url=f"http://{next(iter(pools))}",
        health_path="/health",
        wave=wave,
    )
