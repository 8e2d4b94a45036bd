"""The SDK's exceptions and warnings. No message holds a prompt, an answer or a key."""

import logging
import time

log = logging.getLogger("counterfoil_sdk")


class CounterfoilError(Exception):
    """The base of every error that the SDK raises, except the ValueError of a bad argument."""


class Blocked(CounterfoilError):
    """The rules stopped a prompt or an answer."""

    outcome = "blocked"

    def __init__(self, policy: str, reason: str | None, rules: tuple[str, ...]) -> None:
        super().__init__(policy, reason, rules)
        self.policy, self.reason, self.rules = policy, reason, rules

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason} under policy {self.policy} ({', '.join(self.rules)})"


class PromptBlocked(Blocked):
    """The rules stopped a prompt, so the function was not called."""

    outcome = "the prompt was blocked and the function was not called"


class AnswerBlocked(Blocked):
    """The rules stopped an answer, or the rest of a stream, after the function ran."""

    outcome = "the function ran, and its answer or the rest of its stream was withheld"


class NoReceipt(CounterfoilError):
    """`audit_required` is on, and the backend has not confirmed the record."""


class SpoolError(CounterfoilError):
    """The spool cannot be read or written, or is full."""


class SpoolFull(SpoolError):
    """The spool has no room for a record, so the call was not made."""


class RecordLost(RuntimeWarning):
    """A call was made, and its record could not be saved."""


class BackendError(CounterfoilError):
    """A request failed. `status` is None if there was no response, and `code` is the server's error code."""

    def __init__(self, detail: str, status: int | None = None, retry_after: float = 0, code: str | None = None) -> None:
        super().__init__(detail if status is None else f"HTTP {status}: {detail}")
        self.detail, self.status, self.retry_after, self.code = detail, status, retry_after, code


class Warnings:
    """Logs each message at most once a minute, so that a fault in every call does not flood the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._since = time.monotonic()

    def __call__(self, message: str, level: int = logging.WARNING) -> None:
        if time.monotonic() - self._since > 60:
            self._logged, self._since = set(), time.monotonic()
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, "counterfoil: %s", message)
