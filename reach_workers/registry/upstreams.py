"""Upstreams: the outside systems whose credentials, limits and circuit breaker tools share."""

import re
from collections.abc import Callable
from typing import NamedTuple

from reach_workers.catalog.definitions import Upstream
from reach_workers.connectors.files.config import files_part, files_readers
from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.mcp.config import McpServer, mcp_readers
from reach_workers.connectors.openapi.config import openapi_part, openapi_readers
from reach_workers.connectors.sql.config import sql_part, sql_readers
from reach_workers.registry.fields import Fields, Readers, record, text
from reach_workers.registry.limits import LIMIT_FIELDS, circuit_breaker, limits
from reach_workers.registry.nodes import Node
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.servers import SERVER_FIELDS
from reach_workers.registry.tools import NAME, NAME_RULE, refuse_built_in


class Kind(NamedTuple):
    """An upstream that brings tools of its own. `define_tool` and `make_binding` do most of that work."""

    readers: Callable[[Project], Readers]  # for the keys that it adds
    part: Callable[[str, Fields, Project], Part]  # from the upstream's name and fields


# By the key that marks an upstream as being of that kind.
KINDS: dict[str, Kind] = {
    "openapi": Kind(openapi_readers, openapi_part),
    "mcp": Kind(mcp_readers, McpServer),
    "files": Kind(files_readers, files_part),
    "sql": Kind(sql_readers, sql_part),
}

_FIELDS: Readers = {**SERVER_FIELDS, **LIMIT_FIELDS, "circuit_breaker": circuit_breaker, "description": text}


def read_upstream(name: str, node: Node, project: Project) -> tuple[Upstream, Part | None]:
    """Also makes its server known to the project."""
    if not re.fullmatch(NAME, name):
        raise node.problem(f"an upstream's name must be {NAME_RULE}")
    keys = node.value if isinstance(node.value, dict) else {}
    kind = next((KINDS[key] for key in keys if key in KINDS), None)
    if kind:
        refuse_built_in(f"{name}.", node)
    fields = record(node, {**_FIELDS, **(kind.readers(project) if kind else {})})
    project.servers[name] = Server(**fields.pick(*SERVER_FIELDS))
    upstream = Upstream(limits=limits(fields), **fields.pick("circuit_breaker"))
    return upstream, kind.part(name, fields, project) if kind else None
