"""Shows a job as it goes, in the form that suits the output."""

import asyncio
import sys
import time
from contextlib import suppress
from typing import Literal

from rich.console import Console
from rich.live import Live

from counterfoil.cli.jobs.board import Board
from counterfoil.cli.jobs.events import follow
from counterfoil.cli.jobs.server import JOBS, Away, Server
from counterfoil.cli.jobs.summary import print_summary
from counterfoil.cli.jobs.words import event_line
from counterfoil.cli.terminal import print_json, say
from counterfoil.errors import CounterfoilError
from counterfoil.wire.jsontext import JsonObject

Form = Literal["text", "json lines", "json"]

_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 3}
_FRAME_SECONDS = 0.125


async def watch_to_the_end(server: Server, job_id: str, form: Form) -> int:
    """Gives the exit code."""
    path = f"{JOBS}/{job_id}"
    status = await server.get(path)
    try:
        done = await _follow(server, status, form)
        status = await server.get(path)
    except (asyncio.CancelledError, Away):
        watch, cancel = server.command("watch", job_id), server.command("cancel", job_id)
        say(f"The job was not cancelled.\n  Watch it:  {watch}\n  Cancel it: {cancel}")
        raise
    if form == "text":
        print_summary(server, status)
    else:
        print_json(status if form == "json" else done | status, one_line=form == "json lines")
    return _EXIT_CODES[status["status"]]


async def _follow(server: Server, status: JsonObject, form: Form) -> JsonObject:
    def print_event(event: JsonObject) -> None:
        if form == "json lines":
            print_json(event, one_line=True)
        elif form == "text" and event["event"] == "phase":
            print(event_line(event), flush=True)

    console = Console()
    if form != "text" or not sys.stdout.isatty() or console.is_dumb_terminal:
        return await follow(server, status["job_id"], print_event)
    board = Board(status)
    # Drawn on this loop and not by Rich's thread, which would read the board while an event changes it.
    with Live(board, console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()) as live:
        chores = asyncio.create_task(_draw(live)), asyncio.create_task(_poll(server, status["job_id"], board))
        try:
            return await follow(server, status["job_id"], board.take)
        finally:
            for chore in chores:
                chore.cancel()


async def _draw(live: Live) -> None:
    while True:
        live.refresh()
        await asyncio.sleep(_FRAME_SECONDS)


async def _poll(server: Server, job_id: str, board: Board) -> None:
    """The status of a large job is slow to make, so it is asked for less often."""
    took = 0.0
    while True:
        await asyncio.sleep(min(max(1, 20 * took), 30))
        began = time.monotonic()
        with suppress(CounterfoilError):  # the event stream reports a server that is away
            board.show(await server.once("GET", f"{JOBS}/{job_id}"))
        took = time.monotonic() - began
