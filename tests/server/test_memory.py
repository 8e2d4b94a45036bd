"""What a server keeps between calls has a true bound, and a steady size once it is full."""

import _sqlite3
import asyncio
import ctypes
import gc
import platform
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest
from sqlalchemy import column, table

from counterfoil.core.cache import SizedCache
from counterfoil.server import process
from counterfoil.store.database import open_database
from counterfoil.store.rows import fetch, fetch_among, insert_rows

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads the allocator's own figures")
NOTES = table("notes", column("id"), column("text"))


def test_a_full_cache_keeps_a_steady_size_within_its_limit():
    cache = SizedCache(100_000)
    for number in range(50):
        cache.put(number, "old", 20_000)
        cache.put(number, "new", 9_500)
        assert [cache.get(each) for each in range(number + 1)].count("new") == min(number + 1, 9)


def test_a_cache_keeps_what_is_used_and_takes_nothing_larger_than_itself():
    cache = SizedCache(30_000)
    cache.put("used", 1, 9_000)
    for number in range(10):
        cache.put(number, 2, 9_000)
        assert cache.put("huge", 3, 30_001) == 3
        assert (cache.get("used"), cache.get("huge")) == (1, None)
    assert [number for number in range(10) if cache.get(number)] == [8, 9]


@needs_glibc
def test_sqlite_does_not_keep_a_statement_for_every_size_of_batch(tmp_path):
    used = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_memory_used
    used.restype = ctypes.c_int64
    with closing(open_database(tmp_path, None, create=True)) as database:
        with database.write() as connection:
            connection.exec_driver_sql("CREATE TABLE notes (id INTEGER PRIMARY KEY, text)")
        before = used()
        for count in range(1, 101):
            with ExitStack() as readers:
                for _ in range(count % 4):  # the writer must not move from one connection to the next
                    readers.enter_context(database.read())
                with database.write() as connection:
                    rows = [(number, bytes([count]) * 5000) for number in range(1, count + 1)]
                    insert_rows(connection, NOTES, rows, "ON CONFLICT DO UPDATE SET text = excluded.text")
                    assert fetch(connection, "SELECT * FROM notes") == rows
                    found = fetch_among(connection, "SELECT id FROM notes WHERE id IN", range(20 * count, 0, -1))
                    assert len(list(found)) == count
        assert used() - before < 4e6


@needs_glibc
def test_the_threads_of_a_server_share_one_heap(gateway):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: gateway.http.get("/api/logs").is_success, range(8)))

    # Any other heap starts at a multiple of 64 MiB, and has the rest of those reserved.
    regions = psutil.Process(gateway.process.pid).memory_maps(grouped=False)
    reserved = [each for each in regions if each.perms == "---p" and each.size > 1 << 20]
    assert [each.addr for each in reserved if int(each.addr.partition("-")[2], 16) % (64 << 20) == 0] == []


def test_reference_cycles_are_freed_without_waiting_for_more_of_them(monkeypatch):
    async def until_freed():
        def cycle():
            pass

        cycle.itself = cycle
        alive = weakref.ref(cycle)
        gc.collect(1)  # it is now among the oldest objects, as one that a long call held would be
        del cycle
        collecting = asyncio.create_task(process.keep_collecting_garbage())
        for _ in range(2 * process._FULL_COLLECTION_EVERY):
            if alive():
                await asyncio.sleep(0)
        collecting.cancel()
        return alive()

    monkeypatch.setattr(process, "_COLLECT_SECONDS", 0)
    assert asyncio.run(until_freed()) is None
