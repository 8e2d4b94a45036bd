import json
import re

from tests.support.people import PASSWORD, bearer, log_in
from tests.support.samples import CHAT


def test_a_running_server_follows_the_command_line(any_gateway, provider):
    provider.script = CHAT.script
    key = any_gateway.run("keys", "create", "from-shell").stdout.strip()
    assert CHAT.call(any_gateway, key).status_code == 200
    assert [key["name"] for key in json.loads(any_gateway.run("keys", "--json").stdout)] == ["admin", "from-shell"]
    assert any_gateway.run("keys", "revoke", "from-shell").returncode == 0
    assert CHAT.call(any_gateway, key).status_code == 401


def test_limits_are_set_changed_and_taken_away(gateway, provider):
    def listed():
        return next(key for key in json.loads(gateway.run("keys", "list", "--json").stdout) if key["name"] == "nightly")

    provider.script = CHAT.script
    limits = ["--budget", "5", "--period", "daily", "--run-budget", "0.5", "--rpm", "60", "--models", "gpt-*, o3"]
    key = gateway.run("keys", "create", "nightly", "--tags", "ci", *limits).stdout.strip()
    gateway.row(CHAT.call(gateway, key))
    assert re.search(
        r"nightly +1 +0 +\$0.000027 +\$0.000027 +\$4.999973 +\$5.00 daily", gateway.run("keys", "spend").stdout
    )
    assert "$5.00 daily, $0.50 a run" in gateway.run("keys", "update", "nightly", "--rpm", "none").stdout
    assert [listed()[field] for field in ("rate_limit_rpm", "allowed_models", "tags")] == [
        None,
        ["gpt-*", "o3"],
        ["ci"],
    ]
    gateway.run("keys", "stop", "nightly")
    assert CHAT.call(gateway, key).status_code == 401
    gateway.run("keys", "resume", "nightly")
    gateway.run("keys", "reset", "nightly")
    key = gateway.run("keys", "rotate", "nightly").stdout.strip()
    assert CHAT.call(gateway, key).headers["x-budget-remaining-usd"] == "0.499973"


def test_the_mcp_servers_of_a_key_are_set_and_changed(gateway):
    def allowed_after(command, *options):
        return json.loads(gateway.run("keys", command, "tools", "--json", *options).stdout)["allowed_mcp_servers"]

    assert allowed_after("create", "--mcp-servers", "docs, time") == ["docs", "time"]
    assert allowed_after("update", "--rpm", "5") == ["docs", "time"]
    assert allowed_after("update", "--mcp-servers", "none") == []
    assert allowed_after("update", "--mcp-servers", "all") is None


def test_a_bad_option_is_named(gateway):
    done = gateway.run("keys", "create", "bad", "--budget", "lots")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("counterfoil: --budget: ")


def test_members_workspaces_and_runs(gateway, provider):
    provider.script = CHAT.script
    assert gateway.run("workspaces", "create", "research", "--budget", "100").returncode == 0
    made = gateway.run("members", "create", "shell", "--workspace", "research", "--password", stdin=f"{PASSWORD}\r\n")
    assert re.search(r"shell +member +research +active +set", made.stdout)
    assert log_in(gateway, "shell").status_code == 200
    key = gateway.run("keys", "create", "of-shell", "--member", "shell").stdout.strip()
    gateway.run("runs", "stop", "runaway")
    assert "runaway" in gateway.run("runs", "stopped").stdout
    assert CHAT.call(gateway, key, {"x-correlation-id": "runaway"}).status_code == 403
    gateway.run("runs", "resume", "runaway")
    assert CHAT.call(gateway, key, {"x-correlation-id": "runaway"}).status_code == 200
    gateway.http.get("/api/ledger/checkpoint")  # which waits for the journal
    assert re.search(r"research .*\$99\.999973", gateway.run("workspaces", "spend").stdout)
    gateway.run("members", "deactivate", "shell")
    assert CHAT.call(gateway, key).status_code == 401


def test_admin_access_is_regained_on_the_server(start):
    gateway = start()
    gateway.run("members", "deactivate", "admin")
    assert gateway.http.get("/api/members").status_code == 401
    key = gateway.run("recover-admin").stdout.strip()
    assert gateway.http.get("/api/auth/me", headers=bearer(key)).json()["role"] == "admin"


def test_an_option_before_its_subcommand_is_not_ignored(gateway):
    done = gateway.run("keys", "--data-dir", "elsewhere", "create", "misplaced")
    assert (done.returncode, done.stderr) == (1, "counterfoil: --data-dir: must come after `create`.\n")
