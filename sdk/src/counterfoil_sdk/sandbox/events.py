"""Reads server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from counterfoil_sdk.errors import CounterfoilError

_MAX_EVENT = 1 << 20


async def events_in(pieces: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    """The data of each, with its `id` and its name as `event`. One that the stream ends in is left out."""
    unfinished = b""
    fields: dict[bytes, bytes] = {}
    async for piece in pieces:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        if len(unfinished) > _MAX_EVENT:
            raise CounterfoilError(f"an event is over {_MAX_EVENT >> 20} MiB")
        for line in lines:
            name, colon, value = line.partition(b":")
            if name in (b"id", b"event", b"data"):
                fields[name] = value.strip()
            elif not (colon or name.strip()):
                if b"data" in fields:
                    yield _event(fields)
                fields = {}


def _event(fields: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return {"id": int(fields.get(b"id", 0)), "event": fields[b"event"].decode(), **json.loads(fields[b"data"])}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CounterfoilError("the server sent an event that cannot be read") from None
