"""Replies, through a real gateway and the official SDKs."""

import json
import threading

import anthropic
import openai
import pytest

from counterfoil.wire.messages import MESSAGES
from tests.support.provider import event, named_events
from tests.translate.scripts import (
    COUNTS,
    HELLO,
    REQUESTS,
    ask,
    call,
    chat_stream,
    chunk,
    completion,
    counts_in,
    translation,
)

on_chat = pytest.mark.parametrize("client", ["messages", "responses"])
both_ways = pytest.mark.parametrize("streamed", [False, True])

A, B = {"path": 'é "a"\n'}, {"path": "b"}
PIECES_OF_CALLS = {
    "interleaved": [
        call("read", '{"path":', index=0, id="a"),
        call("list", '{"pa', index=1, id="b"),
        call(None, 'th":"b"}', index=1),
        call(None, json.dumps(A["path"]) + "}", index=0),
    ],
    "no indexes": [call("read", A, id="a"), call("list", '{"path"', id="b"), call(None, ':"b"}')],
    "no ids": [call("read", A, index=0), call("list", B, index=1)],
    "neither": [call("read", A), call("list", B)],
    "one index and one id": [call("read", A, index=0, id="0"), call("list", B, index=0, id="0")],
    "repeated labels": [call("read", A, id="a"), call("list", '{"path"', id="b"), call("list", ':"b"}', id="b")],
    "a late name": [call("read", A, index=0), call(None, "", index=1, id="b"), call("list", B, index=1)],
    "text within a call": [call("read", "{"), {"content": "\n"}, call(None, json.dumps(A)[1:]), call("list", B)],
}


def claude_says(provider, streamed, content, **fields):
    usage = {"input_tokens": 30, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10, "output_tokens": 20}
    usage["output_tokens_details"] = {"thinking_tokens": 5}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "usage": usage, **fields}
    provider.streams(MESSAGES.restream(message, {})) if streamed else provider.replies(message)


def model_says(provider, streamed, message, finish_reason="stop"):
    if streamed:
        provider.streams(chat_stream(*({name: part} for name, part in message.items()), finish_reason=finish_reason))
    else:
        provider.replies(completion(message, finish_reason))


@on_chat
def test_text_a_whole_call_and_two_parallel_calls_reach_the_client_and_the_log(translator, clients, provider, client):
    whole = call("find", {"name": "x"}, index=2, id="c")
    provider.streams(chat_stream({"content": "Let me "}, {"content": "see."}, whole, *PIECES_OF_CALLS["interleaved"]))

    answer = ask(clients, client, True)

    row = translator.row(answer.request_id)
    assert (answer.text, answer.calls) == ("Let me see.", [("find", {"name": "x"}), ("read", A), ("list", B)])
    assert answer.counts == counts_in(row) == COUNTS
    if client == "messages":
        logged = [block["input"] for block in row["response_body"]["content"][1:]]
        assert answer.reply.stop_reason == "tool_use"
    else:
        logged = [json.loads(item["arguments"]) for item in row["response_body"]["output"][1:]]
    assert logged == [{"name": "x"}, A, B]
    assert provider.received[0].path == "/v1/chat/completions"


@on_chat
@pytest.mark.parametrize("shape", PIECES_OF_CALLS)
def test_tool_calls_are_told_apart_however_they_are_streamed(clients, provider, client, shape):
    provider.streams(chat_stream(*PIECES_OF_CALLS[shape]))

    answer = ask(clients, client, True)

    assert answer.calls == [("read", A), ("list", B)]
    if client == "messages":
        ids = {block.id for block in answer.reply.content if block.type == "tool_use"}
    else:
        ids = {item.call_id for item in answer.reply.output if item.type == "function_call"}
    assert len(ids - {""}) == 2


