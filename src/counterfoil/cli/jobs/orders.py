"""Turns the options of `submit` into a request, and checks it as the server would."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from counterfoil import money
from counterfoil.cli.jobs.server import JOBS
from counterfoil.cli.jobs.tasks import tasks_at
from counterfoil.errors import ConfigError
from counterfoil.runs.harbor.tasks import DEFAULT_AGENT
from counterfoil.services.jobs.shapes import MAX_TRIALS, UPLOADED, AgentRun, ExecuteTasks, Rerun
from counterfoil.services.jobs.views import PREFIXES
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
class Order:
    route: str
    body: JsonObject
    upload: Path | None = None


def order_of(options: JsonObject, scratch: Path) -> Order:
    given = {name: value for name, value in options.items() if name in _OPTIONS and _is_given(value)}
    given |= {name: _cap(given[name], name) for name in ("budget_usd", "trial_budget_usd") if name in given}
    match [name for name in ("path", "instruction", "rerun") if name in given]:
        case ["path"]:
            return _execute_tasks(given, scratch)
        case ["instruction"]:
            return _agent_run(given)
        case ["rerun"]:
            route = f"{JOBS}/{given.pop('rerun')}/rerun"
            return Order(route, _checked(Rerun, given, "--rerun"))
    raise ConfigError("Give one of PATH, --instruction and --rerun.")


def _execute_tasks(given: JsonObject, scratch: Path) -> Order:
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
    return Order(f"{JOBS}/execute-tasks", _checked(ExecuteTasks, body, "PATH"), upload)


def _agent_run(given: JsonObject) -> Order:
    agent, *others = _agents(given.pop("agents", [DEFAULT_AGENT]), model := given.pop("model", None))
    if others or agent["name"] != agent["harbor_agent"]:
        raise ConfigError("--instruction takes one --agent, with no name of its own.")
    if not (model := agent["model"] or model):
        raise ConfigError("--instruction needs --model.")
    body = given | {"model": model, "harbor_agent": agent["harbor_agent"]}
    return Order(PREFIXES["agent"], _checked(AgentRun, body, "--instruction"))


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
    return None if usd == "none" else money.digits(money.parsed(usd, _OPTIONS[field]))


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
