"""Requests that outlast a server's restart."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any, TypeVar

from counterfoil_sdk.connections import Endpoint
from counterfoil_sdk.errors import BackendError, CounterfoilError
from counterfoil_sdk.sandbox.events import events_in
from counterfoil_sdk.sandbox.exchange import Exchange, Request
from counterfoil_sdk.sandbox.retry import RetryWindow

Result = TypeVar("Result")


class Transport:
    def __init__(self, endpoint: Endpoint, timeout: float, patience: float) -> None:
        self._endpoint, self._timeout, self._patience = endpoint, timeout, patience
        self._open: set[Exchange] = set()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for exchange in self._open:
            exchange.close()

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Exchange]:
        if self._is_closed:
            raise CounterfoilError("the client is closed")
        exchange = Exchange(self._endpoint, self._timeout)
        self._open.add(exchange)
        try:
            await exchange.send(request)
            yield exchange
        finally:
            self._open.remove(exchange)
            exchange.close()

    async def patiently(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        patience = RetryWindow(self._patience)
        while True:
            try:
                return await attempt()
            except BackendError as error:
                await patience.outwait(error)

    async def once(self, request: Request) -> dict[str, Any]:
        async with self.exchange(request) as reply:
            return await reply.json()

    async def get(self, path: str) -> dict[str, Any]:
        return await self.patiently(lambda: self.once(Request("GET", path)))

    async def post(self, path: str, body: object, headers: dict[str, str]) -> dict[str, Any]:
        """For what is safe to repeat. A Decimal goes as text, which keeps its digits."""
        content = json.dumps(body, default=_amount, allow_nan=False).encode()
        request = Request("POST", path, {"Content-Type": "application/json", **headers}, content)
        return await self.patiently(lambda: self.once(request))

    async def events(self, path: str, after: int | None) -> AsyncGenerator[dict[str, Any], None]:
        last, patience = -1 if after is None else after, RetryWindow(self._patience)
        # Asking from one before shows whether the caller's last event was `done`, after which nothing comes.
        resume = None if after is None else max(after - 1, 0)
        while True:
            headers = {} if resume is None else {"Last-Event-ID": str(resume)}
            try:
                async with self.exchange(Request("GET", path, headers)) as reply:
                    if reply.content_type != "text/event-stream":
                        raise CounterfoilError("the reply is not an event stream: check the base URL")
                    async for event in events_in(reply.pieces()):
                        patience.renew(has_progressed=event["id"] > last)
                        if event["id"] > last:
                            last = resume = event["id"]
                            yield event
                        if event["event"] == "done":
                            return
                raise BackendError("the event stream ended before the job did")
            except BackendError as error:
                await patience.outwait(error)


def _amount(value: object) -> str:
    if not isinstance(value, Decimal):
        raise TypeError(f"{type(value).__name__} cannot be sent as JSON")
    return str(value)
