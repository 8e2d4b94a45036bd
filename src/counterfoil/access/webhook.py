"""Posts warnings to the operator's address, apart from any call."""

import asyncio
import logging
from collections.abc import Mapping

import aiohttp

from counterfoil.gateway.http_upstream import proxy_for
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

logger = logging.getLogger(__name__)

_MAX_WAITING = 1000
_PAUSES_SECONDS = (0, 1, 5)
_TIMEOUT_SECONDS = 10


class Webhook:
    """The address is often its own password, so no message names it."""

    def __init__(self, url: str, env: Mapping[str, str]) -> None:
        self._url = url
        self._proxy = proxy_for(url, env)
        self._waiting: asyncio.Queue[JsonObject] = asyncio.Queue()

    def send(self, warning: JsonObject) -> None:
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put_nowait(warning)
        else:
            logger.warning("The budget webhook is %d warnings behind, so one was left out.", _MAX_WAITING)

    async def keep_posting(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)) as session:
            while True:
                body = jsontext.dumps(await self._waiting.get())
                for pause in _PAUSES_SECONDS:
                    await asyncio.sleep(pause)
                    if (failure := await self._post(session, body)) is None:
                        break
                else:
                    logger.warning("The budget webhook failed %d times: %s.", len(_PAUSES_SECONDS), failure)

    async def _post(self, session: aiohttp.ClientSession, body: bytes) -> str | None:
        headers = {"content-type": "application/json"}
        try:
            async with session.post(
                self._url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as reply:
                return None if reply.status < 300 else f"status {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__
