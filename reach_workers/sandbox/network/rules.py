"""What a tool's `network` entries allow, and how a refusal is worded."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


class NetworkRules:
    """A tool's `network` entries. The kernel enforces their ports, and our HTTP clients their host names."""

    def __init__(self, lines: Iterable[str]) -> None:
        split = (line.lower().rpartition(":") for line in lines)
        self._allowed = {(_ascii(host.strip("[]")), port) for host, _, port in split}

    def ports(self) -> set[int] | None:
        """None if every port is allowed."""
        ports = {port for _, port in self._allowed}
        return None if "*" in ports else {int(port) for port in ports}

    def allows(self, host: str, port: int) -> bool:
        host = _ascii(host.lower())
        return any(each in (str(port), "*") and fnmatchcase(host, name) for name, each in self._allowed)


def network_advice(host: str, port: int | str) -> str:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f'The tool may not connect to {address}. To allow it, add to the tool: network: ["{address}"]'


def _ascii(host: str) -> str:
    return host if host.isascii() else host.encode("idna").decode()
