"""The backends, and the row of each search."""

import json
from urllib.parse import parse_qs

import pytest

from counterfoil.web_search.loop import MAX_RESPONSE_BYTES, MAX_SNIPPET
from counterfoil.wire.search.calls import SearchOptions
from tests.support.gateway import eventually
from tests.support.samples import MESSAGES
from tests.web_search.rig import ANSWER, PAGES, SEARCH_KEY, Messages, plays, search


def searched(gateway, provider, *calls, **tool):
    """The content of each result block, and the call's request id."""
    provider.reset()
    plays(provider, (None, *(calls or [search()])), (ANSWER,))
    client = Messages(gateway, False)
    blocks = client.ask(tool=tool)["content"]
    assert client.texts == [ANSWER]
    return [block["content"] for block in blocks if block["type"] == "web_search_tool_result"], client.request_id


def test_no_word_of_a_query_is_a_command_to_searxng(gateway, provider, engine):
    searched(gateway, provider, search("!wp css !!g :de <3 hello! a:b"))
    assert parse_qs(engine.received[0].body.decode())["q"] == ['"!wp" css "!!g" ":de" "<3" hello! a:b']


def test_each_search_has_a_row_under_its_call(gateway, provider, settings):
    settings(max_uses=1)
    [_, refused], parent = searched(gateway, provider, search(f"tides {SEARCH_KEY}"), search("moon"), max_uses=5)
    assert refused["error_code"] == "max_uses_exceeded"
    call, first, second = (gateway.row(parent + suffix) for suffix in ("", ":search-1", ":search-2"))
    assert (first["log_type"], first["endpoint"], first["parent_request_id"]) == (
        "web_search",
        "/tools/web_search",
        parent,
    )
    assert all(first[name] == call[name] for name in ("api_key_name", "correlation_id", "trace_id"))
    metadata = {name.removeprefix("web_search_"): value for name, value in first["log_metadata"].items()}
    expected = {"status": "success", "result_count": 2, "provider": "searxng", "max_uses": 1, "current_use": 1}
    assert expected.items() <= metadata.items()
    assert metadata["query"].startswith("tides ")
    assert metadata["results"][0]["snippet"] == "High water at noon."
    assert second["log_metadata"]["web_search_status"] == "max_uses_exceeded"
    assert (call["prompt_tokens"], call["cost_usd"]) == (200, 0.2)
    assert SEARCH_KEY not in json.dumps([call, first])
    calls = gateway.http.get("/api/logs", params={"log_type": "endpoint"}).json()["total"]
    assert gateway.http.get("/api/logs/usage-stats").json()["summary"]["total_requests"] == calls


@pytest.mark.parametrize(
    ("logging", "marker"),
    [
        ({"log_input_output": False}, "_bodies_disabled"),
        ({"sampling_rate": 0}, "_sampled_out"),
        ({"max_logged_body_bytes": 50}, "_truncated"),
    ],
)
def test_query_and_results_are_content(gateway, provider, settings, logging, marker):
    settings("logging", **logging)
    _, parent = searched(gateway, provider, search("tides " * 20))
    row = gateway.row(f"{parent}:search-1")
    assert row["log_metadata"]["web_search_query"][marker] is row["log_metadata"]["web_search_results"][marker] is True
    assert "tides" not in json.dumps(row)


def test_a_failed_search_is_told_to_the_model_and_on_record(gateway, provider, engine, settings):
    settings(timeout_seconds=1)
    ways = {
        "dead": (lambda exchange: exchange.drop(), "could not be reached"),
        "silent": (lambda exchange: exchange.wait_for_hang_up(), "within 1 s"),
        "html": (lambda exchange: exchange.reply(b"<html>"), "did not send a JSON object"),
        "other": (lambda exchange: exchange.reply({"results": 3}), "no list"),
        "huge": (lambda exchange: exchange.reply(b" " * (MAX_RESPONSE_BYTES + 1)), "4 MiB"),
        "forbidden": (lambda exchange: exchange.reply({}, 403), "search.formats"),
        "moved": (lambda exchange: exchange.reply({}, 307, {"location": engine.url}), "status 307"),
        "busy": (lambda exchange: exchange.reply({}, 429), "status 429"),
    }
    engine.script = lambda exchange: ways[exchange.body.decode()[2:].partition("&")[0]][0](exchange)
    found, parent = searched(gateway, provider, *map(search, ways))
    assert [each["error_code"] for each in found] == ["unavailable"] * 7 + ["too_many_requests"]
    assert [block["is_error"] for block in provider.received[1].json["messages"][2]["content"]] == [True] * 8
    for use, (name, (_, cause)) in enumerate(ways.items(), 1):
        row = gateway.row(f"{parent}:search-{use}")
        assert cause in row["error_message"]
        assert row["log_metadata"]["web_search_status"] == ("rate_limited" if name == "busy" else "error")
    assert gateway.row(parent)["error_message"] is None


