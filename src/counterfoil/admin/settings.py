"""Manages the settings that can change while the gateway runs."""

from collections.abc import Mapping

import msgspec

from counterfoil.access.audit import Redacted, differences
from counterfoil.access.context import ServiceContext
from counterfoil.config.runtime import LIVE_SECTIONS
from counterfoil.config.smart_routing import SmartRouting
from counterfoil.config.toml import SettingError, dotted, from_dotted, read_changes
from counterfoil.core.errors import HttpError
from counterfoil.store.access.settings import read_layers, write_layer
from counterfoil.store.database import Connection
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject


class SettingsService:
    """Reads and changes one section of settings. Those that the config file sets are pinned."""

    def __init__(self, context: ServiceContext, section: str = "logging") -> None:
        self._context = context
        self._section = section

    def read(self) -> JsonObject:
        with self._context.database.read() as connection:
            return self._view(connection)

    def update(self, given: Mapping[str, object]) -> JsonObject:
        """Apply changes. The whole result of `read` is valid input."""
        section = self._section
        changes = checked_changes({name: given[name] for name in given if name != "pinned"}, LIVE_SECTIONS[section])
        with self._context.locked() as connection:
            layers, before = read_layers(connection, section), self._audited(connection)
            for name, pinned in layers.file.items():
                if jsontext.loads(jsontext.dumps(changes.pop(name, pinned))) != pinned:  # as stored, with no tuples
                    message = f"`{name}` is pinned by the config file. Change it there, or remove it from there."
                    raise HttpError(409, "setting_pinned", message, param=name)
            _check_together(from_dotted({**layers.merged, **changes}, LIVE_SECTIONS[section]))
            write_layer(connection, section, "api", {**layers.api, **changes})
            changed = differences(before, self._audited(connection), f"{section}.")
            self._context.audit(connection, "settings", "update", section, changes=changed)
            return self._view(connection)

    def _values(self, connection: Connection) -> dict[str, object]:
        merged = read_layers(connection, self._section).merged
        return msgspec.structs.asdict(from_dotted(merged, LIVE_SECTIONS[self._section]))

    def _audited(self, connection: Connection) -> dict[str, object]:
        values = dotted(self._values(connection))
        # People put the secret itself there, in place of its field's name.
        return {name: Redacted(value) if name == "sensitive_keys" else value for name, value in values.items()}

    def _view(self, connection: Connection) -> JsonObject:
        values: JsonObject = msgspec.to_builtins(self._values(connection))
        return values | {"pinned": sorted(read_layers(connection, self._section).file)}


def checked_changes(given: Mapping[str, object], schema: type[msgspec.Struct]) -> dict[str, object]:
    try:
        return read_changes(given, schema, ())
    except SettingError as error:
        raise _invalid(error) from None


def _check_together(settings: msgspec.Struct) -> None:
    try:
        if isinstance(settings, SmartRouting):
            settings.check()
    except SettingError as error:
        raise _invalid(error) from None


def _invalid(error: SettingError) -> HttpError:
    message, field = (text.encode(errors="replace").decode() for text in (str(error), ".".join(error.path)))
    return HttpError(422, "invalid_request", f"{message[-500:].rstrip('.')}.", param=field[:100])
