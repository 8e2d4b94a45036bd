"""Builds the server from its parts, starts it and stops it.

Start at `serve`, then `node` (one process) and `app` (the wiring). `ephemeral`, `sidecar` and `worker` are the entry
points of the commands that need only some of the parts.
"""
