"""The MCP proxy: both generations of the protocol, for servers over HTTP and stdio."""
