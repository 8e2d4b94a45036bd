"""`counterfoil serve`."""

import gc
import os
import re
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

    options = Options(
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
        tls_cert=tls_cert,
        tls_key=tls_key,
        public_url=origin,
    )
    run(options)


def _origin(public_url: str) -> str:
    from counterfoil.config.checks import is_http_url

    url = public_url.strip().rstrip("/").lower()
    if not (is_http_url(url) and re.fullmatch(r"https?://[\w.:\[\]-]+", url, re.ASCII)):
        raise ConfigError('--public-url: must be http or https and a host, with no path, such as "https://llm.example"')
    return url
