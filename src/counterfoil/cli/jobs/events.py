"""Follows a job's events to its end, across lost connections."""

import json
from collections.abc import AsyncIterator, Callable

from aiohttp import StreamReader

from counterfoil.cli.jobs.server import JOBS, Away, Server
from counterfoil.errors import CounterfoilError
from counterfoil.wire.jsontext import JsonObject


async def follow(server: Server, job_id: str, take: Callable[[JsonObject], None]) -> JsonObject:
    """Hands over each event once, and gives `done`."""
    last = -1

    async def listen() -> JsonObject:
        nonlocal last
        headers = {"last-event-id": str(last)} if last >= 0 else {}
        async with server.request("GET", f"{JOBS}/{job_id}/events", "text/event-stream", headers=headers) as reply:
            async for event in _events_in(reply.content):
                if event["event"] == "done":
                    return event
                if event["id"] > last:
                    last = event["id"]
                    take(event)
        raise Away(f"{server.url} ended the stream.")

    return await server.patiently(listen)


async def _events_in(lines: StreamReader) -> AsyncIterator[JsonObject]:
    fields: dict[bytes, bytes] = {}
    async for line in lines:
        if line not in (b"\n", b"\r\n"):
            name, _, value = line.partition(b":")
            fields[name] = value.strip()
        elif b"data" in fields:
            yield _event(fields)
            fields = {}


def _event(fields: dict[bytes, bytes]) -> JsonObject:
    try:
        return {"id": int(fields.get(b"id", 0)), "event": fields[b"event"].decode(), **json.loads(fields[b"data"])}
    except (KeyError, TypeError, ValueError):
        raise CounterfoilError("The server sent an event that cannot be read.") from None
