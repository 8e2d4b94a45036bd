import json
import threading

import pytest

from tests.support.gateway import ADMIN_KEY, Gateway, config_for, eventually
from tests.support.people import code_of
from tests.support.provider import event
from tests.support.samples import CHAT, CHAT_USAGE, CONVERSATIONS, chunk

ROUTE = "/api/config/server/logging"
FULL = {"x-log-full": "true"}
DEFAULTS = {
    "log_input_output": False,
    "sampling_rate": 1.0,
    "log_raw_stream": False,
    "max_logged_body_bytes": None,
    "mask_sensitive_data": True,
    "sensitive_keys": "",
    "log_retention_days": 30,
}


@pytest.fixture(scope="module")
def unpinned(provider_server, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("unpinned"), config_for(provider_server.url, bodies=None)) as running:
        assert DEFAULTS.items() <= running.http.get(ROUTE).json().items()
        yield running


@pytest.fixture
def gateway(unpinned, provider):
    provider.script = CHAT.script
    unpinned.set_logging(**DEFAULTS | {"log_input_output": True})
    return unpinned


def sides(gateway, reply):
    row = gateway.row(reply)
    return row["request_body"], row["response_body"]


def test_a_providers_error_is_content(gateway, provider):
    assert "error_details" not in gateway.row(CHAT.call(gateway))["log_metadata"]
    provider.replies(complaint := {"error": {"message": "The prompt `Hello` is too short."}}, status=400)
    for is_kept, shown in ((True, complaint), (False, {"_bodies_disabled": True})):
        gateway.set_logging(log_input_output=is_kept)
        details = gateway.row(CHAT.call(gateway))["log_metadata"]["error_details"]
        assert details == {"status_code": 400, "response_body": shown}


def test_bodies_off_beats_sampling_and_the_header(gateway):
    gateway.set_logging(log_input_output=False, sampling_rate=0)
    assert sides(gateway, CHAT.call(gateway, headers=FULL)) == ({"_bodies_disabled": True},) * 2


def test_the_header_beats_sampling_and_the_cap_beats_the_header(gateway):
    gateway.set_logging(sampling_rate=0)
    skipped = gateway.row(CHAT.call(gateway, stream=True))
    assert (skipped["request_body"], skipped["response_body"]) == ({"_sampled_out": True},) * 2
    assert skipped["cost_usd"] == CHAT.cost_usd
    assert sides(gateway, CHAT.call(gateway, headers=FULL)) == (CHAT.request, CHAT.reply)
    gateway.set_logging(max_logged_body_bytes=150)
    reply = CHAT.call(gateway, headers=FULL)
    assert sides(gateway, reply) == (CHAT.request, {"_truncated": True, "size": len(reply.content)})


@pytest.mark.parametrize("sample", CONVERSATIONS, ids=str)
def test_by_default_only_what_a_turn_adds_counts_against_the_cap(gateway, provider, sample, tmp_path):
    provider.script, run = sample.script, {"x-correlation-id": f"long{sample.path.replace('/', '-')}"}
    field = "input" if "input" in sample.request else "messages"
    turns = [{"role": "user", "content": f"turn {number} " + "word " * 20_000} for number in range(15)]
    for count in (14, 15):  # the first is also what a node sees of a conversation that began on another
        assert sides(gateway, sample.call(gateway, headers=run, **{field: turns[:count]}))[0][field] == turns[:count]
    assert "Wrote 2 calls" in gateway.run("export", "--run", run["x-correlation-id"], "-o", tmp_path / "run.cfr").stderr
    huge = [*turns[:1], {"role": "user", "content": "word " * 220_000}]
    assert sides(gateway, sample.call(gateway, **{field: huge}))[0]["_truncated"]
    gateway.set_logging(max_logged_body_bytes=1 << 20)
    assert sides(gateway, sample.call(gateway, **{field: turns}))[0]["_truncated"]


def test_by_default_a_raw_stream_over_the_cap_is_kept_rebuilt(gateway, provider):
    long_id = chunk({"content": "ab"}).replace(b"data: {", b'data: {"padding":"%s",' % (b"x" * 4000))
    provider.streams([long_id * 300, chunk({}, "stop", usage=CHAT_USAGE), event("[DONE]")])
    response = sides(gateway, CHAT.call(gateway, headers=FULL, stream=True))[1]
    assert response["choices"][0]["message"]["content"] == "ab" * 300


def test_sampling_keeps_some_calls_whole(gateway):
    gateway.set_logging(sampling_rate=0.5)
    kept = [sides(gateway, reply) for reply in [CHAT.call(gateway) for _ in range(60)]]
    whole = kept.count((CHAT.request, CHAT.reply))
    assert 8 < whole < 52
    assert kept.count(({"_sampled_out": True},) * 2) == 60 - whole


