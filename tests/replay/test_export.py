"""A server's run as a recording and as a trajectory."""

import json
import sys

from counterfoil.formats.atif import build_trajectory
from counterfoil.records.record import CapturedCall, CapturedRun
from tests.support.agents import observations, validated
from tests.support.recording import Studio
from tests.support.records import record
from tests.support.samples import CHAT, CONVERSATIONS, HELLO, completion, response

SDKS = """
import anthropic, openai
hello, client = [{"role": "user", "content": "password=hunter2hunter2"}], openai.OpenAI()
with client.chat.completions.stream(model="gpt-4o-mini", messages=hello) as stream:
    print(stream.get_final_completion().choices[0].message.content)
with client.responses.stream(model="gpt-4o-mini", input=hello) as stream:
    print(stream.get_final_response().output_text)
with anthropic.Anthropic().messages.stream(model="claude-haiku-4-5", max_tokens=9, messages=hello) as stream:
    print(stream.get_final_text())
"""


def test_the_official_sdks_replay_a_run_whose_streams_a_server_rebuilt_and_masked(gateway, provider, tmp_path):
    provider.script = lambda exchange: next(each for each in CONVERSATIONS if each.path == exchange.path).script(
        exchange
    )
    hello, run = [{"role": "user", "content": "password=hunter2hunter2"}], {"x-correlation-id": "to-replay"}
    for path, body in [
        ("/v1/chat/completions", {"model": "gpt-4o-mini", "messages": hello}),
        ("/v1/responses", {"model": "gpt-4o-mini", "input": hello}),
        ("/v1/messages", {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": hello}),
        ("/v1/messages", {}),
    ]:
        gateway.http.post(path, json=body | {"stream": True}, headers=run)
    assert "Wrote 3 calls" in gateway.run("export", "--run", "to-replay", "-o", tmp_path / "run.cfr").stderr
    assert "hunter2hunter2" not in (tmp_path / "run.cfr").read_text()
    done = Studio(tmp_path, provider).run("replay", "run.cfr", "--", sys.executable, "-c", SDKS)
    assert (done.returncode, done.stdout) == (0, "Hi there\n" * 3), done.stderr


def test_a_trajectory_has_each_thing_once_and_a_result_beside_its_call(gateway, provider, tmp_path):
    calls = [
        {"id": name, "type": "function", "function": {"name": "bash", "arguments": text}}
        for name, text in [("a", '{"cmd": "ls"}'), ("b", "not json")]
    ]
    asked = {"role": "assistant", "content": None, "reasoning": "Look first.", "tool_calls": calls}
    history, run = [{"role": "system", "content": "Be brief."}, *HELLO], {"x-correlation-id": "to-atif"}
    provider.replies(completion() | {"choices": [{"message": asked}]})
    CHAT.call(gateway, headers=run, messages=history)
    provider.replies(completion())
    CHAT.call(gateway, headers=run | {"x-claude-code-agent-id": "helper"})
    results = [{"role": "tool", "tool_call_id": name, "content": f"Result {name}"} for name in "ab"]
    CHAT.call(gateway, headers=run, messages=[*history, asked, *results, *HELLO])
    gateway.run("export", "--run", "to-atif", "--format", "atif", "-o", tmp_path / "trajectory.json")
    trajectory = validated(tmp_path / "trajectory.json")
    assert [(step["source"], step["message"]) for step in trajectory["steps"]] == [
        ("system", "Be brief."),
        ("user", "Hello"),
        ("agent", ""),
        ("user", "Hello"),
        ("agent", "Hi there"),
    ]
    step = trajectory["steps"][2]
    assert (step["reasoning_content"], [call["arguments"] for call in step["tool_calls"]]) == (
        "Look first.",
        [{"cmd": "ls"}, {"input": "not json"}],
    )
    assert step["observation"]["results"] == [{"source_call_id": name, "content": f"Result {name}"} for name in "ab"]
    assert (trajectory["final_metrics"]["total_cost_usd"], len(trajectory["subagent_trajectories"])) == (
        2 * CHAT.cost_usd,
        1,
    )


def test_content_that_was_not_kept_is_named_with_its_setting(start, provider):
    gateway, provider.script = start(bodies=None), CHAT.script
    for setting, value in [("log_input_output", False), ("max_logged_body_bytes", 10), ("sampling_rate", 0)]:
        gateway.set_logging(**{"log_input_output": True, setting: value})
        call = gateway.row(CHAT.call(gateway, headers={"x-correlation-id": setting}))["request_id"]
        done = gateway.run("export", "--run", setting, "-o", "run.cfr")
        assert (done.returncode, call in done.stderr, f"`{setting}`" in done.stderr) == (1, True, True)
    assert not (gateway.folder / "run.cfr").exists()


def steps_of(*exchanges):
    calls = [
        CapturedCall(record(str(n)), *(json.dumps(side).encode for side in pair)) for n, pair in enumerate(exchanges)
    ]
    return build_trajectory(CapturedRun(calls), "run")["steps"]


def test_a_tool_call_id_that_is_used_again_gets_its_own_result():
    asked = {"role": "assistant", "tool_calls": [{"id": "call_0", "function": {"name": "bash", "arguments": "{}"}}]}
    history = [
        *HELLO,
        *(each for text in "ab" for each in (asked, {"role": "tool", "tool_call_id": "call_0", "content": text})),
    ]
    steps = steps_of(*(({"messages": history[:end]}, {"choices": [{"message": asked}]}) for end in (1, 3, 5)))
    assert observations({"steps": steps}) == ["a", "b"]


def test_a_user_may_say_the_same_again():
    steps = steps_of(*[({"input": "Go on", "previous_response_id": "earlier"}, response())] * 2)
    assert [step["message"] for step in steps] == ["Go on", "Hi there"] * 2
