"""`counterfoil prices`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli.options import AsJson, ConfigFile, DatabaseUrl, DataDir, operator_context, resolve_data_dir
from counterfoil.cli.terminal import Table, counted, dollars, print_json, printable, say
from counterfoil.core.errors import ConfigError
from counterfoil.wire.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.pricing.price_list import PriceList


def commands() -> typer.Typer:
    prices = typer.Typer(help="Show a model's prices, or install a newer price list.", no_args_is_help=True)
    prices.command()(show)
    prices.command()(update)
    return prices


def show(
    model: Annotated[str, typer.Argument(help="The model, as a client names it.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Show the rates of a model at each of its providers, with their source and date."""
    from counterfoil.billing.prices import describe_prices
    from counterfoil.config.load import load_price_config

    installed = _installed_list(resolve_data_dir(data_dir), database_url)
    entries = describe_prices(model, load_price_config(config, os.environ), installed)
    if as_json:
        return print_json({"model": model, "prices": entries})
    for number, entry in enumerate(entries):
        print(printable("\n" * bool(number) + " at ".join(filter(None, (model, entry["provider"])))))
        _print_entry(entry)
    return None


def update(
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="A file or URL in genai-prices' format.",
            show_default="genai-prices' own URL",
        ),
    ] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Install a newer price list. Running servers take it up by themselves."""
    from counterfoil.admin.prices import fetch_price_list, install_price_list

    _create_installation(resolve_data_dir(data_dir), database_url)
    context = operator_context(data_dir, database_url)  # first, so that nothing is fetched that cannot be stored
    price_list, models = fetch_price_list(source)
    install_price_list(context, price_list)
    say(f"Installed {price_list.name}, with {counted(models, 'model')}.")


def _create_installation(data_dir: Path, database_url: str | None) -> None:
    """Create the data directory and the database if they are missing, as they are for someone who only records."""
    from counterfoil.store.database import open_database

    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{data_dir}: cannot be created: {error.strerror}") from None
    open_database(data_dir, database_url, create=True).close()


def _installed_list(data_dir: Path, database_url: str | None) -> "PriceList | None":
    from counterfoil.formats.price_file import read_price_file
    from counterfoil.store.access.settings import read_price_list
    from counterfoil.store.database import open_read_only, sqlite_file

    if (path := sqlite_file(data_dir, database_url)) and not path.exists():
        return read_price_file(data_dir)
    with open_read_only(data_dir, database_url).read() as connection:
        return read_price_list(connection)


def _print_entry(entry: JsonObject) -> None:
    if entry["source"] is None:
        return print("No known price.")
    print(printable(f"Source: {entry['source']}\nDate: {entry['date'] or 'not known'}"))
    tiers: list[JsonObject] = [{"above_tokens": None, "rates": entry["rates"]}, *entry["tiers"]]
    rows = [
        (bucket, dollars(rate["usd"]), f"{rate['per']:,}", tier["above_tokens"] and f"{tier['above_tokens']:,} tokens")
        for tier in tiers
        for bucket, rate in tier["rates"].items()
    ]
    return Table("BUCKET", "PRICE", "PER", "IF INPUT IS OVER", numeric=("PRICE", "PER")).print(rows)
