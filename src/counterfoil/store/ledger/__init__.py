"""Stores the ledger, and verifies the database against it. Start with `tree.py`."""
