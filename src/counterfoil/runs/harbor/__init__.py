"""Runs one trial through the Harbor CLI, in a Docker or bubblewrap sandbox. Start at `trial`."""
