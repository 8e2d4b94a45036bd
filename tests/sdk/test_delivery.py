import asyncio
import signal
import ssl
import threading
import time

import pytest
import trustme
from counterfoil_sdk import AuditClient, NoReceipt, PromptBlocked, RecordLost
from counterfoil_sdk.connections import Backend
from counterfoil_sdk.errors import BackendError

from tests.sdk.rig import INJECTION
from tests.support.gateway import eventually
from tests.support.provider import Provider

LOG = "client = AuditClient()\nfor n in range({}): client.log_interaction(str(n), '')\n"


def log(client, count, **options):
    return [client.log_interaction(str(n), "", **options) for n in range(count)]


def assert_gapless(records, count):
    assert [each["client_seq"] for each in records] == list(range(1, count + 1))
    assert not any("client_seq_gap" in each["meta"] for each in records)


def test_a_backlog_goes_out_in_order_in_tens_and_its_receipts_are_kept(rig):
    rig.fail_posts()
    client = rig.client()
    log(client, 25)
    assert not client.flush()
    rig.heal()
    assert_gapless(rig.stored(client), 25)
    assert [len(batch) for batch in rig.batches[-3:]] == [10, 10, 5]
    assert rig.sql("SELECT count(*) FROM records WHERE receipt LIKE '%chain_hash%'") == [(25,)]


def test_each_record_goes_only_with_the_key_that_made_it(rig):
    rig.fail_posts()
    with rig.client() as first:
        log(first, 2)
    eventually(lambda: "counterfoil-sender" not in {thread.name for thread in threading.enumerate()})
    rig.heal()
    second = rig.client(api_key=rig.server.new_key("second app"))
    log(second, 1)
    assert len(rig.stored(second)) == 1
    assert [each["client_seq"] for each in rig.stored(rig.client())] == [1, 1, 2]


def test_threads_forks_and_processes_share_one_gapless_count_and_deliver_before_they_exit(rig):
    code = """import os, threading
client = AuditClient(exit_timeout=30)
def work():
    for n in range(10): client.log_interaction(str(n), '')
threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads: thread.start()
if os.fork():
    assert os.wait()[1] == 0
else:
    work()
    assert client.flush(30)
"""
    processes = [rig.python(code) for _ in range(3)]
    assert [(each.communicate(timeout=60)[1], each.returncode) for each in processes] == [("", 0)] * 3
    assert_gapless(rig.stored(), 120)


def test_killing_the_application_before_it_hears_of_a_commit_loses_and_doubles_nothing(rig):
    committed = threading.Event()
    rig.on_post(lambda exchange: (rig.ask_server(exchange), committed.set(), exchange.wait_for_hang_up()))
    process = rig.python(LOG.format(25) + "print(flush=True); import time; time.sleep(60)")
    process.stdout.readline()
    assert committed.wait(20)
    process.kill()
    process.wait()
    rig.heal()
    assert_gapless(rig.stored(rig.client()), 25)
    assert rig.sql("SELECT * FROM records WHERE receipt LIKE '%duplicate%'")


def test_killing_the_server_mid_delivery_loses_and_doubles_nothing(rig, start):
    rig.server, rig.skipped = start(), 0
    client, killed = rig.client(api_key=rig.server.new_key("app")), threading.Event()

    def kill_after_the_second_commit(exchange):
        if len(rig.batches) != 2:
            return rig.forward(exchange)
        rig.ask_server(exchange).raise_for_status()
        rig.server.stop(signal.SIGKILL)
        killed.set()
        return exchange.drop()

    rig.on_post(kill_after_the_second_commit)
    log(client, 40)
    assert killed.wait(20)
    rig.server.start()
    assert_gapless(rig.stored(client), 40)
    assert rig.server.http.get("/v1/verify").json()["ok"]


def test_a_script_ends_in_good_order_when_the_backend_hangs(rig):
    rig.relay.script = lambda exchange: exchange.wait_for_hang_up()
    process = rig.python(LOG.format(1), EXIT_TIMEOUT=0.2)
    assert "undelivered records stay" in process.communicate(timeout=9)[1]
    assert (process.returncode, rig.sql("SELECT state FROM records")) == (0, [("waiting",)])


def test_delivery_at_exit_needs_no_new_thread_which_early_python_3_12_would_refuse(rig):
    no_threads = "import threading\nclient = AuditClient()\nthreading.Thread.start = None\n"
    process = rig.python(no_threads + "client.log_interaction('a', '')")
    assert (process.communicate(timeout=9)[1], len(rig.stored())) == ("", 1)


