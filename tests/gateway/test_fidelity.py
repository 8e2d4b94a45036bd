import gzip
import json
import re
import zlib

import pytest
import zstandard

from tests.support.gateway import ADMIN_KEY, PROVIDER_KEY
from tests.support.provider import event
from tests.support.samples import CHAT, CHAT_USAGE, CONVERSATIONS, HELLO, MESSAGES, chunk, completion

ULID = re.compile(r"[0-9A-HJKMNP-TV-Z]{26}")


def test_the_provider_gets_the_same_bytes_query_and_headers(gateway, provider):
    body = (
        b'{ "model":"claude-haiku-4-5",\n "temperature":1.00, "next_year":{"big":123456789012345678901234567890},'
        b'"tools":[{"name":"t","cache_control":{"type":"ephemeral"}}],"messages":[{"role":"assistant","content":'
        b'[{"type":"thinking","thinking":"caf\\u00e9 caf\xc3\xa9","signature":"Eq\\/x+=="}]}]}'
    )
    provider.script = MESSAGES.script
    gateway.http.post("/v1/messages?beta=true", content=body, headers={"anthropic-beta": "a,b", "cookie": "ours=1"})
    (received,) = provider.received
    assert (received.path, received.body) == ("/v1/messages?beta=true", body)
    assert (received.headers["anthropic-beta"], received.headers["x-api-key"]) == ("a,b", PROVIDER_KEY)
    assert ADMIN_KEY not in str(received.headers)
    assert "cookie" not in received.headers


def test_a_providers_refusal_arrives_whole_and_costs_nothing(gateway, provider):
    headers = {"retry-after": "17", "anthropic-ratelimit-tokens-remaining": "0"}
    provider.replies(body := b'{"type": "error", "error": {"message": "Slow down"}}', status=429, headers=headers)
    reply = MESSAGES.call(gateway)
    assert (reply.status_code, reply.content) == (429, body)
    assert headers.items() <= dict(reply.headers).items()
    row = gateway.row(reply)
    assert (row["status_code"], row["outcome"], row["cost_usd"]) == (429, "failure", 0)


def test_a_20_mb_request_is_served(gateway, provider):
    provider.replies(CHAT.reply)
    body = json.dumps(CHAT.request | {"padding": "x" * 20_000_000}).encode()
    row = gateway.row(gateway.http.post(CHAT.path, content=body))
    assert provider.received[0].body == body
    assert (row["cost_usd"], row["request_body"]) == (CHAT.cost_usd, {"_truncated": True, "size": len(body)})


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_request_is_served_and_limited_by_its_inflated_size(gateway, provider, encoding, compress):
    def post(body):
        return gateway.http.post(CHAT.path, content=body, headers={"content-encoding": encoding})

    provider.replies(CHAT.reply)
    row = gateway.row(post(compress(json.dumps(CHAT.request).encode())))
    assert (row["cost_usd"], row["log_metadata"]["edits"]) == (CHAT.cost_usd, ["request_decoded"])
    assert provider.received[0].json == CHAT.request
    assert post(compress(b" " * ((64 << 20) + 1))).status_code == 413
    assert post(b"not compressed").status_code == 400


def test_a_compressed_reply_is_metered(gateway, provider):
    provider.replies(gzip.compress(json.dumps(CHAT.reply).encode()), headers={"content-encoding": "gzip"})
    reply = CHAT.call(gateway)
    assert (reply.json(), gateway.row(reply)["cost_usd"]) == (CHAT.reply, CHAT.cost_usd)


