"""Reads the config file again while the server runs. All of it is taken up, or none of it."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from counterfoil.access.install_secret import InstallSecret
from counterfoil.clock import iso, now_us
from counterfoil.config import Config, load_config
from counterfoil.config.changes import awaiting_restart, reloaded
from counterfoil.errors import ConfigError, HttpError, StoreUnavailable
from counterfoil.records.gate import LiveGate
from counterfoil.services.config_loads import take_up
from counterfoil.services.desk import Desk
from counterfoil.services.tracing import server_secrets
from counterfoil.wire.jsontext import JsonObject

logger = logging.getLogger(__name__)

Step = Callable[[Config], None]


class Reloads:
    def __init__(
        self,
        config: Config,
        env: Mapping[str, str],
        gate: LiveGate,
        secret: InstallSecret,
        check: Step,
        followers: Sequence[Step],
    ) -> None:
        """`check` runs in a thread, and may raise `ConfigError`. The followers run on the event loop, in one go."""
        self.config = config
        self._check = check
        self._followers = followers
        self._env = env
        self._gate = gate
        self._secret = secret
        self._one_at_a_time = asyncio.Lock()
        self._loaded_us = now_us()
        self._error: str | None = None
        self._failed_us: int | None = None
        self._awaiting_restart: Sequence[str] = ()

    def status(self) -> JsonObject:
        return {
            "file": self.config.file and self._gate.current.label(str(self.config.file)),
            "loaded_at": iso(self._loaded_us),
            "error": self._error,
            "failed_at": iso(self._failed_us),
            "needs_restart": list(self._awaiting_restart),
        }

    async def reload(self, desk: Desk, *, only_if_changed: bool = False) -> None:
        """Raises `HttpError`, and has logged it, if the old settings stay."""
        async with self._one_at_a_time:
            try:
                read = await asyncio.to_thread(self._read)
                if not (only_if_changed and read.text == self.config.text):
                    await self._take_up(desk, read)
            except ConfigError as mistake:
                raise self._noted(HttpError(422, "invalid_config", str(mistake))) from None
            except StoreUnavailable as outage:
                raise self._noted(outage) from None
            self._error = self._failed_us = None

    def _read(self) -> Config:
        if (file := self.config.file) is None:
            raise HttpError(409, "no_config_file", "This server was started without a config file.")
        if file.exists() and not file.is_file():
            raise ConfigError(f"{file}: is not a regular file, and so cannot be read again")
        read = load_config(file, self.config.upstream, self._env)
        if self.config.text.strip() and not read.text.strip():
            # An editor empties a file before it writes it, and a full disk leaves it so.
            raise ConfigError(f"{file}: is empty. To have no settings, leave a comment in it")
        self._check(read)
        return read

    async def _take_up(self, desk: Desk, read: Config) -> None:
        config, waiting = reloaded(self.config, read), awaiting_restart(self.config, read)
        self._gate.hide(server_secrets(self._secret, config, self._env))
        visit = desk.scribe.visit
        scribe = replace(desk.scribe, gate=self._gate.current.knowing(*visit.credentials() if visit else ()))
        await asyncio.to_thread(take_up, replace(desk, scribe=scribe), config, self._secret)
        for follow in self._followers:
            follow(config)
        if waiting and waiting != self._awaiting_restart:
            logger.warning("These settings have changed, and need a restart: %s.", ", ".join(waiting))
        logger.log(logging.WARNING if self._error else logging.INFO, "The config file has been reloaded.")
        self.config, self._loaded_us, self._awaiting_restart = config, now_us(), waiting

    def _noted(self, error: HttpError) -> HttpError:
        error.message = self._gate.current.text(error.message).encode(errors="replace").decode()
        if error.message != self._error:
            logger.warning("The config file was not reloaded, and the old settings stay. %s", error.message)
            self._error, self._failed_us = error.message, now_us()
        return error
