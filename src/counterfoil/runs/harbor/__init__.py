"""Runs one trial through the Harbor CLI, in a sandbox."""
