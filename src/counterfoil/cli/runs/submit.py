"""Turns the options of `submit` into a request, and checks it as the server would.

Sends an order to the server.

`counterfoil runs submit`.
"""

import asyncio
import re
import tempfile
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import BaseModel, ValidationError

from counterfoil.cli.runs.client import ALL_JOBS, JOBS, ApiClient, ServerUnavailable
from counterfoil.cli.runs.options import Url, give_up, job_id, talk
from counterfoil.cli.runs.tasks import tasks_at
from counterfoil.cli.terminal import print_json, printable, say
from counterfoil.core import money
from counterfoil.core.errors import ConfigError, CounterfoilError
from counterfoil.gateway.visit import MAX_LABEL
from counterfoil.runs.harbor.tasks import DEFAULT_AGENT
from counterfoil.runs.schemas import MAX_TRIALS, UPLOADED, AgentRun, ExecuteTasks, Rerun
from counterfoil.runs.status import PREFIXES
from counterfoil.wire.jsontext import JsonObject

_AGENT = re.compile(r"(?:(?P<name>[^=:]+)=)?(?P<harbor_agent>[a-z0-9][a-z0-9_.-]*)(?::(?P<model>.+))?")
_MODELLESS = ("oracle", "nop")
# The option behind each field. The parameters of `submit` have the fields' names.
_OPTIONS = {
    "path": "PATH",
    "metadata": "PATH",
    "instruction": "--instruction",
    "rerun": "--rerun",
    "agents": "--agent",
    "harbor_agent": "--agent",
    "model": "--model",
    "tasks": "--task",
    "n_attempts": "--attempts",
    "n_concurrent": "--concurrency",
    "budget_usd": "--budget",
    "trial_budget_usd": "--trial-budget",
    "timeout_sec": "--timeout",
    "accept_host_tools": "--accept-host-tools",
    "errors_only": "--errors-only",
}


@dataclass(frozen=True)
class JobRequest:
    route: str
    body: JsonObject
    upload: Path | None = None


def build_job_request(options: JsonObject, scratch: Path) -> JobRequest:
    given = {name: value for name, value in options.items() if name in _OPTIONS and _is_given(value)}
    given |= {name: _cap(given[name], name) for name in ("budget_usd", "trial_budget_usd") if name in given}
    match [name for name in ("path", "instruction", "rerun") if name in given]:
        case ["path"]:
            return _execute_tasks(given, scratch)
        case ["instruction"]:
            return _agent_run(given)
        case ["rerun"]:
            route = f"{JOBS}/{given.pop('rerun')}/rerun"
            return JobRequest(route, _checked(Rerun, given, "--rerun"))
    raise ConfigError("Give one of PATH, --instruction and --rerun.")


def _execute_tasks(given: JsonObject, scratch: Path) -> JobRequest:
    path, patterns = given.pop("path"), given.pop("tasks", ())
    if "agents" not in given and "model" not in given:
        raise ConfigError("Say what to run: --agent NAME, such as oracle or codex:gpt-5, or --model MODEL.")
    agents = _agents(given.pop("agents", [DEFAULT_AGENT]), given.pop("model", None))
    body: JsonObject = given | {"agents": agents, "task_slug": "tasks", "metadata": {"task_archive_url": UPLOADED}}
    _checked(ExecuteTasks, body, "PATH")  # before a large folder is packed
    tasks = tasks_at(path, patterns, scratch)
    if (trials := (tasks.count or 1) * len(agents) * body.get("n_attempts", 1)) > MAX_TRIALS:
        raise ConfigError(f"That is {trials:,} trials, and a job may have {MAX_TRIALS:,}. --task chooses fewer.")
    upload, url = (tasks.source, UPLOADED) if isinstance(tasks.source, Path) else (None, tasks.source)
    body |= {"task_slug": tasks.slug, "tasks": tasks.chosen, "metadata": {"task_archive_url": url}}
    return JobRequest(f"{JOBS}/execute-tasks", _checked(ExecuteTasks, body, "PATH"), upload)


