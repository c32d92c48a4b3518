"""The gateway carries the SDK's server on a transport of its own, which must answer as the SDK's does."""

from itertools import product

import httpx
import pytest
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import INVALID_REQUEST, CallToolRequestParams

from reach_workers.gateway.mcp.protocol import CAPABILITIES_KEY, VERSION_KEY
from reach_workers.gateway.mcp.sdk import create_server
from tests.mcp_server.support import BY_SDK, LEGACY, MODERN, request

REGION = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
ABSENT = object()
HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
REQUESTS = [
    ("initialize", HELLO),
    ("initialize", {}),
    ("ping", {}),
    ("server/discover", {}),
    ("subscriptions/listen", {"notifications": {}}),
    ("resources/list", {}),
    ("no/such", {}),
    ("notifications/initialized", {}),
    ("tools/list", {"cursor": 1}),
    ("tasks/get", {}),
    ("tools/call", {}),
    ("tools/call", {"name": "shop.region"}),
    ("tools/call", {"name": "shop.region", "arguments": [1]}),
    ("tools/call", {"name": "shop.region", "arguments": {"region": "west"}}),
]
CHANGED_FIELDS = [
    {},
    *({"id": each} for each in (ABSENT, None, "a", True, 1.5, [])),
    {"jsonrpc": "1.0"},
    {"method": 1},
    {"method": ABSENT},
    {"method": ABSENT, "params": ABSENT, "result": {}},
    {"params": ABSENT},
    {"params": []},
]
CHANGED_META = [{"progressToken": []}, {CAPABILITIES_KEY: 1}, {VERSION_KEY: LEGACY}]
ADDED_HEADERS = [
    [("Mcp-Method", "ping")],
    [("Mcp-Name", "shop.wipe")],
    [("MCP-Protocol-Version", MODERN)],
    [("Mcp-Param-Region", "west")],
    [("Mcp-Param-Region", "west")] * 2,
]


def variants(version):
    for method, params in REQUESTS:
        message, needed = request(method, params, version=version)
        headers = [(name, value) for name, value in (needed | BY_SDK).items() if value]
        for fields in CHANGED_FIELDS:
            yield {name: value for name, value in (message | fields).items() if value is not ABSENT}, headers
        for meta in CHANGED_META:
            meta = message["params"].get("_meta", {}) | meta
            yield message | {"params": params | {"_meta": meta}}, headers
        yield from product([message], (headers + added for added in ADDED_HEADERS))


def gist(reply, message):
    """Without a tool's result, since the SDK has no fleet here, and the wording for an unreadable message."""
    answer = reply.json() if reply.content else {}
    if "result" in answer and message["method"] == "tools/call":
        answer["result"] = "a result"
    if answer.get("error", {}).get("code") == INVALID_REQUEST:
        del answer["error"]["message"]
    return reply.status_code, answer


@pytest.mark.parametrize("version", [MODERN, LEGACY, "2025-03-26", "2099-01-01", ""])
async def test_the_gateway_accepts_and_refuses_what_the_sdks_transport_does(gateway, version):
    async def call_tool(context, params):
        return {"content": [], "resultType": "complete"}

    server = create_server({"shop.region": REGION}.get)
    server.add_request_handler("tools/call", CallToolRequestParams, call_tool)
    stock = StreamableHTTPSessionManager(server, stateless=True, json_response=True)
    differences, statuses = [], set()
    async with stock.run(), httpx.AsyncClient(transport=httpx.ASGITransport(stock.handle_request)) as http:
        for message, headers in variants(version):
            if message.get("method") == "tools/list" and "params" not in message:
                continue  # a valid listing, which needs a fleet
            ours = gateway.http.post("/mcp", json=message, headers=[*headers, *gateway.headers().items()])
            theirs = await http.post("http://stock/mcp", json=message, headers=headers)
            statuses.add(ours.status_code)
            if gist(ours, message) != gist(theirs, message):
                differences.append((message, headers, gist(ours, message), gist(theirs, message)))
    assert not differences
    assert statuses >= ({400} if version == "2099-01-01" else {200, 202, 400})
