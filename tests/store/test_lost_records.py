import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import psutil
import pytest

from tests.support.gateway import eventually
from tests.support.postgres import Postgres
from tests.support.samples import CHAT, completion
from tests.support.sizes import size


def call_many(gateway, count, **fields):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: CHAT.call(gateway, **fields), range(count)))
    assert {reply.status_code for reply in replies} == {200}
    return {reply.headers["x-request-id"] for reply in replies}


def journal_files(gateway):
    return list((gateway.data_dir / "journal").rglob("*.*"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_answered_calls_have_rows_and_open_ones_are_interrupted(start, provider, database_url, how):
    gateway = start(database_url=database_url)
    provider.script = lambda exchange: exchange.wait_for_hang_up()
    open_calls = [gateway.send_raw(CHAT.path, CHAT.request) for _ in range(3)]
    eventually(lambda: len(provider.received) == 3)
    provider.script = CHAT.script
    answered = call_many(gateway, 100) | call_many(gateway, 100, stream=True)
    assert gateway.stop(how) == (0 if how == signal.SIGTERM else -how)
    assert bool(journal_files(gateway)) == (how == signal.SIGKILL)

    gateway.start()
    assert {row["request_id"] for row in gateway.rows(200, outcome="success")} == answered
    assert {row["cost_source"] for row in gateway.rows(3, outcome="interrupted")} == {"estimated"}
    for connection in open_calls:
        connection.close()


def test_a_stream_is_on_record_once_the_client_has_its_closing_event(start, provider):
    gateway = start()
    killed = threading.Event()
    provider.script = lambda exchange: (exchange.start_stream(), exchange.write(b"".join(CHAT.events)), killed.wait(30))
    with pytest.raises(httpx2.TransportError), CHAT.open_stream(gateway) as reply:
        for line in reply.iter_lines():
            if line == "data: [DONE]":
                gateway.process.kill()
    gateway.stop()
    killed.set()
    row = gateway.start().row(reply)
    assert (row["outcome"], row["cost_usd"]) == ("success", CHAT.cost_usd)


def test_a_stalled_database_costs_no_row_and_no_memory(start, provider):
    gateway = start()
    server = psutil.Process(gateway.process.pid)
    provider.replies(completion(text="y" * 30_000))
    call_many(gateway, 100)
    gateway.rows(100)
    before, count = server.memory_info().rss, size(500, full=1500)
    with closing(sqlite3.connect(gateway.data_dir / "counterfoil.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        call_many(gateway, count, padding="x" * 30_000)
        assert gateway.http.get("/api/logs").json()["total"] == 100
        assert server.memory_info().rss - before < count * 30_000  # half of the bodies
    gateway.rows(100 + count)
    eventually(lambda: sum(path.stat().st_size for path in journal_files(gateway)) < 100)


def test_calls_go_on_while_postgresql_is_down(start, provider):
    provider.script = CHAT.script
    with Postgres() as postgres:
        gateway = start(database_url=postgres.new_database())
        postgres.stop()
        call_many(gateway, 50)
        assert gateway.http.get("/api/logs").status_code == 503
        eventually(lambda: gateway.http.get("/api/health").json()["database"] == "unavailable")
        assert "breaker is open" in gateway.output
        postgres.start()
        gateway.rows(50)


def test_a_row_that_the_database_refuses_blocks_no_other_and_is_kept(start, provider):
    def alter(statement):
        with closing(sqlite3.connect(gateway.data_dir / "counterfoil.db")) as database:
            database.execute(statement)

    gateway = start()
    provider.script = CHAT.script
    alter(
        "CREATE TRIGGER picky BEFORE INSERT ON usage_records WHEN new.model = 'odd' BEGIN SELECT raise(FAIL, ''); END"
    )
    for model in ("a", "odd", "b"):
        CHAT.call(gateway, model=model)
    assert [row["model"] for row in gateway.rows(2)] == ["b", "a"]
    assert "refused the record" in gateway.output
    gateway.stop()
    alter("DROP TRIGGER picky")
    assert [row["model"] for row in gateway.start().rows(3)] == ["b", "odd", "a"]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux limits the files of another process")
def test_calls_are_refused_while_the_journal_cannot_grow(start, provider):
    gateway = start()
    provider.script = CHAT.script
    server = psutil.Process(gateway.process.pid)
    usual = server.rlimit(psutil.RLIMIT_FSIZE)
    server.rlimit(psutil.RLIMIT_FSIZE, (100, usual[1]))
    assert CHAT.call(gateway).json()["error"]["code"] == "cannot_record"
    assert not provider.received
    assert [gateway.http.get(f"/api/health/{probe}").status_code for probe in ("ready", "live")] == [503, 200]
    server.rlimit(psutil.RLIMIT_FSIZE, usual)
    eventually(lambda: CHAT.call(gateway).is_success)
    assert [row["cost_usd"] for row in gateway.rows(1, outcome="success")] == [CHAT.cost_usd]
