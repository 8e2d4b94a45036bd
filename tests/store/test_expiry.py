"""Money outlives logs, an incomplete answer says so, and nothing expires unasked."""

import json
import os
import pty
import runpy
import subprocess
from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations

from counterfoil.admin.settings import SettingsService
from counterfoil.billing.usage import UsageQuery, UsageService
from counterfoil.core.clock import DAY_US, iso, now_us
from counterfoil.logs.retention import RetentionService
from counterfoil.records.record import Labels
from counterfoil.store import migrations
from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.logs.gaps import HEADER, gap_in_logs, gap_in_usage
from tests.support.gateway import COMMAND, Gateway, config_for, eventually
from tests.support.people import bearer, code_of
from tests.support.records import bodies, operator, record, write
from tests.support.sinks import database_of, query

LOGGING = "/api/config/server/logging"


def call(name, days, run="old", **fields):
    moment, labels = now_us() - days * DAY_US, Labels(run, "0" * 32)
    return record(name, timestamp_us=moment, labels=labels, bodies=bodies({"text": name}), **fields)


def history():
    """Five calls of 40 days ago, one of which belongs to a run that went on today, and a new run."""
    old = [call(f"old-{number}", 40) for number in range(4)]
    return [*old, call("first", 40, "long"), call("second", 0, "long"), call("third", 0, "new")]


def with_history(gateway):
    database = database_of(gateway)
    write(database, history())
    database.close()
    return gateway


def since(days):
    return f"start_date={iso(now_us() - days * DAY_US)}"


def missing(gateway, url, **options):
    """What the header says is missing. A JSON object must say the same."""
    reply = gateway.http.get(url, **options).raise_for_status()
    part = reply.headers.get(HEADER, "").partition(";")[0] or None
    if reply.headers["content-type"] == "application/json" and isinstance(reply.json(), dict):
        assert reply.json().get("incomplete", {}).get("missing") == part
    return part


def count(gateway, table="request_logs"):
    database = database_of(gateway)
    calls = "SELECT id FROM call_kinds WHERE log_type = 'endpoint'"
    [(found,)] = query(database, f"SELECT count(*) FROM {table} WHERE kind_id IN ({calls})")
    database.close()
    return found


def test_by_default_an_old_month_is_exported_whole_and_only_its_rows_are_missing(start, database_url):
    gateway = with_history(start(database_url=database_url))
    assert gateway.http.post("/api/logs/sweep").json().items() >= {"logs": 5, "usage_records": 0}.items()
    done = gateway.run("export", "--until", iso(now_us() - 35 * DAY_US))
    assert (len(done.stdout.splitlines()), done.stderr) == (6, "")
    groups = gateway.http.get("/api/logs/usage-stats?group_by=run").json()["groups"]
    assert [(group["run"], group["requests"]) for group in groups] == [("old", 4), ("long", 2), ("new", 1)]

    whole = ["logs/export", "logs/usage-stats?group_by=run", "logs?run=new", "logs?limit=1", "logs?log_type=mcp"]
    whole += [f"logs?{since(20)}", "logs?model=other", "logs?end_date=2020-01-01", "ledger/bundle?run=new"]
    lacking = ["logs", "logs?limit=9", "logs?run=long", "logs?search=x", "logs/stats", "logs/export?endpoint=/v1"]
    lacking += ["logs/export?format=jsonl&bodies=true", "ledger/bundle", "ledger/bundle?run=long"]
    expected = dict.fromkeys(whole) | dict.fromkeys(lacking, "logs")
    assert {url: missing(gateway, f"/api/{url}") for url in expected} == expected
    assert missing(gateway, "/api/logs", headers=bearer(gateway.new_key("unused"))) is None
    assert "has expired" in gateway.http.get("/api/logs/first").json()["error"]["message"]
    assert ["incomplete" in gateway.run("logs", "-n", n).stderr for n in "29"] == [False, True]
    assert gateway.run("verify").returncode == 0


def test_whoever_set_the_log_retention_keeps_it_and_is_told_what_is_missing(start, provider, database_url):
    config = config_for(provider.url).replace("[logging]", "[logging]\nlog_retention_days = 30")
    gateway = start(config, database_url=database_url)
    gateway.http.post("/api/logs/sweep").raise_for_status()
    assert with_history(gateway).http.post("/api/logs/sweep").json()["usage_records"] == 5

    whole = ["logs/usage-stats?group_by=model", "logs/export?run=new", f"logs/export?{since(20)}"]
    whole += ["logs/usage-stats?run=new", "ledger/bundle?run=new", "logs/usage-stats/hourly"]
    lacking = ["logs/export", "logs/export?run=old", "logs/export?run=long", "logs/usage-stats?group_by=run"]
    lacking += ["logs/usage-stats/hourly?run=long", "api-keys/admin/usage?run=long", "ledger/bundle?run=long"]
    expected = dict.fromkeys(whole) | dict.fromkeys(lacking, "usage_records")
    assert {url: missing(gateway, f"/api/{url}") for url in expected} == expected
    for args in (["export"], ["usage", "--by", "run", "--json"], ["export", "--run", "long", "-o", "x.bundle"]):
        assert "deleted usage records from before" in gateway.run(*args).stderr
    assert "have expired" in gateway.run("export", "--run", "long", "-o", "x.cfr").stderr

    gateway.set_logging(totals_retention_days=35)
    eventually(lambda: missing(gateway, "/api/logs/usage-stats") == "totals")
    assert missing(gateway, f"/api/logs/usage-stats?{since(20)}") is None
    assert missing(gateway, "/api/logs/export") == "usage_records"


