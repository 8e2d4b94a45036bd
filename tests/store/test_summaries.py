"""Searches and usage by run give the same results with summaries as without them, on both databases."""

import asyncio
import random
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import delete, insert, select, update

from counterfoil.billing.usage import UsageQuery, UsageService
from counterfoil.core.clock import DAY_US, HOUR_US, iso, now_us
from counterfoil.core.usage import Usage
from counterfoil.logs.query import LogQuery, write_cursor
from counterfoil.logs.service import BrowseQuery, LogService
from counterfoil.pricing.cost import Cost
from counterfoil.records.record import Attempt, Caller, Correction, Labels
from counterfoil.server.background import keep_summaries
from counterfoil.store import migrations
from counterfoil.store.access.directory import Workspace, add
from counterfoil.store.database import Database, resolve_url
from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.logs.queries import count
from counterfoil.store.older_schema import read_any_schema
from counterfoil.store.schema import block_ids, log_blocks, run_totals
from counterfoil.store.summaries import blocks, runs
from counterfoil.store.summaries.building import check_summaries, summarize, unsummarized
from counterfoil.store.summaries.counting import count_by_id
from counterfoil.store.summaries.run_sums import run_sums
from tests.support.ledger import billed, sweep, verified
from tests.support.records import operator, write

START_US = now_us() - 200 * HOUR_US
RUNS = ["a", "B", "b", "Über", "line\nbreak", "50%_", *(f"run-{number}" for number in range(14))]
SUMMARIES = (log_blocks, block_ids, run_totals)
LEAD = Caller(2, 7, "lead", role="lead")
MEMBER = Caller(1, 2, "member", role="member")
KEY = Caller(1, 2, "member", 3, "k3")


@pytest.fixture(params=["sqlite", "postgresql"])
def empty_url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "SIZE", 10)
    monkeypatch.setattr(blocks, "MAX_RANGES", 3)


