"""Fetches, checks and installs a newer price list."""

from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import genai_prices
from genai_prices.update_prices import DEFAULT_UPDATE_URL

from counterfoil import __version__
from counterfoil.access.context import ServiceContext
from counterfoil.core.clock import now_us
from counterfoil.core.errors import ConfigError
from counterfoil.core.files import resolve_path
from counterfoil.formats.price_file import write_price_file
from counterfoil.pricing.listings import BUNDLED_NAME, is_outdated
from counterfoil.pricing.price_list import PriceList, extract_providers, model_ids
from counterfoil.store.access.settings import read_price_list, write_price_list

_MAX_BYTES = 16 << 20
_TIMEOUT_SECONDS = 30


def fetch_price_list(source: str | None) -> tuple[PriceList, int]:
    """Return the list in a file or at a URL, and its number of models. Raise `ConfigError` if it cannot be used.

    With no source, download the list that genai-prices publishes.
    """
    name, content = _read(DEFAULT_UPDATE_URL if source is None else source)
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        price_list = PriceList(
            version=1,
            source=name.encode(errors="replace").decode(),
            sha256=sha256(content).hexdigest(),
            installed_us=now_us(),
            bundled_version=genai_prices.__version__,
            providers=extract_providers(content.decode("utf-8-sig")),
        )
        providers = price_list.parse()
    except UnicodeDecodeError:
        raise ConfigError(f"{name}: is not UTF-8. Save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{name}: is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(f"{name}: is not a usable price list: {error}") from None
    if source is not None and is_outdated(providers):
        raise ConfigError(f"{name}: is older than the bundled list, {BUNDLED_NAME}, which has all its models and more")
    return price_list, len(model_ids(providers))


def install_price_list(context: ServiceContext, price_list: PriceList) -> None:
    """Replace the installed list, in the database that every node follows and in this machine's data directory."""
    with context.locked() as connection:
        previous = read_price_list(connection)
        write_price_list(connection, price_list)
        change = {"field": "sha256", "from": previous and previous.sha256, "to": price_list.sha256}
        context.audit(connection, "prices", "update", price_list.source, changes=[change])
        write_price_file(context.data_dir, price_list)


def _read(source: str) -> tuple[str, bytes]:
    """Return the source's name and its first bytes. A URL is named by its host, since the rest may be secret."""
    is_url, name = source.startswith(("http://", "https://")), "--from"
    try:
        if is_url:
            name = urlsplit(source).hostname or name
            request = Request(source, headers={"user-agent": f"counterfoil/{__version__}"})
        else:
            name = Path(source).name or name
        with urlopen(request, timeout=_TIMEOUT_SECONDS) if is_url else resolve_path(source).open("rb") as file:
            return name, file.read(_MAX_BYTES + 1)
    except OSError as error:
        reason = error.reason if isinstance(error, URLError) else error.strerror or error
    except (HTTPException, ValueError):
        reason = "the URL or its response is not valid"
    if is_url:
        raise ConfigError(f"{name}: the download failed: {reason}. Fetch the list elsewhere, and pass --from FILE")
    raise ConfigError(f"{source or name}: cannot be read: {reason}")
