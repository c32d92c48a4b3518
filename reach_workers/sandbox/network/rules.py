"""What a tool's `network` entries allow, and how a refusal is worded."""

import json
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv6Address, ip_address

GENERAL_ADVICE = (
    "The sandbox may have blocked this. A tool reaches only what it declares: "
    'network: ["HOST:PORT"], paths: {read: [PATH], write: [PATH]}'
)
LISTEN_ADVICE = "The tool may not listen on a port. Its own processes can talk over a Unix socket."


class NetworkRules:
    """A tool's `network` entries: each is `host:port`, with any `*` in it, or the path of a Unix socket."""

    def __init__(self, lines: Iterable[str]) -> None:
        entries = list(lines)
        self.sockets = [each for each in entries if each.startswith("/")]
        split = (each.rpartition(":") for each in entries if each not in self.sockets)
        self._allowed = {(canonical(host), port) for host, _, port in split}

    def ports(self) -> set[int] | None:
        """None if every port is allowed."""
        ports = {port for _, port in self._allowed}
        return None if "*" in ports else {int(port) for port in ports}

    def allows(self, host: str, port: int | None = None) -> bool:
        """Without a port, whether any port of the host is allowed."""
        host = canonical(host)
        return any(
            (port is None or each in (str(port), "*")) and _matches(host, pattern)
            for pattern, each in self._allowed
        )


def canonical(host: str) -> str:
    """One spelling for each host. To the kernel, `::ffff:127.0.0.1` and `0.0.0.0` both mean `127.0.0.1`."""
    host = host.lower().strip("[]").removesuffix(".")
    with suppress(ValueError):
        address = ip_address(host)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(str(address), str(address))
    with suppress(UnicodeError):
        return host if host.isascii() else host.encode("idna").decode()
    return host


def _matches(host: str, pattern: str) -> bool:
    if "*" not in pattern or pattern == "*":
        return pattern in (host, "*")
    # `10.0.0.*` is about addresses. It must not match the name `10.0.0.1.example.com`, which anyone can own.
    return _is_numeric(pattern) == _is_numeric(host) and fnmatchcase(host, pattern)


def _is_numeric(host: str) -> bool:
    return not host.strip("0123456789.*")


def network_entry(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def network_advice(host: str, port: int | str) -> str:
    return entry_advice(network_entry(host, port))


def entry_advice(entry: str) -> str:
    quoted = json.dumps(entry)  # the tool chose this text
    return f"The tool may not connect to {quoted[1:-1]}. To allow it, add to the tool: network: [{quoted}]"


def lookup_advice(name: str) -> str:
    """A DNS query does not say which port is wanted."""
    line = f"network: [{json.dumps(f'{name}:443')}]"
    return f"The tool may not look up {name}. To allow it, add to the tool: {line} (or the port that it uses)"