def call(number, dice):
    """Many runs cost the same, some calls have no run or no price, and some are written late."""
    request_id = f"{number:025}X"
    run = dice.choice([*RUNS[number // 10 : number // 10 + 6], request_id])
    amount, has_failed = dice.choice([None, 0, 10**9 - 1, 10**9 - 1, 3 * 10**9]), number % 7 == 0
    cost, usage = Cost(amount, "unknown" if amount is None else "computed"), Usage(prompt_tokens=number)
    key_id = dice.choice([1, 2, 3, 4])
    return billed(
        request_id,
        timestamp_us=START_US + (number - 40 * (number % 50 == 49)) * HOUR_US,
        caller=Caller(dice.choice([1, 1, 2]), 1 + key_id % 2, dice.choice(["ann", "ann", "bo"]), key_id, f"k{key_id}"),
        labels=Labels(run, "0" * 32, dice.choice([None, f"session-{number // 30}"])),
        attempts=(Attempt("mock", "m", cost, 200, usage, provider_request_id=f"req_{number}Z"),),
        outcome="error" if has_failed else "success",
        error_message=f"Timed out after {number} s." if has_failed else None,
        response_time_ms=round(dice.uniform(1, 9000), 2),
        charge=None,
    )


def adjustment(number, run, amount, priced_calls=0):
    fields = {"log_type": "adjustment", "correction": Correction(START_US, priced_calls), "charge": None}
    return billed(f"fix-{number}", run=run, cost=amount, timestamp_us=START_US + number * HOUR_US, **fields)


@pytest.fixture
def log(database):
    with database.write() as connection:
        add(connection, Workspace, id=2, name="Another")
    dice = random.Random(1)
    records = [call(number, dice) for number in range(143)]
    records.insert(75, adjustment(75, "run-3", 10**10, priced_calls=1))
    write(database, [*records, adjustment(143, "run-3", -(10**11))])  # the most expensive run becomes the cheapest
    return database


def summarize_all(database):
    for block in unsummarized(database):
        summarize(database, block)


def same_with_summaries(database, answers):
    """Compares the answers with no summaries, with all of them, and with every other one."""
    expected = answers()
    summarize_all(database)
    assert answers() == expected
    with database.write() as connection:
        for table in SUMMARIES:
            connection.execute(delete(table).where(table.c.block % 2 == 0))
    assert answers() == expected
    return expected


def by_run(database, caller=None, **query):
    context = replace(operator(database), caller=caller) if caller else operator(database)
    return UsageService(context).stats(UsageQuery(group_by=["run"], **query))


def test_usage_by_run_is_the_same_with_summaries(log):
    period = {"start_date": iso(START_US + 25 * HOUR_US), "end_date": iso(START_US + 117 * HOUR_US)}
    queries = [{}, {"limit": 1}, {"limit": 4}, period, period | {"limit": 2}, {"workspace": "Another", "limit": 3}]
    queries += [{"log_type": "endpoint", "limit": 5}, {"outcome": "error"}, {"caller": LEAD}, {"caller": MEMBER}]
    queries += [{"caller": MEMBER, "limit": 2, **period}, {"caller": MEMBER, "user": "bo"}, {"user": "ann", "limit": 3}]
    queries += [{"caller": KEY, "limit": 2}, {"api_key": "k2"}, {"api_key": "renamed (id 1)", "user": "ann"}]
    everything, *others = same_with_summaries(log, lambda: [by_run(log, **query) for query in queries])

    assert sum(group["requests"] for group in everything["groups"]) == 143
    assert everything["groups"][-1]["run"] == "run-3"
    assert all(report["groups"] for report in others)


@pytest.mark.parametrize("equal", [{}, {"member_id": 2}, {"key_id": 3}], ids=str)
def test_only_the_runs_that_may_be_shown_are_read_and_ties_go_by_name(database, equal):
    write(database, [billed(f"call-{number}", run=run, caller=KEY) for number, run in enumerate(reversed(RUNS))])
    summarize_all(database)
    with database.snapshot() as connection:
        parts, others = runs.top_runs(connection, LogFilter(equal), 3)

    assert (sorted(part.group[0] for part in parts), others) == (["50%_", "B", "a"], 17)
    with database.read() as connection:
        assert len(connection.execute(select(run_totals)).all()) == len(RUNS)  # one row serves for a run's only key


def test_a_search_is_the_same_with_summaries(log):
    texts = [
        "77x",
        "0X",
        "RUN-1",
        "Über",
        "e\nb",
        "0%_",
        "%",
        "req_12z",
        "REQ_",
        "session-2",
        "after 14",
        "timed",
        "zebra",
    ]
    texts += [f"{number:025}x" for number in (0, 9, 10, 34)] + [
        "REQ_100Z",
        "line\nbreak",
        "SESSION-3",
        "fix-75",
    ]  # whole
    since = {"start_date": iso(START_US + 60 * HOUR_US)}
    queries = [LogQuery(search=text, page_size=30) for text in texts]
    queries += [LogQuery(search="9x", **since), LogQuery(search="run-", after_id=95)]
    queries += [BrowseQuery(search=text, scans_after_id=100) for text in ("req_12Z", "session")]
    service = LogService(log, operator(log).caller)
    found = same_with_summaries(log, lambda: [service.listing(query) for query in queries])

    assert [query.search for query, page in zip(queries, found, strict=True) if not page["items"]] == ["zebra"]


def test_the_pages_and_the_total_of_a_common_text_are_the_same_with_summaries(log):
    period = {"start_date": iso(START_US + 25 * HOUR_US), "end_date": iso(START_US + 117 * HOUR_US)}
    # Some are also in names, in error messages, in a provider's id alone, or in two ids of one call.
    queries = [{"search": text} for text in ("0x", "1", "3", "-", "t", "z", "Z0", "2z", "über", "e\tb", "e\nb", "0%_")]
    queries += [{"search": "run-", **more} for more in (period, {"page": 9}, {"outcome": "error"}, {"run": "run-4"})]
    readers = LogService(log, operator(log).caller), LogService(log, MEMBER)

    def answers():
        pages = [readers[0].listing(LogQuery(page_size=3, **query)) for query in queries]
        return [*pages, readers[1].listing(LogQuery(search="0x", page_size=3))]

    assert same_with_summaries(log, answers)[0]["total"] == sum(number % 10 == 0 for number in range(143))


def test_cursors_pass_each_match_once_although_some_calls_were_written_late(log):
    summarize_all(log)
    service = LogService(log, operator(log).caller)
    expected = [row["id"] for row in service.listing(LogQuery(search="x", page_size=200))["items"]]
    assert len(expected) > 143

    for field, cursor, step in (("cursor", "", 1), ("before_cursor", write_cursor((0, 0)), -1)):
        found = []
        while cursor is not None:
            page = service.listing(LogQuery(search="x", limit=9, **{field: cursor}))
            found, cursor = found + [row["id"] for row in page["items"][::step]], page["next_cursor"]
        assert found == expected[::step]


def test_a_total_comes_from_the_summaries_and_leaves_out_expired_log_rows(database):
    write(database, [billed(f"call-{number}", days=40 * (number % 4 == 0)) for number in range(43)])
    sweep(database, usage_retention_days=0)
    summarize_all(database)
    with database.read() as connection:
        filters = LogFilter(search="CALL-").with_candidates(connection)
        assert (count_by_id(connection, filters).calls, count(connection, filters)) == (30, 32)


def test_the_summaries_of_schema_0023_pass_verification_and_go_when_it_is_migrated(tmp_path, empty_url):
    with closing(Database(resolve_url(tmp_path, empty_url, must_exist=False))) as database:
        with database.write() as connection:
            migrations.upgrade(connection, to="0023")
            connection.exec_driver_sql("INSERT INTO log_blocks VALUES (0, 1, 2, '', 'call-1')")
            total = {"workspace_id": 1, "cost_source": "computed", "log_type": "endpoint", "kind_id": 1, "block": 0}
            connection.execute(insert(run_totals).values(run_id="a", calls=10, **total))
        with read_any_schema(tmp_path, empty_url) as connection:
            check_summaries(connection)
            assert not connection.execute(run_sums(connection, 0)).all()  # it has a WITH clause of its own

        database.migrate()
        write(database, [billed(f"call-{number}", run="a", caller=KEY) for number in range(10)])
        assert unsummarized(database) == [0]
        summarize_all(database)
        assert [group["requests"] for group in by_run(database, MEMBER)["groups"]] == [10]
        verified(database)


def test_a_search_looks_only_in_the_blocks_that_have_its_text(log):
    summarize_all(log)
    with log.read() as connection:
        found = blocks.candidates(connection, "REQ_34z", ["request_id", "provider_request_id"], None, None, 0)

    assert (found.for_ids, found.for_errors) == ([(31, 40), (141, 160)], [(141, 160)])


def test_ids_are_not_read_if_their_characters_or_their_range_rule_a_text_out(log):
    texts = ["345", "3-4", f"{34:025}x", f"{43:025}x", f"{34:026}x"]
    summarize(log, 3)
    with log.write() as connection:
        connection.execute(update(block_ids).values(lines=" ".join(texts)))  # reading them would find every text
        hits = [select(block_ids).where(blocks.has_id(connection, text, ["request_id"])) for text in texts]

        assert [connection.scalar(hit) for hit in hits] == [3, None, 3, None, None]


def test_retention_leaves_nothing_of_a_call_in_the_summaries(database):
    write(database, [billed(f"old-{number}", days=40, run="old") for number in range(15)])
    write(database, [billed(f"new-{number}", run="new") for number in range(15)])
    summarize_all(database)
    sweep(database)

    for _ in ("as the sweep leaves them", "built again"):
        with database.read() as connection:
            assert "old" not in str([connection.execute(select(table)).all() for table in SUMMARIES])
        report = by_run(database, start_date=iso(now_us() - 50 * DAY_US))
        assert [(group["run"], group["requests"]) for group in report["groups"]] == [("new", 15)]
        verified(database)
        summarize_all(database)


def test_a_server_summarizes_each_full_block_once(log):
    async def two_nodes():
        tasks = [asyncio.create_task(keep_summaries(log)) for _ in range(2)]
        async with asyncio.timeout(120):
            while unsummarized(log):
                await asyncio.sleep(0.05)
        for task in tasks:
            task.cancel()

    expected = by_run(log)
    asyncio.run(two_nodes())

    with log.read() as connection:
        assert sorted(connection.scalars(select(log_blocks.c.block))) == list(range(14))
    assert by_run(log) == expected
