"""What the official SDKs and the provider see of a call that searches."""

import threading

import anthropic
import openai
import pytest

from tests.support.budgets import spend_of, unique
from tests.support.samples import CHAT, CONVERSATIONS, HELLO
from tests.web_search.rig import ANSWER, PAGES, Chat, Messages, Responses, plays, search

ERRORS = (openai.APIError, anthropic.APIError)
TWO_ROUNDS = ("Looking.", search(), search("moon")), (ANSWER,)


def offered(request):
    return [tool.get("function", tool)["name"] for tool in request.json["tools"]]


def test_rounds_become_one_reply(client, provider, engine):
    plays(provider, ("Looking.", search()), (None, search("moon")), (ANSWER,))
    client.ask(tool_choice=client.forced)
    assert (client.texts, client.calls, client.tokens) == (["Looking.", ANSWER], [], (300, 60))
    first, second, third = provider.received
    assert offered(first) == ["web_search"]
    assert "web_search_options" not in first.json
    assert first.json["tool_choice"] not in ("auto", {"type": "auto"})
    assert second.json["tool_choice"] in ("auto", {"type": "auto"})
    assert third.body.count(b"High water at noon.") == 2
    assert [each.body for each in engine.received] == [b"q=tides&format=json", b"q=moon&format=json"]


def test_search_works_over_translation(client, provider):
    plays(provider, *TWO_ROUNDS)
    is_chat = isinstance(client, Chat)
    client.ask(model="on-messages" if is_chat else "on-chat")
    assert (client.texts, client.tokens) == (["Looking.", ANSWER], (200, 40))
    assert provider.received[1].path == ("/v1/messages" if is_chat else "/v1/chat/completions")
    assert provider.received[1].body.count(b"High water at noon.") == 2


def test_a_message_shows_its_searches_and_can_come_back(gateway, provider, streams):
    plays(provider, *TWO_ROUNDS)
    client = Messages(gateway, streams)
    reply = client.ask()
    anthropic.types.Message.model_validate(reply)
    _, use, _, found, _, _ = reply["content"]
    assert (use["type"], use["input"], found["tool_use_id"]) == ("server_tool_use", {"query": "tides"}, use["id"])
    assert [page["url"] for page in found["content"]] == [page["url"] for page in PAGES]
    assert reply["usage"]["server_tool_use"]["web_search_requests"] == 2
    if streams:
        kinds = [event.type for event in client.events]
        assert [kinds.count(f"message_{name}") for name in ("start", "delta", "stop")] == [1, 1, 1]
        assert [event.index for event in client.events if event.type == "content_block_start"] == list(range(6))

    client.ask(messages=[*HELLO, {"role": "assistant", "content": reply["content"]}, *HELLO], tools=[])
    _, asked, answered, said, _ = provider.received[-1].json["messages"]
    assert [block["id"] for block in asked["content"][1:]] == [block["tool_use_id"] for block in answered["content"]]
    assert answered["content"][0]["content"] == provider.received[1].json["messages"][2]["content"][0]["content"]
    assert (said["content"][0]["text"], client.texts) == (ANSWER, [ANSWER])


def test_a_response_shows_its_searches_and_can_come_back(gateway, provider, streams):
    plays(provider, *TWO_ROUNDS)
    client = Responses(gateway, streams)
    reply = client.ask(store=False)
    call = openai.types.responses.ResponseFunctionWebSearch.model_validate(reply["output"][1])
    assert (call.status, call.action.query, call.action.sources[0].url) == ("completed", "tides", PAGES[0]["url"])
    if streams:
        assert [event.sequence_number for event in client.events] == list(range(len(client.events)))
        assert [event.response.id for event in client.events if hasattr(event, "response")] == ["resp_1"] * 2
        for stage in ("added", "done"):
            places = [event.output_index for event in client.events if event.type == f"response.output_item.{stage}"]
            assert places == [0, 1, 2, 3]

    bare = {"type": "web_search_call", "action": {"type": "search", "query": "moon"}}  # as Codex sends it
    client.ask(input=[*HELLO, reply["output"][1], bare, *HELLO])
    _, asked, answered, _, forgotten, _ = provider.received[-1].json["input"]
    assert (asked["type"], asked["call_id"]) == ("function_call", answered["call_id"])
    assert "High water" in answered["output"]
    assert "not kept" in forgotten["output"]


def test_a_stored_response_continues_from_its_last_round(gateway, provider, streams):
    plays(provider, *TWO_ROUNDS)
    client = Responses(gateway, streams, gateway.new_key(unique("stored")))
    shown = client.ask()["id"]
    client.ask(previous_response_id=shown)
    assert provider.received[-1].json["previous_response_id"] == "resp_2"
    provider.replies({"id": "resp_2"})
    client.api.responses.delete(shown)
    assert provider.received[-1].path == "/v1/responses/resp_2"


