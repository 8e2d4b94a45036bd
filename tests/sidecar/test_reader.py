"""Files as the original writes them."""

import json

import pytest

from counterfoil.billing.usage import UsageQuery, usage_report
from counterfoil.core.errors import ConfigError
from counterfoil.formats.runs import read_run
from counterfoil.logs.files import FileLog
from counterfoil.logs.query import LogQuery
from tests.support.sidecar import PAYLOADS, STATS, billed


def line(seq, minute, **fields):
    head = {"seq": seq, "timestamp": f"2026-03-01T10:0{minute}:00.000Z", "endpoint": "chat", "status_code": 200}
    return head | {"returned_status_code": None, "error": None} | fields


@pytest.fixture
def folder(tmp_path):
    figures = {
        "model": "a/b",
        "provider": "a",
        "prompt_tokens": 10,
        "completion_tokens": 2,
        "cost_usd": 0.1,
        "latency_ms": 5,
    }
    stats = [line("aaaaaaaa-2", 1, **figures), line("bbbbbbbb-1", 2, **figures), line("bbbbbbbb-2", 3, **figures)]
    stats[2] |= {"returned_status_code": 429, "model": "c/d", "cached_tokens": "NaN"}
    payloads = [
        line(
            "aaaaaaaa-2",
            1,
            request={"messages": ["h1", "h2"], "tools": "h3"},
            blobs={"h1": {"content": "\ud83d"}},
            response=billed(0.1),
        ),
        line(
            "aaaaaaaa-1",
            0,
            request={},
            received_request={"messages": ["h2"]},
            blobs={"h2": {"content": "Later"}, "h3": []},
        ),
        line("bbbbbbbb-1", 2, request=None, response=None, truncated=True),
    ]
    for name, lines in ((STATS, stats), (PAYLOADS, payloads)):
        (tmp_path / name).write_text("".join(json.dumps(each) + "\n" for each in lines) + '{"seq": "bbbbbbbb-3", "time')
    return tmp_path


def test_it_takes_late_blobs_several_boots_truncated_lines_and_a_torn_end(folder):
    run = read_run(folder)
    log = FileLog(run)
    requests = {
        row["request_id"]: json.loads(bytes(log.row(row["request_id"])["request_body"]))
        for row in log.newest(LogQuery(), 9)
    }
    assert list(requests.items()) == [
        ("bbbbbbbb-2", {"_missing": True}),
        ("bbbbbbbb-1", {"_log_full": True}),
        ("aaaaaaaa-2", {"messages": [{"content": "\ud83d"}, {"content": "Later"}], "tools": []}),
        ("aaaaaaaa-1", {"messages": [{"content": "Later"}]}),
    ]
    assert len(run.warnings) == 3
    summary = usage_report(log.usage_groups, UsageQuery(), {})["summary"]
    assert [summary[name] for name in ("total_cost", "total_requests", "unpriced_requests", "success_rate")] == [
        0.3,
        4,
        1,
        75,
    ]


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({"status_code": 429}, 1),
        ({"model": "a/b"}, 2),
        ({"run": "aaaaaaaa"}, 2),
        ({"content": "later"}, 2),
        ({"search": "C/D"}, 1),
        ({"start_date": "2026-03-01T10:02:00"}, 2),
        ({"api_key": "any"}, 0),
    ],
    ids=str,
)
def test_the_filters_work_on_files(folder, query, count):
    assert len(FileLog(read_run(folder)).newest(LogQuery(**query), 9)) == count


def test_files_that_an_editor_has_saved_read_the_same(folder):
    before = [call.record for call in read_run(folder).calls]
    for name in (STATS, PAYLOADS):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert [call.record for call in read_run(folder).calls] == before


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="holds neither"):
        read_run(tmp_path)


@pytest.mark.parametrize(("slices", "source"), [(0, "computed"), (3, "estimated")])
def test_a_count_that_has_no_price_makes_the_cost_an_estimate(tmp_path, slices, source):
    response = {"usage": {"prompt_tokens": 10, "gpu_slices": slices}}
    (tmp_path / STATS).write_text(json.dumps(line("aaaaaaaa-1", 1, cost_usd=0.1)) + "\n")
    (tmp_path / PAYLOADS).write_text(json.dumps(line("aaaaaaaa-1", 1, request={}, response=response)) + "\n")
    row = FileLog(read_run(tmp_path)).row("aaaaaaaa-1")
    assert (row["cost_usd"], row["cost_source"]) == (0.1, source)
