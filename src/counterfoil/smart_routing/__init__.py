"""Chooses a real model for calls to the virtual models `fast`, `auto` and `best`. Start with `router.py`."""
