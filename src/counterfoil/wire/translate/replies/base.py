"""The two halves of a reply's way: a reader of the provider's events, and a writer of the client's."""

import secrets
from abc import ABC, abstractmethod
from typing import Literal, Protocol

from counterfoil.core.usage import Usage
from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.translate.replies.failure import Failure

Ending = Literal["stop", "tool_calls", "length", "content_filter"]


class Reader(Protocol):
    """Adds the client's events to `out`."""

    out: list[JsonObject]

    @property
    def is_holding(self) -> bool:
        """Whether something has come that cannot be passed on yet."""

    def read_event(self, event: JsonObject) -> None: ...

    def read_reply(self, reply: JsonObject) -> None: ...

    def finish(self, usage: Usage) -> None: ...

    def fail(self, failure: Failure, usage: Usage | None) -> None: ...


class Writer(ABC):
    """Takes a Chat answer piece by piece. One call is open at a time, and text may come while it is."""

    def __init__(self) -> None:
        self.out: list[JsonObject] = []
        self.is_holding = False

    @abstractmethod
    def begin(self, model: str) -> None: ...

    @abstractmethod
    def text(self, text: str) -> None: ...

    @abstractmethod
    def refusal(self, text: str) -> None: ...

    @abstractmethod
    def cite(self, annotation: JsonObject) -> None: ...

    @abstractmethod
    def think(self, text: str) -> None: ...

    @abstractmethod
    def end_thought(self, sealed: str) -> None:
        """Closes the reasoning, which may have had no text."""

    @abstractmethod
    def begin_call(self, call_id: str, name: str) -> None: ...

    @abstractmethod
    def arguments(self, text: str) -> None: ...

    @abstractmethod
    def end_call(self, arguments: str) -> None: ...

    @abstractmethod
    def finish(self, ending: Ending, stop_sequence: str, usage: Usage) -> None: ...

    @abstractmethod
    def fail(self, failure: Failure, usage: Usage | None) -> None: ...


def new_id(prefix: str) -> str:
    """Clients tell messages and calls apart by id, and some providers repeat theirs."""
    return f"{prefix}_{secrets.token_hex(12)}"
