"""What a published benchmark brings: a registry's dataset, arguments for agents, and agents of a team's own."""

import json
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from counterfoil.config.runs import JobSettings
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.datasets import dataset_config
from tests.support.gateway import Gateway, config_for
from tests.support.harbor import harbor_env, write_task
from tests.support.people import code_of
from tests.support.runs import JOBS, ORACLE, request_for

AGENT = """
from harbor.agents.nop import NopAgent

class Writer(NopAgent):
    def __init__(self, *args, answer=0, seconds=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.command = f"echo {answer + 1} > answer.txt; sleep {seconds}"

    async def run(self, instruction, environment, context):
        await environment.exec(self.command)
"""
SETTINGS = """
[runs]
dataset_registry = "registry/registry.json"

[runs.sandbox]
agent_kwargs = { writer = ["answer", "seconds"] }
custom_agents.writer = { import_path = "writer:Writer", path = "agents" }
"""


@pytest.fixture(scope="module")
def world(provider_server, tmp_path_factory):
    """A registry with one task in a Git repository and one beside it."""
    folder = tmp_path_factory.mktemp("benchmarks")
    repository = folder / "repository"
    write_task(repository / "sums", files={"environment/Dockerfile": "FROM ubuntu\n"})
    write_task(folder / "registry/other")
    for command in "init -q", "add .", "-c user.name=Test -c user.email=test@example.test commit -qm Tasks":
        subprocess.run(["git", *command.split()], cwd=repository, env={"PATH": "/usr/bin:/bin"}, check=True)
    tasks = [{"name": "sums", "git_url": repository.as_uri(), "path": "sums"}, {"name": "other", "path": "other"}]
    dataset = {"name": "suite", "version": "1.0", "description": "", "tasks": tasks}
    (folder / "registry/registry.json").write_text(json.dumps([dataset]))
    (folder / "agents").mkdir()
    (folder / "agents/writer.py").write_text(AGENT)
    with Gateway(folder, config_for(provider_server.url, SETTINGS), env=harbor_env()) as gateway:
        yield gateway


def submit(gateway, *arguments):
    return gateway.run("runs", "submit", "--url", gateway.url, *arguments)


def test_a_custom_agent_with_arguments_runs_a_registrys_dataset(world):
    agents = ["-a", "quick=writer", "-a", "slow=writer", "--ak", "answer=41", "--ak", "slow:answer=0"]
    options = ["--ak", "slow:seconds=600", "--timeout", "3", "--accept-host-tools", "-n", "4", "--json"]

    job = json.loads(submit(world, "--dataset", "suite@1.0", *agents, *options).stdout)

    marks = ("task", "name", "reward", "error_type", "fault", "used_host_tools")
    assert [[trial[mark] for mark in marks] for trial in job["result"]["trials"]] == [
        ["sums", "quick", 1, None, None, True],
        ["sums", "slow", 0, "AgentTimeoutError", "agent", True],
        ["other", "quick", 1, None, None, False],
        ["other", "slow", 0, "AgentTimeoutError", "agent", False],
    ]
    counts = ("mean_reward", "scored", "infrastructure_errors", "used_host_tools")
    assert [[agent[name] for name in counts] for agent in job["result"]["agents"]] == [[1, 2, 0, 1], [0, 2, 0, 1]]
    retried = submit(world, "--rerun", job["job_id"], "--errors-only")
    assert (retried.returncode, "the agent's own" in retried.stderr) == (2, True)

    assert world.run("verify").stdout.startswith("Intact")
    for change in "sandbox = 'bubblewrap'", "error_type = 'WorkerLost'":
        with changed_trial(world, change):
            assert "were changed after it ended" in world.run("verify").stdout


@contextmanager
def changed_trial(gateway, change):
    with closing(sqlite3.connect(gateway.data_dir / "counterfoil.db", isolation_level=None, timeout=30)) as database:
        database.execute(f"UPDATE job_trials SET {change} WHERE number = 2")
        yield
        database.execute(
            "UPDATE job_trials SET sandbox = 'host-tools', error_type = 'AgentTimeoutError' WHERE number = 2"
        )


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--dataset suite@2.0 -a oracle", "Version 2.0 of dataset suite not found"),
        ("--dataset suite -a oracle -t o* -t nothing", "no task `nothing`. It holds: sums, other"),
        ("--dataset team/suite -a oracle", "this server uses another"),
        ("--dataset ../suite -a oracle", "--dataset: "),
        ("--dataset suite -a codex:m --ak prompt_template_path=notes.txt", "may not be given prompt_template_path"),
        ("--instruction Hello -m m --ak llm_kwargs={}", "may not be given llm_kwargs"),
        ("--dataset suite -a oracle --ak max_turns=1", "is for none of the agents: oracle"),
        ("--dataset suite -a writer --ak answer", "write [NAME:]KEY=VALUE"),
        ("--dataset suite -a writer --ak answer=NaN", "--agent"),
    ],
)
def test_what_cannot_be_passed_on_is_refused_before_any_trial(world, arguments, problem):
    done = submit(world, *arguments.split())

    assert done.returncode in (1, 2)
    assert problem in done.stdout + done.stderr
    assert "AGENT " not in done.stdout


def test_a_member_can_name_neither_a_class_nor_two_sources(world):
    with_class = request_for("upload:x", {"name": "a", "harbor_agent": "writer:Writer"})
    for body in with_class, request_for("upload:x", dataset="suite"), {"task_slug": "a", "agents": [ORACLE]}:
        assert code_of(world.http.post(f"{JOBS}/execute-tasks", json=body)) == (422, "invalid_request")


def test_no_registry_is_used_unless_the_operator_names_one():
    with pytest.raises(RunError, match="set dataset_registry"):
        dataset_config("suite@1.0", JobSettings().dataset_registry)
    assert dataset_config("team/suite@v2", "harbor") == {"name": "team/suite", "ref": "v2"}
