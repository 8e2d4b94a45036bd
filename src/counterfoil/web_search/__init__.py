"""Runs web searches for models whose providers have none. Start with `loop.py`."""
