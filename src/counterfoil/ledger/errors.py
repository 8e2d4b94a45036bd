"""The two ways that a check can fail."""

from counterfoil.core.errors import CounterfoilError


class Tampered(CounterfoilError):
    """What was checked is not what was recorded."""


class Unverifiable(CounterfoilError):
    """There is no telling either way."""
