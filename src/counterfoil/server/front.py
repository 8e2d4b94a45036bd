"""The front door. Model routes go straight to the pipeline, MCP to its proxy, and the rest to FastAPI."""

from collections.abc import Collection
from functools import partial

from fastapi import FastAPI

from counterfoil.api import sdk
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
        api: FastAPI,
        trusted_proxies: Networks,
        origins: Collection[str],
        witness: Witness,
    ) -> None:
        self._origins = origins
        self._witness = witness
        self._pipeline = pipeline
        self._mcp = mcp
        self._api = api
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
        return await self._api(scope, receive, send_labelled)
