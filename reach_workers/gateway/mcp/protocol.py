"""MCP's names and codes, for the code that must not load the SDK."""

from importlib.metadata import version
from typing import Any

Json = dict[str, Any]

PATH = "/mcp"
# The revision in which each request carries its own version and capabilities.
MODERN = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
TASKS = "io.modelcontextprotocol/tasks"
SERVER_INFO = {"name": "reach-workers", "version": version("reach-workers")}

USER_HEADER = "Reach-User"
SESSION_HEADER = "Mcp-Session-Id"
CALL_TOOL = "reach.call_tool"  # exists only over MCP, for search mode

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INTERNAL_ERROR = -32603


def rpc_error(request_id: Any, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def wants_tasks(meta: Json) -> bool:
    """`meta` is that of a request in the modern revision, whose shape has been checked."""
    return TASKS in (meta[CAPABILITIES_KEY].get("extensions") or ())
