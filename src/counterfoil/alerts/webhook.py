"""Posts to a webhook. Its URL is a secret, so no message quotes it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from urllib.parse import urlsplit

from counterfoil.core.errors import ConfigError
from counterfoil.upstream.proxies import proxy_for
from counterfoil.upstream.ssrf import PrivateAddress, SsrfGuard

TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Webhook:
    """A URL to post to. With `allowed_hosts` it reaches only those and public addresses, and without them any."""

    url: str = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    allowed_hosts: Sequence[str] | None = None

    async def post(self, body: bytes, media_type: str) -> str | None:
        """Post once, and return None or the reason for a failure, such as "it answered with status 500"."""
        await asyncio.to_thread(import_module, "aiohttp")  # it is slow to load, and many servers have no webhook
        import aiohttp

        from counterfoil.upstream.aiohttp_errors import describe_error

        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status = await self._post(body, {"content-type": media_type})
        except TimeoutError:
            return f"it did not answer within {TIMEOUT_SECONDS} s"
        except PrivateAddress:
            return "its host has a private address, which `allow_hosts` under [alerts] does not list"
        except ConfigError as error:
            return str(error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return describe_error(error)
        return None if status < 300 else f"it answered with status {status}"

    async def _post(self, body: bytes, headers: Mapping[str, str]) -> int:
        import aiohttp

        from counterfoil.upstream.guarded_session import guarded_session

        proxy, allowed = proxy_for(self.url, self.env), self.allowed_hosts
        if proxy and allowed is not None:  # the proxy makes the connection, so the host can only be checked first
            await asyncio.to_thread(SsrfGuard(allowed).look_up, urlsplit(self.url).hostname or "")
        async with (
            aiohttp.ClientSession() if proxy or allowed is None else guarded_session(allowed) as session,
            session.post(self.url, data=body, headers=headers, proxy=proxy, allow_redirects=False) as response,
        ):
            return response.status
