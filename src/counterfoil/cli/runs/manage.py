"""`counterfoil runs watch`, `list`, `cancel` and `download`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from counterfoil.cli.options import AsJson
from counterfoil.cli.runs.formatting import cost, cost_notes
from counterfoil.cli.runs.options import JobId, Url
from counterfoil.cli.terminal import Table, print_json, say
from counterfoil.wire.jsontext import JsonObject


def watch(
    job: JobId,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
    url: Url = None,
) -> None:
    """Follow a job to its end. Exits with 0 if it succeeds, 1 if it fails, 3 if it is cancelled."""
    from counterfoil.cli.runs.client import run_with_client
    from counterfoil.cli.runs.watch import watch_to_the_end

    run_with_client(url, lambda server: watch_to_the_end(server, job, "json lines" if as_json else "text"))


def list_jobs(
    correlation_id: Annotated[str | None, typer.Option(metavar="ID", help="Only the jobs with this id.")] = None,
    status: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None, typer.Option(help="Only this status.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many to list.")] = 50,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List jobs, newest first."""
    from counterfoil.cli.runs.client import ApiClient, run_with_client

    async def show(server: ApiClient) -> None:
        filters = {name: value for name, value in (("correlation_id", correlation_id), ("status", status)) if value}
        jobs, total = await server.list_jobs(filters, limit)
        if as_json:
            return print_json(jobs)
        if not jobs:
            return say("No jobs found.")
        headings = "JOB", "STATUS", "SUBMITTED (UTC)", "TASKS", "TRIALS", "COST", "CORRELATION ID"
        Table(*headings, numeric=("TRIALS", "COST")).print(map(_row, jobs))
        for note in cost_notes([job["usage"] for job in jobs]):
            print(note)
        if total > len(jobs):
            print(f"And {total - len(jobs):,} more. --limit shows them.")
        return None

    run_with_client(url, show)


def cancel(job: JobId, as_json: AsJson = False, url: Url = None) -> None:
    """Cancel a job. Its keys stop at once, and its files are kept."""
    from counterfoil.cli.runs.client import JOBS, ApiClient, run_with_client

    async def cancel(server: ApiClient) -> None:
        status = await server.post(f"{JOBS}/{job}/cancel")
        if as_json:
            print_json(status)
        else:
            print(f"{job} is cancelled." if status["finished_at"] else f"{job} ends once its files are saved.")

    run_with_client(url, cancel)


def download(
    job: JobId,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="DIR", help="A new or empty directory.", show_default="the id")
    ] = None,
    url: Url = None,
) -> None:
    """Save a job's files in a directory that `counterfoil verify` can check."""
    from counterfoil.cli.runs.artifacts import save_artifacts
    from counterfoil.cli.runs.client import run_with_client

    run_with_client(url, lambda server: save_artifacts(server, job, out or Path(job)))


def _row(job: JsonObject) -> tuple[object, ...]:
    trials = job["result"] and f"{sum(agent['trials'] for agent in job['result']['agents']):,}"
    submitted, spent = job["created_at"][:19].replace("T", " "), cost(job["usage"])
    return job["job_id"], job["status"], submitted, job["task_slug"], trials, spent, job["correlation_id"]