@on_chat
@both_ways
@pytest.mark.parametrize(
    "reasoning",
    [
        {"reasoning_content": "Think."},
        {"reasoning": "Think.", "reasoning_details": [{"type": "reasoning.text", "text": "Think.", "signature": "s"}]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in "xy"]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Think."}]}]},
        {},
    ],
    ids=["deepseek", "openrouter", "encrypted", "mistral", "gemini"],
)
def test_the_provider_gets_its_own_turn_back_with_its_reasoning(clients, provider, client, streamed, reasoning):
    signed = call("read", B, id="a", type="function", extra_content={"google": {"thought_signature": "c2ln"}})
    signed["tool_calls"][0]["function"]["arguments"] = '{"path":"b"}'
    model_says(provider, streamed, reasoning | signed, "tool_calls")
    reply = ask(clients, client, streamed).reply

    if client == "messages":
        result = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}
        turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        ask(clients, client, streamed, messages=HELLO + turns)
    else:
        result = {"type": "function_call_output", "call_id": "a", "output": "ok"}
        ask(clients, client, streamed, input=[*HELLO, *reply.output, result])

    assert provider.received[1].json["messages"][1:] == [
        {"role": "assistant", "content": None} | reasoning | signed,
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
    ]


@both_ways
def test_claude_gets_its_own_turn_back_with_its_thinking(translator, clients, provider, streamed):
    content = [
        {"type": "thinking", "thinking": "Think.", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "eHl6"},
        {"type": "text", "text": "Let me see."},
        {"type": "tool_use", "id": "a", "name": "read", "input": A},
        {"type": "tool_use", "id": "b", "name": "list", "input": {}},
    ]
    claude_says(provider, streamed, content, stop_reason="tool_use")
    answer = ask(clients, "chat", streamed)
    [choice] = answer.reply.choices
    results = [{"role": "tool", "tool_call_id": name, "content": "ok"} for name in "ab"]

    ask(clients, "chat", streamed, messages=[*HELLO, choice.message.to_dict(), *results], reasoning_effort="low")

    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Think.")
    assert answer.counts == counts_in(translator.row(answer.request_id)) == COUNTS
    again = provider.received[1]
    assert again.json["messages"][1] == {"role": "assistant", "content": content}
    assert [block["tool_use_id"] for block in again.json["messages"][2]["content"]] == ["a", "b"]
    assert again.json["thinking"] == {"type": "enabled", "budget_tokens": 2048}
    assert (again.path, again.headers["anthropic-version"]) == ("/v1/messages", "2023-06-01")


@both_ways
def test_limits_and_refusals_end_an_answer_in_each_protocols_way(clients, provider, streamed):
    model_says(provider, streamed, {"content": "Once"}, "length")
    assert ask(clients, "messages", streamed).reply.stop_reason == "max_tokens"
    assert ask(clients, "responses", streamed).reply.incomplete_details.reason == "max_output_tokens"

    model_says(provider, streamed, {"refusal": "No."})
    message = ask(clients, "messages", streamed).reply
    assert (message.stop_reason, message.stop_details.explanation) == ("refusal", "No.")
    assert ask(clients, "responses", streamed).reply.output[0].content[0].refusal == "No."

    claude_says(provider, streamed, [], stop_reason="refusal", stop_details={"explanation": "No."})
    [choice] = ask(clients, "chat", streamed).reply.choices
    assert (choice.finish_reason, choice.message.refusal) == ("content_filter", "No.")


@on_chat
def test_without_usage_or_done_the_client_gets_the_rows_estimate(translator, clients, provider, client):
    provider.streams([chunk({"content": "Hello there"}), chunk({}, "stop")])

    answer = ask(clients, client, True)

    assert answer.text == "Hello there"
    assert answer.counts == counts_in(translator.row(answer.request_id))
    assert answer.counts["output_total"] == 3


def test_text_is_never_held_back(clients, provider):
    was_read, in_time = threading.Event(), []

    def script(exchange):
        first, *rest = chat_stream({"content": "One"}, {"content": " two"})
        exchange.start_stream()
        exchange.write(first)
        in_time.append(was_read.wait(20))
        exchange.write(b"".join(rest))
        exchange.end_stream()

    provider.script = script
    with clients["messages"].stream(**REQUESTS["messages"]) as stream:
        for _ in stream.text_stream:
            was_read.set()
    assert in_time == [True]


@on_chat
def test_a_cut_stream_gets_no_closing_event(translator, provider, client):
    provider.streams([chunk({"content": "Once"})])

    with translator.http.stream("POST", f"/v1/{client}", json=REQUESTS[client] | {"stream": True}) as reply:
        seen = b"".join(reply.iter_bytes())

    assert b"Once" in seen
    assert b"message_stop" not in seen and b"response.completed" not in seen
    assert translator.row(reply)["error_message"]


