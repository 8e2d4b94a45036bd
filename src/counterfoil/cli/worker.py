"""`counterfoil worker`."""

import os
from typing import Annotated

import typer

from counterfoil.cli.options import ConfigFile, DatabaseUrl, DataDir, LogFormat, LogLevel, resolve_data_dir
from counterfoil.cli.sources import existing_database


def worker(
    config: ConfigFile = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    gateway: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Where this machine reaches the server.", show_default="where it last listened"
        ),
    ] = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = None,
) -> None:
    """Run a server's queued jobs, to add capacity."""
    from counterfoil.config.checks import checked_url
    from counterfoil.config.load import load_worker_config
    from counterfoil.server.logs import start_logging
    from counterfoil.server.worker import work

    loaded, gateway_url = load_worker_config(config), gateway and checked_url(gateway, "--gateway").removesuffix("/v1")
    start_logging(log_format, log_level)
    work(existing_database(data_dir, database_url), resolve_data_dir(data_dir), loaded, os.environ, gateway_url or None)
