"""Reaches an MCP server over HTTP."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property

import aiohttp

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import SESSION_HEADER, McpCall, server_failed
from counterfoil.upstream.aiohttp_client import proxy_for
from counterfoil.wire import jsonrpc

logger = logging.getLogger(__name__)

# Only these and Mcp-* cross, so no key, cookie or address of a client can.
_PASSED_ON = frozenset(
    {"accept", "content-type", "last-event-id", "user-agent", "traceparent", "tracestate", "x-correlation-id"}
)
_IDLE_CONNECTION_SECONDS = 4  # uvicorn and Node.js close theirs after 5, and a tool call cannot be sent twice
_NOTICE_SECONDS = 2


class HttpServer:
    process_count = None

    def __init__(self, settings: McpServer, url: str, env: Mapping[str, str]) -> None:
        self.settings = settings
        self.trouble: str | None = None
        self._url = url
        self._proxy = proxy_for(url, env)
        self._notices: set[asyncio.Task[None]] = set()

    async def send(self, operation: McpCall) -> "HttpResponse":
        body = operation.message.text if operation.message else None
        try:
            response = await self._request(operation.info.method, self._headers(operation), body)
        except aiohttp.ClientError as error:
            raise self._down("mcp_unreachable", f"cannot be reached: {_reason(error)}") from None
        if 300 <= response.status < 400:
            response.close()  # a client would follow it, with its key
            raise self._down("mcp_redirected", "answered with a redirect. Set its url to the final address")
        self.trouble = ""
        if response.status >= 500 or response.status == 401:
            self._down("mcp_refused", f"answered with status {response.status}")
        return HttpResponse(self.settings, response)

    def give_up(self, operation: McpCall) -> None:
        """In a session, hanging up cancels nothing. So only the client's own hang-up goes without a notice."""
        assert operation.verdict is not None and operation.request_id is not None
        if operation.verdict.status == 504 and operation.status is None:
            self.trouble = operation.verdict.message
        if operation.session and operation.verdict.status != 499 and not operation.is_handshake:
            notice = asyncio.create_task(self._cancel(self._headers(operation), operation.request_id))
            self._notices.add(notice)
            notice.add_done_callback(self._notices.discard)

    async def close(self, reason: str) -> None:
        await asyncio.gather(*self._notices)
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def _request(self, method: str, headers: dict[str, str], body: bytes | None) -> aiohttp.ClientResponse:
        return await self._session.request(
            method, self._url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
        )

    def _headers(self, operation: McpCall) -> dict[str, str]:
        credential = operation.info.credential or "\0"
        headers = {
            name: value
            for name, value in operation.headers.items()
            if (name in _PASSED_ON or name.startswith("mcp-")) and credential not in value
        }
        if operation.session:
            headers[SESSION_HEADER] = operation.session
        return headers | {"accept-encoding": "identity", **self.settings.headers}  # a compressor would hold events back

    async def _cancel(self, headers: dict[str, str], request_id: jsonrpc.Id) -> None:
        try:
            async with asyncio.timeout(_NOTICE_SECONDS):
                (await self._request("POST", headers, jsonrpc.cancellation(request_id))).release()
        except (aiohttp.ClientError, TimeoutError):
            logger.info("MCP server `%s` could not be told to cancel a request.", self.settings.name)

    def _down(self, code: str, what: str) -> HttpError:
        error = server_failed(self.settings, code, what)
        self.trouble = error.message
        return error


class HttpResponse:
    def __init__(self, settings: McpServer, response: aiohttp.ClientResponse) -> None:
        self._settings = settings
        self._response = response
        self.status = response.status
        self.headers: Sequence[tuple[bytes, bytes]] = response.raw_headers

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except aiohttp.ClientError:
            raise server_failed(self._settings, "mcp_broke_off", "broke its reply off") from None

    def close(self) -> None:
        self._response.release()


def _reason(error: aiohttp.ClientError) -> str:
    """The exception's own text may hold the URL, and that may hold a key."""
    match error:
        case aiohttp.ClientHttpProxyError() | aiohttp.ClientProxyConnectionError():
            return "the outbound proxy is down or refused the connection"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed, or its certificate is not trusted"
        case aiohttp.ClientConnectorDNSError():
            return "its host name was not found"
        case aiohttp.ClientConnectorError():
            return "nothing accepts connections at its address"
    return "it gave no valid HTTP reply"