def test_a_retired_system_costs_a_record_only_its_attribution(rig):
    client, live, retired = rig.client(), rig.new_system(), rig.new_system()
    rig.server.http.delete(f"/v1/systems/{retired}").raise_for_status()
    for system in (live, retired, live):
        log(client, 1, system_id=system)
    assert [each["meta"].get("system_id") for each in rig.stored(client)] == [live, None, live]
    assert retired in rig.sql("SELECT note FROM records")[1][0]


@pytest.mark.parametrize(
    ("lacks", "detail", "left"),
    [
        ("model", "unsupported fields: model", {"policy_tag_raw"}),
        ("policy_tag_raw", "has unsupported fields", {"model"}),
    ],
)
def test_an_old_backend_gets_the_record_without_the_field_that_it_refuses(rig, lacks, detail, left):
    rig.on_post(lambda each: each.reply({"detail": detail}, 422) if lacks.encode() in each.body else rig.forward(each))
    client = rig.client()
    log(client, 1, policy="SOC2", metadata={"model": "m"})
    assert set(rig.stored(client)[0]["meta"]) == left
    assert lacks in rig.sql("SELECT note FROM records")[0][0]


@pytest.mark.parametrize(
    "change", ["'$.token_count', -1", "'$.event_id', (SELECT json_extract(body, '$.event_id') FROM records)"]
)
def test_one_refused_record_is_kept_and_does_not_block_the_rest(rig, change):
    client = rig.client()
    log(client, 1)
    assert client.flush()
    rig.fail_posts()
    log(client, 11)
    rig.sql(f"UPDATE records SET body = json_set(body, {change}) WHERE client_seq = 4")
    assert not client.flush()
    rig.heal()
    assert [each["client_seq"] for each in rig.stored(client)] == [1, 2, 3, *range(5, 13)]
    [(seq, note)] = rig.sql("SELECT client_seq, note FROM records WHERE state = 'refused'")
    assert (seq, note[:6]) == (4, "HTTP 4")


@pytest.mark.parametrize("reply", [b"<html>", {}, {"receipts": [{"event_id": []}, 3]}], ids=str)
def test_a_success_without_a_receipt_is_sent_again(rig, reply):
    rig.relay.replies(reply)
    client = rig.client()
    assert client.audit(str.upper)("a") == "A"
    assert not client.flush()
    rig.heal()
    assert len(rig.stored(client)) == 1


def test_a_redirect_is_not_followed(rig, provider):
    rig.relay.replies({}, status=307, headers={"location": provider.url})
    client = rig.client()
    log(client, 1)
    assert not client.flush()
    assert not provider.received


def test_attempts_grow_apart_and_a_retry_after_holds_even_for_a_flush(rig):
    times = []
    rig.on_post(lambda exchange: (times.append(time.monotonic()), exchange.reply({}, 503)))
    log(rig.client(), 1)
    eventually(lambda: len(times) >= 3)
    assert times[1] - times[0] >= 0.125
    assert times[2] - times[1] >= 0.25
    rig.heal()
    limited = rig.client(api_key=rig.server.new_key("limited", rate_limit_rpm=1), audit_required=True)
    log(limited, 1)
    with pytest.raises(NoReceipt, match="429"):
        log(limited, 1)
    assert not limited.flush()
    assert sum(limited.settings.api_key in each.headers["authorization"] for each in rig.relay.received) == 3


def test_a_reply_that_drips_is_cut_off_at_the_timeout(rig):
    def drip(exchange):
        exchange.start_stream()
        while not exchange.wait_for_hang_up(0.02):
            exchange.write(b" ")

    rig.relay.script = drip
    with pytest.raises(BackendError):
        Backend(rig.relay.origin, rig.key, timeout=0.2).request("GET", "/v1/health")


