"""Canaries go in, and every sink is searched for them."""

import json
import signal
import sqlite3

import pytest

from tests.support.gateway import ADMIN_KEY, PROVIDER_KEY
from tests.support.otlp import Receiver
from tests.support.samples import CHAT, CHAT_USAGE, CONVERSATIONS, MESSAGES, chunk, completion, message
from tests.support.sdk_records import sent
from tests.support.sinks import everything_kept, files_in

CANARY = "canary7zq4xw9"
PASTED = f"sk-ant-{CANARY}Ab1Cd2Ef3Gh4"
CONTROL = "control5vk8jm2"  # is no secret, and so shows that the search would find one


def middle(secret):
    return secret[6:-4].lower().encode()


def send_credentials(gateway, provider, key):
    text = f"{CONTROL} {key} {ADMIN_KEY} {PROVIDER_KEY} {PASTED}\nPASSWORD={CANARY}"
    fields = {"messages": [{"role": "user", "content": text}], "metadata": {"api_key": f"abc{CANARY}wxyz"}}
    headers = {
        "cookie": f"id={CANARY}",
        "x-note": PASTED,
        "x-custom-token": f"abc{CANARY}wxyz",
        "x-correlation-id": key,
    }
    replies = []
    for sample in CONVERSATIONS:
        provider.script = sample.script
        replies += [sample.call(gateway, key, headers, stream=streamed, **fields) for streamed in (False, True)]
        echo = {"error": {"message": f"Incorrect key {PROVIDER_KEY}. You sent {PASTED}"}}
        provider.replies(echo, status=401, headers={"x-echo": PROVIDER_KEY})
        replies.append(sample.call(gateway, key, headers, **fields))
    provider.streams(
        [*(chunk({"content": PASTED[at : at + 22]}) for at in (0, 22)), chunk({}, "stop", usage=CHAT_USAGE)]
    )
    replies.append(CHAT.call(gateway, key, {"x-log-full": "true"}, stream=True))
    replies.append(CHAT.call(gateway, f"wrong-{CANARY}-key", **fields))
    return replies


def test_credentials_reach_no_sink(start, provider, database_url):
    gateway = start(database_url=database_url)
    key = gateway.new_key("app")
    replies = send_credentials(gateway, provider, key)
    rows = json.dumps([gateway.row(reply) for reply in replies])
    assert not any(PROVIDER_KEY in reply.text + str(reply.headers) for reply in replies)
    kept = everything_kept(gateway) + rows.lower().encode()
    assert CONTROL.encode() in everything_kept(gateway)
    assert [
        secret for secret in (CANARY.encode(), *map(middle, (key, ADMIN_KEY, PROVIDER_KEY))) if secret in kept
    ] == []


def test_a_key_that_is_sent_as_a_label_reaches_no_sink_and_its_run_can_be_stopped(start, provider):
    provider.script = CHAT.script
    with Receiver() as receiver:
        gateway = start(env=receiver.otlp_env, args=["--log-level", "info"])
        headers = dict.fromkeys(("x-correlation-id", "session-id", "x-claude-code-agent-id"), PASTED)
        row = gateway.row(CHAT.call(gateway, headers=headers, model=PASTED))
        gateway.row(gateway.http.get(f"/v1/responses/{PASTED}"))
        record = sent(agent=PASTED, event_metadata={"model": PASTED, "session_id": PASTED})
        gateway.http.post("/v1/logs/batch", json=[record]).raise_for_status()
        gateway.http.post(f"/api/runs/{PASTED}/stop").raise_for_status()
        assert CHAT.call(gateway, headers=headers).status_code == 403
        gateway.http.delete(f"/api/runs/{row['correlation_id']}/stop").raise_for_status()
        metrics = gateway.http.get("/metrics").content
        gateway.stop()
        spans = b"".join(request.body for request in receiver.received)
    assert {row[name] for name in ("model", "correlation_id", "session_id", "agent_id")} == {"sk-***3Gh4"}
    assert b"sk-***3Gh4" in spans
    assert CANARY.encode() not in everything_kept(gateway) + metrics + spans
    gateway.start()


def test_credentials_do_not_reach_the_journal(start, provider):
    gateway = start()
    key = gateway.new_key("app")
    blocker = sqlite3.connect(gateway.data_dir / "counterfoil.db")
    blocker.execute("BEGIN IMMEDIATE")
    send_credentials(gateway, provider, key)
    gateway.stop(signal.SIGKILL)
    blocker.close()
    journal = files_in(gateway.data_dir / "journal").lower()
    assert CONTROL.encode() in journal
    assert [
        secret for secret in (CANARY.encode(), *map(middle, (key, ADMIN_KEY, PROVIDER_KEY))) if secret in journal
    ] == []


@pytest.mark.parametrize("bodies", [False, True], ids=["off", "on"])
def test_with_bodies_off_no_content_reaches_any_sink(start, provider, database_url, bodies):
    gateway = start(bodies=bodies, extra="log_raw_stream = true", database_url=database_url)
    places = [f"{place}{CANARY}" for place in ("text", "thinking", "arguments", "unknown", "error", "delta")]
    text, thinking, arguments, unknown, error, delta = places
    headers, fields = {"x-log-full": "true"}, {"messages": [{"role": "user", "content": text}], "novel": unknown}
    blocks = [{"type": "thinking", "thinking": thinking}, {"type": "tool_use", "name": "f", "input": {"a": arguments}}]
    provider.replies(message(content=blocks))
    replies = [MESSAGES.call(gateway, headers=headers, **fields)]
    provider.replies(completion(text=text) | {"novel": unknown})
    replies.append(CHAT.call(gateway, headers=headers, **fields))
    provider.replies({"error": {"message": error, "code": error, "type": error}}, status=400)
    replies.append(CHAT.call(gateway, headers=headers, **fields))
    provider.streams([chunk({"content": delta}), chunk(error={"message": error})])
    replies.append(CHAT.call(gateway, headers=headers, stream=True, **fields))
    replies.append(gateway.http.post(CHAT.path, content=f'{{"model": {text}'))
    for reply in replies:
        gateway.row(reply)
    kept = everything_kept(gateway)
    assert [place for place in places if place.encode() in kept] == (places if bodies else [])