def test_expired_bodies_are_missing_from_a_search_but_not_from_a_listing(database):
    write(database, [call("old", 10)])
    SettingsService(operator(database)).update({"body_retention_days": 5}, confirm=True)
    RetentionService(operator(database), lambda _: None).enforce()
    with database.read() as connection:
        assert gap_in_logs(connection, LogFilter(content="old")).missing == "bodies"
        assert gap_in_logs(connection, LogFilter()) is None


def test_what_expired_before_the_upgrade_is_known(database):
    write(database, history())
    SettingsService(operator(database)).update({"usage_retention_days": 30}, confirm=True)
    RetentionService(operator(database), lambda _: None).enforce()
    write(database, [call("fourth", 0, "later")])
    with database.write() as connection:
        for statement in ("DROP TABLE expiries", "DROP TABLE expired_runs", "ALTER TABLE erasures DROP pending_up_to"):
            connection.exec_driver_sql(statement)
        with Operations.context(MigrationContext.configure(connection)):
            runpy.run_path(next(Path(migrations.__file__).parent.glob("versions/*_retention.py")))["upgrade"]()
        gaps = [gap_in_usage(connection, LogFilter(run_id=run)) for run in (None, "long", "later")]
    assert [gap and gap.missing for gap in gaps] == ["usage_records", "usage_records", None]


def test_lowering_a_retention_asks_first(start, database_url):
    gateway = start(database_url=database_url)
    gateway.set_logging(log_retention_days=90)
    assert with_history(gateway).http.put(LOGGING, json={"log_retention_days": 60}).is_success  # nothing is that old

    refused = gateway.http.put(LOGGING, json={"log_retention_days": 7, "usage_retention_days": 7})
    assert code_of(refused) == (409, "confirmation_required")
    assert "delete 5 log rows and 5 usage records." in refused.json()["error"]["message"]
    done = gateway.run("retention", "body_retention_days=7")
    assert (done.returncode, "the bodies of 5 calls" in done.stderr, "--yes" in done.stderr) == (1, True, True)
    assert 'mean "log_retention_days"' in gateway.run("retention", "log_retention_day=7").stderr
    assert (gateway.http.post("/api/logs/sweep").json()["logs"], count(gateway)) == (0, 7)

    periods = json.loads(gateway.run("retention", "log_retention_days=7", "--yes", "--json").stdout)
    assert (periods["log_retention_days"], periods["usage_retention_days"]) == (7, 0)
    eventually(lambda: count(gateway) == 2)
    assert count(gateway, "usage_records") == 7


def test_a_lower_retention_in_the_file_waits_for_an_admin(start, provider):
    def config(days):
        return config_for(provider.url).replace("[logging]", f"[logging]\nlog_retention_days = {days}")

    gateway = with_history(start(config(0)))
    gateway.stop()
    gateway = start(config(7))
    eventually(lambda: "would delete 5 log rows and 5 usage records" in gateway.output)
    assert "counterfoil sweep" in gateway.http.get(LOGGING).json()["warnings"][0]
    assert gateway.http.put(LOGGING, json={"sampling_rate": 0.5}).is_success
    assert code_of(gateway.http.post("/api/logs/sweep")) == (409, "confirmation_required")
    assert code_of(gateway.http.delete("/api/logs/cleanup")) == (422, "invalid_request")

    for answer, left in (("n", 7), ("y", 2)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        done = subprocess.run([COMMAND, "sweep"], env=gateway.env, stdin=terminal, capture_output=True, text=True)
        os.close(keyboard), os.close(terminal)
        assert ("5 usage records. Go ahead?" in done.stderr, count(gateway)) == (True, left)
    assert "warnings" not in gateway.http.get(LOGGING).json()


def test_a_restored_backup_is_not_swept_unasked(start, provider, tmp_path, database_url):
    source = start()
    source.http.post("/api/logs/sweep").raise_for_status()
    assert with_history(source).run("backup", "old.backup").returncode == 0
    env = {"COUNTERFOIL_DATABASE_URL": database_url, "COUNTERFOIL_SECRET": (source.data_dir / "secret").read_text()}
    restored = Gateway(tmp_path / "restored", config_for(provider.url), env=env)
    done = restored.run("restore", str(tmp_path / "old.backup"))
    assert (done.returncode, "5 log rows" in done.stderr, "log_retention_days" in done.stderr) == (0, True, True)
    with restored:
        eventually(lambda: "would delete 5 log rows" in restored.output)
        assert count(restored) == 7
        assert restored.http.post("/api/logs/sweep?confirm=true").json()["logs"] == 5
        assert count(restored) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"audit_sampling_rate": 0.5},
        {"usage_retention_days": 7},
        {"body_retention_days": 0},
        {"body_retention_days": 90},
    ],
    ids=str,
)
def test_a_setting_with_no_effect_says_so(database, change):
    service = SettingsService(operator(database))
    [warning] = service.update(change)["warnings"]
    assert warning.startswith(f"`{next(iter(change))}` has no effect")
    assert service.update(service.read())["warnings"] == [warning]


def test_groups_of_equal_cost_are_sorted_by_name(database):
    write(database, [call(f"call-{model}", 0, str(model), model=model) for model in ("b", None, "a", "B")])
    report = UsageService(operator(database)).stats(UsageQuery(group_by=["run"]))
    assert [group["model"] for group in report["by_model"]] == ["B", "a", "b", None]
    assert [group["run"] for group in report["groups"]] == ["B", "None", "a", "b"]
