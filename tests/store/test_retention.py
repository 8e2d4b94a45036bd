import json

import pytest

from counterfoil.access.context import OPERATOR
from counterfoil.admin.settings import SettingsService
from counterfoil.billing.usage import UsageQuery, UsageService
from counterfoil.core.clock import DAY_US, now_us
from counterfoil.logs.query import LogQuery
from counterfoil.logs.retention import RetentionService
from counterfoil.logs.service import LogService
from tests.support.gateway import eventually
from tests.support.records import bodies, operator, record, write
from tests.support.samples import CHAT
from tests.support.sinks import blob_texts, database_of, query

TYPES = ("endpoint", "audit", "mcp")


def aged(days, log_type="endpoint", name=""):
    name = f"{log_type}-{days}{name}"
    return record(name, log_type=log_type, timestamp_us=now_us() - days * DAY_US - 1, bodies=bodies({"text": name}))


def swept(database, pause=lambda _: None, **settings):
    SettingsService(operator(database)).update(settings, confirm=True)
    return RetentionService(operator(database), pause).sweep()


def ages(database, log_type):
    listing = LogService(database, OPERATOR).listing(LogQuery(log_type=log_type))
    assert listing["total"] == len(listing["items"])
    return [int(row["request_id"].rpartition("-")[2]) for row in listing["items"] if row["method"] != "LOCAL"]


@pytest.fixture
def history(database):
    write(database, [aged(days, log_type) for days in (1, 10, 100) for log_type in TYPES])
    return database


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ([1, 10], [1, 10, 100], [1, 10])),
        ({"log_retention_days": 0}, ([1, 10, 100],) * 3),
        ({"log_retention_days": 5, "audit_retention_days": None, "mcp_retention_days": 0}, ([1], [1], [1, 10, 100])),
        ({"log_retention_days": 0, "audit_retention_days": 1}, ([1, 10, 100], [], [1, 10, 100])),
    ],
    ids=str,
)
def test_each_type_has_its_retention(history, settings, expected):
    swept(history, **settings, usage_retention_days=None)
    assert tuple(ages(history, log_type) for log_type in TYPES) == expected
    left = sum(map(len, expected))
    tables = ("usage_records WHERE correlation_id = 'run'", "bodies")
    assert [query(history, f"SELECT count(*) FROM {table}") for table in tables] == [[(left,)]] * 2


def test_bodies_can_expire_before_their_rows(history):
    swept(history, body_retention_days=5)
    row = LogService(history, OPERATOR).row("endpoint-10")
    assert (json.loads(bytes(row["request_body"])), row["prompt_tokens"]) == ({"_expired": True}, 5)
    assert {json.loads(text)["text"] for text in blob_texts(history) if text != b"null"} == {f"{t}-1" for t in TYPES}


def test_totals_outlive_the_rows_unless_they_have_a_retention_too(history):
    def days_with_usage():
        return len(UsageService(operator(history)).stats(UsageQuery())["daily_usage"])

    swept(history, log_retention_days=1, usage_retention_days=1)
    assert (ages(history, "endpoint"), days_with_usage()) == ([], 3)
    swept(history, totals_retention_days=50)
    assert (days_with_usage(), len(UsageService(operator(history)).hourly(UsageQuery()))) == (2, 2)
    write(history, [record("old", timestamp_us=now_us() - 60 * DAY_US, model="forgotten")])
    swept(history)
    assert (query(history, "SELECT DISTINCT model FROM call_kinds"), days_with_usage()) == ([(None,)], 2)


def test_a_sweep_lets_the_writer_in_between_its_batches(database):
    write(database, [aged(40, name=f"-{number}") for number in range(1200)])
    left = []

    def write_meanwhile(_):
        left.append(query(database, "SELECT count(*) FROM request_logs WHERE method = 'POST'")[0][0] - len(left))
        write(database, [aged(0, name=f"-{len(left)}")])

    assert swept(database, write_meanwhile)["logs"] == 1200
    assert sorted(set(left)) == [0, 200, 700, 1200]


def test_the_server_sweeps_at_its_start_and_when_the_retention_changes(start):
    gateway = start()
    gateway.stop()
    write(database_of(gateway), [aged(1), aged(10), aged(100)])
    gateway.start()
    eventually(lambda: gateway.http.get("/api/logs/stats").json()["total"] == 2)
    gateway.set_logging(log_retention_days=5)
    eventually(lambda: gateway.http.get("/api/logs/stats").json()["total"] == 1)
    assert (
        gateway.run("sweep").stdout == "Deleted: 0 logs, 0 usage records, 0 bodies, 0 totals, 0 jobs, 0 job artifacts\n"
    )


def test_a_clean_up_keeps_usage_and_audit_rows(start, provider):
    gateway, provider.script = start(), CHAT.script
    CHAT.call(gateway, "wrong key")
    CHAT.call(gateway, headers={"x-correlation-id": "mine"})

    def clean_up(days):
        return gateway.http.delete("/api/logs/cleanup", params={"older_than_days": days}).json()

    assert (clean_up(1), clean_up(0), clean_up(-1)["error"]["param"]) == (
        {"deleted": 0},
        {"deleted": 1},
        "older_than_days",
    )
    assert (gateway.rows(0), blob_texts(database_of(gateway))) == ([], [])
    assert gateway.rows(1, status_code=401)[0]["log_type"] == "audit"
    assert gateway.http.get("/api/logs/usage-stats?run=mine").json()["summary"]["total_cost"] == CHAT.cost_usd
    assert json.loads(gateway.run("export", "--bodies").stdout)["request_body"] == {"_expired": True}
