"""The front door. Model routes go straight to the pipeline, MCP to its proxy, and the rest to FastAPI."""

import asyncio
from collections.abc import Collection
from functools import cache, partial

from starlette.types import ASGIApp

from counterfoil.api import sdk
from counterfoil.api.app import build_api
from counterfoil.api.context import Backend
from counterfoil.console.paths import is_page
from counterfoil.gateway.address import Networks
from counterfoil.gateway.client import Client, Message, Receive, Send
from counterfoil.gateway.pipeline import Pipeline
from counterfoil.gateway.visit import Scope, Visit, read_visit
from counterfoil.server.cors import cors_headers, preflight_headers
from counterfoil.server.witness import Witness
from counterfoil.tools.mcp.proxy import McpProxy


class Front:
    def __init__(
        self,
        pipeline: Pipeline,
        mcp: McpProxy,
        backend: Backend,
        trusted_proxies: Networks,
        origins: Collection[str],
        witness: Witness,
    ) -> None:
        self._origins = origins
        self._witness = witness
        self._pipeline = pipeline
        self._mcp = mcp
        self._api = build_api(backend)
        self._console = cache(partial(_console, backend))
        self._trusted_proxies = trusted_proxies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = read_visit(scope, self._trusted_proxies)
        await self._witness.watch(visit, send, partial(self._serve, visit, scope, receive))

    async def _serve(self, visit: Visit, scope: Scope, receive: Receive, send: Send) -> None:
        if "origin" in visit.headers:
            visit.reply_headers += cors_headers(visit, self._origins)
            if leave := preflight_headers(visit, self._origins):
                return await Client(visit, receive, send).reply(200, leave, b"")
        if visit.fault is not None:
            return await Client(visit, receive, send).refuse(visit.fault)
        if visit.path.startswith("/v1/") and not visit.path.startswith(sdk.PREFIXES):
            return await self._pipeline.serve(Client(visit, receive, send))
        if visit.path.startswith("/servers/"):
            return await self._mcp.serve(Client(visit, receive, send))

        async def send_labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *visit.reply_headers]
            await send(message)

        scope["state"] = {"visit": visit}
        app = await asyncio.to_thread(self._console) if is_page(visit.path) else self._api
        return await app(scope, receive, send_labelled)


def _console(backend: Backend) -> ASGIApp:
    """Many a server is never looked at, so the pages are loaded when the first is asked for."""
    from counterfoil.console.app import build_console

    return build_console(backend)
