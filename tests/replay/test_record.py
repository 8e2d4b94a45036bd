import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from tests.support.budgets import MODELS, uses_its_limit
from tests.support.gateway import ADMIN_KEY, COMMAND, PROVIDER_KEY
from tests.support.people import bearer
from tests.support.recording import CALLER, Studio, asks
from tests.support.records import prose
from tests.support.samples import CHAT, HELLO, MESSAGES, chunk, completion
from tests.support.sinks import everything_kept

LOGIN = "made-up-login-token-5d0c7e19"
BY_LOGIN = '[providers.own]\nbase_url = "{}"\nauth = "client"\n[models."claude-*"]\nproviders = ["own"]'


@pytest.fixture
def studio(provider, tmp_path):
    return Studio(tmp_path, provider, MODELS)


@pytest.mark.parametrize("streams", [False, True])
def test_a_recording_masks_secrets_and_still_replays(provider, tmp_path, streams):
    studio = Studio(tmp_path, provider, MODELS)
    config = tmp_path / "counterfoil.toml"
    config.write_text(config.read_text().replace("[logging]", '[logging]\nsensitive_keys = "card number"'))
    token = "ghp_canary7zq4xw9Ab1Cd2Ef3Gh4"
    if streams:
        provider.streams([chunk({"content": token[:9]}), chunk({"content": token[9:]}), chunk({}, "stop")])
    else:
        provider.replies(completion(text=token))
    calls = [asks(CHAT, f"GITHUB={token}\ncard number: 4000 0005", stream=streams)]
    assert studio.record(calls, "--no-mask").statuses == [200]
    assert token in (tmp_path / "run.cfr").read_text()
    assert studio.run("export", "run.cfr", "-o", "exported.cfr").returncode == 0
    assert studio.record(calls).statuses == [200]
    assert "4000 0005" not in (tmp_path / "run.cfr").read_text()
    config.unlink()
    for file in ("run.cfr", "exported.cfr"):
        assert "7zq4xw9" not in (tmp_path / file).read_text()
        replayed = studio.replay(calls, file=file)
        assert (replayed.returncode, "ghp***3Gh4" in str(replayed.replies)) == (0, True), replayed.stderr


def test_it_prints_a_receipt_and_leaves_a_recording_with_no_credential(studio, provider):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 50}}
    provider.script = lambda each: (
        each.reply(completion(usage, text=PROVIDER_KEY)) if "chat" in each.path else MESSAGES.script(each)
    )
    pasted = "My key is $KEY, and my password=hunter2hunter2"
    done = studio.record([asks(CHAT, pasted), asks(MESSAGES, stream=True)], "--budget", "2")
    assert (done.returncode, done.statuses) == (0, [200, 200])
    assert [line.split() for line in done.stderr.splitlines()[1:5]] == [
        ["MODEL", "CALLS", "IN", "CACHED", "OUT", "COST"],
        ["claude-haiku-4-5", "1", "100", "0%", "20", "$0.0002"],
        ["gpt-4o-mini", "1", "100", "50%", "20", "$0.00002325"],
        ["Total", "2", "200", "25%", "40", "$0.00022325"],
    ]
    assert provider.received[0].headers["authorization"] == f"Bearer {PROVIDER_KEY}"
    kept = (studio.folder / "run.cfr").read_text()
    assert (PROVIDER_KEY in kept, bool(re.search("sk-[0-9a-f]{8}|authorization", kept)), "hunter2hunter2" in kept) == (
        False,
        False,
        False,
    )
    assert "gpt-4o-mini" in studio.run("logs", "run.cfr").stdout
    assert "[assistant]\n  Hi there" in studio.run("logs", "run.cfr", "last").stdout
    assert not studio.data_dir.exists()