def test_a_completion_cites_the_results_that_it_names(gateway, provider, streams):
    plays(provider, *TWO_ROUNDS)
    client = Chat(gateway, streams)
    reply = client.ask()
    said = reply["choices"][0]["message"]
    [cited] = [each["url_citation"] for each in said["annotations"]]
    assert said["content"][cited["start_index"] : cited["end_index"]] == cited["url"] == PAGES[0]["url"]
    assert reply["usage"]["server_tool_use"] == {"web_search_requests": 2}
    client.ask(messages=[*HELLO, said, *HELLO])
    assert b"annotations" not in provider.received[-1].body


def test_a_clients_call_waits_for_the_search_beside_it(client, provider, engine):
    plays(provider, (None, ("web_search", {}), search(name="web_search_2")), ("So.", ("web_search", {})))
    client.ask(own=["web_search"])
    assert sorted(offered(provider.received[0])) == ["web_search", "web_search_2"]
    assert b"was not run" in provider.received[1].body
    assert (client.texts, client.calls, len(engine.received)) == (["So."], ["web_search"], 1)


def test_a_model_that_never_stops_searching_is_stopped(client, provider, engine):
    plays(provider, ("More.", search()))
    reply = client.ask(tool={"max_uses": 1})
    assert (len(engine.received), len(provider.received), client.calls) == (1, 3, [])
    assert b"No searches are left" in provider.received[2].body
    assert provider.received[2].json["tool_choice"] in ("none", {"type": "none"})
    assert reply.get("stop_reason") != "tool_use"
    assert reply.get("choices", [{}])[0].get("finish_reason") != "tool_calls"


@pytest.mark.parametrize("kind", [Messages, Responses, Chat])
def test_a_cap_stops_a_later_round(gateway, provider, kind, streams):
    plays(provider, ("More.", search()))
    name = unique("capped")
    client = kind(gateway, streams, gateway.new_key(name, budget_usd=0.25))  # a round costs $0.10
    with pytest.raises(ERRORS, match="budget"):
        client.ask()
    row = gateway.row(client.request_id)
    assert (len(provider.received), row["status_code"], row["completion_tokens"]) == (2, 429, 40)
    line = spend_of(gateway, name, 1)
    assert line["total_spend_usd"] == sum(row["cost_usd"] or 0 for row in gateway.rows(3, api_key=name)) == 0.2
    assert line["total_requests"] == 1


def test_a_later_round_that_the_provider_refuses_is_an_error(client, provider):
    first = plays(provider, *TWO_ROUNDS)
    refusal = {"error": {"message": "status 400"}}
    provider.script = lambda exchange: exchange.reply(refusal, 400) if provider.received[1:] else first(exchange)
    with pytest.raises(ERRORS, match="status 400"):
        client.ask()


@pytest.mark.parametrize("sample", CONVERSATIONS, ids=str)
def test_text_goes_out_as_it_comes(gateway, provider, sample):
    seen, in_time = threading.Event(), []

    def script(exchange):
        exchange.start_stream()
        exchange.write(b"".join(sample.events[:-2]))
        in_time.append(seen.wait(10))
        exchange.write(b"".join(sample.events[-2:]))
        exchange.end_stream()

    provider.script = script
    with sample.open_stream(gateway, tools=[{"type": "web_search"}]) as reply:
        for line in reply.iter_lines():
            if '" there"' in line:
                seen.set()
    assert in_time == [True]


@pytest.mark.parametrize("sample", CONVERSATIONS, ids=str)
def test_other_calls_pass_unchanged(gateway, provider, settings, sample):
    provider.script, tools = sample.script, [{"type": "web_search"}]
    replies = [sample.call(gateway, model="native", tools=tools), sample.call(gateway, tools=[{"name": "web_search"}])]
    settings(enabled=False)
    replies.append(sample.call(gateway, tools=tools))
    assert [each.body for each in provider.received] == [reply.request.content for reply in replies]
    assert [reply.json() for reply in replies] == [sample.reply] * 3


@pytest.mark.parametrize(
    ("tool", "fields", "cause"),
    [
        ({"max_uses": -1}, {}, "max_uses"),
        ({"allowed_domains": "a.example"}, {}, "domains"),
        ({}, {"n": 2}, "one answer"),
    ],
)
def test_what_cannot_be_honoured_is_refused(gateway, provider, tool, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        Chat(gateway, False).ask(tool=tool, **fields)
    assert provider.received == []


def test_a_round_that_outran_its_lowered_limit_is_on_record_though_the_next_is_refused(gateway, provider):
    plays(provider, ("", search()))  # with 20 tokens, whatever the limit
    key = gateway.new_key("outrun", budget_usd=0.09)
    row = gateway.row(CHAT.call(gateway, key, model="m", max_tokens=20, web_search_options={}))
    assert (row["status_code"], row["cost_usd"]) == (429, 0.1)
    assert row["log_metadata"]["budget"] == {"held_usd": 0.09, "clamped_max_tokens": 18, "overshoot_usd": 0.01}
