"""Fetches a member's archive. Its URL may be signed, so no error quotes it."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import aiohttp
from yarl import URL

from counterfoil.access.addresses import PrivateAddress, guarded_session
from counterfoil.config.runs import JobSettings
from counterfoil.runs.errors import RunError

_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=15, sock_read=60)
_CHECK_SECONDS = 0.25


def download(url: str, target: Path, settings: JobSettings, check: Callable[[], None]) -> None:
    """`check` raises to call it off."""

    async def while_wanted() -> None:
        saving = asyncio.create_task(_save(url, target, settings))
        while not saving.done():
            check()
            await asyncio.wait([saving], timeout=_CHECK_SECONDS)
        saving.result()

    try:
        asyncio.run(while_wanted())
    except PrivateAddress as error:
        raise RunError("PrivateAddress", f"{error} The operator can list it in `runs.allow_archive_hosts`.") from None
    except TimeoutError:
        raise _unavailable("its server was too slow") from None
    except aiohttp.ClientConnectorError as error:
        raise _unavailable(f"there is no connection to {error.host} ({type(error).__name__})") from None
    except aiohttp.ClientError as error:
        raise _unavailable(f"the transfer failed ({type(error).__name__})") from None


async def _save(url: str, target: Path, settings: JobSettings) -> None:
    session = guarded_session(settings.allow_archive_hosts, timeout=_TIMEOUT, auto_decompress=False)
    # A signature covers the URL exactly as it was spelled.
    async with session, session.get(URL(url, encoded=True), headers={"accept-encoding": "identity"}) as reply:
        if reply.status != 200:
            raise _unavailable(f"{reply.url.host} answered with status {reply.status}")
        with target.open("wb") as file:
            async for piece in reply.content.iter_any():
                if max(file.tell() + len(piece), reply.content_length or 0) > settings.max_archive_mb << 20:
                    raise RunError(
                        "ArchiveTooLarge", f"The archive is over the limit of {settings.max_archive_mb} MiB."
                    )
                file.write(piece)


def _unavailable(reason: str) -> RunError:
    return RunError("ArchiveUnavailable", f"The archive could not be fetched: {reason}.")
