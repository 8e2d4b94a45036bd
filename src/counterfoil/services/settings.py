"""The settings that change while the gateway runs."""

from collections.abc import Mapping

import msgspec

from counterfoil.config import LoggingSettings
from counterfoil.config.tables import Mistake, read_changes
from counterfoil.errors import HttpError
from counterfoil.services.holders import Desk
from counterfoil.store.database import Connection
from counterfoil.store.settings import read_layers, read_logging, write_layer
from counterfoil.wire.jsontext import JsonObject

_SECTION = "logging"


class LoggingService:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def read(self) -> JsonObject:
        with self._desk.database.read() as connection:
            return _view(connection)

    def update(self, given: Mapping[str, object]) -> JsonObject:
        """What `read` gave may be sent back whole."""
        try:
            changes = read_changes({name: given[name] for name in given if name != "pinned"}, LoggingSettings, ())
        except Mistake as mistake:
            message, field = (text.encode(errors="replace").decode() for text in (str(mistake), mistake.path[0]))
            raise HttpError(422, "invalid_request", f"{message[-500:].rstrip('.')}.", param=field[:100]) from None
        with self._desk.change() as (connection, _):
            layers = read_layers(connection, _SECTION)
            for name, pinned in layers.file.items():
                if changes.pop(name, pinned) != pinned:
                    message = f"`{name}` is pinned by the config file. Change it there, or remove it from there."
                    raise HttpError(409, "setting_pinned", message, param=name)
            write_layer(connection, _SECTION, "api", {**layers.api, **changes})
            return _view(connection)

    def pin(self, from_file: Mapping[str, object]) -> None:
        """Kept in the database, so that commands go by the same settings as the server."""
        with self._desk.change() as (connection, _):
            write_layer(connection, _SECTION, "file", from_file)


def _view(connection: Connection) -> JsonObject:
    pinned = sorted(read_layers(connection, _SECTION).file)
    return msgspec.structs.asdict(read_logging(connection)) | {"pinned": pinned}
