"""The evidence, recordings, sidecar files and SDK spool of every release open whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility import history
from tests.compatibility.stored import FIXED_PORT, answer, assert_unchanged, printed, wait_for_fixed_port
from tests.support.gateway import Gateway
from tests.support.recording import CALLER
from tests.support.samples import CHAT
from tests.support.sidecar import Sidecar


def test_evidence_verifies(unpack):
    fixture = unpack("evidence")
    install = Gateway(fixture.folder)
    checks = [[name, "--key", "ledger.key"] for name in fixture.expected["signed"]]
    checks += [[*check, "--checkpoint", "checkpoint.txt"] for check in checks if check[0] != "job"]
    for args in [*checks, ["sdk-export.csv"]]:
        done = install.run("verify", *args)
        assert done.returncode == 0, f"{args}: {done.stdout}{done.stderr}"


def test_a_runs_bundle_says_what_it_cannot_prove_and_its_damage_is_contained(unpack):
    install = Gateway(unpack("evidence").folder)
    assert "That these are all of the run's records" in install.run("verify", "run.bundle").stdout
    bundle = (path := install.folder / "run.bundle").read_bytes()
    path.write_bytes(bundle.replace(b'"usage":', b'"usage"\0', 1))
    done = install.run("verify", "run.bundle")
    whole = bundle.count(b'"usage":') - 1
    assert (done.returncode, f"in the file: {whole}." in done.stderr) == (2, True), done


def test_a_receipt_verifies(unpack):
    fixture = unpack("evidence")
    receipt = json.loads((fixture.folder / "job/ledger_receipt.json").read_text())
    del receipt["key"]  # as the API gave it
    (fixture.folder / "receipt.json").write_text(json.dumps(receipt))
    for key in (["--key", "ledger.key"], []):
        assert Gateway(fixture.folder).run("verify", "receipt.json", *key).returncode == 0


def assert_reads_and_replays(install, path, expected):
    for command in expected["commands"]:
        assert_unchanged(command["output"], printed(install, *command["args"]))
    replies = printed(install, "replay", path, "--", *CALLER, stdin=json.dumps(expected["calls"]))
    assert replies == expected["replies"]


@pytest.mark.parametrize("name", ["recorded.cfr", "exported.cfr"])
def test_a_recording_reads_and_replays(unpack, name):
    fixture = unpack("recordings")
    assert_reads_and_replays(Gateway(fixture.folder), name, fixture.expected[name])


def test_the_files_of_a_sidecar_read_and_replay_and_its_spend_goes_on(unpack, provider):
    fixture = unpack("sidecar")
    sidecar, usage = Sidecar(fixture.folder, provider, **fixture.expected["env"]), fixture.expected["usage"]
    assert_reads_and_replays(sidecar, "data", fixture.expected["data"])
    provider.script = history.provider_script
    with sidecar:
        assert_unchanged(usage, answer(sidecar, "/api/v1/usage"))
        sidecar.chat(model="gpt-4o-mini").raise_for_status()
        assert sidecar.snapshot["total_cost_usd"] == pytest.approx(usage["total_cost_usd"] + CHAT.cost_usd)


def test_a_spool_delivers_and_its_commitments_open(unpack):
    fixture = unpack("spool")
    records = fixture.expected["records"]
    gateway = Gateway(fixture.folder, args=["--port", str(FIXED_PORT)])

    def sdk(*args):
        command = [Path(sys.executable).with_name("counterfoil-sdk"), *args]
        env = {"HOME": gateway.env["HOME"], **fixture.expected["env"]}
        done = subprocess.run(command, cwd=fixture.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    wait_for_fixed_port()
    with gateway:
        sdk("retry")
        export = answer(gateway, "/v1/logs/export")
    wanted = [
        {"event_id": record["event_id"], "policy_tag": record["policy_tag"], "client_seq": number}
        for number, record in enumerate(records, 1)
    ]
    assert_unchanged(wanted, export["logs"])
    (fixture.folder / "export.json").write_text(json.dumps(export))
    for record in records:
        (fixture.folder / "prompt.txt").write_text(record["prompt"], encoding="utf-8")
        sdk("explain", "--export", "export.json", "--event-id", record["event_id"], "--prompt-file", "prompt.txt")