def test_the_command_gets_our_address_and_never_a_real_key(studio):
    script = "import json, os; print(json.dumps(dict(os.environ)))"
    secrets = {"OTHER": f"Bearer {PROVIDER_KEY}", "ANTHROPIC_AUTH_TOKEN": LOGIN, "OPENROUTER_API_KEY": LOGIN}
    done = studio.run(
        "record",
        "-o",
        "run.cfr",
        "--",
        sys.executable,
        "-c",
        script,
        env=secrets | {"http_proxy": "http://127.0.0.1:9"},
    )
    env = json.loads(done.stdout)
    assert [secret for secret in (PROVIDER_KEY, LOGIN, ADMIN_KEY) if secret in done.stdout] == []
    assert (env["OPENAI_BASE_URL"], env["OPENAI_API_KEY"]) == (
        f"{env['ANTHROPIC_BASE_URL']}/v1",
        env["ANTHROPIC_API_KEY"],
    )
    assert (env["NO_PROXY"], "no call came through" in done.stderr) == ("127.0.0.1", True)


def test_the_secrets_of_a_providers_headers_and_query_reach_neither_the_command_nor_the_recording(provider, tmp_path):
    secrets = {"TEAM": "made-up-header-71b0", "CODE": "made-up/query+93c4"}
    table = f'[providers.own]\nbase_url = "{provider.url}"\n'
    studio = Studio(tmp_path, provider, table + 'headers_env = { X-Team = "TEAM" }\nquery_env = { code = "CODE" }')
    studio.env |= secrets
    provider.replies(CHAT.reply)
    assert studio.record([asks(CHAT, " ".join(secrets.values()))]).statuses == [200]
    seen = (studio.folder / "run.cfr").read_text() + studio.run("record", "-o", "env.cfr", "--", "env").stdout
    assert "CODE=" in seen and [secret for secret in secrets.values() if secret in seen] == []


def test_a_replay_withholds_the_keys_that_it_has_no_use_for(studio):
    studio.run("record", "-o", "run.cfr", "--", "true")
    done = studio.run("replay", "run.cfr", "--", "env", env={"OPENAI_API_KEY": LOGIN, "COPY": LOGIN})
    assert ("COPY=" in done.stdout, PROVIDER_KEY in done.stdout, LOGIN in done.stdout) == (True, False, False)


def test_the_cap_is_strict_and_a_stranger_spends_nothing(studio, provider):
    provider.script = uses_its_limit
    dime = {"path": CHAT.path, "body": {"model": "dime", "messages": HELLO, "max_tokens": 1000}}
    calls = [[dime] * 12, dime | {"headers": bearer("guess")}]
    done = studio.record(calls, "--budget", "0.5")
    assert (sorted(done.statuses), len(provider.received)) == ([200] * 5 + [401] + [429] * 7, 5)
    assert "Budget: $0.50 of $0.50 used.\n7 calls refused." in done.stderr
    assert sorted(studio.replay(calls[:1]).statuses) == [200] * 5 + [429] * 7


def test_a_long_conversation_of_streams_makes_a_small_file(studio, provider):
    words = prose(1500, 0).split()
    provider.streams([*(chunk({"content": f" {word}"}) for word in words), *CHAT.events[-3:]])
    turns = [{"role": "user", "content": prose(2000, turn)} for turn in range(60)]
    done = studio.record([asks(CHAT, messages=turns[: turn + 1], stream=True) for turn in range(60)])
    traffic = sum(len(each.body) for each in provider.received) + sum(len(body) for _, body in done.replies)
    assert (studio.folder / "run.cfr").stat().st_size < traffic / 12


def test_the_exit_status_passes_through_and_an_empty_run_replaces_nothing(studio, provider):
    provider.script = CHAT.script
    studio.record([asks(CHAT)])
    before = (studio.folder / "run.cfr").read_bytes()
    assert [
        studio.run("record", "-o", "run.cfr", "--", "sh", "-c", script).returncode
        for script in ("exit 7", "kill -9 $$")
    ] == [7, 137]
    assert ((studio.folder / "run.cfr").read_bytes(), list(studio.folder.glob(".run*"))) == (before, [])


WAITS = """
import signal, subprocess, sys, time
subprocess.run(sys.argv[2:], input=sys.argv[1].encode(), stdout=subprocess.DEVNULL)
caught = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: caught.append(number))
print("ready", sys.stdin.isatty(), flush=True)
while not caught:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(40 + sum(caught))
"""


