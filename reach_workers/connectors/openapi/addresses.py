"""The URL of an OpenAPI operation."""

import re
from urllib.parse import urljoin

from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.openapi.importer.document import Unusable
from reach_workers.connectors.openapi.importer.operations import PLACEHOLDER, Described
from reach_workers.errors import RegistryError
from reach_workers.registry import servers
from reach_workers.registry.nodes import Node

_UNSAFE_PATH = re.compile(r"[{}\x00-\x1f]|(^|/)\.\.?(/|$)")


def usable(url: str | None) -> str | None:
    """The URL, if it is whole and would pass as a `base_url`."""
    try:
        return servers.url(Node(url, "", 0, url)) if url and "{" not in url else None
    except RegistryError:
        return None


def url_of(operation: Described, server: Server, home: str | None) -> str:
    """`home` is the document's own server. Raises `Unusable`."""
    if _UNSAFE_PATH.search(PLACEHOLDER.sub("x", operation.path)):
        raise Unusable("its path has a stray brace, a control character or a dot segment")
    base = server.base_url or _documented(operation, server, home)
    return servers.joined(base, operation.path.partition("#")[0])


def _documented(operation: Described, server: Server, home: str | None) -> str:
    own = operation.own_server
    base = usable(urljoin(home or "", own)) if own else home
    if not base:
        raise Unusable("the document gives no whole URL for it; set `base_url`")
    if (server.auth or server.headers) and not (home and servers.origin(base) == servers.origin(home)):
        raise Unusable(
            f"it names a server of its own, {servers.origin(base)}, which the upstream's credential"
            " and headers are not meant for; include it in an upstream with that `base_url`"
        )
    return base