def test_unicode_line_separators_do_not_split_an_event(gateway, provider):
    text = "a\u2028b\u2029c\u0085d"
    provider.streams([chunk({"content": text}, "stop", usage=CHAT_USAGE)])
    row = gateway.row(CHAT.call(gateway, stream=True))
    assert (row["cost_usd"], row["cost_source"]) == (CHAT.cost_usd, "computed")
    assert row["response_body"]["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("sample", CONVERSATIONS, ids=str)
def test_a_stream_sent_byte_by_byte_with_odd_events_is_relayed_and_priced(gateway, provider, sample, line_end):
    odd = [event({"type": "next.year", "delta": 7, "choices": 3}, "next.year"), event("not JSON"), event([1]), b":\n\n"]
    stream = b"".join([sample.events[0], *odd, *sample.events[1:]]).replace(b"\n", line_end)
    provider.streams([bytes([byte]) for byte in stream])
    reply = sample.call(gateway, stream=True, stream_options={"include_usage": True})
    assert reply.content == stream
    row = gateway.row(reply)
    assert (row["outcome"], row["cost_usd"], row["log_metadata"]["unreadable_events"]) == (
        "success",
        sample.cost_usd,
        2,
    )
    assert "Hi there" in json.dumps(row["response_body"])
    assert 0 < row["ttft_ms"] <= row["response_time_ms"]


def test_the_usage_chunk_that_the_gateway_asked_for_is_hidden(gateway, provider):
    provider.script = CHAT.script
    reply = CHAT.call(gateway, stream=True)
    assert provider.received[0].json["stream_options"] == {"include_usage": True}
    assert reply.content == b"".join(CHAT.events[:-2] + CHAT.events[-1:])
    assert gateway.row(reply)["cost_usd"] == CHAT.cost_usd


@pytest.mark.parametrize(
    "value", [rb'"cut \ud83d"', rb'"nul \u0000"', b"-Infinity", b"1e999", b"9" * 5000, b"[" * 200 + b"]" * 200]
)
def test_any_json_is_relayed_and_recorded(any_gateway, provider, value):
    request = b'{"model":"gpt-4o-mini","odd":%b}' % value
    provider.replies(answer := json.dumps(CHAT.reply).encode()[:-1] + b',"odd":%b}' % value)
    reply = any_gateway.http.post(CHAT.path, content=request)
    assert (provider.received[0].body, reply.content) == (request, answer)
    (row,) = any_gateway.rows(1, correlation_id=reply.headers["x-correlation-id"])
    assert row["cost_usd"] == CHAT.cost_usd
    assert any_gateway.http.get(f"/api/logs/{row['request_id']}").text.count('"odd":') == 2


def test_a_provider_that_echoes_its_key_does_not_leak_it(gateway, provider):
    provider.replies({"error": {"message": f"Bad key {PROVIDER_KEY}"}}, status=401, headers={"x-echo": PROVIDER_KEY})
    reply = CHAT.call(gateway)
    row = gateway.row(reply)
    assert reply.json()["error"]["message"] == "Bad key mad***c3d6"
    assert PROVIDER_KEY not in str([row, dict(reply.headers), gateway.output])
    assert row["request_headers"]["authorization"] == "Bea***90b2"


def test_bodies_are_off_by_default(start, provider):
    gateway = start(f'[providers.mock]\nbase_url = "{provider.url}"')
    provider.replies(completion(text="secret answer"))
    row = gateway.row(CHAT.call(gateway, messages=[*HELLO, {"role": "user", "content": "secret question"}]))
    assert row["request_body"] == row["response_body"] == {"_bodies_disabled": True}
    assert not [path for path in gateway.data_dir.glob("*.db*") if b"secret " in path.read_bytes()]


@pytest.mark.parametrize("path", ["/api/health", "/api/logs", "/v1/models", "/v1/nothing", "/nothing"])
def test_every_route_echoes_or_mints_a_correlation_id(gateway, provider, path):
    assert gateway.http.get(path, headers={"x-correlation-id": "Run 7/a"}).headers["x-correlation-id"] == "Run 7/a"
    assert ULID.fullmatch(gateway.http.get(path).headers["x-correlation-id"])


def test_the_ids_of_a_run_are_echoed_and_recorded(gateway, provider):
    provider.replies(MESSAGES.reply, headers={"x-request-id": "theirs"})
    ids = {"x-correlation-id": "run-1", "x-claude-code-session-id": "s-1", "x-claude-code-agent-id": "a-1"}
    reply = MESSAGES.call(gateway, headers=ids | {"x-trace-id": "ab" * 16})
    assert ids.items() <= dict(reply.headers).items()
    row = gateway.row(reply)
    assert [row[name] for name in ("correlation_id", "session_id", "agent_id")] == list(ids.values())
    assert (row["trace_id"], row["log_metadata"]["provider_request_id"]) == ("ab" * 16, "theirs")
