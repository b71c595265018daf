"""Turns a target's URL and credentials into a host, request paths and headers."""

import base64
import re
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct

from pertoken import __version__
from pertoken.errors import InputError
from pertoken.http_client import Access
from pertoken.load.job import Target
from pertoken.redact import HIDDEN
from pertoken.spec.workload import ROUTES

_PORTS = {"http": 80, "https": 443}
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_ROUTE = re.compile(f"({'|'.join(ROUTES.values())})$")
# As in /v1, /v1/openai or /v1beta/openai.
_VERSION = re.compile(r"/v\d+(alpha|beta)?\d*(/|$)")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class Address(Struct, frozen=True, kw_only=True):
    scheme: str
    host: str
    port: int
    # The URL's path, without an endpoint's route or a trailing slash.
    base: str
    # The path to which routes such as /models and /chat/completions are appended.
    api: str
    # Whether the URL ended in an endpoint's route.
    names_endpoint: bool = False
    query: str = ""
    # "user:password", where the URL has them.
    login: str | None = None

    @property
    def name(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def root(self) -> str:
        """The URL to which /v1, /metrics or /tokenize is appended."""
        return f"{self.scheme}://{self.name}{self.base.removesuffix('/v1')}"

    def path(self, endpoint: str) -> str:
        endpoint = "/" + endpoint.lstrip("/")
        base = self.base.removesuffix("/v1") if endpoint.startswith("/v1/") else self.base
        return self._with_query(base + endpoint)

    def api_path(self, route: str) -> str:
        return self._with_query(self.api + route)

    def _with_query(self, path: str) -> str:
        query = f"{'&' if '?' in path else '?'}{self.query}" if self.query else ""
        return quote(path + query, safe="%/:?=&@+,;")


def parse_url(url: str) -> Address:
    text = url.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host = parts.hostname or ""
        host = host if host.isascii() else host.encode("idna").decode()
        # With a colon or a slash missing, the scheme would be taken for the host.
        if parts.scheme not in _PORTS or host in _PORTS or not re.fullmatch(r"[\w.:%-]+", host):
            raise ValueError
        if re.search("&.*=", parts.path):  # A query that lacks its question mark.
            raise ValueError
        port = _PORTS[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        # In a mistyped URL, a login and a query cannot be told from the rest for sure.
        public = re.sub(r"(?s)^(\w+:/+)?.*@|([?&]).*", rf"\1\2{HIDDEN}", text)
        raise InputError(
            f'"{public}" is not a server\'s URL; '
            "write it like http://127.0.0.1:8000 or https://[::1]:8443/v1"
        ) from None
    path = parts.path.rstrip("/")
    base = _ROUTE.sub("", path)
    return Address(
        scheme=parts.scheme,
        host=host,
        port=port,
        base=base,
        api=base if base != path or _VERSION.search(base) else f"{base}/v1",
        names_endpoint=base != path,
        query=parts.query,
        login=parts.username and unquote(f"{parts.username}:{parts.password or ''}"),
    )


def headers(target: Target, address: Address) -> dict[str, str]:
    """The credentials, overridden by the user's own headers. The names are in lower case."""
    found = {"user-agent": f"pertoken/{__version__}"}
    if address.login:
        found["authorization"] = f"Basic {base64.b64encode(address.login.encode()).decode()}"
    elif target.api_key:
        found["authorization"] = f"Bearer {target.api_key.strip()}"
    found |= {name.strip().lower(): value.strip() for name, value in target.headers.items()}
    own_id = {"x-request-id": target.request_id_prefix} if target.request_id_prefix else {}
    if own_id.keys() & found.keys():
        raise InputError("give a header x-request-id or a --request-id-prefix, not both")
    for name, value in (found | own_id).items():
        if not _HEADER_NAME.fullmatch(name):
            raise InputError("a header's name cannot contain a space or colon; write NAME=VALUE")
        if not (value.isascii() and value.replace("\t", " ").isprintable()):
            raise InputError(f'the header "{name}" must be printable ASCII, on one line')
        if name in _FRAMING_HEADERS:
            raise InputError(f'pertoken sets the header "{name}" itself; leave it out')
    return found


def access(target: Target, url: str | None = None) -> Access:
    """The headers and certificates for one of the target's URLs, by default the first."""
    address = parse_url(url or target.urls[0])
    return Access(headers(target, address), not target.insecure and (target.ca_file or True))
