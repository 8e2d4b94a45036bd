"""Puts streamable HTTP in front of a server that reads and writes lines."""
