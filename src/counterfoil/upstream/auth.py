"""A provider's key that a command prints. Nothing that the command writes goes anywhere but to the provider."""

import asyncio
import logging
import os
import signal
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable, Mapping
from contextlib import suppress

from counterfoil.config.types import KeyCommand, Provider
from counterfoil.core.errors import HttpError
from counterfoil.wire.base import WireProtocol

logger = logging.getLogger(__name__)

_MAX_KEY = 16 << 10
_EARLY = 0.8  # of a key's life, after which the next is fetched while calls go on
_PAUSE_SECONDS = 3  # after a run that did not help, so that a flood of calls is no flood of processes


def add_key(headers: dict[str, str], provider: Provider, key: str, protocol: WireProtocol) -> None:
    if provider.auth_header:
        headers[provider.auth_header] = f"{provider.auth_prefix} {key}" if provider.auth_prefix else key
        return
    match provider.auth:
        case "auto":
            name = protocol.default_key_header(headers)
        case "by-protocol":
            name = protocol.key_header
        case style:
            name = "x-api-key" if style == "x-api-key" else "authorization"
    headers[name] = f"Bearer {key}" if name == "authorization" else key


class _NoKey(Exception):
    """Its text completes the sentence "The command ..."."""


class CommandAuth:
    def __init__(self, provider: str, command: KeyCommand, env: Mapping[str, str], hide: Callable[[str], None]) -> None:
        self._provider = provider
        self._command = command
        self._env = {name: value for name, value in env.items() if not name.startswith("COUNTERFOIL_")}
        self._hide = hide
        self._key: str | None = None
        self._fetched_at = self._pauses_until = 0.0
        self.trouble: str | None = None  # of the latest run
        self.running: asyncio.Task[None] | None = None

    async def get(self) -> str:
        age = (time.monotonic() - self._fetched_at) / self._command.refresh_seconds
        if self._key is None or age >= _EARLY:
            self._start()
        # While the command fails, a call that has a key to try does not wait for it to fail again.
        if self._key is None or (age >= 1 and self.trouble is None):
            await self._wait()
        if self._key is None:
            raise HttpError(502, "provider_key_unavailable", self.trouble or "")
        return self._key

    async def replacement_for(self, refused: str) -> str | None:
        if self._key == refused:
            self._start()
            if self.running:
                await self._wait()
                if self._key == refused:
                    self.pause()
        return None if self._key == refused else self._key

    def pause(self) -> None:
        self._pauses_until = time.monotonic() + _PAUSE_SECONDS

    def _start(self) -> None:
        if self.running is None and time.monotonic() >= self._pauses_until:
            self.running = asyncio.create_task(self._fetch())

    async def _wait(self) -> None:
        if self.running:
            await asyncio.shield(self.running)  # others wait too, if this call's client leaves

    async def _fetch(self) -> None:
        try:
            key = await _run(self._command, self._env)
        except _NoKey as reason:
            trouble = f"The key command of provider `{self._provider}` {reason}."
            if trouble != self.trouble:
                logger.warning("%s%s", trouble, " Its last key stays in use." if self._key else "")
            self.trouble = trouble
            self.pause()
        else:
            self._hide(key)
            self._key, self._fetched_at, self.trouble = key, time.monotonic(), None
        finally:
            self.running = None


async def _run(command: KeyCommand, env: Mapping[str, str]) -> str:
    try:
        process = await asyncio.create_subprocess_exec(
            *command.argv,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=DEVNULL,
            cwd=command.folder,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise _NoKey(f"cannot be run: {error.strerror}") from None
    assert process.stdout is not None
    output, status = b"", None
    try:
        async with asyncio.timeout(command.timeout_seconds):
            while piece := await process.stdout.read(_MAX_KEY):
                if len(output := output + piece) > _MAX_KEY:
                    raise _NoKey(f"printed over {_MAX_KEY >> 10} KiB")
            status = await process.wait()
    except TimeoutError:
        raise _NoKey(f"did not end within {command.timeout_seconds:g} s") from None
    finally:
        if status is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if status:
        raise _NoKey(f"ended with status {status}")
    key = output.decode("utf-8-sig", errors="replace").strip()
    if not (key and key.isascii() and key.isprintable()) or " " in key:
        raise _NoKey("must print the key alone, on one line" if key else "printed nothing")
    return key
