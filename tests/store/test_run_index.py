"""Sorting runs by findings, score and cost, and what becomes of findings when content goes, on both databases."""

import json
import random
from dataclasses import replace

import pytest
from sqlalchemy import select

from counterfoil.console.run_lists import FINDING_LABELS, RunListQuery, list_values
from counterfoil.core.clock import DAY_US, iso, now_us
from counterfoil.core.ids import new_ulid
from counterfoil.evals.report import build_report
from counterfoil.logs.retention import Erasure, RetentionService
from counterfoil.records.record import Caller, Labels
from counterfoil.runs.reports import read_job_trials
from counterfoil.runs.status import finish_job
from counterfoil.runs.timelines import indexing, listing, part_scanner
from counterfoil.runs.timelines.reviews import review
from counterfoil.runs.timelines.runs import read_run
from counterfoil.scanning.scanners import KINDS
from counterfoil.scores.schemas import NewScore
from counterfoil.scores.service import ScoreService
from counterfoil.store import migrations
from counterfoil.store.jobs.rows import TrialRow, add_event, add_job, add_trials
from counterfoil.store.run_index import parts
from counterfoil.store.run_index.ranking import Ranking
from counterfoil.store.run_index.schema import findings, run_parts
from counterfoil.store.transfer import RowImporter, all_rows, open_new
from tests.support.ledger import billed, ended_job, sweep
from tests.support.records import bodies, operator, write

CENT = 10**10


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(indexing, "SECONDS", 60)
    monkeypatch.setattr(part_scanner, "_SLOW_SECONDS", 60)


def looping(run, times=6, days=0, has_bodies=True, **fields):
    """Calls of a cent each, in which an agent runs one command again and again."""
    messages, calls = [{"role": "user", "content": "Build it."}], []
    for number in range(times):
        function = {"name": "shell", "arguments": json.dumps({"command": "cat plans.txt"})}
        reply = {"role": "assistant", "tool_calls": [{"id": f"c{number}", "type": "function", "function": function}]}
        content = bodies({"messages": messages}, {"choices": [{"message": reply}]}) if has_bodies else None
        usual = {"labels": Labels(run, "0" * 32), "timestamp_us": now_us() - days * DAY_US, "bodies": content}
        calls.append(billed(new_ulid(), cost=CENT, **usual | fields))
        messages = [*messages, reply, {"role": "tool", "tool_call_id": f"c{number}", "content": "No plans."}]
    return calls


def listed(context, **filters):
    """The runs on all pages."""
    runs = []
    while page := list_values(context, RunListQuery(**filters, start=len(runs)))["listing"].runs:
        runs += page
    return runs


def ids(context, **filters):
    return [run.id for run in listed(context, **filters)]


def reviewed(context, run_id):
    return review(context, read_run(context, run_id, None, None), Ranking())


def stored(database, table):
    with database.read() as connection:
        return set(connection.scalars(select(table.c.run_id)))


def test_every_kind_of_finding_has_a_label():
    assert set(FINDING_LABELS) == set(KINDS)


def test_the_order_by_cost_holds_across_pages_and_agrees_with_each_timeline(database, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 4)
    monkeypatch.setattr(parts, "RECORDS_AT_ONCE", 7)
    rng, context = random.Random(1), operator(database)
    for days in (40, 1):
        for _ in range(25):
            request_id, session = new_ulid(), rng.choice([None, "s1", "s2", "r1"])
            labels = Labels(rng.choice([request_id, f"r{rng.randrange(8)}"]), "0" * 32, session)
            write(database, [billed(request_id, days, cost=rng.randrange(100) * CENT, labels=labels)])
        listed(context, sort="cost")
    for change in (lambda: None, lambda: sweep(database)):
        change()
        costs = {run.id: read_run(context, run.id, None, None).totals.cost for run in listing_by_time(context)}
        runs = listed(context, sort="cost")
        assert [run.totals.cost for run in runs] == sorted(costs.values(), reverse=True)
        assert {run.id: run.totals.cost for run in runs} == costs and len(costs) > 4
        assert ids(context, sort="cost", min_cost=str(runs[2].totals.usd)) == [run.id for run in runs[:3]]


def listing_by_time(context):
    page = listing.newest(context)
    yield from page.runs
    while page.older:
        page = listing.newest(context, page.older)
        yield from page.runs


