"""MCP over streamable HTTP. It keeps no sessions, so any gateway process can answer any request.

`endpoint` takes a request in, answers a plain `tools/call` itself, and leaves everything else to `sdk`. Both
run calls through `tools`, and word them with `results`. `bridge` is `reach mcp`, for stdio clients.
"""