def test_https_needs_a_trusted_certificate(rig, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(rig.folder / "ca.pem")
    secure = rig.stack.enter_context(Provider(tls))
    secure.script = rig.forward
    with pytest.raises(BackendError, match="CERTIFICATE_VERIFY_FAILED"):
        Backend(secure.origin, rig.key).request("GET", "/v1/health")
    monkeypatch.setenv("SSL_CERT_FILE", str(rig.folder / "ca.pem"))
    assert log(rig.client(backend_url=secure.origin, audit_required=True), 1)[0]["status"] == "accepted"


def test_with_audit_required_a_call_returns_only_with_its_receipt(rig):
    client = rig.client(audit_required=True)
    [receipt] = log(client, 1)
    assert client.audit(str.upper)("a") == "A"
    first, _ = rig.stored()
    assert (receipt["seq"], receipt["chain_hash"]) == (first["seq"], first["chain_hash"])
    rig.fail_posts()
    with pytest.raises(NoReceipt, match="503"):
        rig.client(audit_required=True, receipt_timeout=0.5).audit(str.upper)("a")
    stranger = rig.client(api_key="not-a-key", audit_required=True, mode="block")
    rig.heal()
    with pytest.raises(PromptBlocked) as blocked:
        stranger.audit(str.upper)(INJECTION)
    assert "401" in blocked.value.__notes__[0]


def test_the_event_loop_runs_while_calls_wait_for_their_receipts(rig):
    client, loop_ran = rig.client(audit_required=True), threading.Event()
    rig.on_post(lambda exchange: loop_ran.wait(20) and rig.forward(exchange))

    @client.audit
    async def ask(prompt):
        return prompt

    async def main():
        calls = asyncio.gather(*map(ask, "abcdefghijkl"), client.log_interaction_async("m", ""))
        while not rig.batches:
            await asyncio.sleep(0.01)
        assert not calls.done()
        loop_ran.set()
        return await calls

    assert asyncio.run(main())[-1]["status"] == "accepted"
    assert_gapless(rig.stored(), 13)


@pytest.mark.parametrize("damage", ["garbage", "format 2", "another program"])
def test_an_unusable_spool_is_left_alone_and_reaches_only_calls_that_require_a_receipt(rig, damage, caplog):
    rig.spool.parent.mkdir()
    if damage == "garbage":
        rig.spool.write_text("not a database " * 20)
    else:
        rig.sql("CREATE TABLE other (x)")
        rig.sql("PRAGMA user_version = 2")
        rig.sql(f"PRAGMA application_id = {int.from_bytes(b'CFSP') if damage == 'format 2' else 0}")
    before = rig.spool.read_bytes()
    with pytest.warns(RecordLost):
        assert rig.client().audit(str.upper)("a") == "A"
    assert "a record was lost" in caplog.text
    with pytest.raises(NoReceipt, match=damage.replace("garbage", "not a database")):
        log(rig.client(audit_required=True), 1)
    assert rig.spool.read_bytes() == before


def test_a_full_spool_keeps_its_old_records_and_the_backend_sees_the_gap(rig):
    rig.fail_posts()
    client = rig.client(spool_max_rows=2)
    with pytest.warns(RecordLost, match="the spool is full"):
        assert [each["status"] for each in log(client, 3)] == ["queued", "queued", "lost"]
    assert client.lost_records == 1
    assert not client.flush()
    rig.heal()
    assert client.flush()
    log(client, 1)
    assert rig.stored(client)[-1]["meta"] == {"client_seq_gap": {"expected": 3, "received": 4}}


def test_old_receipts_expire_and_the_count_goes_on(rig):
    with rig.client() as client:
        log(client, 2)
    rig.sql("UPDATE records SET delivered_at = delivered_at - 8 * 24 * 3600 WHERE client_seq = 1")
    client = rig.client()
    eventually(lambda: rig.sql("SELECT client_seq FROM records") == [(2,)])
    assert log(client, 1)[0]["client_seq"] == 3


def test_a_dropped_client_delivers_and_its_threads_end(rig):
    before = set(threading.enumerate())
    log(AuditClient(), 3)
    eventually(lambda: not any(each.name.startswith("counterfoil") for each in set(threading.enumerate()) - before))
    assert_gapless(rig.stored(), 3)


def test_https_goes_through_the_proxy_which_never_sees_the_key(rig, provider, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", provider.origin.replace("//", "//ann:pw@"))
    with pytest.raises(BackendError, match="Tunnel connection failed: 501"):
        Backend("https://backend.invalid", rig.key).request("GET", "/v1/health")
    [asked] = provider.received
    assert (asked.path, asked.headers["proxy-authorization"]) == ("backend.invalid:443", "Basic YW5uOnB3")
    assert rig.key not in str(asked.headers)


def test_a_system_retired_between_a_commit_and_its_resend_doubles_nothing(rig):
    client, system = rig.client(audit_required=True), rig.new_system()

    def lose_the_receipt(exchange):
        rig.ask_server(exchange).raise_for_status()
        rig.server.http.delete(f"/v1/systems/{system}").raise_for_status()
        rig.heal()
        exchange.drop()

    rig.on_post(lose_the_receipt)
    assert log(client, 1, system_id=system)[0]["status"] == "duplicate"
    assert [each["meta"] for each in rig.stored()] == [{"system_id": system}]
