"""Arguments and results are content, though they show in `log_metadata`."""

import json

from tests.mcp.rig import LOGIN, TOKEN, Caller


def content_of(caller, reply):
    """The same in the list as in the whole row."""
    whole, [listed] = caller.gateway.row(reply), caller.rows(1, "tool_call")
    assert whole["log_metadata"] == listed["log_metadata"]
    return whole["log_metadata"]["mcp_arguments"], whole["log_metadata"]["mcp_result_summary"]


def test_secrets_are_masked_in_the_row_and_not_in_the_call(hub):
    caller = Caller(hub, "plain")
    secrets = {"password": "hunter2-and-more", "ours": caller.key, "theirs": TOKEN}
    reply = caller.call(city="Oslo", **secrets)
    assert reply.json()["result"]["arguments"] == {"city": "Oslo", **secrets}
    arguments, result = content_of(caller, reply)
    assert arguments["city"] == result["arguments"]["city"] == "Oslo"
    assert not any(secret in json.dumps(hub.row(reply)) for secret in secrets.values())


def test_a_variable_of_many_lines_is_masked_whole_also_inside_a_text_that_is_json(hub):
    reply = Caller(hub, "plain").call(plain=LOGIN, text=json.dumps({"read": LOGIN}))
    assert "second line" in reply.text and "second line" not in json.dumps(hub.row(reply))


def test_content_obeys_the_privacy_controls(hub):
    usual, calls = {"log_input_output": True, "sampling_rate": 1, "max_logged_body_bytes": 1 << 20}, {}
    for marker, settings in {
        "_bodies_disabled": {"log_input_output": False},
        "_sampled_out": {"sampling_rate": 0},
        "_truncated": {"max_logged_body_bytes": 5},
        "_erased": {},
    }.items():
        hub.set_logging(**usual | settings)
        caller = Caller(hub, "plain")
        calls[marker] = caller, caller.call(city="Timbuktu", headers={"mcp-param-city": "Timbuktu"})
    _, last = calls["_erased"]
    assert "Timbuktu" in json.dumps(hub.row(last))
    hub.http.post("/api/logs/erase", json={"request_id": last.headers["x-request-id"]}).raise_for_status()

    for marker, (caller, reply) in calls.items():
        assert [side[marker] for side in content_of(caller, reply)] == [True, True]
        assert "Timbuktu" not in json.dumps(hub.row(reply))


def test_a_json_rpc_error_is_a_failure_and_its_words_are_content(hub):
    caller, uri = Caller(hub, "plain"), "https://me:pw@docs.example/a?who=Ada"
    reply = caller.post(caller.request("resources/read", uri=uri), {"mcp-name": uri})
    row = hub.row(reply)
    assert (row["outcome"], row["error_message"]) == ("failure", "The server answered with JSON-RPC error -32601.")
    assert row["log_metadata"]["mcp_result_summary"]["error"]["message"] == "The server's own words"
    assert row["log_metadata"]["mcp_resource_name"] == "https://docs.example/a"
    assert row["request_headers"]["mcp-name"] == "***"


def test_a_large_value_is_left_out_of_the_list_alone(hub):
    caller, text = Caller(hub, "plain"), "word " * 20_000
    assert hub.row(caller.call(text=text))["log_metadata"]["mcp_arguments"] == {"text": text}
    assert caller.rows(1, "tool_call")[0]["log_metadata"]["mcp_arguments"]["_truncated"]


def test_a_picture_is_summed_up_and_the_command_line_shows_the_operation(hub):
    caller = Caller(hub, "plain")
    reply = caller.call("picture", of="a cat")
    assert content_of(caller, reply)[1]["content"][0] == {"type": "image", "data": {"$binary": True, "size": 300}}
    table = hub.run("logs", "--log-type", "mcp", "--run", caller.name).stdout
    assert "OPERATION" in table and "plain: tool_call picture" in table and "COST" not in table
    assert '[arguments]\n  {\n    "of": "a cat"' in hub.run("logs", reply.headers["x-request-id"]).stdout
