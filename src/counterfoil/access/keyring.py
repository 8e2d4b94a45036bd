"""Recognises keys from memory, so that a call never waits for the database."""

import asyncio
import logging
import threading

from counterfoil.access.secrets import hash_of
from counterfoil.errors import HttpError, StoreUnavailable
from counterfoil.gateway.visit import Visit
from counterfoil.records.record import Caller
from counterfoil.store.database import Database, counter_value
from counterfoil.store.keys import all_keys

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 0.25


class Keyring:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._callers: dict[str, Caller] = {}
        self._version = -1
        self._loading = threading.Lock()

    async def identify(self, visit: Visit) -> Caller:
        if not (credentials := visit.credentials()):
            message = "Send a Counterfoil key as `Authorization: Bearer`, `x-api-key` or `x-counterfoil-key`."
            raise HttpError(401, "missing_api_key", message)
        for credential in credentials:
            if caller := self._callers.get(hash_of(credential)):
                visit.credential = credential
                return caller
        raise HttpError(
            401, "invalid_api_key", "This is no valid Counterfoil key. A provider's own key does not work here."
        )

    def refresh(self) -> None:
        """Loads the keys if any process has changed them. Blocks."""
        with self._loading, self._database.read() as connection:
            if (version := counter_value(connection, "access")) != self._version:
                self._callers = {
                    key.key_hash: Caller(
                        key.workspace_id, key.member_id, key.member_name, key.id, key.name, key.is_admin
                    )
                    for key in all_keys(connection)
                    if key.revoked_us is None
                }
                self._version = version

    async def keep_fresh(self) -> None:
        is_stale = False
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await asyncio.to_thread(self.refresh)
                is_stale = False
            except StoreUnavailable as error:
                if not is_stale:
                    logger.warning("%s. Known keys keep working.", error)
                is_stale = True
