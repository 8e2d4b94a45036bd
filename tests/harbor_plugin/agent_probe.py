"""Runs in Harbor's Python. Starts the plug-in on each job config of its input, and prints what came of each as JSON."""

import asyncio
import json
import os
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

from harbor.agents.factory import AgentFactory
from harbor.cli.job_plugins import attach_job_plugin
from harbor.models.job.config import JobConfig


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError(f"{arguments[0]} is not on loopback")


class Job(SimpleNamespace):
    def __len__(self):
        return 1


async def outcome(case):
    config = JobConfig.model_validate(case["config"])
    job = Job(id=uuid.uuid4(), config=config, job_dir=Path(), add_hook=lambda *_: None)
    job.is_resuming = case.get("is_resuming", False)
    try:
        await attach_job_plugin(job, "counterfoil", kwargs=case.get("options"))
    except SystemExit as refusal:
        return {"refusal": str(refusal)}
    agent = AgentFactory.create_agent_from_config(config.agents[0], logs_dir=Path("task__a/agent").absolute())
    connection = agent.model_connection
    reachable = [*os.environ.values(), *connection.env.values(), *agent.extra_env.values()]
    return {"name": agent.name(), "url": connection.execution_base_url, "key": connection.api_key, "env": reachable}


sys.addaudithook(stay_on_loopback)
cases, start = json.load(sys.stdin), dict(os.environ)
Path("agent.py").touch()
Path("langgraph.json").write_text('{"graphs": {"agent": "./agent.py:graph"}, "dependencies": ["."]}')
for agent in AgentFactory._AGENT_MAP:
    cases[agent.value] = {"config": {"agents": [{"name": agent.value, "model_name": "openai/gpt-5-mini"}]}}
outcomes = {}
for name, case in cases.items():
    os.environ.clear()
    os.environ.update(start | case.get("env", {}))
    try:
        outcomes[name] = asyncio.run(outcome(case))
    except Exception as error:  # noqa: BLE001 - some agents need options or packages of their own
        outcomes[name] = {"error": repr(error)}
Path("outcomes.json").write_text(json.dumps(outcomes))
os._exit(0)  # or the plug-in would end each of these jobs, which takes time
