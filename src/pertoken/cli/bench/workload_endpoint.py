"""Which endpoint `pertoken bench` sends to, as --backend, --endpoint and --base-url say."""

import re
from argparse import Namespace

from pertoken.cli.bench.values import urls
from pertoken.errors import InputError
from pertoken.spec.workload import ROUTES, Endpoint

# The first two are vLLM's names for completions. They are its default, so a path overrules them.
BACKENDS: dict[str, Endpoint | None] = {
    "openai": None,
    "vllm": None,
    "openai-chat": "chat",
    "openai-responses": "responses",
    "openai-embeddings": "embeddings",
    "infinity-embeddings": "embeddings",
    "vllm-rerank": "rerank",
}


def stated_endpoint(flags: Namespace) -> Endpoint | None:
    """None if no flag names one, so that the workload decides."""
    backend, path = BACKENDS[flags.backend], _of_path(f"/{flags.endpoint}")
    if backend and path and backend != path:
        raise InputError(
            f"--backend {flags.backend} needs --endpoint /v1{ROUTES[backend]}, or none"
        )
    found, source = (path, "--endpoint") if path else (backend, f"--backend {flags.backend}")
    for url in urls(flags.base_url):
        # A host may be named "embeddings" too.
        if not (own := _of_path(re.sub(r"^(\w+://)?[^/]*", "", url.strip()))):
            continue
        if found and own != found:
            raise InputError(
                f"--base-url ends in {ROUTES[own]}, but {source} is for the {found} endpoint; "
                "leave that ending out of the URL, or make them agree"
            )
        found, source = own, "another URL"
    return found


def _of_path(path: str) -> Endpoint | None:
    path = path.partition("?")[0].rstrip("/")
    return next((name for name, ending in ROUTES.items() if path.endswith(ending)), None)
