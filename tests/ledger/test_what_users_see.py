"""A receipt, a bundle and `verify` vouch only for what the API and the console show, on a real server."""

import json

from counterfoil.core.clock import DAY_US, iso, now_us
from tests.support.gateway import Gateway, config_for
from tests.support.ledger import by_hand
from tests.support.people import PASSWORD, add_member, code_of
from tests.support.samples import CHAT
from tests.support.sinks import database_of

CLOCK = """
import os, time
real = time.time_ns
time.time_ns = lambda: real() + 365 * 86_400 * 10**9 * os.path.exists("jump")
"""


def test_a_receipt_binds_the_row_as_shown(start, provider, database_url):
    gateway, provider.script = start(database_url=database_url), CHAT.script
    calls = [gateway.row(CHAT.call(gateway, messages=[{"role": "user", "content": str(n)}])) for n in range(5)]
    key, receipt = (
        gateway.http.get("/api/ledger/key").text,
        gateway.http.get(f"/api/logs/{calls[0]['request_id']}/receipt").json(),
    )

    def verify(saved, encoding="utf-8"):
        (gateway.folder / "receipt.json").write_text(json.dumps(saved, indent=2, sort_keys=True), encoding=encoding)
        return gateway.run("verify", "receipt.json", "--key", key)

    done = verify(receipt, "utf-16")
    assert (done.returncode, calls[0]["request_id"] in done.stdout) == (0, True), done
    assert float(done.stdout.partition("cost_usd ")[2].partition(".\n")[0]) == calls[0]["cost_usd"]
    parts = [{"parts": receipt["parts"] | {name: text + " "}} for name, text in receipt["parts"].items()]
    for change in [*parts, {"parts": {}}, {"index": receipt["index"] + 1}]:
        assert verify(receipt | change).returncode == 1, change

    changes = [
        "UPDATE usage_records SET cost = 1 WHERE id = {}",
        "UPDATE request_logs SET user_identity = 'someone' WHERE id = {}",
        "UPDATE blobs SET data = (SELECT data FROM blobs WHERE id = 1)"
        " WHERE id = (SELECT request_blob FROM bodies WHERE id = {})",
        "DELETE FROM bodies WHERE id = {}",
    ]
    add_member(gateway, "ada", role="admin", password=PASSWORD)
    gateway.http.post("/login", data={"name": "ada", "password": PASSWORD})
    for call, change in zip(calls[1:], changes, strict=True):
        page = f"/logs/call?view=receipt&id={call['request_id']}"
        assert "In the ledger." in gateway.http.get(page).text
        by_hand(database_of(gateway), change.format(call["id"]))
        assert code_of(gateway.http.get(f"/api/logs/{call['request_id']}/receipt")) == (500, "ledger_broken")
        shown = gateway.http.get(page).text
        assert ("In the ledger." in shown, "was changed after it was recorded" in shown) == (False, True)


def test_verify_checks_the_totals_and_says_what_holds_in_a_damaged_bundle(start, provider):
    gateway, provider.script = start(), CHAT.script
    key = gateway.new_key("capped", run_budget_usd=5)
    for _ in range(3):
        gateway.row(CHAT.call(gateway, key, {"x-correlation-id": "run"}))
    bundle = gateway.http.get("/api/ledger/bundle?run=run").content
    (gateway.folder / "run.bundle").write_bytes(bundle.replace(b"POST", b"P0ST", 1))
    done = gateway.run("verify", "run.bundle")
    assert (done.returncode, "its log row is damaged" in done.stdout, "in the file: 2." in done.stdout) == (
        1,
        True,
        True,
    )
    assert "The usage totals and the spend agree" in gateway.run("verify").stdout
    by_hand(database_of(gateway), "UPDATE usage_totals SET cost = 0")
    assert gateway.run("verify").returncode == 1


def test_a_jump_of_the_servers_clock_is_reported_and_loses_no_call(provider, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CLOCK)
    provider.script = CHAT.script
    with Gateway(tmp_path, config_for(provider.url), env={"PYTHONPATH": str(tmp_path)}) as gateway:
        calls = [gateway.row(CHAT.call(gateway))]
        (tmp_path / "jump").touch()
        calls.append(gateway.row(CHAT.call(gateway)))
        (tmp_path / "jump").unlink()
        calls.append(gateway.row(CHAT.call(gateway)))
        assert calls[1]["timestamp"] - calls[2]["timestamp"] > 300 * 86_400
        bundle = gateway.http.get("/api/ledger/bundle", params={"end_date": iso(now_us() + DAY_US)}).text
        assert [call["request_id"] in bundle for call in calls] == [True] * 3
        assert "The clock went back" in gateway.output
        (tmp_path / "period.bundle").write_text(bundle)
        done = gateway.run("verify", "period.bundle")
    assert (done.returncode, "clock went back" in done.stdout) == (0, True)
