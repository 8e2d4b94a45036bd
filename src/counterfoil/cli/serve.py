"""`counterfoil serve`."""

import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cli.options import DatabaseUrl, DataDir, data_folder


def serve(
    config: Annotated[
        Path | None, typer.Option(help="The config file.", show_default="counterfoil.toml, if there is one")
    ] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = 8780,
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="A server such as Ollama, vLLM or llama.cpp, for every model.")
    ] = None,
) -> None:
    """Run the gateway."""
    gc.disable()  # until the server is ready: imports make many objects and no garbage

    from counterfoil.config import load_config

    loaded = load_config(config, upstream, os.environ)

    from counterfoil.server.serve import Options
    from counterfoil.server.serve import serve as run

    run(Options(loaded, data_folder(data_dir), database_url, host, port, os.environ))
