"""Reach Workers: governed tool calls for AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reach_workers.calls import CallError, Result
from reach_workers.errors import ReachError, ToolError
from reach_workers.tool import Context, tool

if TYPE_CHECKING:
    from reach_workers.agent.local import Agent
    from reach_workers.client import AsyncReach, Reach
    from reach_workers.file import File, FileError

__all__ = [
    "Agent",
    "AsyncReach",
    "CallError",
    "Context",
    "File",
    "FileError",
    "Reach",
    "ReachError",
    "Result",
    "ToolError",
    "tool",
]

# Every sandbox imports this package, and none should pay for the client's dependencies.
_LATE = {
    "Agent": "agent.local",
    "AsyncReach": "client",
    "File": "file",
    "FileError": "file",
    "Reach": "client",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LATE[name]}"), name)
