"""Backing up, restoring and moving. Each is the same stream of parts, from a source into a target."""
