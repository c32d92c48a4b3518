"""The ways in which a call can fail, as outcomes. The SDK's errors are translated here."""

import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from msgspec.structs import replace
from pydantic import ValidationError

from reach_workers.calls import MAX_RESULT_BYTES, Executed, failure
from reach_workers.connectors.mcp.listing import first_problem
from reach_workers.sandbox.connector import Failed

HANDSHAKE_SECONDS = 30
# A result may come twice over: as text and as structured content.
LARGEST_MESSAGE = 3 * MAX_RESULT_BYTES
UNREADABLE = "Failed to parse"  # how the SDK begins its message for an answer that it cannot read


class NotDelivered(Failed):
    """The session was over before the request, so a new one may take it at once."""

    def __init__(self, message: str) -> None:
        super().__init__(outage(message, "no").outcome)


def with_fate(failed: Failed, executed: Executed) -> Failed:
    """For the failure of a request that came before, or after, the one that runs the tool."""
    error = failed.outcome.error
    assert error
    retryable = error.retryable and executed == "no"
    return Failed(replace(failed.outcome, executed=executed, error=replace(error, retryable=retryable)))


def outage(message: str, executed: Executed) -> Failed:
    return Failed(replace(failure("UpstreamError", message, executed, transient=True), upstream_ok=False))


def too_large() -> Failed:
    problem = f"The MCP server sent a message of over {LARGEST_MESSAGE >> 20} MiB. Ask for less."
    return Failed(failure("TooLarge", problem, "unknown"))


def general(error: BaseException) -> Failed:
    if isinstance(error, TimeoutError):
        return outage(f"The MCP server did not answer within {HANDSHAKE_SECONDS} s.", "unknown")
    if isinstance(error, MCPError) and f"exceeded the {LARGEST_MESSAGE} byte limit" in str(error):
        return too_large()
    if isinstance(error, ConnectionClosedError):
        return outage(f"The connection to the MCP server broke: {error}", "unknown")
    if isinstance(error, MCPError) and error.code == types.PARSE_ERROR and str(error).startswith(UNREADABLE):
        return Failed(failure("UpstreamError", "The server's answer is not valid MCP.", "unknown"))
    if isinstance(error, MCPError):
        # Some servers give these codes after a tool has run, so not even they prove that it has not.
        at_fault = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
        executed: Executed = "yes" if at_fault else "unknown"
        message = f"The MCP server answered with error {error.code}: {error}"
        return Failed(failure("ToolError" if at_fault else "UpstreamError", message, executed))
    if isinstance(error, ValidationError):  # its own message would quote the answer, unmasked
        problem = first_problem(error)
        return Failed(failure("UpstreamError", f"The server's answer is not valid MCP. {problem}", "unknown"))
    return Failed(failure("UpstreamError", f"{type(error).__name__}: {error}", "unknown"))
