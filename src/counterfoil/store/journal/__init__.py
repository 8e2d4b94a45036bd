"""The journal: append-only files that keep each record safe until it is in the database. Start with `files.py`."""
