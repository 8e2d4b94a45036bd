"""Making, listing and revoking keys."""

import re
from collections.abc import Callable
from datetime import UTC, datetime

from counterfoil.access.secrets import hash_of, new_key
from counterfoil.errors import HttpError
from counterfoil.records.masking import mask
from counterfoil.store import keys
from counterfoil.store.database import Database, Refused, advance
from counterfoil.store.keys import Key
from counterfoil.wire.jsontext import JsonObject

_NAME = re.compile(r"[^\s/.][^/]{0,127}(?<!\s)")


class KeyService:
    def __init__(self, database: Database, on_change: Callable[[], None]) -> None:
        self._database = database
        self._on_change = on_change

    def create_first(self, chosen: str | None) -> str | None:
        """Makes the admin key of a new install. Returns it if it was made up here."""
        secret = chosen or new_key()
        with self._database.write() as connection:
            advance(connection, "access", by=0)
            if keys.all_keys(connection):
                return None
            keys.add_key(connection, "admin", hash_of(secret), mask(secret), is_admin=True)
        return None if chosen else secret

    def create(self, name: str, *, is_admin: bool = False) -> JsonObject:
        if not (_NAME.fullmatch(name) and name.isprintable()):
            message = "`name` must be 1 to 128 printable characters, with no slash, no leading dot and no outer spaces."
            raise HttpError(422, "invalid_request", message, param="name")
        secret = new_key()
        try:
            with self._database.write() as connection:
                keys.add_key(connection, name, hash_of(secret), mask(secret), is_admin=is_admin)
                key = keys.all_keys(connection)[-1]
        except Refused:
            raise HttpError(409, "name_taken", f"A key named `{name}` exists already.", param="name") from None
        self._on_change()
        return {"key": secret, **_view(key)}

    def list(self) -> list[JsonObject]:
        with self._database.read() as connection:
            return [_view(key) for key in keys.all_keys(connection) if key.revoked_us is None]

    def revoke(self, name: str) -> None:
        with self._database.write() as connection:
            key = next((key for key in keys.all_keys(connection) if key.name == name and key.revoked_us is None), None)
            if key is None:
                raise HttpError(404, "key_not_found", "There is no key of that name.")
            keys.revoke_key(connection, key.id)
        self._on_change()


def _view(key: Key) -> JsonObject:
    return {
        "name": key.name,
        "key_hint": key.key_hint,
        "is_admin": key.is_admin,
        "created_at": datetime.fromtimestamp(key.created_us // 1_000_000, UTC).isoformat(),
    }
