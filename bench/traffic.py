"""Mixed calls at a steady pace, and a note of how each one ended. Unlike `load`, it expects some to fail."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from uuid import uuid4

import aiohttp
import msgspec

from bench import ingest, load, workloads
from bench.errors import BenchError
from bench.provider import CLOSING_SHARE

ANSWERED, HUNG_UP, BROKEN, UNREACHABLE = "answered", "hung up", "broken off", "unreachable"
TURNS = 8
BATCH_RECORDS = 10


@dataclass(frozen=True)
class Call:
    body: bytes
    run: str = ""  # a new one if empty
    chunks: int | None = None
    hangs_up: bool = False
    is_batch: bool = False


@dataclass(frozen=True)
class Lane:
    name: str
    key: str
    calls: Iterator[Call]
    per_second: float


@dataclass(frozen=True)
class Outcome:
    lane: str
    url: str
    sent: float
    ended: float
    result: str  # one of the four above, or the gateway's error code
    ids: Sequence[str]  # of an answered call, or of each record in a batch


def small_calls(payer: str, **fields: object) -> Iterator[Call]:
    small = workloads.small()
    return map(Call, replace(small, request=small.request | {"user": payer, "max_tokens": 16} | fields).bodies())


def streams(payer: str, chunks: int, *, hangs_up: bool = False) -> Iterator[Call]:
    for call in small_calls(payer, stream=True, max_tokens=chunks):
        yield replace(call, chunks=chunks, hangs_up=hangs_up)


def agent_turns(payer: str, words_a_turn: int) -> Iterator[Call]:
    """One conversation after another, each a run of its own."""
    words = workloads.VOCABULARY.split()
    while True:
        run, messages = uuid4().hex, [{"role": "user", "content": f"Fix test {uuid4()}."}]
        for _ in range(TURNS):
            asked, result = f"call_{uuid4().hex}", " ".join(random.choices(words, k=words_a_turn))
            messages.append({"role": "assistant", "tool_calls": [workloads.tool_call(asked, "main.py")]})
            messages.append({"role": "tool", "tool_call_id": asked, "content": result})
            request = {"model": workloads.MODEL, "messages": messages, "user": payer, "max_tokens": 16}
            yield Call(msgspec.json.encode(request), run)


def batches() -> Iterator[Call]:
    return (Call(body, is_batch=True) for body in ingest.batches(BATCH_RECORDS))


def in_turn(*kinds: Iterator[Call]) -> Iterator[Call]:
    return map(next, itertools.cycle(kinds))


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, urls: Sequence[str]) -> None:
        self.outcomes: list[Outcome] = []
        self._session = session
        self._tasks = tasks
        self._urls = urls
        self._lanes: list[asyncio.Task[None]] = []

    def start(self, lane: Lane) -> None:
        """Each call goes to any node, dead or alive, and the next does not wait for it."""
        self._lanes.append(self._tasks.create_task(self._keep_calling(lane)))

    def stop(self) -> None:
        for lane in self._lanes:
            lane.cancel()

    def count(self, matches: Callable[[Outcome], bool]) -> int:
        return sum(map(matches, self.outcomes))

    async def _keep_calling(self, lane: Lane) -> None:
        for call in lane.calls:
            self._tasks.create_task(self._note(lane, random.choice(self._urls), call))
            await asyncio.sleep(1 / lane.per_second)

    async def _note(self, lane: Lane, url: str, call: Call) -> None:
        sent = time.monotonic()
        try:
            result, ids = await self._send(url, lane.key, call)
        except aiohttp.ClientConnectorError:
            result, ids = UNREACHABLE, []
        except aiohttp.ClientError:
            result, ids = BROKEN, []
        except TimeoutError:
            raise BenchError(f"a call of `{lane.name}` was left hanging") from None
        self.outcomes.append(Outcome(lane.name, url, sent, time.monotonic(), result, ids))

    async def _send(self, url: str, key: str, call: Call) -> tuple[str, list[str]]:
        path = "/v1/logs/batch" if call.is_batch else "/v1/chat/completions"
        headers = {"x-api-key": key, "x-correlation-id": call.run or uuid4().hex, "content-type": "application/json"}
        if random.random() < CLOSING_SHARE:
            headers["connection"] = "close"
        async with self._session.post(url + path, data=call.body, headers=headers) as response:
            if response.ok and call.hangs_up:
                await response.content.readany()
                response.close()
                return HUNG_UP, []
            reply = await response.read()
        if not response.ok:
            return msgspec.json.decode(reply)["error"]["code"], []
        if call.is_batch:
            return ANSWERED, [record["event_id"] for record in msgspec.json.decode(call.body)]
        if call.chunks and b'"error"' in reply:
            return BROKEN, []
        chunks = call.chunks and int(response.headers.get("x-budget-clamped-max-tokens", call.chunks))
        load.check_reply(response.status, reply, chunks)
        return ANSWERED, [response.headers["x-request-id"]]


@asynccontextmanager
async def calling(*urls: str) -> AsyncIterator[Traffic]:
    """On the way out the lanes stop, and the calls under way are awaited."""
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=60)
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session, asyncio.TaskGroup() as tasks:
            traffic = Traffic(session, tasks, urls)
            yield traffic
            traffic.stop()
    except* BenchError as failures:
        raise failures.exceptions[0] from None
