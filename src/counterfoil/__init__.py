"""Counterfoil: a gateway that meters and records every model call."""

__version__ = "0.1.0"
