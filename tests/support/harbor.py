"""Real Harbor and a real sandbox, from .tools."""

import json
import shutil
import threading

from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.harbor.job import Trial
from counterfoil.runs.harbor.trial import Harbor
from tests.support.docker import HOST
from tests.support.jail import installed
from tests.support.programs import TOOLS

PROGRAMS = {
    "codex": "codex/node_modules/@openai/codex-*/vendor/*/bin/codex",
    "claude-code": "claude-code/node_modules/@anthropic-ai/claude-code-*/claude",
    "mini-swe-agent": "mini-swe-agent/bin/mini-swe-agent",
}
SOLVE = "echo 42 > answer.txt"
TEST = 'if [ "$(cat answer.txt)" = 42 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt'


def harbor_env():
    return {
        "COUNTERFOIL_HARBOR": str(installed("harbor/installed").parent),
        "COUNTERFOIL_BWRAP": str(shutil.which("bwrap") or installed("bubblewrap/bin/bwrap")),
        "DOCKER_HOST": f"unix://{TOOLS}/no-engine",  # so that no test finds the machine's own
    }


def lent(*agents):
    """A table of the config file."""
    lines = [f"{name} = {json.dumps(str(installed(PROGRAMS[name])))}\n" for name in agents]
    return "\n[runs.sandbox.agents]\n" + "".join(lines)


def write_task(folder, solve=SOLVE, test=TEST, instruction="Write 42 into answer.txt.", toml="", files=None):
    """A task without an image. Both scripts run in /app."""
    contents = {
        "task.toml": f'schema_version = "1.4"\n{toml}\n',
        "instruction.md": instruction,
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
    }
    for name, text in (contents | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def fetch(server, path):
    """A command that prints what one of the test's servers has at a path. It honours the proxy's variables."""
    url = f"http://{HOST}:{server.server_port}{path}"
    return f"""python3 -c "import urllib.request as r; print(r.urlopen('{url}').read().decode())" """


def trial_in(folder, agent="oracle", **changes):
    """Of the task in folder/task."""
    fields = {"model": None, "protocols": (), "key": None, "gateway_url": "http://127.0.0.1:0", "timeout_sec": None}
    fields |= {"correlation_id": "run-42", "job_id": "job-1", "accept_host_tools": False, "verify": True}
    return Trial(folder / "task", folder / "job", agent, **fields | changes)


def run_trial(trial, stop=None, hidden=(), env=None, **settings):
    harbor = Harbor(SandboxSettings(**settings), harbor_env() | (env or {}), hidden)
    return harbor.run(trial, stop or threading.Event())


def saved(trial, name):
    """A file of the one trial in a job directory."""
    [result] = trial.directory.glob("*/config.json")
    return result.parent / name
