"""Whole installs, with real servers before and after."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from counterfoil.store.database import lock_records
from tests.support.budgets import spend_of
from tests.support.gateway import ADMIN_KEY, Gateway, config_for, eventually
from tests.support.harbor import harbor_env, write_task
from tests.support.people import add_member
from tests.support.runs import ended, packed, submit, upload
from tests.support.samples import CHAT
from tests.support.sinks import database_of, query

WAITING = "[runs]\nserve_runs_jobs = false\n"
WORKING = "[runs]\nworker_timeout_seconds = 1\n"


def succeeds(gateway, *args):
    done = gateway.run(*map(str, args))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def say(gateway, key, text):
    reply = CHAT.call(gateway, key, messages=[{"role": "user", "content": text}])
    return reply.raise_for_status().headers["x-request-id"]


def kept_by_an_auditor(gateway, folder):
    (folder / "kept.txt").write_text(gateway.http.get("/api/ledger/checkpoint").text)
    return "--key", gateway.http.get("/api/ledger/key").text.strip(), "--checkpoint", folder / "kept.txt"


def calls_of(gateway):
    with closing(database_of(gateway)) as database:
        return dict(query(database, "SELECT request_id, outcome FROM usage_records WHERE model IS NOT NULL"))


@pytest.mark.parametrize("from_sqlite", [True, False], ids=["sqlite to postgresql", "postgresql to sqlite"])
def test_a_backup_under_load_restores_to_a_working_install(from_sqlite, start, provider, postgres, tmp_path):
    provider.script = CHAT.script
    old = start(extra=WAITING, env=harbor_env(), database_url=None if from_sqlite else postgres.new_database(True))
    key = old.new_key("app", budget_usd=5, tags=["blue"])
    first = say(old, key, "Wie heißt das Zebra?")
    # A task without its instruction fails for that reason only if its order and its archive have come along.
    (write_task(tmp_path / "task") / "instruction.md").unlink()
    job = submit(old, upload(old, packed(tmp_path / "task")))
    kept, answered, enough = kept_by_an_auditor(old, tmp_path), [], threading.Event()

    def load():
        while not enough.wait(0.01):
            answered.append(say(old, key, f"number {len(answered)}"))

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(load) for _ in range(2)]
        try:
            eventually(lambda: len(answered) > 20)
            before = answered.copy()
            said = succeeds(old, "backup", file := tmp_path / "all.backup")
        finally:
            enough.set()
    assert [caller.result() for caller in callers] and len(answered) > len(before)
    assert file.stat().st_mode & 0o777 == 0o600
    assert "does not contain the config file or the secret" in said
    old.stop(signal.SIGKILL)

    env = harbor_env() | {"COUNTERFOIL_DATABASE_URL": postgres.new_database() if from_sqlite else None}
    new = Gateway(tmp_path / "new", config_for(provider.url, WORKING), env=env | {"COUNTERFOIL_ADMIN_KEY": None})
    assert "Intact" in succeeds(new, "restore", file)
    calls = calls_of(new)
    assert {calls.get(request_id) for request_id in before} == {"success"}
    assert "signing key is missing" in new.run("serve", "--port", "0").stderr
    shutil.copy(old.data_dir / "secret", new.data_dir)

    with new:
        last = say(new, key, "Ein Okapi")
        assert spend_of(new, "app", len(calls) + 1)["total_spend_usd"] >= CHAT.cost_usd * (len(before) + 2)
        assert [new.rows(1, content=word)[0]["request_id"] for word in ("HEISST zeb", "okapi")] == [first, last]
        new.http.post("/api/workspaces", json={"name": "later"}).raise_for_status()
        new.new_key("later", member=add_member(new, "later", workspace="later"))
        assert "instruction.md" in ended(new, job)["error"]
        succeeds(new, "erase", "--call", first)
        new.rows(0, content="zebra")
    succeeds(new, "ledger", "rotate-key")
    assert "Intact" in succeeds(new, "verify", *kept)


def test_a_move_waits_for_no_server_takes_the_journal_along_and_changes_nothing(start, provider, postgres, tmp_path):
    provider.script = CHAT.script
    old, to = start(), postgres.new_database()
    written = say(old, ADMIN_KEY, "a walrus")
    kept = kept_by_an_auditor(old, tmp_path)
    source = f"sqlite:///{old.data_dir}/counterfoil.db"
    refused = old.run("move", "--to", to, "--data-dir", "elsewhere", "--database-url", source)
    assert (refused.returncode, "is in use. Stop its server" in refused.stderr) == (1, True)

    with closing(database_of(old)) as database, database.write() as connection:
        lock_records(connection)
        only_in_the_journal = say(old, ADMIN_KEY, "a narwhal")
        succeeds(old, "backup", "locked.backup")
        old.stop(signal.SIGKILL)

    def files():
        return {path: path.read_bytes() for path in old.data_dir.rglob("*") if path.is_file()}

    before = files()
    assert "Intact" in succeeds(old, "move", "--to", to)
    assert "is not empty" in old.run("move", "--to", to).stderr
    assert "must be SQLite" in old.run("move", "--to", to, "--database-url", to).stderr
    assert "--to: must look like" in old.run("move", "--to", "sqlite:///other.db").stderr
    assert files() == before
    assert calls_of(old) == {written: "success"}
    assert "has no journal" in old.run("backup", "bare.backup", "--database-url", to, "--data-dir", "elsewhere").stderr

    restored, moved = Gateway(tmp_path / "restored"), Gateway(tmp_path, env={"COUNTERFOIL_DATABASE_URL": to})
    succeeds(restored, "restore", tmp_path / "locked.backup")
    assert calls_of(restored) == calls_of(moved) == {written: "success", only_in_the_journal: "success"}
    with moved:
        say(moved, ADMIN_KEY, "a beluga")
        spend_of(moved, "admin", 3)
        assert moved.rows(1, content="narwhal")[0]["request_id"] == only_in_the_journal
        assert "Intact" in succeeds(moved, "verify", *kept)
