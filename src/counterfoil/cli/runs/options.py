"""What these commands share: their options, their exit codes and the way that they run."""

import re
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from counterfoil.cli.terminal import say
from counterfoil.core.errors import CounterfoilError

if TYPE_CHECKING:
    from counterfoil.cli.runs.client import ApiClient

DEFAULT_URL = "http://127.0.0.1:8780"
COULD_NOT, INTERRUPTED = 2, 130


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


def talk(url: str | None, conversation: Callable[["ApiClient"], Awaitable[int | None]]) -> NoReturn:
    """Exits with what the conversation gives. An error has a code of its own, since 1 says that a job failed."""
    import asyncio

    from counterfoil.cli.runs.client import connected

    async def converse() -> int | None:
        async with connected(url) as server:
            return await conversation(server)

    try:
        sys.exit(asyncio.run(converse()))
    except CounterfoilError as error:
        give_up(error)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def give_up(error: CounterfoilError) -> NoReturn:
    say(str(error))
    sys.exit(COULD_NOT)
