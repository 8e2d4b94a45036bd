"""The two ways that a check can fail."""

from counterfoil.errors import CounterfoilError


class Tampered(CounterfoilError):
    """What was checked is not what was recorded."""


class Uncheckable(CounterfoilError):
    """There is no telling either way."""