@pytest.mark.parametrize("client", REQUESTS)
def test_an_error_keeps_the_providers_words(clients, provider, client):
    provider.replies({"error": {"message": "Too odd.", "type": "odd_error", "code": "odd"}}, status=400)

    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
        ask(clients, client, True)

    error = raised.value.body["error"] if client == "messages" else raised.value.body
    assert [error[name] for name in ("message", "type", "code")] == ["Too odd.", "odd_error", "odd"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"detail":"Busy."}', "Busy."),
        (b'{"code":"x","error":"Busy."}', "Busy."),
        (b'[{"error":{"code":429,"message":"Busy."}}]', "Busy."),
        (b"<h1>Busy.</h1>", "<h1>Busy.</h1>"),
        (b"", "The provider answered 429."),
        (b'{"error":{"code":"context_length_exceeded","message":"Cut it."}}', "prompt is too long: Cut it."),
    ],
)
def test_every_shape_of_error_is_read(body, message):
    error = json.loads(translation("messages").error(429, body))["error"]
    assert (error["type"], error["message"]) == ("rate_limit_error", message)


def test_an_error_inside_a_200_reaches_each_client(translator, clients, provider):
    provider.streams([chunk({"content": "Once"}), event({"error": {"message": "Gone.", "code": 502}}), event("[DONE]")])
    with pytest.raises(anthropic.APIStatusError, match="Gone"):
        ask(clients, "messages", True)
    reply = translator.http.post("/v1/responses", json=REQUESTS["responses"] | {"stream": True})
    last = json.loads(reply.text.strip().rpartition("data: ")[2])
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "Gone.")
    assert translator.row(reply)["error_message"]

    start = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Once"}}
    provider.streams(named_events(start, {"type": "error", "error": {"type": "overloaded_error", "message": "Gone."}}))
    with pytest.raises(openai.APIError, match="Gone"):
        ask(clients, "chat", True)


@pytest.mark.parametrize("client", REQUESTS)
def test_an_error_inside_a_whole_reply_stays_an_error(client):
    assert json.loads(translation(client).response(b'{"error":{"message":"Gone."}}'))["error"]["message"] == "Gone."


def test_signs_of_life_become_comments():
    assert translation("messages").events(b": PROCESSING\n\n").startswith(b":")
    assert translation("chat").events(named_events({"type": "ping"})[0]).startswith(b":")


def test_what_is_left_out_is_in_the_row_and_what_is_refused_reaches_no_provider(translator, provider):
    provider.replies(completion({"content": "Hi", "audio": {"id": "x"}}))

    served = translator.http.post("/v1/responses", json=REQUESTS["responses"] | {"tools": [{"type": "file_search"}]})
    refused = translator.http.post("/v1/chat/completions", json=REQUESTS["chat"] | {"n": 2})

    notes = ["left out: tools[] of type file_search", "left out: reply.message.audio"]
    assert translator.row(served)["log_metadata"]["translation"] == {"to": "chat", "notes": notes}
    assert (refused.status_code, refused.json()["error"]["param"], len(provider.received)) == (400, "n", 1)


def test_a_request_is_fitted_to_the_model_behind_its_name(translator, provider):
    def fitted(path, **fields):
        reply = translator.http.post(path, json={"messages": HELLO, "max_tokens": 200_000} | fields)
        settings = {name: value for name, value in provider.received[-1].json.items() if name != "messages"}
        return settings, translator.row(reply)["log_metadata"]["translation"]["notes"]

    model_says(provider, False, {"content": "Hi"})
    thinks = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    assert fitted("/v1/messages", model="deployed", **thinks)[0] == {"model": "prod-eu", "max_completion_tokens": 16384}
    assert fitted("/v1/messages", model="unknown", **thinks)[0].items() >= {"max_tokens": 200_000}.items()
    assert "reasoning_effort" in provider.received[-1].json
    settings, notes = fitted("/v1/messages", model="house", **thinks)
    assert settings == {"model": "house", "max_tokens": 8192}
    assert {"left out: reasoning effort", "changed: the output limit became the model's maximum, 8192"} <= set(notes)

    claude_says(provider, False, [])
    settings, _ = fitted("/v1/chat/completions", model="deployed-claude", temperature=0.5)
    assert settings == {"model": "prod-us", "max_tokens": 128_000}