def _agent_run(given: JsonObject) -> JobRequest:
    agent, *others = _agents(given.pop("agents", [DEFAULT_AGENT]), model := given.pop("model", None))
    if others or agent["name"] != agent["harbor_agent"]:
        raise ConfigError("--instruction takes one --agent, with no name of its own.")
    if not (model := agent["model"] or model):
        raise ConfigError("--instruction needs --model.")
    body = given | {"model": model, "harbor_agent": agent["harbor_agent"]}
    return JobRequest(PREFIXES["agent"], _checked(AgentRun, body, "--instruction"))


def _agents(specs: list[str], model: str | None) -> list[JsonObject]:
    agents: list[JsonObject] = []
    for spec in specs:
        if not (found := _AGENT.fullmatch(spec)):
            raise ConfigError(f"--agent: `{spec}` is not [NAME=]AGENT[:MODEL], such as codex or fast=codex:gpt-5-mini")
        fallback = None if found["harbor_agent"] in _MODELLESS else model
        agents.append(found.groupdict() | {"model": found["model"] or fallback})
    unnamed = Counter(agent["harbor_agent"] for agent in agents if not agent["name"])
    for agent in agents:
        kind, its_model = agent["harbor_agent"], agent["model"]
        agent["name"] = agent["name"] or (f"{kind}:{its_model}" if unnamed[kind] > 1 and its_model else kind)
    if len({agent["name"] for agent in agents}) < len(agents):
        raise ConfigError("--agent: two have the same name. Write NAME=AGENT to tell them apart.")
    return agents


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value not in ([], ())


def _cap(usd: str, field: str) -> str | None:
    return None if usd == "none" else money.format_usd(money.parse_usd(usd, _OPTIONS[field]))


def _checked(shape: type[BaseModel], body: JsonObject, mode: str) -> JsonObject:
    try:
        shape.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        option = _OPTIONS.get(str(problem["loc"][0]), mode) if problem["loc"] else mode
        if problem["type"] == "extra_forbidden":
            raise ConfigError(f"{option} does not go with {mode}.") from None
        raise ConfigError(f"{option}: {problem['msg'].removeprefix('Value error, ')}") from None
    return body


def headers_of(correlation_id: str | None, idempotency_key: str | None) -> dict[str, str]:
    """There is always an idempotency key, so that a request whose reply was lost can be repeated."""
    for option, value in {"--correlation-id": correlation_id, "--idempotency-key": idempotency_key}.items():
        if value and (len(value) > MAX_LABEL or not value.isprintable()):
            raise ConfigError(f"{option}: may be up to {MAX_LABEL} printable characters")
    headers = {"idempotency-key": idempotency_key or uuid.uuid4().hex}
    return headers | {"x-correlation-id": correlation_id} if correlation_id else headers


async def send(server: ApiClient, order: JobRequest, headers: dict[str, str]) -> JsonObject:
    """Gives the job's ticket."""
    await server.get(ALL_JOBS, params={"page_size": 1})  # a wrong address or key shows before a long upload
    body = order.body
    if archive := order.upload:
        uploaded = await server.with_retry(lambda: _upload(server, archive))
        body = body | {"metadata": {"task_archive_url": uploaded["task_archive_url"]}}
    try:
        return await server.post(order.route, json=body, headers=headers)
    except (asyncio.CancelledError, ServerUnavailable):
        say(f"The job may have been taken. This shows it: {server.command('list')}")
        raise


async def _upload(server: ApiClient, archive: Path) -> JsonObject:
    if (megabytes := archive.stat().st_size >> 20) >= 5:
        say(f"Uploading {megabytes:,} MiB.")
    with archive.open("rb") as file:
        headers = {"content-type": "application/octet-stream"}
        return await server.once("POST", "/sandbox/harbor/v2/archives", data=file, headers=headers)


if TYPE_CHECKING:
    from counterfoil.cli.runs.client import ApiClient

_AGENT_HELP = "NAME=AGENT:MODEL, where only AGENT is needed: codex, or fast=codex:gpt-5-mini. Repeat it to compare."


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
    agents: Annotated[list[str] | None, typer.Option("--agent", "-a", metavar="AGENT", help=_AGENT_HELP)] = None,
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

    from counterfoil.cli.runs.watch import watch_to_the_end

    async def submit_and_watch(server: "ApiClient") -> int:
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
            headers, order = (
                headers_of(correlation_id, idempotency_key),
                build_job_request(context.params, Path(folder)),
            )
        except CounterfoilError as error:
            give_up(error)
        talk(url, submit_and_watch)
