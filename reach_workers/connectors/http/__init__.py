"""HTTP tools, and the parts of outgoing HTTP that OpenAPI tools, MCP servers and `ctx.http` share."""
