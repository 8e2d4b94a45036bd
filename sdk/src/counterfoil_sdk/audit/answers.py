"""The text of an answer or of a stream's chunks, for the rules."""

from collections.abc import Iterator
from typing import Any

from counterfoil_sdk.audit.values import is_media

# What providers put beside the text. Only their own objects are read without these.
LABELS = frozenset(
    {"id", "item_id", "call_id", "object", "type", "role", "model", "status", "system_fingerprint", "service_tier"}
    | {"signature", "encrypted_content", "obfuscation", "logprobs", "finish_reason", "stop_reason"}
)


def placed_texts(value: object, place: str = "", labelled: bool = False) -> Iterator[tuple[str, str]]:
    """Each string of a JSON value with its path. A stream's text continues at the same path of a later chunk."""
    if is_media(value):
        return
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, list):
        for position, item in enumerate(value):
            index = item.get("index", position) if isinstance(item, dict) else position
            yield from placed_texts(item, f"{place}/{index}", labelled)
    elif isinstance(value, dict):
        labelled = labelled or (not place and _is_from_a_provider(value))
        # A Responses object also echoes the request's instructions and tools.
        keys = ["output"] if labelled and value.get("object") == "response" else value
        for key in keys:
            if not (labelled and key in LABELS):
                yield from placed_texts(value.get(key), f"{place}/{key}", labelled and key != "input")


def answer_text(value: object) -> str:
    return "\n".join(text for _, text in placed_texts(value))


def stream_text(chunks: list[Any]) -> str:
    places: dict[str, list[str]] = {}
    for chunk in chunks:
        for place, text in placed_texts(chunk):
            places.setdefault(place, []).append(text)
    return "\n".join("".join(texts) for texts in places.values())


def _is_from_a_provider(value: dict[str, Any]) -> bool:
    kind = str(value.get("object") or value.get("type"))
    return kind.startswith(("chat.completion", "text_completion", "response", "message", "content_block"))
