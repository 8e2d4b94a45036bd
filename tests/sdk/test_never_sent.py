import json
import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from counterfoil_sdk import AnswerBlocked, PromptBlocked

from tests.sdk.rig import INJECTION, SCRIPT, SSN
from tests.sdk.test_streams import resource
from tests.support import samples

PROMPT = f"Quokka {SSN} wombat@zoo.example AKIAZZZZQUOKKA7WOMBA. {INJECTION}"
ANSWER = f"Platypus {SCRIPT}"
KEY = "numbat-commitment-key"
UNKNOWN_SYSTEM = "00000000-0000-4000-8000-000000000000"


class Tap(BaseRequestHandler):
    """Passes bytes both ways, and keeps those that the SDK sends."""

    def handle(self):
        self.server.sent.append(sent := bytearray())
        with socket.create_connection(self.server.target) as server, suppress(ConnectionError):
            while data := (source := select.select([self.request, server], [], [])[0][0]).recv(65536):
                if source is self.request:
                    sent += data
                (server if source is self.request else self.request).sendall(data)


def test_no_byte_over_http_or_udp_holds_content_a_position_a_key_a_salt_or_a_note(rig, provider, caplog):
    tap = rig.stack.enter_context(ThreadingTCPServer(("127.0.0.1", 0), Tap))
    tap.sent, tap.target, tap.daemon_threads = [], ("127.0.0.1", rig.server.port), True
    threading.Thread(target=tap.serve_forever, args=(0.02,), daemon=True).start()
    rig.stack.callback(tap.shutdown)
    salts = rig.folder / "salts"
    options = {"backend_url": f"http://127.0.0.1:{tap.server_address[1]}", "commitment_key": KEY, "salt_sidecar": salts}
    client, strict = rig.client(**options), rig.client(**options, response_scan="block")
    provider.replies(samples.completion(text=ANSWER))

    def fail(prompt):
        raise RuntimeError(f"Echidna in {prompt}")

    client.audit("hipaa")(resource(samples.CHAT, provider).create)(model="m", messages=[{"content": PROMPT}])
    client.audit("gdpr", mode="redact")(lambda prompt: {"id": ANSWER, "model": ANSWER})(PROMPT)
    list(client.audit(lambda prompt: iter(ANSWER))(PROMPT))
    client.log_interaction(PROMPT, ANSWER, metadata={"Quokka": PROMPT}, system_id=UNKNOWN_SYSTEM)
    with pytest.raises(RuntimeError):
        client.audit(fail)(PROMPT)
    with pytest.raises(PromptBlocked) as blocked:
        client.audit("hipaa", mode="block")(fail)(PROMPT)
    with pytest.raises(AnswerBlocked) as withheld:
        strict.audit(lambda prompt: ANSWER)(PROMPT)

    records, datagrams = rig.stored(client), rig.datagrams()
    assert (len(records), len(datagrams)) == (7, 16)
    wire = b"\n".join([*tap.sent, *datagrams]).decode()
    assert all(record["prompt_hash"] in wire for record in records)
    [(note,)] = rig.sql("SELECT note FROM records WHERE note IS NOT NULL")
    content = [SSN, "wombat", "akia", "password", "platypus", "echidna", "alert(", "quokka 1"]
    private = [KEY, note[:12], *(json.loads(line)["salt"] for line in salts.read_text().splitlines())]
    assert [each for each in (*content, *private, "quokka") if each in wire.lower()] == []
    local = f"{caplog.text}{blocked.value}{withheld.value}{rig.sql('SELECT * FROM records')}".lower()
    assert [each for each in (*content, KEY) if each in local] == []
    # No number is sent that could be a match's place or length.
    numbers = set()
    bodies = [part[part.index("[{") : part.rindex("}]") + 2] for part in wire.split("POST ")[1:]]
    for text in (*bodies, *datagrams):
        json.JSONDecoder(object_hook=lambda found: numbers.update(numeric_keys(found))).raw_decode(
            text if isinstance(text, str) else text.decode()
        )
    assert numbers == {"client_seq", "token_count", "tokens", "ts", "choice_count", *samples.CHAT_USAGE}


def numeric_keys(found):
    values = {key: value if isinstance(value, list) else [value] for key, value in found.items()}
    return {key for key, items in values.items() if any(isinstance(item, int | float) for item in items)}
