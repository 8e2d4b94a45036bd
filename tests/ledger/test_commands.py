"""`counterfoil verify`, `ledger` and `export`, and the signing key, on a real install."""

import os
import pty
import re
import signal
import sqlite3
import subprocess

import pytest

from tests.support.gateway import COMMAND, eventually
from tests.support.ledger import by_hand
from tests.support.people import bearer, code_of
from tests.support.provider import Provider
from tests.support.samples import CHAT
from tests.support.sinks import database_of, everything_kept

SECRET = "made-up-install-secret-b81d44c07a9e"


def keep(gateway):
    for name in ("key", "checkpoint"):
        (gateway.folder / name).write_bytes(gateway.http.get(f"/api/ledger/{name}").content)
    return "--key", "key", "--checkpoint", "checkpoint"


def test_an_auditor_checks_a_database_and_a_bundle(start, provider, database_url):
    gateway, provider.script = start(database_url=database_url), CHAT.script
    calls = [CHAT.call(gateway, headers={"x-correlation-id": f"run-{n % 2}"}).headers["x-request-id"] for n in range(4)]
    kept = keep(gateway)
    assert gateway.run("ledger", "checkpoint").stdout == (gateway.folder / "checkpoint").read_text()
    assert gateway.http.post("/api/logs/erase", json={"request_id": calls[0]}).is_success
    exported = gateway.run("export", "--run", "run-0", "--bodies", "--checkpoint", "checkpoint", "-o", "run.bundle")
    assert exported.stderr == "Wrote 2 records to run.bundle.\n"
    (gateway.folder / "all.bundle").write_bytes(gateway.http.get("/api/ledger/bundle").content)
    for subject in ([], ["run.bundle"], ["all.bundle"]):
        done = gateway.run("verify", *subject, *kept)
        assert done.returncode == 0, done
        assert re.search(r"Entry 8, \S+: erasure by admin removed the content of 1 record \(entries 3\)", done.stdout)
        assert "The first 7 entries are those of the saved checkpoint." in done.stdout
    assert "no rollback" in gateway.run("verify", "--database-url", database_url).stdout
    by_hand(database_of(gateway), "UPDATE usage_records SET cost = 1 WHERE id > 5")
    done = gateway.run("verify", "--key", (gateway.folder / "key").read_text())
    assert (done.returncode, done.stdout) == (
        1,
        f"TAMPERED. Entry 5 (request {calls[2]}): its usage record was changed.\n",
    )


def test_what_cannot_be_checked_exits_with_2_and_the_reason(start):
    gateway = start()
    keep(gateway)
    bundle, folder = gateway.http.get("/api/ledger/bundle").content, gateway.folder
    gateway.stop()
    database = (gateway.data_dir / "counterfoil.db").read_bytes()
    files = {"empty": b"", "cut": bundle[:-16], "csv": b"a,b\n1,2\n", "deep": b"[" * 10**6, "half": database[:50_000]}
    files["newer"] = bundle.replace(b'"version":2', b'"version":3')
    for name, content in files.items():
        (folder / name).write_bytes(content)
    sqlite3.connect(folder / "foreign").execute("CREATE TABLE other (id)").connection.close()
    reasons = {
        "empty": "is empty",
        "cut": "cut short",
        "csv": "neither an evidence bundle",
        "deep": "neither an evidence bundle",
        "newer": "version 3",
        "absent": "No such file",
        "data": "--data-dir",
        "cut --data-dir data": "either",
        "--data-dir home": "no database",
        "--database-url sqlite:///empty": "is empty",
        "--database-url sqlite:///foreign": "not a Counterfoil database",
        "--database-url sqlite:///csv": "not a database",
        "--database-url sqlite:///half": "malformed",
        "--checkpoint empty": "is empty",
        "--checkpoint key": "not a signed checkpoint",
        "--key checkpoint": "not a verifier key",
        f"--key {SECRET}": "is no key",
    }
    for arguments, reason in reasons.items():
        done = gateway.run("verify", *arguments.split())
        assert (done.returncode, done.stdout, reason in done.stderr, SECRET in done.stderr) == (2, "", True, False), (
            done
        )
    assert {name: (folder / name).read_bytes() for name in files} == files


def test_a_terminal_shows_a_progress_bar(gateway):
    ours, theirs = pty.openpty()
    subprocess.run([COMMAND, "verify"], env=gateway.env | {"TERM": "xterm"}, stderr=theirs, check=True, timeout=120)
    assert b"Verifying" in os.read(ours, 4096)
    for end in (ours, theirs):
        os.close(end)


