"""Stores request and response bodies as shared blobs, and indexes their words. Start with `blobs.py`."""
