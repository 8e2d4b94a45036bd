"""Real agents against a scripted provider, which stands where the gateway would."""

import json

import pytest

from counterfoil.runs.harbor.host import HostMounts, find_program
from counterfoil.runs.harbor.tasks import DEFAULT_AGENT, task_from_instruction
from tests.clients.test_claude_code import calls, tool_results, turn
from tests.support.harbor import PROGRAMS, run_trial, saved, trial_in, write_task
from tests.support.jail import installed
from tests.support.programs import missing
from tests.support.samples import completion

KEY = "cf-leased-0123456789abcdef"
MODEL = "team/own-model"


def refuse(exchange):
    error = {"error": {"message": "The budget has no room for this call."}}
    exchange.reply(error, status=429, headers={"x-should-retry": "false"})


def test_the_default_agent_follows_an_instruction_and_gives_up_at_once_on_a_spent_budget(tmp_path, provider):
    def script(exchange):
        if len(provider.received) > 1:
            return refuse(exchange)
        keys = {"keystrokes": "echo $SANDBOX_CORRELATION_ID > id.txt; echo ok$?\n", "duration": 0.5}
        message = {"role": "assistant", "content": json.dumps({"analysis": "", "plan": "", "commands": [keys]})}
        return exchange.reply(completion() | {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    find_program("tmux", {}) or missing("tmux is not installed")
    provider.script = script
    task_from_instruction("Note the größe of the id.", tmp_path / "task")
    trial = trial_in(tmp_path, DEFAULT_AGENT, model=MODEL, key=KEY, gateway_url=provider.origin, verify=False)

    outcome = run_trial(trial)

    assert (outcome.error_type, outcome.reward, "verifier" in outcome.phases) == ("RateLimitError", None, False)
    assert saved(trial, "artifacts/workspace/id.txt").read_text() == "run-42\n"
    first, _ = provider.received
    assert (first.path, first.json["model"]) == ("/v1/chat/completions", MODEL)
    assert first.headers["authorization"] == f"Bearer {KEY}"
    assert "Note the größe of the id." in first.json["messages"][0]["content"]


def test_a_lent_claude_code_is_graded_on_what_it_did_before_a_refusal(tmp_path, provider):
    solve = turn(calls("Bash", command="echo 42 > answer.txt"))
    provider.script = lambda exchange: refuse(exchange) if tool_results(exchange) else exchange.stream(solve)
    write_task(tmp_path / "task")
    trial = trial_in(tmp_path, "claude-code", model=MODEL, key=KEY, gateway_url=provider.origin)

    outcome = run_trial(trial, agents={"claude-code": installed(PROGRAMS["claude-code"])})

    assert outcome.reward == 1
    assert outcome.error.endswith("The agent ended with status 1. See exception.txt and agent/ in the artifacts.")
    assert [(each.json["model"], each.headers["x-api-key"]) for each in provider.received] == [(MODEL, KEY)] * 2
    assert json.loads(saved(trial, "agent/trajectory.json").read_text())["agent"]["name"] == "claude-code"


@pytest.mark.parametrize(
    ("agent", "changes", "error_type", "words"),
    [
        ("codex", {}, "AgentNotInstalledError", "`codex` is not on the PATH"),
        ("aider", {}, "AgentNotInstalledError", "The choices are oracle, nop"),
        ("os:system", {}, "AgentNotInstalledError", "The choices are oracle, nop"),
        ("claude-code", {"model": None}, "ModelRequiredError", "needs a model"),
        ("claude-code", {"protocols": ("chat",)}, "ProtocolMismatchError", "speaks messages"),
    ],
)
def test_an_agent_that_cannot_work_fails_before_harbor_starts(tmp_path, agent, changes, error_type, words):
    write_task(tmp_path / "task")
    (tmp_path / "claude").touch(0o755)
    trial = trial_in(tmp_path, agent, **{"model": MODEL} | changes)

    outcome = run_trial(trial, env={"PATH": str(tmp_path)})

    assert (outcome.error_type, list(trial.directory.iterdir())) == (error_type, [])
    assert words in outcome.error


def test_a_program_brings_its_installation_and_interpreter_but_not_the_folder_around_it(tmp_path):
    files = {"home/bin/lone": "", "home/bin/node": "", "lib/node_modules/agent/cli.js": "#!/usr/bin/env node\n"}
    files |= {"venv/pyvenv.cfg": "", "venv/bin/tool": "", "python/bin/python3": "", "python/lib/python3.13/os.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "venv/bin/python").symlink_to(tmp_path / "python/bin/python3")
    (tmp_path / "home/bin/agent").symlink_to("../../lib/node_modules/agent/cli.js")
    loan = HostMounts()

    for name in "home/bin/lone", "home/bin/agent", "venv/bin/tool":
        loan.add_command(name.rpartition("/")[2], tmp_path / name, {"PATH": str(tmp_path / "home/bin")})

    lent = [str(path.relative_to(tmp_path)) for path in loan.without([]).paths]
    assert lent == ["home/bin/lone", "home/bin/node", "lib/node_modules", "python", "venv"]
    assert set(loan.commands) == {"lone", "agent", "node", "tool"}
    assert tmp_path / "home/bin/lone" not in loan.without([tmp_path / "home"]).paths
