"""The folders and hosts that a server's own settings name, as its `paths` and `network`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from reach_workers.cli.add.drafts import Draft, literal
from reach_workers.registry.servers import network_address

_DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".jsonl")  # each keeps other files beside it
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "postgres": 5432, "postgresql": 5432, "mysql": 3306}
_PORTS |= {"mongodb": 27017, "redis": 6379, "rediss": 6379, "amqp": 5672, "bolt": 7687, "neo4j": 7687}


def grant_what_is_named(mcp: dict[str, Any], values: list[str], draft: Draft) -> None:
    """`values` are its arguments and variables, as they were written."""
    paths, network = mcp.pop("paths", {}), list[str]()
    for written in values:
        value = re.sub(r"^-[\w-]+=", "", written)
        if address := _address(value):
            network.append(address)
        elif value not in draft.variables.values() and (grant := _path_grant(value, draft)):
            paths.setdefault(grant[0], []).append(literal(grant[1]))
    mcp["paths"] = {access: list(dict.fromkeys(each)) for access, each in paths.items()}
    mcp["network"] = list(dict.fromkeys(network))


def _address(url: str) -> str | None:
    with suppress(ValueError):
        parts = urlsplit(url)
        if (host := parts.hostname) and "*" not in host and (port := parts.port or _PORTS.get(parts.scheme)):
            return network_address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return None


def _path_grant(value: str, draft: Draft) -> tuple[str, str] | None:
    """A folder may be written and a file read, but no server is let near the registry or a whole home."""
    root = draft.settings.root
    if not re.fullmatch(r"[^\0\n$]{1,1000}", value) or value.startswith("-") or "://" in value:
        return None
    path = Path(os.path.realpath(root / os.path.expanduser(value.replace("{project}", str(root)))))  # noqa: PTH111
    is_database = path.suffix in _DATABASES
    # A bare word such as `serve` is more likely a subcommand than the folder of that name.
    if not (is_database or "/" in value or value in (".", "..", "~", "{project}")):
        return None
    path = path.parent if is_database else path
    name = str(path.relative_to(root) if path.is_relative_to(root) else path)
    if not os.path.exists(path):  # noqa: PTH110 - pathlib's raises on a long name
        if re.match(r"[/~.{]|path/to|[A-Z]:", value):
            draft.notes.append(f"{value} does not exist. Put the right path there, and under `paths`.")
        return None
    if (is_database or path != root) and (Path.home().is_relative_to(path) or root.is_relative_to(path)):
        folder = f"data/{draft.name}"
        fix = (
            f"A database needs a folder of its own. Change {value} to {folder}/{Path(value).name}, "
            f"move the file there if you have one, and add under `mcp`: paths: {{write: [{folder}]}}"
            if is_database
            else "Use a folder inside it, and name that in `paths`."
        )
        draft.notes.append(f"{path} holds too much to grant. {fix}")
        return None
    if path == root or path.is_relative_to(draft.settings.registry):
        draft.notes.append(f"It may only read {value}, since it could otherwise change the registry.")
        return "read", name
    return "write" if path.is_dir() else "read", name
