from threading import Thread

import pytest

from pertoken.http_client import Access
from pertoken.quality.asking import ServerAccess
from tests.hosts.conftest import _cluster, cluster, held, lab, sshd  # noqa: F401
from tests.quality.engine import Server


@pytest.fixture
def served(held):  # noqa: F811
    """Starts the rule-based server with a fault, and returns it with the way to reach it."""

    def start(fault=None, headers=None):
        server = held.enter_context(Server(fault=fault))
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        held.callback(server.shutdown)
        urls, access = (f"http://127.0.0.1:{server.server_port}",), Access(headers or {})
        return server, ServerAccess(urls=urls, model="m", access=access, concurrency=4)

    return start
