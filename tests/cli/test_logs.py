import json
import subprocess

from tests.support.gateway import COMMAND
from tests.support.samples import CHAT, MESSAGES, completion, message


def test_calls_are_listed_as_a_table_or_as_json(gateway, provider):
    provider.script = CHAT.script
    row = gateway.row(CHAT.call(gateway, headers={"x-correlation-id": "listed"}))
    heading, line = gateway.run("logs", "--correlation-id", "listed").stdout.splitlines()
    assert heading.split()[2:5] == ["REQUEST", "KEY", "MODEL"]
    assert line.split()[2:9] == [row["request_id"], "admin", "gpt-4o-mini", "200", "100", "20", "$0.000027"]
    (listed,) = json.loads(gateway.run("logs", "--correlation-id", "listed", "--json").stdout)
    assert listed.items() <= row.items()


def test_one_call_reads_as_a_conversation(gateway, provider):
    provider.replies(message(content=[{"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}]))
    row = gateway.row(MESSAGES.call(gateway, system="Be brief."))
    shown = gateway.run("logs", row["request_id"]).stdout
    places = [shown.index(text) for text in ("$0.0002", "[system]\n  Be brief.", "[user]\n  Hello", "weather", "Oslo")]
    assert places == sorted(places)


def test_a_models_text_cannot_command_the_terminal(gateway, provider):
    provider.replies(completion(text="\x1b[2J[bold]hi"))
    gateway.row(CHAT.call(gateway))
    assert "  \\x1b[2J[bold]hi" in gateway.run("logs", "last").stdout


def test_following_prints_calls_as_they_end(gateway, provider):
    provider.script = CHAT.script
    first = gateway.row(CHAT.call(gateway, model="followed"))
    command = [COMMAND, "logs", "--follow", "--json", "--model", "followed"]
    with subprocess.Popen(command, env=gateway.env, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["request_id"] == first["request_id"]
            second = CHAT.call(gateway, model="followed")
            assert json.loads(follower.stdout.readline())["request_id"] == second.headers["x-request-id"]
        finally:
            follower.terminate()


def test_a_missing_database_is_explained_and_not_made(gateway, tmp_path):
    done = gateway.run("logs", "--data-dir", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "There is no database" in done.stderr
