import json
import shutil
import signal
import subprocess
import sys

from counterfoil.access.cache import AccessCache
from counterfoil.core.clock import now_us
from counterfoil.core.files import atomic_write
from counterfoil.store.database import open_database
from counterfoil.store.journal.files import HEADER, FrameType, frame
from tests.support.gateway import eventually
from tests.support.people import add_member, code_of
from tests.support.programs import missing
from tests.support.records import bodies, prose, record, write
from tests.support.samples import CHAT
from tests.support.sinks import database_of, everything_kept, files_in, query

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
    for mistyped in ({"run": "none"}, {"end_user": "nobody"}):
        assert "check the spelling" in erase(gateway, **mistyped).json()["note"]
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


def test_the_next_start_finishes_an_erasure_that_a_crash_cut_short(start, database_url):
    gateway = start(database_url=database_url)
    database, started = database_of(gateway), now_us() - 10**6
    write(database, [record(str(n), timestamp_us=started, bodies=bodies({"text": f"prompt {n}"})) for n in range(1000)])

    def left():
        return query(database, "SELECT count(*) FROM bodies WHERE absence IS NULL")[0][0]

    with gateway.send_raw("/api/logs/erase", {"run": "run"}):
        eventually(lambda: left() < 1000)
        gateway.stop(signal.SIGKILL)
    assert left() > 0
    write(database, [record("later", timestamp_us=now_us(), bodies=bodies({"text": "later"}))])
    gateway.start()
    eventually(lambda: query(database, "SELECT pending_up_to FROM erasures") == [(None,)])
    assert (left(), gateway.row("later")["request_body"]) == (1, {"text": "later"})
    assert gateway.run("verify").returncode == 0
    database.close()


def test_erasure_reaches_set_aside_and_partial_files(start):
    gateway = start()
    set_aside = gateway.data_dir / "journal" / "set-aside"
    set_aside.mkdir()

    def framed(name):
        content = bodies({"messages": [SHARED, {"role": "user", "content": f"{prose(600, name)} {name}-prompt"}]})
        return frame(FrameType.END, record(name, timestamp_us=now_us(), bodies=content))

    (set_aside / "1.journal").write_bytes(HEADER + framed("hers"))
    (set_aside / "2.journal").write_bytes(HEADER + framed("his"))
    (damaged := set_aside / "3.damaged").write_bytes(HEADER + framed("hers") + b"\xff" * 20)
    (gateway.data_dir / ".restoring-x" / "journal").mkdir(parents=True)
    for name in (".restoring-x/journal/1.journal", ".old.backup.41", "journal/set-aside/.4.journal.42"):
        (gateway.data_dir / name).write_bytes(HEADER + framed("hers"))
    (not_ours := gateway.data_dir / ".env.1").write_text("A=1")

    with atomic_write(gateway.data_dir / "new.backup") as file:
        file.write(HEADER)
        file.flush()
        result = erase(gateway, request_id="hers").json()
    assert set(result["uncleared_files"]) == {str(damaged), str(not_ours), file.name}
    assert str(damaged) in result["note"]
    kept = files_in(gateway.data_dir)
    assert (b"hers-prompt" in kept, b"his-prompt" in kept, not_ours.exists()) == (False, True, True)

    gateway.stop()
    (partial := set_aside / ".5.journal.43").write_bytes(HEADER)
    gateway.start()
    assert (gateway.row("hers")["request_body"], gateway.row("hers")["cost_usd"]) == (ERASED, 1234e-12)
    eventually(lambda: not partial.exists())


def test_deleting_works_on_a_full_disk(tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        missing("unshare cannot make a mount namespace")
    (tmp_path / "data").mkdir()
    script = 'mount -t tmpfs -o size=32m,mode=700 small "$1/data" && exec "$0" -m tests.privacy.full_disk "$1"'
    done = subprocess.run([*unshare, "sh", "-c", script, sys.executable, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_server_hears_of_each_erasure_by_another_process(start, provider):
    gateway, provider.script = start(), CHAT.script
    call = say(gateway, "alpha")
    database, forgotten = open_database(gateway.data_dir, None, create=False), []
    cache = AccessCache(database)
    cache.watch_erasures(lambda: forgotten.append(True))
    gateway.new_key("unrelated")
    cache.refresh()
    assert forgotten == []
    erase(gateway, request_id=call.headers["x-request-id"])
    cache.refresh()
    database.close()
    assert forgotten == [True]
