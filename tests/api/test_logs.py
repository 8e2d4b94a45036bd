from datetime import UTC, datetime

import pytest

from tests.support.samples import CHAT, MESSAGES, completion


@pytest.fixture(scope="module")
def keys(any_gateway):
    return {name: any_gateway.new_key(name) for name in ("ada", "ben")}


@pytest.fixture(scope="module")
def log(any_gateway, provider_server, keys):
    """Five calls, whose correlation ids are a to e."""

    def call(name, sample, key, answer, status=200, headers=None, **fields):
        provider_server.replies(answer, status=status)
        sample.call(any_gateway, keys[key], {"x-correlation-id": name, **(headers or {})}, **fields)

    call("a", CHAT, "ada", completion(text="100% sure"))
    call("b", CHAT, "ben", CHAT.reply, headers={"session-id": "s1"}, model="other")
    call("c", MESSAGES, "ada", {}, status=429, headers={"x-trace-id": "cd" * 16})
    call("d", MESSAGES, "ben", {}, status=529)
    call("e", CHAT, "ada", CHAT.reply)
    any_gateway.rows(5)
    return lambda **query: any_gateway.http.get("/api/logs", params=query).json()


def names(listing):
    return "".join(row["correlation_id"] for row in listing["items"])


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, "edcba"),
        ({"status_code": 429}, "c"),
        ({"status_code_from": 400}, "dc"),
        ({"status_code_from": 400, "status_code_to": 499}, "c"),
        ({"status_code": 200, "status_code_from": 400}, ""),
        ({"model": "other"}, "b"),
        ({"provider": "mock", "user": "admin", "log_type": "endpoint"}, "edcba"),
        ({"provider": "none"}, ""),
        ({"user": "nobody"}, ""),
        ({"log_type": "mcp"}, ""),
        ({"api_key": "ben"}, "db"),
        ({"endpoint": "/v1/mess"}, "dc"),
        ({"endpoint": "/v1/%"}, ""),
        ({"correlation_id": "a"}, "a"),
        ({"session_id": "s1"}, "b"),
        ({"trace_id": "cd" * 16}, "c"),
        ({"search": "HAIKU"}, "dc"),
        ({"search": "status 529"}, "d"),
        ({"search": "100% su"}, "a"),
        ({"search": "%"}, ""),
        ({"run": "s1"}, "b"),
        ({"run": "a", "workspace": "default"}, "a"),
        ({"workspace": "other"}, ""),
        ({"search": "' OR 1=1 --"}, ""),
        ({"start_date": "2999-01-01"}, ""),
        ({"end_date": "2020-01-01T00:00:00+02:00"}, ""),
    ],
    ids=str,
)
def test_filters(log, query, expected):
    listing = log(**query)
    assert (names(listing), listing["total"]) == (expected, len(expected))


def test_an_end_date_covers_its_whole_day(log):
    moments = {row["correlation_id"]: datetime.fromtimestamp(row["timestamp"], UTC) for row in log()["items"]}
    assert names(log(end_date=str(moments["e"].date()))) == "edcba"
    assert names(log(start_date=moments["b"].isoformat(), end_date=moments["d"].isoformat())) == "dcb"


def test_pages(log):
    pages = [log(page=page, page_size=2) for page in (1, 2, 3)]
    assert [(names(page), page["has_more"]) for page in pages] == [("ed", True), ("cb", True), ("a", False)]
    assert {(page["total"], page["next_cursor"]) for page in pages} == {(5, None)}


def test_cursors_go_both_ways(log):
    first = log(limit=2)
    second = log(limit=2, cursor=first["next_cursor"])
    third = log(limit=2, cursor=second["next_cursor"])
    assert [names(page) for page in (first, second, third)] == ["ed", "cb", "a"]
    assert (third["next_cursor"], third["total"]) == (None, None)
    assert names(log(limit=2, before_cursor=second["next_cursor"])) == "dc"


@pytest.mark.parametrize(
    ("field", "value"),
    [("page_size", 201), ("page", 0), ("cursor", "?"), ("start_date", "May"), ("log_type", "x"), ("search", "\0")],
)
def test_a_bad_value_is_named(log, field, value):
    assert log(**{field: value})["error"]["param"] == field


def test_a_key_sees_only_its_own_rows(any_gateway, log, keys):
    def as_ben(path):
        return any_gateway.http.get(path, headers={"authorization": f"Bearer {keys['ben']}"})

    assert names(as_ben("/api/logs").json()) == "db"
    assert as_ben("/api/logs/stats").json()["total"] == 2
    assert [as_ben(f"/api/logs/{row['request_id']}").status_code for row in log()["items"]] == [404, 200] * 2 + [404]
