"""Loads the user's own detector of prompt injection."""

from collections.abc import Callable
from importlib import import_module


def load_classifier(spec: str) -> Callable[[str], bool]:
    """Imports "package.module:function", or raises ValueError with the cause."""
    module, _, name = spec.strip().partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise ValueError(f"The injection classifier must be written as package.module:function, not {spec!r}.")
    try:
        classifier: Callable[[str], bool] = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"The injection classifier {spec!r} cannot be loaded: {error}.") from error
    if not callable(classifier):
        raise ValueError(f"The injection classifier {spec!r} is not a function.")
    return classifier
