"""An MCP server that says whose token it has. With a port it serves HTTP, and otherwise stdio."""

import os
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

server = MCPServer("notes")


@server.tool()
def whoami(ctx: Context) -> dict[str, str]:
    request = ctx.request_context.request
    if request is None:
        return {"owner": os.environ["NOTES_TOKEN"][:4], "home": os.environ["HOME"]}
    owner = request.headers["authorization"].removeprefix("Bearer ")[:4]
    return {"owner": owner, "cookie": request.headers.get("cookie", "")}


async def app(scope, receive, send):
    """Gives each user a cookie, and refuses a token that starts with "dead"."""
    owner = dict(scope.get("headers", [])).get(b"authorization", b"Bearer dead")[7:11]

    async def with_cookie(message):
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"set-cookie", b"owner=" + owner)]
        await send(message)

    refused = scope["type"] == "http" and owner == b"dead"
    await (Response(status_code=401) if refused else inner)(scope, receive, with_cookie)


if sys.argv[1:]:
    inner = server.streamable_http_app()
    uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
else:
    server.run()
