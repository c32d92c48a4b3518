"""The built-in memory tools. Unlike `reach.*`, they need a scope."""

from collections.abc import Collection
from typing import Any

from reach_workers.catalog.definitions import BUILT_IN_DIGEST, Breaker, Limits, Source, Tool
from reach_workers.catalog.names import matches

COLLECTION = r"[\w.-]{1,64}"
MAX_NOTE_CHARS = 2000
MAX_QUERY_CHARS = 2000


def _tool(name: str, description: str, properties: dict[str, Any], *required: str) -> Tool:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return Tool(
        name=name,
        description=description,
        input_schema=schema | {"required": list(required)},
        group="memory",
        level="L1",  # an agent's own notes need nobody's approval, and sharing has a grant of its own
        scope=name,
        idempotent=True,
        timeout_seconds=60,  # the first call may have to fetch the embedding model
        limits=Limits(concurrency=100),
        circuit_breaker=Breaker(failures=0),
        max_chars=40_000,
        digest=BUILT_IN_DIGEST,
    )


def _words(most: int, description: str) -> dict[str, Any]:
    return {"type": "string", "pattern": r"\S", "maxLength": most, "description": description}


REMEMBER = _tool(
    "memory.remember",
    "Remember a fact or a preference for later.",
    {
        "text": _words(MAX_NOTE_CHARS, "One fact, worded so that it makes sense alone."),
        "working": {"type": "boolean", "description": "Keep it only until this task ends."},
        "share_with": _words(64, "A shared collection, which other agents and users read. Else private."),
    },
    "text",
)
SEARCH = _tool(
    "memory.search",
    "Search your memory and the knowledge base. Passages of documents come with their source.",
    {
        "query": _words(MAX_QUERY_CHARS, "What you want to know."),
        "k": {"type": "integer", "minimum": 1, "maximum": 10, "default": 5},
        "min_relevance": {"type": "number", "minimum": 0, "maximum": 1, "default": 0.15},
    },
    "query",
)
FORGET = _tool(
    "memory.forget",
    "Delete something from your memory for good.",
    {"id": _words(64, "The id of a note, or `working` for all the notes of this task.")},
    "id",
)
MEMORY_TOOLS = {tool.name: tool for tool in (REMEMBER, SEARCH, FORGET)}


def memory_tools(access: Source, own: Collection[Tool]) -> tuple[Tool, ...]:
    """Those to add to a registry's own tools: none unless it grants one."""
    # A registry with a memory of its own did not write its scopes with ours in mind.
    if "memory" in access.upstreams or any(tool.name in MEMORY_TOOLS for tool in own):
        return ()
    grants = {*access.roles.values(), *(each.scopes for each in access.agents.values())}
    grants |= {tool.calls for tool in own}
    granted = any(matches(globs, name) for globs in grants for name in MEMORY_TOOLS)
    return tuple(MEMORY_TOOLS.values()) if granted else ()
