"""The real Codex and Claude Code, on a provider that has only Chat."""

import json

from tests.clients.manual import example, exports
from tests.clients.test_claude_code import OFFLINE as CLAUDE_OFFLINE
from tests.clients.test_codex import OFFLINE as CODEX_OFFLINE
from tests.clients.test_codex import last_message
from tests.support.gateway import ADMIN_KEY
from tests.support.jail import Jail, installed
from tests.translate.scripts import call, chat_stream

PATCH = "*** Begin Patch\n*** Add File: notes.md\n+Counted.\n*** End Patch\n"
SIGNED = {"google": {"thought_signature": "c2ln"}}


def play(provider, *turns):
    provider.script = lambda exchange: exchange.stream(chat_stream(*turns[len(provider.received) - 1]))


def of_role(request, role):
    return [message for message in request.json["messages"] if message["role"] == role]


def test_codex_runs_a_command_applies_a_patch_and_finds_a_namespaced_tool(translator, provider, tmp_path):
    program = installed("codex/node_modules/@openai/codex-*/vendor/*/bin/codex")
    jail = Jail(tmp_path)
    (jail.home / ".codex").mkdir()
    (jail.home / ".codex" / "config.toml").write_text(example("Codex") + CODEX_OFFLINE)
    command = call("exec_command", {"cmd": "echo $((6 * 7))-counted | tee answer.txt"}, id="a", extra_content=SIGNED)
    play(
        provider,
        [{"reasoning_content": "Count first."}, {"content": "Counting."}, command],
        [call("apply_patch", {"input": PATCH}, index=0), call("tool_search", {"query": "get goal"}, index=1)],
        [call("goals__get_goal")],
        [{"content": "Do"}, {"content": "ne."}],
    )
    options = ["--json", "--skip-git-repo-check", "--model", "gpt-5.5", "--sandbox", "danger-full-access"]
    options += ["--config", "check_for_update_on_startup=false"]

    done = jail.run([program, "exec", *options, "Count."], translator.port, {"COUNTERFOIL_KEY": ADMIN_KEY})

    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, last_message(events)) == (0, "Done."), done.stdout
    assert [(jail.workspace / name).read_text() for name in ("answer.txt", "notes.md")] == [
        "42-counted\n",
        "Counted.\n",
    ]
    last = provider.received[-1]
    first_turn = of_role(last, "assistant")[0]
    assert (first_turn["content"], first_turn["reasoning_content"]) == ("Counting.", "Count first.")
    assert first_turn["tool_calls"][0]["extra_content"] == SIGNED
    counted, patched, found, goal = (message["content"] for message in of_role(last, "tool"))
    assert ("42-counted" in counted, "notes.md" in patched, "goals__get_goal" in found) == (True, True, True)
    assert json.loads(goal)["goal"] is None
    assert [events[-1]["usage"][name] for name in ("input_tokens", "cached_input_tokens")] == [400, 240]
    rows = translator.rows(4, session_id=events[0]["thread_id"], log_type="endpoint")
    assert {(row["prompt_tokens"], row["error_message"]) for row in rows} == {(100, None)}


def test_claude_code_runs_parallel_tools_and_returns_the_reasoning(translator, provider, tmp_path):
    program = installed("claude-code/node_modules/@anthropic-ai/claude-code-*/claude")
    jail = Jail(tmp_path)
    count = call("Bash", {"command": "seq -s - 40 42 | tee answer.txt"}, index=0, id="a", extra_content=SIGNED)
    write = call("Write", {"file_path": "/workspace/notes.md", "content": "Counted.\n"}, index=1)
    play(
        provider,
        [{"reasoning_content": "Count first."}, {"content": "Counting."}, count, write],
        [{"reasoning_content": "That is all."}, {"content": "Do"}, {"content": "ne.", "extra_content": SIGNED}],
    )
    command = [program, "--print", "Count.", "--output-format", "json", "--model", "local"]
    env = exports("Claude Code", ADMIN_KEY) | CLAUDE_OFFLINE

    done = jail.run([*command, "--allowedTools", "Bash,Write"], translator.port, env)

    summary = json.loads(done.stdout)
    assert (done.returncode, summary["result"]) == (0, "Done.")
    assert [(jail.workspace / name).read_text() for name in ("answer.txt", "notes.md")] == ["40-41-42\n", "Counted.\n"]
    last = provider.received[-1]
    assert [message["role"] for message in last.json["messages"][:5]] == ["system", "user", "assistant", "tool", "tool"]
    [turn] = of_role(last, "assistant")
    assert (turn["reasoning_content"], turn["tool_calls"][0]["extra_content"]) == ("Count first.", SIGNED)
    assert "40-41-42" in of_role(last, "tool")[0]["content"]
    assert b"cache_control" not in last.body and b"billing-header" not in last.body
    assert [summary["usage"][name] for name in ("input_tokens", "cache_read_input_tokens")] == [60, 120]
