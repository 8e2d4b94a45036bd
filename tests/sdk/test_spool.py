"""A spool that is full or damaged."""

import asyncio
import threading

import pytest
from counterfoil_sdk import SpoolError, SpoolFull

from tests.sdk.rig import COMMAND
from tests.sdk.test_delivery import assert_gapless, log
from tests.support.gateway import eventually


@pytest.mark.parametrize("mode", ["raise", "wait"])
def test_a_full_spool_can_stop_a_call_before_it_is_made(rig, mode):
    rig.fail_posts()
    client, calls = rig.client(spool_max_rows=2, spool_full=mode, spool_wait_timeout=0.1), []

    async def ask(prompt):
        calls.append(prompt)

    log(client, 2)
    for call in (
        client.audit(calls.append),
        lambda text: asyncio.run(client.audit(ask)(text)),
        lambda _: log(client, 1),
    ):
        with pytest.raises(SpoolFull, match="2 undelivered"):
            call("a")
    rig.heal()
    assert (calls, client.lost_records) == ([], 0)
    assert_gapless(rig.stored(client), 2)


def test_a_call_can_wait_for_room(rig):
    rig.fail_posts()
    client = rig.client(spool_max_rows=2, spool_full="wait")
    log(client, 2)
    threading.Timer(0.3, rig.heal).start()
    assert client.audit(lambda prompt: len(rig.stored()))("a") == 2
    assert_gapless(rig.stored(client), 3)


def test_a_call_that_was_let_in_keeps_its_record_if_the_spool_fills_meanwhile(rig):
    rig.fail_posts()
    client = rig.client(spool_max_rows=1, spool_full="raise")
    client.audit(lambda prompt: log(client, 1))("a")
    rig.heal()
    assert_gapless(rig.stored(client), 2)


def test_an_unusable_spool_can_stop_a_call_too(rig):
    rig.spool.parent.mkdir()
    rig.spool.write_text("not a database " * 20)
    with pytest.raises(SpoolError, match="not a database"):
        rig.client(spool_full="raise").audit(pytest.fail)("a")


def leave_records(rig, count):
    rig.fail_posts()
    code = f"client = AuditClient(exit_timeout=0)\nfor n in range({count}): client.log_interaction(str(n), '')"
    assert rig.python(code).wait(60) == 0
    rig.sql("UPDATE routes SET leased_at = 0")
    rig.heal()


@pytest.mark.parametrize("body", ["substr(body, 2)", "replace(body, 'hash', CAST(x'ff' AS TEXT))", "'[]'"])
def test_a_damaged_record_holds_up_no_other(rig, body):
    leave_records(rig, 3)
    rig.sql(f"UPDATE records SET body = {body} WHERE client_seq = 2")
    assert [each["client_seq"] for each in rig.stored(rig.client())] == [1, 3]
    assert "damaged-2 was refused: it is damaged" in rig.run(COMMAND, "doctor", "--no-record").stdout
    assert rig.run(COMMAND, "discard", "damaged-2").returncode == 0


@pytest.mark.parametrize("part", ["a page of records", "by_state", "counters", "routes", "totals"])
def test_a_damaged_page_costs_only_the_records_on_it(rig, part):
    leave_records(rig, 60)
    [(page_size,)], [(body,)] = rig.sql("PRAGMA page_size"), rig.sql("SELECT body FROM records WHERE id = 30")
    bodies, roots = (
        rig.sql("SELECT client_seq, body FROM records"),
        dict(rig.sql("SELECT name, rootpage FROM sqlite_master")),
    )
    content = bytearray(rig.spool.read_bytes())
    start = page_size * (roots[part] - 1 if part in roots else content.index(body.encode()) // page_size)
    intact = [seq for seq, body in bodies if body.encode() not in content[start : start + page_size]]
    content[start] = 0xFF  # the page's type
    rig.spool.write_bytes(content)

    client = rig.client()
    assert log(client, 1)[0]["status"] == "queued"
    eventually(client.flush)
    sent = [each["client_seq"] for each in rig.stored(client)]
    assert (sent[:-1], len(intact) > 45) == (intact, True)
    assert (rig.sql("PRAGMA integrity_check"), rig.sql("SELECT undelivered FROM totals")) == ([("ok",)], [(0,)])
    assert "has been rebuilt" in rig.run(COMMAND, "doctor", "--no-record").stdout