def test_runs_sort_and_filter_by_findings_and_scores_within_what_the_caller_sees(database, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    context, other = operator(database), Caller(1, 1, "admin", 2, "other")
    write(database, [*looping("long", 9), *looping("short", caller=other), *looping("fine", 1)])
    write(database, looping("blind", has_bodies=False))
    for run, value in (("long", 0.1), ("long", 0.9), ("fine", 0.5)):
        ScoreService(context).give(NewScore(run=run, name="quality", value=value))

    assert ids(context, sort="findings") == ["long", "short", "blind", "fine"]
    assert (ids(context, finding="loop"), ids(context, finding="secret")) == (["short", "long"], [])
    assert ids(context, sort="lowest:quality") == ["fine", "long", "blind", "short"]
    assert ids(context, sort="highest:quality") == ["long", "fine", "blind", "short"]
    assert ids(context, score="quality>0.6", finding="any", find="lo") == ["long"]
    assert ids(replace(context, caller=other), sort="findings") == ["short"]
    assert [run.id for run in listed(context, sort="cost") if run.verdicts.tally.is_partial] == ["blind"]

    write(database, looping("fine", 12))
    assert ids(context, sort="findings")[0] == "fine"


def test_a_jobs_findings_belong_to_its_trial_and_go_with_the_job(database):
    context = operator(database)
    for job_id in ("job-a", "job-b"):
        ended_job(database, job_id, days=40)
    write(database, looping("run", days=40, labels=Labels("run", "0" * 32, "job-a", "trial-1")))
    for filters, expected in (({"finding": "loop"}, ["job-a"]), ({"sort": "cost"}, ["job-a", "job-b"])):
        values = list_values(context, RunListQuery(**filters))
        assert ([job["job_id"] for job in values["jobs"]["items"]], values["listing"].runs) == (expected, [])
    (trial,) = reviewed(context, "job-a").trials
    assert trial.tally.kinds == {"loop": 1}
    sweep(database)
    assert stored(database, findings) == stored(database, run_parts) == set()


def erase(context, **which):
    RetentionService(context, pause=lambda _: None).erase(Erasure(**which))


@pytest.mark.parametrize("cause", ["erasure", "retention", "erasure during the scan"])
def test_findings_go_with_the_content_that_they_quote(database, monkeypatch, cause):
    context, scan = operator(database), part_scanner.scan
    write(database, looping("gone", days=10))
    if cause == "erasure during the scan":
        with monkeypatch.context() as patch:
            patch.setattr(part_scanner, "scan", lambda transcript: (erase(context, run="gone"), scan(transcript))[1])
            indexing.refresh(context, {})
    else:
        assert "plans.txt" in reviewed(context, "gone").listed[0].finding.summary
        erase(context, run="gone") if cause == "erasure" else sweep(database, body_retention_days=5)
    assert stored(database, findings) == set()
    after = reviewed(context, "gone")
    assert (after.total, "were not kept" in "".join(after.not_scanned)) == (0, True)


def test_a_page_that_cannot_wait_says_how_much_is_left(database, monkeypatch):
    monkeypatch.setattr(indexing, "SECONDS", 0)
    write(database, [*looping("a"), *looping("b"), *looping("c")])
    assert [indexing.refresh(operator(database), {}).unscanned for _ in range(3)] == [2, 1, 0]
    assert stored(database, findings) == {"a", "b", "c"}


def test_a_copy_of_the_database_has_no_findings_until_it_finds_them_again(database, tmp_path):
    write(database, looping("copied"))
    assert ids(operator(database), finding="loop") == ["copied"]
    (folder := tmp_path / "copy").mkdir()
    with open_new(folder, None) as copy:
        with database.snapshot() as source, copy.write() as target:
            importer = RowImporter(target, migrations.HEAD)
            for batch in all_rows(source):
                importer.add(*batch)
            importer.finish()
        assert stored(copy, findings) == set()
        assert ids(operator(copy), finding="loop") == ["copied"]


def add_ended_job(database, job_id, trials, rerun_of=None):
    """Each trial is its agent, task and attempt, its reward or else None, and its score for quality."""
    owner = {"workspace_id": 1, "member_id": 1, "key_id": 1, "correlation_id": "run", "fingerprint": "f", "shelf": ""}
    rows = [
        TrialRow(job_id, number, agent, "nop", None, task, attempt, "succeeded", 1, 2, reward)
        for number, (agent, task, attempt, reward, _) in enumerate(trials, 1)
    ]
    rows = [replace(row, status="failed", error_type="WorkerLost") if row.reward is None else row for row in rows]
    with database.write() as connection:
        add_job(connection, id=job_id, kind="harbor", status="running", created_us=now_us(), **owner)
        add_event(connection, job_id, "phase", {"phase": "admission", "state": "started", "rerun_of": rerun_of})
        add_trials(connection, rows)
        finish_job(connection, job_id, "succeeded", None)
    for row, (*_, quality) in zip(rows, trials, strict=True):
        if quality is not None:
            ScoreService(operator(database)).give(NewScore(run=job_id, trial=row.id, name="quality", value=quality))


def test_a_job_has_the_scores_of_its_report_in_the_list_and_is_sorted_and_filtered_by_them(database):
    context = operator(database)
    uneven = [("a", "x", 1, 1, 1), ("a", "x", 2, 1, 1), ("a", "x", 3, 1, 1), ("a", "y", 1, None, None)]
    add_ended_job(database, "job-1", [*uneven, ("b", "x", 1, 0, 0.9)])
    add_ended_job(database, "job-1-again", [("a", "y", 1, 0, 0)], rerun_of="job-1")
    add_ended_job(database, "job-2", [("a", "x", 1, 1, 0.6)])
    add_ended_job(database, "job-3", [("a", "x", 1, 1, None)])
    for job_id, value in (("job-2", 0), ("job-3", 0.55)):
        ScoreService(context).give(NewScore(run=job_id, name="quality", value=value))

    def jobs(**filters):
        return {job["job_id"]: job for job in list_values(context, RunListQuery(**filters))["jobs"]["items"]}

    reported = build_report(read_job_trials(context, "job-1")).agents
    assert [(agent.mean_reward, agent.metrics["quality"].mean) for agent in reported] == [(0.5, 0.5), (0, 0.9)]
    for job_id, rewards in (("job-1", [0.5, 0]), ("job-1-again", [0.5])):
        for job in (jobs()[job_id], read_run(context, job_id, None, None).job):
            assert [agent["mean_reward"] for agent in job["result"]["agents"]] == rewards
            assert job["score_means"] == {"quality": [0.5, 0.9]}
    assert list(jobs(sort="lowest:quality")) == ["job-1-again", "job-1", "job-3", "job-2"]
    assert list(jobs(sort="highest:quality", score="quality>0")) == ["job-1-again", "job-1", "job-2", "job-3"]
    assert list(jobs(score="quality<0.56")) == ["job-3", "job-1-again", "job-1"]
    assert list(jobs(score="quality=0.6")) == ["job-2"]


def test_the_score_of_a_superseded_trial_neither_sorts_nor_filters_its_job(database):
    context = operator(database)
    add_ended_job(database, "job-1", [("a", "lost", 1, None, 0), ("a", "failed", 1, 0, 0.8)])
    add_ended_job(database, "job-1-again", [("a", "lost", 1, 1, 1), ("a", "failed", 1, 1, 0)], rerun_of="job-1")
    add_ended_job(database, "job-2", [("a", "lost", 1, 1, 0.6)])

    def means(**filters):
        return [job["score_means"]["quality"] for job in list_values(context, RunListQuery(**filters))["jobs"]["items"]]

    assert means(sort="lowest:quality") == [[0.6], [0.9], [0.9]]
    assert means(score="quality=0.9") == [[0.9], [0.9]]
    assert means(score="quality<0.7") == [[0.6]]

    for job_id in ("job-1", "job-2"):
        ScoreService(context).give(NewScore(run=job_id, trial="trial-1", name="verdict", label="bad"))
    assert [means(score=wanted) for wanted in ("verdict=bad", "verdict")] == [[[0.6]], [[0.6]]]


def test_a_job_that_outlived_its_usage_records_says_when_they_were_deleted(database):
    ended_job(database, "job-a", days=40)
    write(database, looping("run", 1, days=40, labels=Labels("run", "0" * 32, "job-a", "trial-1")))
    assert read_run(operator(database), "job-a", None, None).deletion is None
    RetentionService(operator(database), pause=lambda _: None)._purger.expire(("endpoint",), now_us() - DAY_US)
    deletion = read_run(operator(database), "job-a", None, None).deletion
    assert (deletion.has_usage, deletion.time > iso(now_us() - DAY_US)) == (False, True)
