"""Builds the server from its parts, starts it and stops it."""