@pytest.mark.parametrize("sample", CONVERSATIONS, ids=str)
def test_a_raw_stream_is_kept_verbatim(gateway, provider, sample):
    provider.script = sample.script
    frames = b"".join(sample.events).decode()
    assert isinstance(sides(gateway, sample.call(gateway, stream=True))[1], dict)
    assert sides(gateway, sample.call(gateway, headers=FULL, stream=True))[1] == frames
    gateway.set_logging(log_raw_stream=True)
    assert sides(gateway, sample.call(gateway, stream=True))[1] == frames
    gateway.set_logging(max_logged_body_bytes=200)
    assert sides(gateway, sample.call(gateway, stream=True))[1] == {"_truncated": True, "size": len(frames)}


def test_a_stream_that_holds_a_secret_is_rebuilt_so_that_it_can_be_masked(gateway, provider):
    deltas = [chunk({"content": text}) for text in ("pass", "word=hun", "ter2")]
    provider.streams([*deltas, chunk({}, "stop", usage=CHAT_USAGE), event("[DONE]")])
    row = gateway.row(CHAT.call(gateway, headers=FULL, stream=True))
    assert row["response_body"]["choices"][0]["message"]["content"] == "password=***"
    assert row["log_metadata"]["raw_stream_withheld"]


def test_masking_follows_its_settings_at_once_also_for_content_seen_before(gateway):
    note = {"ssn": "078-05-1120", "api_key": "abcdefghij", "text": f"{ADMIN_KEY} {'x' * 600}"}

    def shown():
        row = gateway.row(CHAT.call(gateway, note=note))
        assert ADMIN_KEY not in json.dumps(row)
        return row["request_body"]["note"]["ssn"], row["request_body"]["note"]["api_key"]

    assert shown() == ("078-05-1120", "abc***ghij")
    gateway.set_logging(sensitive_keys="ssn")
    assert shown() == ("***", "abc***ghij")
    gateway.set_logging(mask_sensitive_data=False)
    assert shown() == ("078-05-1120", "abcdefghij")


def test_switching_bodies_off_holds_for_a_call_under_way(gateway, provider):
    def script(exchange):
        gateway.set_logging(log_input_output=False)
        exchange.reply(CHAT.reply)

    provider.script = script
    assert sides(gateway, CHAT.call(gateway)) == ({"_bodies_disabled": True},) * 2


def test_other_calls_are_answered_while_a_large_body_is_masked(gateway, provider):
    gateway.set_logging(max_logged_body_bytes=0)
    laborious = {"messages": [{"role": "user", "content": "password=a1 " * 200_000}]}
    replies = []
    caller = threading.Thread(target=lambda: replies.append(CHAT.call(gateway, **laborious)))
    caller.start()
    eventually(lambda: provider.received)
    answered_meanwhile = 0
    while caller.is_alive():
        answered_meanwhile += CHAT.call(gateway).is_success
    assert answered_meanwhile > 3
    assert sides(gateway, replies[0])[0]["messages"][0]["content"] == "password=*** " * 200_000


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("sampling_rate", rate) for rate in (1.01, -0.1, "0.5", None, True, float("nan"))),
        ("log_input_output", "yes"),
        ("log_bodies", True),
        ("max_logged_body_bytes", -1),
        ("log_retention_days", 1.5),
        ("audit_retention_days", 10**30),
        ("sensitive_keys", ["ssn"]),
        ("sensitive_keys", "a\0"),
        ("sensitive_keys", "\ud83d"),
    ],
    ids=ascii,
)
def test_a_bad_setting_is_named_and_changes_nothing(gateway, field, value):
    before = gateway.http.get(ROUTE).json()
    reply = gateway.http.put(ROUTE, content=json.dumps({"log_raw_stream": True, field: value}))
    assert (reply.status_code, reply.json()["error"]["param"]) == (422, field)
    assert field in reply.json()["error"]["message"]
    assert gateway.http.get(ROUTE).json() == before


def test_the_file_pins_a_setting_and_the_others_outlive_a_restart(start, provider, database_url):
    gateway = start(bodies=False, database_url=database_url)
    assert code_of(gateway.http.put(ROUTE, json={"log_input_output": True})) == (409, "setting_pinned")
    gateway.set_logging(**gateway.http.get(ROUTE).json() | {"sampling_rate": 0.25, "audit_retention_days": None})
    assert gateway.http.get(ROUTE).json()["pinned"] == ["log_input_output"]
    gateway.stop()
    after = start(bodies=None, database_url=database_url).http.get(ROUTE).json()
    assert (after["sampling_rate"], after["audit_retention_days"], after["pinned"]) == (0.25, None, [])
