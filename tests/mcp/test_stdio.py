import json
import signal

import pytest

from tests.mcp.rig import TOKEN, Caller, is_gone, messages, refusal, stdio
from tests.support.gateway import eventually


def test_clients_with_one_key_and_equal_ids_get_their_own_answers(hub):
    one = Caller(hub, "plain")
    other = Caller(hub, "plain", one.key)
    with one.holding(who="one") as (_, first), other.holding(who="other") as (_, second):
        pid = one.result("release")["pid"]
        answers = [(each["id"], each["result"]["arguments"], each["result"]["pid"]) for each in (*first, *second)]
    assert answers == [(1, {"who": "one"}, pid), (1, {"who": "other"}, pid)]
    assert Caller(hub, "plain").result()["pid"] != pid


def test_a_session_is_its_keys_alone_and_ends_with_its_process(hub):
    owner, stranger = Caller(hub, "plain").initialize(), Caller(hub, "plain")
    pid = owner.result()["pid"]
    stranger.headers["mcp-session-id"] = owner.headers["mcp-session-id"]
    assert refusal(stranger.call()) == (404, "mcp_session_not_found")
    assert hub.http.delete(owner.path, headers=stranger.headers).status_code == 404

    owner.result("announce")  # while no stream is open
    with owner.stream() as standing:
        heard = messages(standing)
        owner.result("announce")
        assert hub.http.delete(owner.path, headers=owner.headers).status_code == 200
        assert [message["method"] for message in heard] == ["notifications/tools/list_changed"] * 2
    assert refusal(owner.call()) == (404, "mcp_session_not_found")
    started, stopped = owner.rows(2, "server_")
    assert (started["outcome"], stopped["outcome"]) == ("success", "success")
    assert "the client ended its session" in stopped["log_metadata"]["mcp_reason"]
    assert is_gone(pid)


def test_a_server_of_the_older_generation_makes_a_client_fall_back(hub):
    caller = Caller(hub, "old")
    probe = caller.post(caller.request("server/discover", id="p"))
    assert (probe.status_code, probe.json()["id"], probe.json()["error"]["code"]) == (400, "p", -32601)
    assert caller.initialize().result(a=1)["arguments"] == {"a": 1}
    assert "only the older protocol" in caller.rows(1, "server_stop")[0]["log_metadata"]["mcp_reason"]
    assert {row["outcome"] for row in caller.rows(4)} == {"success"}


def test_hanging_up_cancels_a_request_that_has_no_session(hub):
    caller = Caller(hub, "plain")
    with caller.holding() as (reply, _):
        pass
    assert hub.row(reply)["status_code"] == 499
    assert caller.result()["cancelled"] == [1]


def test_a_notification_cancels_a_request_in_a_session(hub):
    caller = Caller(hub, "plain").initialize()
    with caller.holding() as (reply, rest):
        assert refusal(caller.call(id=1)) == (400, "invalid_message")
        notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        assert caller.post(notice).status_code == 202
        assert [message["error"]["data"]["code"] for message in rest] == ["mcp_cancelled"]
    assert hub.row(reply)["error_message"] == "The client cancelled the request."
    assert caller.result()["cancelled"] == [1]


def test_a_slow_call_times_out_and_is_cancelled(hub):
    caller = Caller(hub, "hasty").initialize()
    reply = caller.call("hold", id=7)
    assert (*refusal(reply), reply.json()["id"]) == (504, "mcp_timeout", 7)
    assert caller.result()["cancelled"] == [7]


def test_a_server_gets_only_the_variables_that_are_meant_for_it(hub):
    seen = Caller(hub, "plain").result("environment")
    assert set(seen["env"]) - {"LC_CTYPE"} == {"HOME", "PATH", "MODE", "TOKEN", "LOGIN"}
    assert (seen["env"]["TOKEN"], seen["cwd"]) == (TOKEN, str(hub.folder / "home"))


