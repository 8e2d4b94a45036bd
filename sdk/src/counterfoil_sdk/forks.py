"""Hooks around `fork` that do not keep their object alive."""

import os
from collections.abc import Callable
from weakref import WeakMethod


def at_fork(**methods: Callable[[], None]) -> None:
    """Takes the keywords of `os.register_at_fork`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**{moment: _weakly(method) for moment, method in methods.items()})


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call
