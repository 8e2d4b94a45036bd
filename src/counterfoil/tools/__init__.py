"""Tools that the gateway stands in front of: MCP servers and web search."""