def test_a_bad_query_reaches_no_backend(gateway, provider, engine):
    found, _ = searched(gateway, provider, search(7), search("x" * 1001))
    assert [each["error_code"] for each in found] == ["invalid_tool_input", "query_too_long"]
    assert engine.received == []


def test_odd_results_are_mended_or_left_out(gateway, provider, engine):
    odd = [None, {"url": 5}, {"url": "javascript:x"}, {"url": "https://a.example", "content": "\ud800" + "x" * 9999}]
    many = [{"url": f"https://sea.example/{number}"} for number in range(30)]
    engine.replies({"results": odd + PAGES + PAGES + many})
    [found], _ = searched(gateway, provider, blocked_domains=["sky.example"])
    assert [page["title"] for page in found[:3]] == ["https://a.example", "Tides", "https://sea.example/0"]
    assert len(found) == 10
    assert found[0]["encrypted_content"].count("x") == MAX_SNIPPET - 1


@pytest.mark.parametrize(
    ("entry", "url", "holds"),
    [
        ("sea.example", "https://WWW.Sea.example./a", True),
        ("sea.example", "https://deepsea.example/", False),
        ("docs.sea.example", "https://sea.example/", False),
        ("https://sea.example/blog/", "http://sea.example:81/blog", True),
        ("sea.example/blog", "https://sea.example/blogs", False),
        ("sea.example/*/news", "https://sea.example/en/news/1", True),
        ("bücher.example", "https://xn--bcher-kva.example/", True),
    ],
)
def test_a_domain_holds_its_subdomains_and_paths(entry, url, holds):
    assert SearchOptions.parse({"filters": {"allowed_domains": [entry]}}).domains.allows(url) is holds
    assert SearchOptions.parse({"blocked_domains": [entry]}).domains.allows(url) is not holds


def test_a_search_has_its_row_when_the_client_hangs_up(gateway, provider, engine):
    plays(provider, (None, search()))
    engine.script = lambda exchange: exchange.wait_for_hang_up()
    with MESSAGES.open_stream(gateway, model="m", tools=[{"type": "web_search_20250305"}]) as reply:
        eventually(lambda: engine.received)
    call = gateway.row(reply)
    assert (call["status_code"], call["cost_usd"]) == (499, 0.1)
    row = gateway.row(f"{call['request_id']}:search-1")
    assert (row["status_code"], row["log_metadata"]["web_search_query"]) == (499, "tides")


def test_ollama_gets_its_key_at_the_address_of_the_file(gateway, provider, engine, settings):
    settings(provider="ollama", max_results=20)
    [found], _ = searched(gateway, provider)
    [request] = engine.received
    assert (request.path, request.json) == ("/api/web_search", {"query": "tides", "max_results": 10})
    assert (request.headers["authorization"], len(found)) == (f"Bearer {SEARCH_KEY}", 2)


def test_an_address_that_the_api_sets_gets_no_key(start, provider, engine):
    gateway = start(env={"SEARXNG_API_KEY": SEARCH_KEY})
    path = "/api/config/server/web-search"
    assert gateway.http.get(path).json()["enabled"] is False
    assert gateway.http.put(path, json={"url": "http://me:secret@127.0.0.1"}).status_code == 422
    gateway.http.put(path, json={"enabled": True, "url": engine.origin}).raise_for_status()
    searched(gateway, provider)
    assert "authorization" not in engine.received[0].headers
