"""The interface that turns a stream back into an unstreamed response, and helpers to implement it."""

from typing import Any, Protocol

from counterfoil.wire.jsontext import JsonObject


class StreamAccumulator(Protocol):
    """Builds, from a stream's events, the JSON that the same call would have returned unstreamed."""

    def add(self, event: JsonObject) -> None: ...

    def result(self) -> JsonObject | None:
        """Return the response so far, or None if the events held none."""


class GrowingText(list[str]):
    """A string that is still being appended to. Joining once keeps a long stream linear."""


def append_text(parent: JsonObject, name: str, text: object) -> None:
    """Append to the string at `parent[name]`. Anything that is not a string is ignored."""
    if not isinstance(text, str):
        return
    current = parent.get(name)
    if not isinstance(current, GrowingText):
        current = parent[name] = GrowingText([current] if isinstance(current, str) else [])
    current.append(text)


def append_items(parent: JsonObject, name: str, items: list[Any]) -> None:
    if type(parent.get(name)) is not list:
        parent[name] = []
    parent[name] += items


def join_texts(value: Any) -> Any:
    """Return a copy with every `GrowingText` joined into a string."""
    if isinstance(value, GrowingText):
        return "".join(value)
    if isinstance(value, dict):
        return {name: join_texts(item) for name, item in value.items()}
    if isinstance(value, list):
        return [join_texts(item) for item in value]
    return value
