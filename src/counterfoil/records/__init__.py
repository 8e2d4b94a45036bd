"""The record of a call, and the privacy filter that all its text passes through. Start with `record.py`."""
