"""Another MCP server's tools."""
