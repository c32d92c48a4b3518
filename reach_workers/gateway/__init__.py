"""The gateway: the HTTP API and the MCP server, for callers that must not hold the Redis URL.

It only translates. `server` routes a request, `api` or `mcp` reads it, and `services` says who is asking and
passes the call to the `LedgerClient` that `Reach` also uses. The console is built on these services.
"""