@pytest.mark.parametrize("how", ["Ctrl-C", signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_reaches_the_command_once_and_the_recording_is_usable(studio, provider, how):
    provider.script = CHAT.script
    ours, theirs = pty.openpty()
    command = [COMMAND, "record", "-o", "run.cfr", "--", sys.executable, "-c", WAITS, json.dumps([asks(CHAT)]), *CALLER]
    in_a_terminal = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
    process = subprocess.Popen(
        [*in_a_terminal, *command] if how == "Ctrl-C" else command,
        cwd=studio.folder,
        env=studio.env,
        stdin=theirs,
        stdout=theirs,
        start_new_session=how != "Ctrl-C",
    )
    with os.fdopen(ours, "rb") as terminal:
        assert terminal.readline().split() == [b"ready", b"True"]
        if how == "Ctrl-C":
            os.write(ours, b"\x03")
        else:
            (os.killpg if how == signal.SIGKILL else os.kill)(process.pid, how)
        assert process.wait(60) == {"Ctrl-C": 42, signal.SIGINT: 42, signal.SIGTERM: 55, signal.SIGKILL: -9}[how]
    os.close(theirs)
    again = studio.replay([asks(CHAT)])
    assert (again.returncode, again.statuses, "no last line" in again.stderr) == (0, [200], how == signal.SIGKILL)


def test_bad_input_is_one_line_and_the_command_never_starts(studio):
    (studio.folder / "newer.cfr").write_text('{"format": "counterfoil-recording", "version": 3}\n')
    reasons = {
        "record -o run.cfr --budget abc": "--budget",
        "record -o absent/run.cfr": "cannot be written",
        "record -o counterfoil.toml": "is not a recording",
        "record -o run.cfr -- no-such-program": "command not found",
        "replay absent.cfr": "cannot be read",
        "replay newer.cfr": "version 3",
        "replay counterfoil.toml": "is not a recording",
        "replay newer.cfr --live": "--out",
    }
    for arguments, reason in reasons.items():
        done = studio.run(*arguments.split(), *[] if " -- " in arguments else ["--"], "echo", "started")
        assert (done.returncode, done.stdout, done.stderr.count("\n"), reason in done.stderr) == (1, "", 1, True), done
    assert not list(studio.folder.glob("*run.cfr*"))


def test_a_subscription_passes_through_and_its_cost_is_notional(studio, provider):
    provider.script = MESSAGES.script
    call = asks(MESSAGES, f"I am {LOGIN}") | {"headers": bearer(LOGIN)}
    done = studio.record([call], "--subscription", "--upstream", provider.url, "--budget", "1")
    assert (provider.received[0].headers["authorization"], "x-api-key" in provider.received[0].headers) == (
        f"Bearer {LOGIN}",
        False,
    )
    assert ("$0.0002 notional" in done.stderr, LOGIN in (studio.folder / "run.cfr").read_text()) == (True, False)
    assert studio.replay([call]).replies == done.replies


def test_a_server_keeps_notional_cost_apart_from_what_is_billed(start, provider, database_url):
    gateway = start(extra=BY_LOGIN.format(provider.url), database_url=database_url)
    key = gateway.new_key("dana", budget_usd=0.01)
    provider.script = MESSAGES.script
    said = [{"role": "user", "content": LOGIN}]
    row = gateway.row(MESSAGES.call(gateway, LOGIN, {"x-counterfoil-key": key}, messages=said, max_tokens=60_000))
    assert (row["cost_usd"], row["notional_cost_usd"], provider.received[0].json["max_tokens"]) == (0, 0.0002, 60_000)
    assert (provider.received[0].headers["authorization"], key in str(provider.received[0].headers)) == (
        f"Bearer {LOGIN}",
        False,
    )
    provider.script = CHAT.script
    gateway.row(CHAT.call(gateway, LOGIN, {"x-counterfoil-key": key}))
    assert provider.received[1].headers["authorization"] == f"Bearer {PROVIDER_KEY}"
    summary = gateway.http.get("/api/logs/usage-stats").json()["summary"]
    assert (summary["total_cost"], summary["notional_cost_usd"]) == (CHAT.cost_usd, 0.0002)
    assert gateway.http.get("/api/api-keys/spend/summary").json()[1]["total_spend_usd"] == CHAT.cost_usd
    assert LOGIN.encode() not in everything_kept(gateway)
