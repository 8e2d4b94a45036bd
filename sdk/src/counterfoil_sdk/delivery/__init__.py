"""Stores records in the `spool` until the `sender` delivers them. Nothing here ever holds a prompt or an answer."""