def test_a_lost_key_is_an_error_until_it_is_rotated(start):
    gateway = start()
    old = keep(gateway)
    secret = gateway.data_dir / "secret"
    assert secret.stat().st_mode & 0o077 == 0
    gateway.stop()
    secret.unlink()
    for command, env in [
        ("serve --port 0", {}),
        ("ledger checkpoint", {}),
        ("serve --port 0", {"COUNTERFOIL_SECRET": SECRET}),
    ]:
        done = gateway.run(*command.split(), env=env)
        assert (done.returncode, "ledger rotate-key" in done.stderr, secret.exists()) == (1, True, False)
    new_key = gateway.run("ledger", "rotate-key").stdout.strip()
    gateway.start()
    assert gateway.http.get("/api/ledger/key").text == new_key != (old_key := (gateway.folder / "key").read_text())
    load, rotation = (
        row["log_metadata"] for row in gateway.http.get("/api/logs?log_type=audit&limit=2").json()["items"]
    )
    assert rotation["changes"] == [{"field": "verifier_key", "from": old_key, "to": new_key}]
    assert load["changes"][0]["field"] == "install_secret"
    done = gateway.run("verify", *old)
    assert (done.returncode, f"The key is now {new_key}" in done.stdout) == (0, True)
    gateway.run("export", "-o", "all.bundle")
    assert gateway.run("verify", "all.bundle", "--key", new_key, "--checkpoint", "checkpoint").returncode == 0
    gateway.run("ledger", "rotate-key")
    assert code_of(gateway.http.get("/api/ledger/checkpoint")) == (503, "signing_key_changed")
    assert len(list(gateway.data_dir.glob("secret*"))) == 2


def test_a_secret_from_the_environment_is_kept_nowhere(start, provider):
    gateway, provider.script = start(env={"COUNTERFOIL_SECRET": SECRET}), CHAT.script
    gateway.row(CHAT.call(gateway, messages=[{"role": "user", "content": SECRET}]))
    assert "Set it to the new secret" in gateway.run("ledger", "rotate-key").stderr
    assert SECRET.encode() not in everything_kept(gateway)


def test_checkpoints_are_published_on_a_timer_and_at_the_end(start, provider):
    provider.script = CHAT.script
    with Provider() as receiver:
        receiver.replies({}, status=500)
        extra = (
            f'[ledger]\npublish_folder = "out/side"\npublish_url = "{receiver.origin}/hidden"\npublish_seconds = 0.2'
        )
        gateway = start(extra=extra)
        CHAT.call(gateway)
        note = gateway.http.get("/api/ledger/checkpoint").content
        eventually(lambda: [each.body for each in receiver.received].count(note) > 1)
        receiver.replies({})
        CHAT.call(gateway)
        gateway.stop(signal.SIGTERM)
    published = sorted((gateway.folder / "out/side").iterdir())
    assert [path.read_bytes() for path in published[-2:]] == [note, receiver.received[-1].body]
    assert "The first 5 entries are those of" in gateway.run("verify", "--checkpoint", published[-1]).stdout
    assert ("status 500" in gateway.output, "hidden" in gateway.output) == (True, False)


def test_the_server_signs_nothing_once_its_ledger_was_rolled_back(start, provider):
    gateway, provider.script = start(), CHAT.script
    with sqlite3.connect(gateway.data_dir / "counterfoil.db") as raw:
        head = raw.execute("SELECT size, peaks FROM ledger_head").fetchone()
        CHAT.call(gateway)
        assert gateway.http.get("/api/ledger/checkpoint").is_success
        raw.execute("UPDATE ledger_head SET size = ?, peaks = ?", head)
    raw.close()
    assert code_of(gateway.http.get("/api/ledger/checkpoint")) == (500, "ledger_broken")
    assert not gateway.http.get("/api/logs/audit/verify-integrity").json()["valid"]


def test_a_key_gets_receipts_for_its_own_calls_even_after_a_clean_up(start, provider):
    gateway, provider.script = start(), CHAT.script
    mine, other = gateway.new_key("mine"), gateway.new_key("other")
    path = f"/api/logs/{CHAT.call(gateway, mine).headers['x-request-id']}/receipt"
    before = gateway.http.get(path, headers=bearer(mine)).json()
    assert code_of(gateway.http.get(path, headers=bearer(other))) == (404, "log_not_found")
    gateway.http.delete("/api/logs/cleanup?older_than_days=0")
    after = gateway.http.get(path, headers=bearer(mine)).json()
    assert (after["leaf"], after["parts"]) == (before["leaf"], before["parts"] | {"row": None, "content": None})


@pytest.mark.parametrize("query", ["", "from=0", "from=x", "from=99999999999", "from=2&to=1", "from=1&to=99999999999"])
def test_a_consistency_proof_needs_sizes_that_the_ledger_has_had(gateway, query):
    assert code_of(gateway.http.get(f"/api/ledger/consistency?{query}")) == (422, "invalid_request")
