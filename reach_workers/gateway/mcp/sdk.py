"""The requests that the official SDK serves, and our handlers for its methods."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

import msgspec
from mcp import MCPError, Method
from mcp.server import Server, ServerRequestContext
from mcp.server.caching import CacheHint
from mcp_types import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    CallToolRequestParams,
    PaginatedRequestParams,
    RequestParams,
)
from pydantic import BaseModel, ConfigDict

from reach_workers.calls import Name, Result
from reach_workers.errors import ReachError, Unavailable
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import public_message, read_as, read_query
from reach_workers.gateway.mcp import protocol
from reach_workers.gateway.mcp.protocol import Json
from reach_workers.gateway.mcp.results import call_id_of, describe_task, tool_result
from reach_workers.gateway.mcp.tools import App, ListingOptions, McpRequest
from reach_workers.gateway.mcp.transport import Exchange, serve

Context = ServerRequestContext[None, Exchange]
Handler = Callable[[Context, Any], Awaitable[Any]]


class _TaskParams(RequestParams):
    task_id: str


class _AnyResult(BaseModel):
    model_config = ConfigDict(extra="allow")


def create_app(input_schema: Callable[[str], Json | None]) -> App:
    """It takes requests that are already authenticated and parsed."""
    return partial(serve, create_server(input_schema))


def create_server(input_schema: Callable[[str], Json | None]) -> Server[Any]:
    server: Server[Any] = Server(
        protocol.SERVER_INFO["name"],
        version=protocol.SERVER_INFO["version"],
        get_tool_input_schema=input_schema,
        # The list depends on the credential, the user and a registry that reloads.
        cache_hints={"tools/list": CacheHint(ttl_ms=0, scope="private")},
    )
    server.middleware.clear()  # its span would show a call twice, once outside the call's own trace
    server.extensions[protocol.TASKS] = {}
    server.add_request_handler("tools/list", PaginatedRequestParams, _list_tools)
    server.add_request_handler("tools/call", CallToolRequestParams, _call_tool)
    for verb, handler in {"get": _get_task, "update": _update_task, "cancel": _cancel_task}.items():
        server.add_method(Method(f"tasks/{verb}", _TaskParams, _AnyResult, name_param="taskId"), handler)
    return server


def _with_rpc_errors(handler: Handler) -> Handler:
    @wraps(handler)
    async def run(context: Context, params: Any) -> Any:
        try:
            return await handler(context, params)
        except Unavailable as error:
            raise MCPError(protocol.INTERNAL_ERROR, public_message(error)) from None
        except ReachError as error:
            raise MCPError(INVALID_PARAMS, public_message(error)) from None

    return run


def _request(context: Context) -> McpRequest:
    assert context.request
    return context.request.request


def _meta(context: Context) -> Json:
    return (context.params or {}).get("_meta") or {}


def _user(context: Context) -> str | None:
    user = _request(context).user(_meta(context))
    return None if user is None else read_as(user, Name)


@_with_rpc_errors
async def _list_tools(context: Context, _: PaginatedRequestParams) -> Json:
    """In one page, because some clients read no more."""
    assert context.request
    request = _request(context)
    tools = await request.services.calls.tools(request.identity, _user(context))
    entries = await read_query(context.request.scope, ListingOptions).entries(tools)
    return {"tools": entries, "resultType": "complete"}


async def _call_tool(context: Context, params: CallToolRequestParams) -> Json:
    assert context.request
    modern, on_progress = context.protocol_version == protocol.MODERN, context.request.on_progress
    return {"resultType": "complete"} | await _request(context).call_tool(
        context.request_id, params.name, params.arguments, _meta(context), modern, on_progress
    )


@_with_rpc_errors
async def _get_task(context: Context, params: _TaskParams) -> Json:
    task, result = await _find_task(context, params.task_id)
    if task["status"] == "completed":
        task["result"] = await tool_result(result, _request(context).services.session, _is_full(context))
        task["result"]["resultType"] = "complete"
    return task


@_with_rpc_errors
async def _update_task(context: Context, params: _TaskParams) -> Json:
    """A task never asks the client for input: an approval is a person's to give, not the agent's."""
    await _find_task(context, params.task_id)
    return {}


@_with_rpc_errors
async def _cancel_task(context: Context, params: _TaskParams) -> Json:
    _, result = await _find_task(context, params.task_id)
    await _request(context).services.calls.cancel(_task_owner(context), result.call_id)
    return {}


async def _find_task(context: Context, task_id: str) -> tuple[Json, Result]:
    if context.protocol_version != protocol.MODERN:
        raise MCPError(METHOD_NOT_FOUND, f"Tasks need the revision {protocol.MODERN}.")
    if not protocol.wants_tasks(_meta(context)):
        needed: Json = {"requiredCapabilities": {"extensions": {protocol.TASKS: {}}}}
        raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, f"Declare the extension {protocol.TASKS}.", needed)
    calls, call_id = _request(context).services.calls, call_id_of(task_id)
    result = await calls.wait(_task_owner(context), call_id, 0, full=_is_full(context))
    if not result.tool_name:  # a call that the ledger knows names its tool, whatever its error
        raise MCPError(
            INVALID_PARAMS, "You have no task with this id. A result is kept for 15 minutes at most."
        )
    return describe_task(task_id, result), result


def _task_owner(context: Context) -> Identity:
    identity = _request(context).identity
    return msgspec.structs.replace(identity, user=identity.user or _user(context))


def _is_full(context: Context) -> bool:
    return _meta(context).get("full") is True
