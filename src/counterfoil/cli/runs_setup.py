"""`counterfoil runs setup`."""

import os

from counterfoil.cli.options import ConfigFile
from counterfoil.cli.terminal import printable


def setup(config: ConfigFile = None) -> None:
    """Install Harbor, and say which sandbox and agents runs will have."""
    from counterfoil.config.load import DEFAULT_FILE
    from counterfoil.config.sandbox import SandboxSettings, sandbox_of_file
    from counterfoil.runs.harbor.install import install

    settings = sandbox_of_file(config or DEFAULT_FILE) if config or DEFAULT_FILE.exists() else SandboxSettings()
    install(os.environ, lambda line: print(printable(line), flush=True), settings)
