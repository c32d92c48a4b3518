"""Listing tools."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from reach_workers.calls import Name
from reach_workers.client.formats import FORMATS
from reach_workers.client.tools import in_format
from reach_workers.errors import Denied
from reach_workers.gateway.api.operation import Asked, Operation
from reach_workers.gateway.bodies import malformed, named_user


class ToolsQuery(Struct, forbid_unknown_fields=True):
    query: Annotated[str, Meta(description="What you want done. The best tools come first.")] | None = None
    k: Annotated[int, Meta(ge=0, le=1 << 31, description="At most this many.")] | None = None
    group: Annotated[str, Meta(description="Only this group.")] | None = None
    user: Annotated[Name, Meta(description="Only what the agent may call for this user.")] | None = None
    agent: Annotated[Name, Meta(description="If given, it must be the credential's agent.")] | None = None
    format: Annotated[str, Meta(extra_json_schema={"enum": list(FORMATS)})] | None = None


class ToolList(Struct):
    """Without `format`, each has name, alias, description, input_schema, level, group and score."""

    tools: list[dict[str, Any]]
    ambiguous: Annotated[bool, Meta(description="The best tools are nearly tied, and do different things.")]


async def list_tools(asked: Asked) -> dict[str, Any]:
    """List the tools that you may call

    With `format`, the list is what that provider's SDK takes as `tools`.
    """
    wanted = asked.query
    if objection := asked.identity.objection(wanted.agent, wanted.user):
        raise Denied(objection)
    found = await asked.services.calls.tools(
        asked.identity,
        named_user(asked.headers, wanted.user),
        query=wanted.query,
        k=wanted.k,
        group=wanted.group,
    )
    try:
        tools = in_format(found, wanted.format) if wanted.format else found
    except ValueError as error:
        raise malformed(error) from None
    return {"tools": tools, "ambiguous": any(tool.ambiguous for tool in found)}


OPERATIONS = [Operation("GET", "/v1/tools", list_tools, ToolList, ToolsQuery, errors=(403,))]
