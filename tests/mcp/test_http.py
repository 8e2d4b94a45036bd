import json
import threading

from tests.mcp.rig import TOKEN, Caller, messages, refusal
from tests.support.gateway import eventually

ANSWER = b'{ "jsonrpc":"2.0", "id":1, "result":{"n":1.50,"new":"\\u00e9"} }'
PROGRESS = b'id: 1\r\ndata: {"jsonrpc":"2.0","method":"notifications/progress","params":{}}\r\n\r\n'


def in_session(hub, scripted, server="scripted"):
    scripted.script = lambda seen: seen.reply(ANSWER, headers={"Mcp-Session-Id": "their.session"})
    return Caller(hub, server).initialize()


def test_bytes_pass_unchanged_and_keys_and_cookies_do_not(hub, scripted):
    scripted.script = lambda seen: seen.reply(ANSWER, headers={"set-cookie": "theirs=1", "x-new": "1"})
    caller, body = Caller(hub, "scripted"), b'{"id":1,  "method":"tools/call","params":{"name":"a","n":1.50}}'
    private = {"cookie": "ours=1", "x-api-key": "another-key", "origin": "https://app.example", "mcp-x": caller.key}
    for _ in range(2):
        reply = hub.http.post(caller.path, content=body, headers=caller.headers | private | {"mcp-param-a": "b"})
    seen = scripted.seen[-1]
    assert (seen.body, reply.content, reply.headers["x-new"]) == (body, ANSWER, "1")
    assert not any(name in seen.headers for name in private) and "set-cookie" not in reply.headers
    wanted = {"authorization": f"Bearer {TOKEN}", "x-team": "evals", "mcp-param-a": "b"}
    assert {name: seen.headers[name] for name in wanted} == wanted
    assert seen.headers["host"] in scripted.url


def test_events_pass_at_once_and_the_row_does_not_wait_for_the_streams_end(hub, scripted):
    go_on, events = threading.Semaphore(0), [PROGRESS, b"data: %s\n\n" % ANSWER]

    def script(seen):
        seen.events(events[0])
        go_on.acquire(timeout=20)
        seen.wfile.write(events[1])
        go_on.acquire(timeout=20)

    scripted.script, caller = script, Caller(hub, "scripted")
    with caller.stream(caller.request("tools/call", name="a")) as reply:
        pieces = reply.iter_raw()
        assert next(pieces) == events[0]
        go_on.release()
        assert next(pieces) == events[1]
        assert hub.row(reply)["outcome"] == "success"
        go_on.release()


def test_the_400_that_makes_a_client_fall_back_passes_and_is_no_failure(hub, scripted):
    scripted.script = lambda seen: seen.reply(b"No session", 400, "text/plain")
    caller = Caller(hub, "scripted")
    reply = caller.post(caller.request("server/discover"))
    assert (reply.status_code, reply.content) == (400, b"No session")
    hub.row(caller.call())
    assert [row["error_message"] for row in caller.rows(1)] == ["The server answered with status 400."]


def test_only_the_key_that_opened_a_session_reaches_it(hub, scripted):
    owner, stranger = in_session(hub, scripted), Caller(hub, "scripted")
    for session in (owner.headers["mcp-session-id"], "their.session"):
        assert refusal(stranger.call(headers={"mcp-session-id": session})) == (404, "mcp_session_not_found")
    hub.http.delete(owner.path, headers=owner.headers)
    assert [(seen.command, seen.headers["mcp-session-id"]) for seen in scripted.seen[1:]] == [
        ("DELETE", "their.session")
    ]


def test_an_answer_that_comes_on_a_resumed_stream_completes_its_row(hub, scripted):
    caller = in_session(hub, scripted)
    scripted.script = lambda seen: seen.events(b"data: %s\n\n" % ANSWER if seen.command == "GET" else PROGRESS)
    reply = caller.call()
    assert reply.content == PROGRESS
    hub.http.get(caller.path, headers=caller.headers | {"last-event-id": "1"})
    assert scripted.seen[-1].headers["last-event-id"] == "1"
    assert hub.row(reply)["log_metadata"]["mcp_result_summary"] == {"n": 1.5, "new": "é"}


def test_a_timeout_inside_a_stream_is_told_to_the_client_and_to_the_server(hub, scripted):
    caller = in_session(hub, scripted, "hasty-http")
    scripted.script = lambda seen: (seen.events(PROGRESS), seen.rfile.read())
    reply = caller.call()
    assert [message.get("error", {}).get("code") for message in messages(reply)] == [None, -32001]
    assert hub.row(reply)["status_code"] == 504
    assert json.loads(eventually(lambda: scripted.seen[2:])[0].body)["params"] == {"requestId": 1}


def test_a_broken_reply_is_an_error_with_its_cause(hub, scripted):
    cases = [
        (lambda seen: seen.reply(b"", 307, headers={"location": "/elsewhere"}), "mcp_redirected"),
        (lambda seen: seen.reply(b"<html>", kind="text/html"), "mcp_bad_reply"),
        (lambda seen: seen.reply(b" " * 100_001), "mcp_reply_too_large"),
        (lambda seen: seen.events(b"data: " + b"x" * 100_001), "mcp_reply_too_large"),
        (lambda seen: seen.events(PROGRESS), "mcp_broke_off"),
        (lambda seen: seen.reply(b"{", headers={"content-length": "9"}), "mcp_broke_off"),
        (lambda seen: None, "mcp_unreachable"),
    ]
    caller = Caller(hub, "scripted")
    for script, code in cases:
        scripted.script = script
        assert f'"code":"{code}"' in caller.call().text
    endings = [(row["status_code"], row["log_metadata"]["error_code"]) for row in caller.rows(len(cases))]
    assert endings == [(502, code) for _, code in cases]


def test_a_servers_refusal_gives_away_neither_our_key_nor_its_login_page(hub, scripted):
    scripted.script = lambda seen: seen.reply(f"Bad {TOKEN}".encode(), 401, headers={"www-authenticate": "Bearer"})
    reply = Caller(hub, "scripted").call()
    assert reply.status_code == 401 and TOKEN not in reply.text and "www-authenticate" not in reply.headers


def test_a_dead_server_fails_only_its_own_calls(hub):
    dead = Caller(hub, "dead", allowed_mcp_servers=["dead", "plain"])
    row = hub.row(dead.post(dead.request("initialize")))
    assert (row["endpoint"], row["status_code"]) == ("/mcp/dead/initialize", 502)
    assert row["error_message"] == "MCP server `dead` cannot be reached: nothing accepts connections at its address."
    assert Caller(hub, "plain", dead.key).call().is_success
    listed = hub.http.get("/api/mcp/servers", headers=dead.headers).json()
    assert [(each["name"], each["kind"], each["health"]) for each in listed] == [
        ("dead", "http", "down"),
        ("plain", "stdio", "up"),
    ]
    assert not any(private in hub.http.get("/api/mcp/servers").text for private in (TOKEN, "127.0.0.1", "python"))