@pytest.mark.parametrize("has_session", [False, True])
def test_a_server_that_crashes_leaves_no_process_and_is_started_again(hub, has_session):
    caller = Caller(hub, "plain").initialize() if has_session else Caller(hub, "plain")
    before = caller.result("breed")
    reply = caller.call("crash")
    assert reply.json()["error"]["message"] == "MCP server `plain` exited with status 3."
    assert all(map(is_gone, [before["pid"], *before["children"]]))
    [stopped] = caller.rows(1, "server_stop")
    assert stopped["log_metadata"]["mcp_result_summary"] == {"stderr": f"Out of {TOKEN[:3]}***{TOKEN[-4:]}\n"}
    assert hub.row(reply)["error_message"] == stopped["error_message"] == reply.json()["error"]["message"]
    if has_session:
        assert refusal(caller.call()) == (404, "mcp_session_not_found")
        del caller.headers["mcp-session-id"]
        caller.initialize()
    assert caller.result()["pid"] != before["pid"]


def test_a_server_that_cannot_start_is_tried_ever_more_slowly(hub):
    caller = Caller(hub, "absent")
    replies = [caller.call()]
    while replies[-1].status_code == 502 and len(replies) < 8:
        replies.append(caller.call())
    assert len(replies) >= 4 and refusal(replies[-1]) == (503, "mcp_server_down")
    assert "its command was not found" in replies[-1].json()["error"]["message"]
    assert int(replies[-1].headers["retry-after"]) >= 1
    assert {row["outcome"] for row in caller.rows(len(replies) - 1, "server_start")} == {"error"}


def test_processes_are_bounded_and_no_key_pushes_out_anothers_session(hub):
    first, second = Caller(hub, "single"), Caller(hub, "single")
    pid = first.result()["pid"]
    second.initialize()
    assert is_gone(pid)
    assert refusal(first.call()) == (503, "mcp_server_busy")
    assert second.call().is_success


def test_an_idle_process_is_stopped_and_a_busy_one_is_not(hub):
    busy, idle = Caller(hub, "sleepy"), Caller(hub, "sleepy")
    with busy.holding():
        pid = idle.result()["pid"]
        assert "it was idle" in idle.rows(1, "server_stop")[0]["log_metadata"]["mcp_reason"]
        assert is_gone(pid)
        assert busy.result()["held"] == 1


def test_messages_over_the_limit_are_refused_in_both_directions(hub):
    caller = Caller(hub, "plain")
    assert refusal(caller.call(text="x" * 200_000)) == (413, "request_too_large")
    assert "max_message_bytes" in caller.call("flood").json()["error"]["message"]
    assert caller.result(text="x" * 150_000)["arguments"] == {"text": "x" * 150_000}


def test_a_message_of_many_lines_arrives_as_one_with_its_numbers_whole(hub):
    caller, arguments = Caller(hub, "plain"), {"big": 10**30, "text": "a\nb\u2028"}
    text = json.dumps(caller.request("tools/call", name="echo", arguments=arguments), indent=2, ensure_ascii=False)
    reply = hub.http.post(caller.path, content=text.replace("\n", "\r\n").encode("utf-8-sig"), headers=caller.headers)
    assert reply.json()["result"]["arguments"] == arguments


def test_headers_must_match_the_body(hub):
    caller = Caller(hub, "plain")
    assert caller.call(headers={"mcp-name": "other"}).json()["error"]["code"] == -32020
    assert caller.call(headers={"mcp-name": "=?base64?ZWNobw==?=", "mcp-method": "tools/call"}).is_success


def test_no_process_outlives_the_gateway_however_it_ends(start):
    gateway = start(extra=stdio("plain"), env={"MCP_TOKEN": TOKEN})
    caller = Caller(gateway, "plain")
    killed = caller.result("breed")
    caller.result("dig in")
    with caller.holding() as (reply, _):
        gateway.stop(signal.SIGKILL)

    assert gateway.start().row(reply)["outcome"] == "interrupted"
    stopped = caller.initialize().result("breed")
    with caller.stream():
        assert gateway.stop() == 0
    assert all(map(is_gone, [stopped["pid"], *stopped["children"]]))
    eventually(lambda: all(map(is_gone, [killed["pid"], *killed["children"]])))
    assert "plain: server_stop" in gateway.run("logs", "--log-type", "mcp").stdout
    assert "Traceback" not in gateway.output
