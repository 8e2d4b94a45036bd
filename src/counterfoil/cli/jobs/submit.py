"""`counterfoil runs submit`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli.jobs.options import Url, give_up, job_id, talk
from counterfoil.cli.terminal import print_json, printable, say
from counterfoil.errors import CounterfoilError

if TYPE_CHECKING:
    from counterfoil.cli.jobs.server import Server

_AGENT = "NAME=AGENT:MODEL, where only AGENT is needed: codex, or fast=codex:gpt-5-mini. Repeat it to compare several."


def submit(
    context: typer.Context,
    path: Annotated[
        str | None, typer.Argument(help="A task's folder, a dataset's folder, a tar.gz or zip, or the URL of one.")
    ] = None,
    instruction: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What an agent is to do, with no task.")
    ] = None,
    rerun: Annotated[
        str | None,
        typer.Option(metavar="JOB", callback=job_id, help="Run again the trials of a job that failed or scored 0."),
    ] = None,
    errors_only: Annotated[bool, typer.Option("--errors-only", help="With --rerun: not those that scored 0.")] = False,
    agents: Annotated[list[str] | None, typer.Option("--agent", "-a", metavar="AGENT", help=_AGENT)] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="MODEL", help="For agents that name none.")
    ] = None,
    tasks: Annotated[
        list[str] | None, typer.Option("--task", "-t", metavar="NAME", help="Only this task, or glob. Repeatable.")
    ] = None,
    n_attempts: Annotated[
        int | None, typer.Option("--attempts", "-k", metavar="N", help="Of each agent at each task.", show_default="1")
    ] = None,
    n_concurrent: Annotated[
        int | None, typer.Option("--concurrency", "-n", metavar="N", help="Trials at a time.", show_default="1")
    ] = None,
    trial_budget_usd: Annotated[
        str | None, typer.Option("--trial-budget", metavar="USD", help="The cap on each trial, or `none`.")
    ] = None,
    budget_usd: Annotated[
        str | None, typer.Option("--budget", metavar="USD", help="The cap on all trials together, or `none`.")
    ] = None,
    timeout_sec: Annotated[
        float | None, typer.Option("--timeout", metavar="SECONDS", help="For each agent.", show_default="the task's")
    ] = None,
    accept_host_tools: Annotated[
        bool, typer.Option("--accept-host-tools", help="Use the worker's programs if a task's image cannot be had.")
    ] = False,
    correlation_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Your own id for the job, its calls and its trace.")
    ] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The same request with the same key gives the same job.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and do not wait.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the job's last status, as JSON.")] = False,
    url: Url = None,
) -> None:
    """Run agents on tasks, and watch. Exits with 0 if the job succeeds, 1 if it fails, 3 if it is cancelled."""
    from counterfoil.cli.jobs.orders import order_of
    from counterfoil.cli.jobs.sending import headers_of, send
    from counterfoil.cli.jobs.watching import watch_to_the_end

    async def submit_and_watch(server: "Server") -> int:
        ticket = await send(server, order, headers)
        scratch.cleanup()
        if detach:
            print_json(ticket) if as_json else print(printable(ticket["job_id"]))
            return 0
        say(f"Submitted {ticket['job_id']}.")
        return await watch_to_the_end(server, ticket["job_id"], "json" if as_json else "text")

    scratch = tempfile.TemporaryDirectory(prefix="counterfoil-")
    with scratch as folder:
        try:
            headers, order = headers_of(correlation_id, idempotency_key), order_of(context.params, Path(folder))
        except CounterfoilError as error:
            give_up(error)
        talk(url, submit_and_watch)
