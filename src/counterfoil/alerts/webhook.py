"""Posts budget warnings to the operator's URL in the background."""

import asyncio
import logging
from collections.abc import Mapping

import aiohttp

from counterfoil.upstream.aiohttp_client import proxy_for
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

logger = logging.getLogger(__name__)

_MAX_WAITING = 1000
_DELAYS_SECONDS = (0, 1, 5)
_TIMEOUT_SECONDS = 10


class Webhook:
    """A bounded queue of warnings, each of which is posted with retries."""

    def __init__(self, url: str, env: Mapping[str, str]) -> None:
        self._url = url
        self._env = env
        self._waiting: asyncio.Queue[JsonObject] = asyncio.Queue()

    def send(self, warning: JsonObject) -> None:
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put_nowait(warning)
        else:
            logger.warning("The budget webhook is %d warnings behind, so one was dropped.", _MAX_WAITING)

    async def post_forever(self) -> None:
        while True:
            body = jsontext.dumps(await self._waiting.get())
            for delay in _DELAYS_SECONDS:
                await asyncio.sleep(delay)
                if (failure := await post(self._url, self._env, body, "application/json")) is None:
                    break
            else:
                logger.warning("The budget webhook failed %d times: %s.", len(_DELAYS_SECONDS), failure)


async def post(url: str, env: Mapping[str, str], body: bytes, media_type: str) -> str | None:
    """Post once, and return the reason for a failure or None. The reason omits the URL, which is often a secret."""
    headers, timeout = {"content-type": media_type}, aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    try:
        async with aiohttp.request(
            "POST", url, data=body, headers=headers, proxy=proxy_for(url, env), allow_redirects=False, timeout=timeout
        ) as response:
            return None if response.status < 300 else f"status {response.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__
