"""`foxy-audit`, the client of the wire format's makers, against our server."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

APPLICATION = """
import sys, time
from foxy_audit import FoxyClient, FoxyPolicyBlocked

client = FoxyClient(desktop_ping=False, audit_required=True)

@client.audit(policy="hipaa", agent="my-model")
def ask(prompt):
    return "Noted."

for number in range(12):
    ask(f"Question {number}")
for system_id in sys.argv[1:]:
    client.audit(policy="default", system_id=system_id)(str)("Whose is this?")
for _ in range(200):
    try:
        ask("My SSN is 536-90-4399.")
    except FoxyPolicyBlocked:
        sys.exit()
    time.sleep(0.1)
sys.exit("It was never blocked.")
"""


def test_it_delivers_obeys_the_workspace_and_explains_our_export(team, tmp_path):
    team.as_admin("PUT", "/v1/policies", {"sdk_enforcement": "block"})
    live, retired = (team.as_admin("POST", "/v1/systems", {"name": name}).json()["id"] for name in "ab")
    team.as_admin("DELETE", f"/v1/systems/{retired}")
    spool = tmp_path / "spool.sqlite3"
    settings = {"API_KEY": team.key, "BACKEND_URL": team.gateway.url, "SPOOL_PATH": spool, "COMMITMENT_KEY": "ck"}
    env = {"HOME": tmp_path, **{f"FOXY_{name}": value for name, value in settings.items()}}

    def run(*command):
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-c", APPLICATION, retired, live)
    with closing(sqlite3.connect(spool)) as connection:
        assert connection.execute("SELECT count(*) FROM spool_events").fetchone() == (0,)
    rows = (export := team.export())["logs"]
    assert [row["client_seq"] for row in rows] == list(range(1, len(rows) + 1))
    assert [row["event_metadata"].get("system_id") for row in rows[12:14]] == [None, live]
    assert rows[-1]["event_metadata"]["decision"] == "blocked_by_org_policy"

    (tmp_path / "export.json").write_text(json.dumps(export))
    (tmp_path / "prompt.txt").write_text("My SSN is 536-90-4399.")
    options = "--event-id", rows[-1]["event_id"], "--export", "export.json", "--prompt-file", "prompt.txt", "--json"
    explained = json.loads(run(Path(sys.executable).with_name("foxy"), "explain", *options))
    assert (explained["status"], explained["commitment_verified"]) == ("explained", True)
