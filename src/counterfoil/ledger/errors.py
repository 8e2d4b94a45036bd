"""The two ways in which verification can fail."""

from counterfoil.core.errors import CounterfoilError


class Tampered(CounterfoilError):
    """The data differs from what was recorded."""


class Unverifiable(CounterfoilError):
    """The data can be neither confirmed nor refuted."""
