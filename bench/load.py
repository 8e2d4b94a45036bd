"""Sends a workload to a server, and checks every reply."""

import asyncio
import ssl
import time

import aiohttp
import msgspec

from bench.errors import BenchError
from bench.mock import ANSWER, END_OF_STREAM, TOKENS, streamed_text
from bench.workloads import Workload


class Text(msgspec.Struct):
    content: str | None = None


class Choice(msgspec.Struct):
    message: Text = msgspec.field(default_factory=Text)
    delta: Text = msgspec.field(default_factory=Text)


class Completion(msgspec.Struct):
    choices: list[Choice]


def client(url: str, key: str, tls: ssl.SSLContext | None = None) -> aiohttp.ClientSession:
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    connector = aiohttp.TCPConnector(ssl=tls) if tls else None
    return aiohttp.ClientSession(url, connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(total=60))


async def send(
    url: str, key: str, workload: Workload, seconds: float, tls: ssl.SSLContext | None = None
) -> list[float]:
    """Keeps every connection busy for `seconds`, and for one call at least. Gives the latency of each call."""
    bodies = workload.bodies()
    latencies: list[float] = []
    deadline = time.monotonic() + seconds

    async def keep_calling(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            latencies.append(await _call(session, body, workload.chunks))
            if time.monotonic() >= deadline:
                return

    try:
        async with client(url, key, tls) as session, asyncio.TaskGroup() as callers:
            for _ in range(workload.connections):
                callers.create_task(keep_calling(session))
    except* (BenchError, aiohttp.ClientError, TimeoutError) as failures:
        raise BenchError(f"a call of the {workload.name} workload failed: {failures.exceptions[0]!r}") from failures
    return latencies


async def _call(session: aiohttp.ClientSession, body: bytes, chunks: int | None) -> float:
    """Seconds to the whole reply, or to the first token of a stream."""
    started = time.perf_counter()
    async with session.post("/v1/chat/completions", data=body) as response:
        reply = await (response.content.readuntil(TOKENS[0].encode()) if chunks else response.content.read())
        latency = time.perf_counter() - started
        reply += await response.content.read()
    check_reply(response.status, reply, chunks)
    return latency


def check_reply(status: int, reply: bytes, chunks: int | None) -> None:
    """A gateway may rewrite the JSON, but must deliver all that the mock said."""
    if status != 200:
        raise BenchError(f"status {status}: {reply[:500]!r}")
    try:
        whole = _is_whole_stream(reply, chunks) if chunks else _is_whole_answer(reply)
    except msgspec.DecodeError as error:
        raise BenchError(f"unreadable reply ({error}): {reply[-500:]!r}") from error
    if not whole:
        raise BenchError(f"incomplete reply: {reply[-500:]!r}")


def _is_whole_answer(reply: bytes) -> bool:
    return [choice.message.content for choice in _choices(reply)] == [ANSWER]


def _is_whole_stream(reply: bytes, chunks: int) -> bool:
    lines = reply.removesuffix(END_OF_STREAM).splitlines()
    events = [line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")]
    text = "".join(choice.delta.content or "" for event in events for choice in _choices(event))
    return text == streamed_text(chunks) and reply.endswith(END_OF_STREAM)


def _choices(completion: bytes) -> list[Choice]:
    return msgspec.json.decode(completion, type=Completion).choices
