"""Proxies and records calls to MCP servers over HTTP or stdio, with or without sessions. Start with `proxy.py`."""
