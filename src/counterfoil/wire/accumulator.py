"""What the rebuilders share."""

from typing import Any, Protocol

from counterfoil.wire.jsontext import JsonObject


class StreamAccumulator(Protocol):
    def add(self, event: JsonObject) -> None: ...

    def result(self) -> JsonObject | None:
        """The reply so far, or None if the events held none."""


class GrowingText(list[str]):
    """A string that is still being appended to. Joining once keeps a long stream linear."""


def append_text(holder: JsonObject, name: str, text: object) -> None:
    if not isinstance(text, str):
        return
    current = holder.get(name)
    if not isinstance(current, GrowingText):
        current = holder[name] = GrowingText([current] if isinstance(current, str) else [])
    current.append(text)


def append_items(holder: JsonObject, name: str, items: list[Any]) -> None:
    if type(holder.get(name)) is not list:
        holder[name] = []
    holder[name] += items


def join_texts(value: Any) -> Any:
    """A copy with every `GrowingText` joined."""
    if isinstance(value, GrowingText):
        return "".join(value)
    if isinstance(value, dict):
        return {name: join_texts(item) for name, item in value.items()}
    if isinstance(value, list):
        return [join_texts(item) for item in value]
    return value
