"""Serves a stdio MCP server as if it spoke streamable HTTP. Start with `server.py`."""
