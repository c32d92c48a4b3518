"""Where an outside system is, and how to sign in to it."""

import re
from urllib.parse import SplitResult, parse_qsl, urlsplit

from reach_workers.connectors.http.spec import Auth, Server
from reach_workers.registry.fields import (
    Readers,
    Unfit,
    choice,
    entries,
    mapping,
    matching,
    record,
    secret_alias,
    several,
    text,
    words,
)
from reach_workers.registry.nodes import Node
from reach_workers.registry.scalars import KEEP_IT_SECRET

HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"

_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[\w*.-]+|[0-9a-f:.]+")
_SECRET_HEADERS = {"authorization", "proxy-authorization", "x-api-key", "api-key", "x-auth-token"}
_SECRET_PARAMETERS = {
    "api_key",
    "api-key",
    "apikey",
    "access_token",
    "token",
    "password",
    "secret",
    "client_secret",
}
_AUTH_NEEDS = {"header": ("name",), "query": ("name",), "oauth2": ("token_url", "client_id")}
_AUTH_TAKES = _AUTH_NEEDS | {"basic": ("username",), "oauth2": ("token_url", "client_id", "scopes")}


def url(node: Node) -> str:
    written = text(node)
    parts = _split(written)
    if parts and "{" in parts.netloc:
        raise node.problem("a placeholder may not be in the host, or a caller could choose where requests go")
    if not parts or parts.scheme not in _PORTS or not _address(parts) or parts.fragment:
        raise Unfit(node, "a URL that starts with http:// or https://, with a valid host and no #fragment")
    if "@" in parts.netloc:
        raise node.problem("this URL holds a user name or password; use `auth: {type: basic, ...}`")
    refuse_key_in_query(node)
    return written


def refuse_key_in_query(node: Node) -> None:
    for name, value in parse_qsl(text(node).partition("?")[2]):
        if name.lower() in _SECRET_PARAMETERS and "{" not in value and not node.expanded:
            raise node.problem(f"{name!r} in this URL looks like a credential; {KEEP_IT_SECRET}")


def joined(base_url: str, endpoint: str) -> str:
    """Both may have a query."""
    base, _, base_query = base_url.partition("?")
    path, _, query = endpoint.partition("?")
    whole = f"{base.rstrip('/')}/{path.lstrip('/')}" if path else base
    return f"{whole}?{'&'.join(filter(None, (base_query, query)))}" if base_query or query else whole


def address(whole_url: str) -> str:
    """`host:port` of a URL that `url` has accepted."""
    return _address(urlsplit(whole_url))


def origin(whole_url: str) -> str:
    return f"{urlsplit(whole_url).scheme}://{address(whole_url)}"


def _network_address(node: Node) -> str:
    """`host:port` or `host:*`. A bare host means port 443, and a URL means its own host and port."""
    written = text(node).removesuffix(":*")
    parts = _split(written if "://" in written else f"https://{written}")
    if not parts or not _address(parts) or "@" in parts.netloc:
        raise Unfit(node, "a host and port, such as api.example.com:443")
    return _address(parts) if written == text(node) else f"{_address(parts).rpartition(':')[0]}:*"


def _split(written: str) -> SplitResult | None:
    try:
        return None if re.search(r"[\x00-\x1f]", written) else urlsplit(written)
    except ValueError:
        return None


def _address(parts: SplitResult) -> str:
    try:
        host, port = parts.hostname or "", _PORTS.get(parts.scheme) if parts.port is None else parts.port
    except ValueError:
        return ""
    if not port or not _HOST.fullmatch(host):
        return ""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def headers(node: Node) -> dict[str, str]:
    for name, child in entries(node).items():
        if not re.fullmatch(HEADER_NAME, name):
            raise child.problem(f"{name!r} is not a valid header name")
        if name.lower() in _SECRET_HEADERS and not child.expanded:
            raise child.problem(f"the {name} header holds a credential; {KEEP_IT_SECRET}")
    return mapping(matching(r"[\x20-\x7e]*", "one line of ASCII text"))(node)


_AUTH_FIELDS: Readers = {
    "type": choice("bearer", "header", "query", "basic", "oauth2", service_account="bearer"),
    "credential_env": secret_alias,
    "name": matching(HEADER_NAME, "the name of a header or query parameter"),
    "username": text,
    "token_url": url,
    "client_id": text,
    "scopes": words,
}


def auth(node: Node) -> Auth:
    fields = record(node, _AUTH_FIELDS, required=("type", "credential_env"))
    kind = fields["type"]
    if missing := [key for key in _AUTH_NEEDS.get(kind, ()) if key not in fields]:
        raise node.problem(f"auth of type {kind} needs {' and '.join(f'`{key}`' for key in missing)}")
    for key in sorted(fields.values.keys() - {"type", "credential_env", *_AUTH_TAKES.get(kind, ())}):
        raise fields.problem(key, f"`{key}` has no meaning for auth of type {kind}")
    return Auth(**fields.values)


SERVER_FIELDS: Readers = {"base_url": url, "auth": auth, "headers": headers}

_paths = several(text, commas=False)
# What a sandbox that runs a user's program may reach.
GRANT_FIELDS: Readers = {
    "network": several(_network_address),
    "paths": lambda node: record(node, {"read": _paths, "write": _paths}).values,
}


def secrets_of(server: Server) -> tuple[str, ...]:
    return (server.auth.credential_env,) if server.auth else ()


def addresses_of(server: Server) -> set[str]:
    return {address(each) for each in (server.base_url, server.auth and server.auth.token_url) if each}
