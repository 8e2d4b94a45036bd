"""The copy of the installed price list in the data directory, for the commands that open no database."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from counterfoil.core.errors import ConfigError
from counterfoil.core.files import atomic_write, default_data_dir, resolve_path
from counterfoil.pricing.price_list import PriceList

PRICE_FILE = "price_list.json"


def write_price_file(data_dir: Path, price_list: PriceList) -> None:
    try:
        with atomic_write(data_dir / PRICE_FILE, 0o644) as file:
            file.write(msgspec.json.encode(price_list))
    except OSError as error:
        raise ConfigError(f"{data_dir / PRICE_FILE}: cannot be written: {error.strerror}") from None


def read_price_file(data_dir: Path) -> PriceList | None:
    """Return the installed list, or None if there is none. Raise `ConfigError` if its file cannot be read."""
    if not os.path.exists(path := data_dir / PRICE_FILE):  # noqa: PTH110 - Path's own raises in another user's home
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=PriceList)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"{path}: cannot be read: {reason}. Delete it, or run `counterfoil prices update`") from None


def find_price_file(env: Mapping[str, str]) -> PriceList | None:
    """Return the list in the data directory that the environment implies, like `read_price_file`."""
    return read_price_file(resolve_path(env.get("COUNTERFOIL_DATA_DIR") or default_data_dir(env)))
