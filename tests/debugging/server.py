"""An MCP server on stdio that writes to its standard error. It needs no SDK, so it starts at once."""

import json
import sys

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
HELLO["serverInfo"] = {"name": "noisy", "version": "1"}
TOOL = {"name": "say", "description": "Say it.", "inputSchema": {"type": "object"}}

for request in map(json.loads, sys.stdin):
    result = HELLO if request.get("method") == "initialize" else {"tools": [TOOL]}
    if request.get("method") == "tools/call":
        text = request["params"]["arguments"]["text"]
        print("the server heard", text, file=sys.stderr, flush=True)
        if text == "die":
            sys.exit(1)
        result = {"content": [{"type": "text", "text": text}]}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
