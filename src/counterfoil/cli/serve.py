"""`counterfoil serve`."""

import gc
import os

from counterfoil.cli.options import (
    ConfigFile,
    DatabaseUrl,
    DataDir,
    Host,
    LogFormat,
    LogLevel,
    Port,
    Upstream,
    data_folder,
)


def serve(
    config: ConfigFile = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    host: Host = "127.0.0.1",
    port: Port = 8780,
    upstream: Upstream = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = None,
) -> None:
    """Run the gateway."""
    gc.disable()  # until the server is ready: imports make many objects and no garbage

    from counterfoil.config import load_config

    loaded = load_config(config, upstream, os.environ)

    from counterfoil.server.serve import Options
    from counterfoil.server.serve import serve as run

    run(Options(loaded, data_folder(data_dir), database_url, host, port, os.environ, log_format, log_level))
