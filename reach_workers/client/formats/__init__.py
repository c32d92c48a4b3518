"""Tools, tool calls and their replies in the shapes of the model providers' SDKs."""

from reach_workers.client.formats.exports import FORMATS, export
from reach_workers.client.formats.messages import ToolCall, ToolCalls, read_tool_calls

__all__ = ["FORMATS", "ToolCall", "ToolCalls", "export", "read_tool_calls"]
