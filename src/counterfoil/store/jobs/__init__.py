"""Stores jobs, with their trials, events, trial keys and files. Start with `rows.py`."""
