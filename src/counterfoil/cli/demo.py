"""`counterfoil demo`."""

import os
import sys
from typing import Annotated

import typer

from counterfoil.cli.options import Port


def demo(
    port: Port = 0, browser: Annotated[bool, typer.Option(help="Open the console, if run from a terminal.")] = True
) -> None:
    """Explore a temporary installation with sample traffic. It needs no key and no network."""
    from counterfoil.server.demo.demo import run_demo

    run_demo(port, os.environ, opens_browser=browser and sys.stdout.isatty())
