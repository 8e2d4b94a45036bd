"""The settings that change while the gateway runs."""

from collections.abc import Mapping

import msgspec

from counterfoil.config import LoggingSettings
from counterfoil.config.tables import Mistake, read_changes
from counterfoil.errors import HttpError
from counterfoil.services.changes import Withheld, differences
from counterfoil.services.desk import Desk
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
        changes = checked_changes({name: given[name] for name in given if name != "pinned"}, LoggingSettings)
        with self._desk.locked() as connection:
            layers, before = read_layers(connection, _SECTION), _audited(connection)
            for name, pinned in layers.file.items():
                if changes.pop(name, pinned) != pinned:
                    message = f"`{name}` is pinned by the config file. Change it there, or remove it from there."
                    raise HttpError(409, "setting_pinned", message, param=name)
            write_layer(connection, _SECTION, "api", {**layers.api, **changes})
            changed = differences(before, _audited(connection), f"{_SECTION}.")
            self._desk.audit(connection, "settings", "update", _SECTION, changes=changed)
            return _view(connection)


def checked_changes(given: Mapping[str, object], shape: type[msgspec.Struct]) -> dict[str, object]:
    try:
        return read_changes(given, shape, ())
    except Mistake as mistake:
        message, field = (text.encode(errors="replace").decode() for text in (str(mistake), mistake.path[0]))
        raise HttpError(422, "invalid_request", f"{message[-500:].rstrip('.')}.", param=field[:100]) from None


def _audited(connection: Connection) -> dict[str, object]:
    settings = read_logging(connection)
    # People put the secret itself there, in place of its field's name.
    return msgspec.structs.asdict(settings) | {"sensitive_keys": Withheld(settings.sensitive_keys)}


def _view(connection: Connection) -> JsonObject:
    pinned = sorted(read_layers(connection, _SECTION).file)
    return msgspec.structs.asdict(read_logging(connection)) | {"pinned": pinned}
