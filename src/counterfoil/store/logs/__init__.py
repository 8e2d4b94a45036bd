"""Writes, finds and deletes log rows. Start with `append.py` for writing and `filters.py` for reading."""
