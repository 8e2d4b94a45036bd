"""The commands that run until they are stopped: `counterfoil serve`, `demo`, `worker` and `sidecar`."""

import gc
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cli.options import (
    ConfigFile,
    DatabaseUrl,
    DataDir,
    Host,
    LogFormat,
    LogLevel,
    Port,
    Upstream,
    existing_database,
    resolve_data_dir,
)
from counterfoil.core.errors import ConfigError

Workers = Annotated[
    int,
    typer.Option(
        envvar="COUNTERFOIL_WORKERS", min=1, max=256, metavar="N", help="Server processes. Several need PostgreSQL."
    ),
]
GraceSeconds = Annotated[
    int,
    typer.Option(
        envvar="COUNTERFOIL_GRACE_SECONDS",
        min=0,
        max=86_400,
        metavar="SECONDS",
        help="How long open calls may continue after SIGTERM or Ctrl-C.",
    ),
]
InFlightMb = Annotated[
    int,
    typer.Option(
        envvar="COUNTERFOIL_IN_FLIGHT_MB",
        min=2,
        metavar="MIB",
        help="Room for the request bodies of open calls, in each server process.",
    ),
]
TlsCert = Annotated[
    Path | None,
    typer.Option(envvar="COUNTERFOIL_TLS_CERT", help="Serve HTTPS with this PEM certificate and its chain."),
]
TlsKey = Annotated[Path | None, typer.Option(envvar="COUNTERFOIL_TLS_KEY", help="The certificate's PEM private key.")]
PublicUrl = Annotated[
    str | None,
    typer.Option(
        envvar="COUNTERFOIL_PUBLIC_URL",
        metavar="URL",
        help="Where clients reach the server.",
        show_default="where it listens",
    ),
]


def serve(
    config: ConfigFile = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    host: Host = "127.0.0.1",
    port: Port = 8780,
    public_url: PublicUrl = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    workers: Workers = 1,
    grace_seconds: GraceSeconds = 25,
    in_flight_mb: InFlightMb = 192,
    upstream: Upstream = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = None,
) -> None:
    """Run the gateway."""
    gc.disable()  # until the server is ready: imports make many objects and no garbage

    from counterfoil.config import load_config

    loaded, origin = load_config(config, upstream, os.environ), _origin(public_url) if public_url else None

    from counterfoil.server.options import Options
    from counterfoil.server.serve import serve as run

    server_options = Options(
        config=loaded,
        data_dir=resolve_data_dir(data_dir),
        database_url=database_url,
        host=host,
        port=port,
        env=os.environ,
        log_format=log_format,
        log_level=log_level,
        workers=workers,
        grace_seconds=grace_seconds,
        in_flight_mb=in_flight_mb,
        tls_cert=tls_cert,
        tls_key=tls_key,
        public_url=origin,
    )
    run(server_options)


def _origin(public_url: str) -> str:
    from counterfoil.config.checks import is_http_url

    url = public_url.strip().rstrip("/").lower()
    if not (is_http_url(url) and re.fullmatch(r"https?://[\w.:\[\]-]+", url, re.ASCII)):
        raise ConfigError('--public-url: must be http or https and a host, with no path, such as "https://llm.example"')
    return url


def demo(
    port: Port = 0, browser: Annotated[bool, typer.Option(help="Open the console, if run from a terminal.")] = True
) -> None:
    """Explore a temporary installation with sample traffic. It needs no key and no network."""
    from counterfoil.server.demo.demo import run_demo

    run_demo(port, os.environ, opens_browser=browser and sys.stdout.isatty())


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
    from counterfoil.server.process import start_logging
    from counterfoil.server.worker import work

    loaded, gateway_url = load_worker_config(config), gateway and checked_url(gateway, "--gateway").removesuffix("/v1")
    start_logging(log_format, log_level)
    work(existing_database(data_dir, database_url), resolve_data_dir(data_dir), loaded, os.environ, gateway_url or None)


def sidecar(host: Host = "127.0.0.1", port: Port = 8780) -> None:
    """Run a proxy for one run, with a cap and three log files. See docs/reference/sidecar.md for its variables."""
    gc.disable()  # until it is ready: imports make many objects and no garbage

    from counterfoil.server.sidecar import serve_sidecar
    from counterfoil.sidecar.settings import read_settings

    serve_sidecar(read_settings(os.environ), host, port, os.environ)
