"""`counterfoil runs setup`."""

import os

from counterfoil.cli.options import ConfigFile
from counterfoil.cli.terminal import printable


def setup(config: ConfigFile = None) -> None:
    """Install Harbor, and say which sandbox and agents runs will have."""
    from counterfoil.config.load import load_worker_config
    from counterfoil.runs.harbor.install import install

    install(os.environ, lambda line: print(printable(line), flush=True), load_worker_config(config).runs.sandbox)
