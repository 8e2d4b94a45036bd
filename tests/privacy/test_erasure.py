import json

from tests.support.people import add_member, code_of
from tests.support.records import prose
from tests.support.samples import CHAT
from tests.support.sinks import everything_kept

ERASED = {"_erased": True}
SHARED = {"role": "system", "content": prose(1000, "system")}


def say(gateway, word, key=None, **headers):
    messages = [SHARED, {"role": "user", "content": f"{prose(600, word)} {word}"}]
    return CHAT.call(
        gateway, key, {name.replace("_", "-"): value for name, value in headers.items()}, messages=messages
    )


def erase(gateway, **whose):
    return gateway.http.post("/api/logs/erase", json=whose)


def test_erased_content_is_gone_from_every_sink_and_the_rest_stays(start, provider, database_url):
    gateway, provider.script = start(database_url=database_url), CHAT.script
    key = gateway.new_key("hers", member=add_member(gateway, "ada"))
    words = ["alphaq7zx4wv9", "bravoq7zx4wv8", "charlieq7zx4w7", "deltaq7zx4wv6", "echoq7zx4wv5"]
    calls = [
        say(gateway, words[0]),
        say(gateway, words[1], x_correlation_id="r"),
        say(gateway, words[2], session_id="r"),
    ]
    calls += [say(gateway, words[3], key), say(gateway, words[4])]

    def found():
        kept = everything_kept(gateway)
        # The index stores a word without the start that it shares with the one before.
        return [word for word in words if word[4:].encode() in kept]

    # The calls may still be in the journal.
    first = erase(gateway, request_id=calls[0].headers["x-request-id"]).json()
    assert (first["erased"], first["shared_pieces"], found()) == (1, 2, words[1:])
    assert "Other calls contain" in first["note"]
    assert (erase(gateway, run="r").json()["erased"], found()) == (2, words[3:])
    assert json.loads(gateway.run("erase", "--member", "ada", "--json").stdout)["erased"] == 1
    assert found() == words[4:]

    rows = [gateway.row(call) for call in calls]
    assert [(row["request_body"], row["response_body"]) for row in rows[:4]] == [(ERASED, ERASED)] * 4
    assert {row["cost_usd"] for row in rows} == {CHAT.cost_usd}
    assert rows[4]["request_body"] == provider.received[4].json
    assert [len(gateway.http.get("/api/logs", params={"search": word}).json()["items"]) for word in words] == [
        0
    ] * 4 + [1]
    assert "was erased" in gateway.run("logs", rows[0]["request_id"]).stdout
    assert erase(gateway, member="admin").json() == {"erased": 1, "shared_pieces": 0, "note": None}


def test_an_erasure_must_name_one_thing_that_exists(gateway):
    assert code_of(erase(gateway, request_id="none")) == (404, "log_not_found")
    assert code_of(erase(gateway, member="nobody")) == (404, "member_not_found")
    assert {erase(gateway, **whose).status_code for whose in ({}, {"run": ""}, {"run": "a", "member": "admin"})} == {
        422
    }


def test_an_erasure_covers_the_calls_that_are_open_and_no_later_one(gateway, provider):
    def script(exchange):
        erase(gateway, run="open")
        exchange.reply(CHAT.reply)

    provider.script = script
    assert gateway.row(say(gateway, "during", x_correlation_id="open"))["request_body"] == ERASED
    provider.script = CHAT.script
    assert gateway.row(say(gateway, "after", x_correlation_id="open"))["response_body"] == CHAT.reply
