"""Content-blind audit records for model calls."""

__version__ = "0.1.0"
