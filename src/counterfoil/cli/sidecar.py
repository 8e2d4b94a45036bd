"""`counterfoil sidecar`."""

import gc
import os

from counterfoil.cli.options import Host, Port


def sidecar(host: Host = "127.0.0.1", port: Port = 8780) -> None:
    """Run a proxy for one run, with a cap and three log files. See docs/reference/sidecar.md for its variables."""
    gc.disable()  # until it is ready: imports make many objects and no garbage

    from counterfoil.server.sidecar import serve_sidecar
    from counterfoil.sidecar.settings import read_settings

    serve_sidecar(read_settings(os.environ), host, port, os.environ)
