import json
import re
import socket
import sys
from pathlib import Path

import pytest
from counterfoil_sdk.cli import main

from tests.sdk.rig import COMMAND, SCRIPT, SSN
from tests.support.samples import CHAT

PROMPT = f"Café\nSSN {SSN}"
MESSAGES = [{"role": "user", "content": PROMPT}]


@pytest.fixture
def command(rig, capsys, monkeypatch):
    monkeypatch.chdir(rig.folder)

    def command(*args):
        monkeypatch.setattr(sys, "argv", ["counterfoil-sdk", *args])
        return main(), "".join(capsys.readouterr())

    return command


@pytest.fixture
def explain(rig, command):
    """Of two records: a salted one of a text, and a plain one of messages."""
    client = rig.client()
    salted = rig.client(salt_sidecar="salts").log_interaction(PROMPT, SCRIPT, "hipaa")["event_id"]
    client.log_interaction(MESSAGES, "")
    assert client.flush()
    Path("export.json").write_bytes(rig.export().content)

    def explain(content, *args, part="prompt", named=True):
        Path("saved").write_bytes(content if isinstance(content, bytes) else content.encode())
        which = ["--event-id", salted] if named else []
        return command("explain", "--export", "export.json", f"--{part}-file", "saved", *which, *args)

    return explain


def test_explain_proves_a_text_as_editors_save_it_and_says_which_form_matched(explain):
    for content, form in (
        (PROMPT, "exactly as it is"),
        (PROMPT + "\n", "text without its final newline"),
        ("\ufeff" + PROMPT.replace("\n", "\r\n") + "\r\n", "byte order mark, with CRLF read as LF, without its final"),
        (PROMPT + "\n\n  \n", "without the blank lines at its end, without its final newline"),
        (PROMPT.encode("utf-16"), "exactly as it is"),
    ):
        status, output = explain(content, "--salt-sidecar", "salts")
        assert (status, form in output, "phi.ssn_pattern" in output, SSN in output) == (0, True, True, False)


def test_explain_proves_an_answer_and_finds_the_record_of_a_json_value(explain):
    status, output = explain(SCRIPT, "--salt-sidecar", "salts", "--json", part="answer")
    assert (status, json.loads(output)["records"][0]["answer"]["rules"]) == (0, ["response_markup.script_tag"])
    status, output = explain(json.dumps(MESSAGES, indent=2), named=False)
    assert (status, "as the JSON value" in output) == (0, True)


def test_explain_tells_a_different_text_from_a_missing_salt_key_or_record(explain, monkeypatch):
    assert explain(PROMPT + " ", "--salt-sidecar", "salts")[0] == 1
    assert explain("other", "--salt-sidecar", "salts", named=False)[0] == 1
    for args, cause in (([], "is salted"), (["--event-id", "x"], "no record x"), (["--export", "saved"], "not JSON")):
        status, output = explain(PROMPT, *args)
        assert (status, cause in output) == (2, True)
    monkeypatch.setenv("COUNTERFOIL_COMMITMENT_KEY", "another")
    assert explain(PROMPT, "--salt-sidecar", "salts")[0] == 1
    Path("key").write_bytes(b"\xef\xbb\xbfck\r\n")
    assert explain(PROMPT, "--salt-sidecar", "salts", "--commitment-key-file", "key")[0] == 0


def test_explain_names_a_wrong_encoding_a_key_that_is_no_text_and_a_later_page(explain, rig):
    status, output = explain(PROMPT.encode("cp1252"), "--salt-sidecar", "salts")
    assert (status, "saved is not UTF-8" in output) == (1, True)
    status, output = explain(b"\x80\x81", "--commitment-key-file", "saved")
    assert (status, "saved is not text" in output) == (2, True)
    first_page = rig.server.http.get("/v1/logs/export", params={"after_seq": rig.skipped, "limit": 1})
    Path("export.json").write_bytes(first_page.content)
    status, output = explain("other", "--salt-sidecar", "salts", named=False)
    assert (status, "more follow" in output) == (2, True)


def test_doctor_passes_with_a_record_in_the_chain_and_fails_on_a_bad_key(rig, command, monkeypatch):
    status, output = command("doctor")
    assert (status, rig.stored()[0]["event_id"] in output, rig.key in output) == (0, True, False)
    monkeypatch.setenv("COUNTERFOIL_API_KEY", "not-a-key")
    status, output = command("doctor", "--no-record")
    assert (status, "HTTP 401" in output) == (1, True)


def test_doctor_shows_refused_records_which_can_be_retried_or_discarded(rig, command):
    rig.fail_posts(422, "bad \x1b[2J model")
    with rig.client() as client:
        first, second = (client.log_interaction("a", "b", metadata={"model": "m"})["event_id"] for _ in range(2))
    rig.heal()
    status, output = command("doctor", "--no-record")
    assert (status, f"{first} was refused: HTTP 422: bad \\x1b[2J model" in output) == (1, True)
    assert command("discard", second)[0] == command("retry", "--without", "model")[0] == 0
    assert [(each["event_id"], each["meta"]) for each in rig.stored()] == [(first, {})]
    assert command("doctor", "--no-record")[0] == 0
    assert command("discard", first)[0] == 2


def test_watch_shows_signals_and_hostile_datagrams_stay_text(rig):
    watch = rig.spawn(COMMAND, "watch", "--port", "0")
    port = int(re.search(r":(\d+)", watch.stdout.readline())[1])
    hostile = {"event": "policy_breach", "policy": "\x1b[2J\n\ud800", "rules": ["\x9b\u202e"]}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        for datagram in (json.dumps(hostile).encode(), b"\xff\x1b", b"[" * 4000):
            udp.sendto(datagram, ("127.0.0.1", port))
    rig.client(udp_port=port).log_interaction("a", "b", "gdpr")
    lines = [watch.stdout.readline().rstrip("\n") for _ in range(5)]
    assert [line.split()[1] for line in lines] == ["policy_breach", "ignored", "ignored", "evaluating", "hash_ok"]
    assert all(line.isascii() and line.isprintable() for line in lines)


def test_the_sdk_imports_only_the_standard_library_and_no_slow_part_of_it(rig):
    code = "import sys; old = set(sys.modules); import counterfoil_sdk; print(*set(sys.modules) - old)"
    imported = {name.partition(".")[0] for name in rig.run(sys.executable, "-c", code).stdout.split()}
    assert imported - sys.stdlib_module_names == {"counterfoil_sdk"}
    assert not imported & {"asyncio", "ssl", "http"}


def test_the_readmes_examples_run(rig, provider):
    provider.script = CHAT.script
    readme = (Path(__file__).parents[2] / "sdk" / "README.md").read_text()
    rig.env |= {
        "OPENAI_BASE_URL": provider.url,
        "OPENAI_API_KEY": "made-up",
        "PATH": f"{Path(COMMAND).parent}:/usr/bin:/bin",
    }
    ran = rig.run(sys.executable, "-c", "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)))
    assert (ran.stderr, ran.stdout) == ("", "Hi there\nphi ('phi.ssn_pattern',)\nqueued\n")
    [proof] = [block for block in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL) if "explain" in block]
    ran = rig.run("sh", "-ec", proof)
    assert (ran.returncode, "prompt: MATCH" in ran.stdout) == (0, True), ran
