"""The options and exit codes that the job commands share."""

import re
import sys
from typing import Annotated, NoReturn

import typer

from counterfoil.cli.terminal import say
from counterfoil.core.errors import CounterfoilError

DEFAULT_URL = "http://127.0.0.1:8780"
COMMAND_FAILED, INTERRUPTED = 2, 130


def job_id(given: str | None) -> str | None:
    if given is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", given):
        raise typer.BadParameter("A job's id looks like harbor-job-5f1d7c90b2a4e6c8. `counterfoil runs list` has them.")
    return given


JobId = Annotated[str, typer.Argument(metavar="JOB", callback=job_id, help="The job's id.")]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The server. Its key comes from COUNTERFOIL_API_KEY, else COUNTERFOIL_ADMIN_KEY.",
        show_default=f"COUNTERFOIL_URL, else {DEFAULT_URL}",
    ),
]


def exit_with_error(error: CounterfoilError) -> NoReturn:
    """Print an error and exit with 2, since 1 means that a job failed."""
    say(str(error))
    sys.exit(COMMAND_FAILED)
