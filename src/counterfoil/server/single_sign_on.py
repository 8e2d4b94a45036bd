"""Loads single sign-on once the config asks for it, since most servers never do."""

import asyncio
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from counterfoil.config import Config
from counterfoil.server.resources import Resources

if TYPE_CHECKING:
    from counterfoil.oidc.service import SingleSignOn


class SingleSignOnLoader:
    """Creates a node's `SingleSignOn` on first use."""

    def __init__(self, config: Config, env: Mapping[str, str], resources: Resources) -> None:
        self._env = env
        self._resources = resources
        self._is_set_up = asyncio.Event()
        self._service: SingleSignOn | None = None
        self.load(config)

    def load(self, config: Config) -> None:
        self._config = config
        if config.oidc:
            self._is_set_up.set()

    def get(self) -> "SingleSignOn":
        from counterfoil.oidc.service import SingleSignOn

        if self._service is None:
            resources = self._resources
            self._service = SingleSignOn(lambda: self._config, self._env, resources.context, resources.secret)
        return self._service

    async def recheck_forever(self) -> None:
        await self._is_set_up.wait()
        await asyncio.to_thread(import_module, "counterfoil.oidc.service")  # which would hold up calls
        await self.get().recheck_forever()
