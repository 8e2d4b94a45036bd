"""The errors that Counterfoil raises on purpose. Their messages are safe to show and to store."""

import traceback
from collections.abc import Mapping
from pathlib import PurePath


class CounterfoilError(Exception):
    """An error that a user can understand and fix."""

    error_type = ""  # what a failed job reports as its `error_type`, if that is not the class name


class ConfigError(CounterfoilError):
    """A mistake in the config file, the environment or the command line."""


class HttpError(CounterfoilError):
    """An error that ends a request with an HTTP status. The message is our own, never a provider's text."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = headers or {}


class Rejection(HttpError):
    """A request that a limit refused. A client can repeat it cheaply, so repeats share one log row."""


class NeedsConfirmation(HttpError):
    """A request would delete data, and must be repeated with a confirmation. `consequence` says what would go."""

    def __init__(self, consequence: str) -> None:
        message = f"{consequence} Nothing was changed. To go ahead, repeat the request with `?confirm=true`."
        super().__init__(409, "confirmation_required", message, param="confirm")
        self.consequence = consequence


class ProviderError(HttpError):
    """A provider could not be reached, or gave no usable response. Another attempt or provider may do better."""

    def __init__(self, status: int, code: str, message: str, *, retryable: bool = True) -> None:
        super().__init__(status, code, message)
        self.retryable = retryable  # at the same provider


class StoreUnavailable(HttpError):
    """The database is temporarily unreachable, or cannot take writes."""

    def __init__(self, reason: str) -> None:
        super().__init__(503, "database_unavailable", "The database is unavailable. Try again shortly.")
        self.reason = reason

    def __str__(self) -> str:
        # The reason may name hosts and files, so it is for the operator and stays out of `message`.
        return f"The database is unavailable: {self.reason}"


def stack_trace(error: BaseException) -> str:
    """Return an exception's frames and type, without its message, which may quote a prompt or a key."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{'/'.join(PurePath(frame.filename).parts[-2:])}:{frame.lineno} in {frame.name}" for frame in frames]
    return "\n".join([*places, type(error).__name__])
