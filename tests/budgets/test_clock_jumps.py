"""A wrong clock does not forget a day's spend, use up the days that follow, or expire data."""

import pytest

from counterfoil.core.clock import DAY_US, now_us
from counterfoil.core.ids import new_ulid
from tests.support.budgets import MODELS, dime, spend_of, statuses, uses_its_limit
from tests.support.clock import Clock
from tests.support.gateway import eventually
from tests.support.records import record, write
from tests.support.sinks import database_of, query


@pytest.fixture
def shift(tmp_path):
    """Moves the clock of a gateway that has `tmp_path` on its PYTHONPATH by so many days."""
    return Clock(tmp_path).shift


def test_each_day_keeps_its_own_spend_across_jumps_and_restarts(start, provider, shift, database_url, tmp_path):
    provider.script = uses_its_limit
    gateway = start(extra=MODELS, database_url=database_url, env={"PYTHONPATH": str(tmp_path)})
    early, late, restarted = (
        gateway.new_key(name, budget_usd=0.2, budget_period="daily") for name in ("early", "late", "restarted")
    )
    lifetime = gateway.new_key("lifetime", budget_usd=0.3)

    def calls(count, key):
        return statuses(count, lambda: dime(gateway, key))

    assert calls(3, early) == calls(3, restarted) == [200, 200, 429]
    assert calls(1, lifetime) == [200]
    shift(40)
    assert (calls(1, early), calls(3, late), calls(1, lifetime)) == ([200], [200, 200, 429], [200])
    shift(0)
    assert calls(1, early) == [429]
    shift(1)
    assert calls(1, late) == [200]
    assert spend_of(gateway, "late", 3)["period_spend_usd"] == 0.1

    shift(40)
    gateway.stop()
    gateway.start()
    assert (calls(1, restarted), calls(1, late)) == ([200], [429])
    shift(0)
    assert calls(1, early) == calls(1, restarted) == [429]
    shift(1)
    assert calls(2, late) == calls(2, lifetime) == [200, 429]


def test_a_jump_expires_rows_only_after_it_has_lasted_a_day(start, shift, tmp_path):
    gateway = start(env={"PYTHONPATH": str(tmp_path)})

    def rows_after_a_start(days):
        """An overdue row shows when the cleanup has run."""
        gateway.stop()
        write(database_of(gateway), [record(new_ulid(), timestamp_us=now_us() - 100 * DAY_US)])
        shift(days)
        gateway.start()

        def left():
            return [row["request_id"] for row in gateway.http.get("/api/logs?log_type=endpoint").json()["items"]]

        eventually(lambda: set(left()) <= {"recent"})
        return left()

    eventually(lambda: query(database_of(gateway), "SELECT 1 FROM settings WHERE section = 'retention_clock'"))
    write(database_of(gateway), [record("recent", timestamp_us=now_us())])
    assert [rows_after_a_start(days) for days in (365, 365)] == [["recent"]] * 2
    assert "The clock is 365 days past the last retention cleanup" in gateway.output
    assert rows_after_a_start(366) == []
