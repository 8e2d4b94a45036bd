"""The providers, as the config gives them."""

from counterfoil.config import Config
from counterfoil.errors import HttpError
from counterfoil.services.desk import Desk
from counterfoil.wire.jsontext import JsonObject


def reveal_key(desk: Desk, config: Config, name: str) -> JsonObject:
    if not config.security.allow_key_reveal:
        message = "Provider keys are not revealed. `allow_key_reveal = true` under [security] would allow it."
        raise HttpError(403, "key_reveal_disabled", message)
    if (provider := next((each for each in config.providers if each.name == name), None)) is None:
        raise HttpError(404, "provider_not_found", "There is no provider of that name.")
    desk.announce("provider", "reveal_key", name)
    return {"name": name, "api_key": provider.api_key}
