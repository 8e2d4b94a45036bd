import json
import re
import stat
from types import SimpleNamespace

import pytest
from counterfoil_sdk import AuditClient, PromptBlocked
from counterfoil_sdk.audit.values import canonical, commit, estimate_tokens, load_key
from hypothesis import given
from hypothesis import strategies as st

from tests.sdk.rig import INJECTION, SSN, digest

HELLO = "0b7bc32e8976e03c24cd3e44466ea1cae63f79c4b29e14ad1e040e97e979f11a"
EMPTY = "95be95cf84111bba80cde193daac1c40ba695aa9c680533fd61d97c3ade5faa7"


def test_a_plain_call_sends_ten_fields_with_the_known_commitments(rig):
    client = rig.client()
    assert client.audit(lambda prompt: "")("hello") == ""
    [stored], [[sent]] = rig.stored(client), rig.batches
    assert re.fullmatch("[0-9a-f]{32}", sent.pop("client_id"))
    assert sent == {
        "event_id": stored["event_id"],
        "client_seq": 1,
        "event_type": "interaction",
        "policy_tag": "default",
        "commitment_alg": "hmac-sha256",
        "prompt_hash": HELLO,
        "response_hash": EMPTY,
        "token_count": 2,
        "pii_signals": [],
    }
    assert [(each["event"], each.get("delivery")) for each in rig.signals()] == [
        ("evaluating", None),
        ("hash_ok", "queued"),
    ]


def test_a_salted_commitment_matches_the_known_one_and_its_salt_is_in_the_file(rig):
    assert digest("hello", "0" * 32) == "508fcf0ddade35514b66a4fa53b3867a1a9be0bb7f8d6f70347654d2fdc673fe"
    client = rig.client(salt_sidecar=rig.folder / "salts")
    client.log_interaction("hello", "")
    [record], entry = rig.stored(client), json.loads((rig.folder / "salts").read_text())
    assert (record["event_id"], record["commitment_alg"]) == (entry["event_id"], "hmac-sha256-salted")
    assert record["prompt_hash"] == digest("hello", entry["salt"])


def test_a_salt_that_cannot_be_kept_is_not_used(rig, caplog):
    client = rig.client(salt_sidecar=rig.folder)
    client.log_interaction("hello", "")
    assert rig.stored(client)[0]["prompt_hash"] == HELLO
    assert "not salted" in caplog.text


@given(st.text("ab \né", max_size=40))
def test_tokens_are_the_larger_of_a_quarter_of_the_length_and_the_words(text):
    written = canonical(text)
    assert estimate_tokens(written) == max(len(written) // 4, len(written.split()))


def test_the_key_file_is_made_once_and_every_file_is_private_and_free_of_the_api_key(rig, monkeypatch, caplog):
    monkeypatch.delenv("COUNTERFOIL_COMMITMENT_KEY")
    rig.fail_posts(422, f"no good, {rig.key}")
    for client in (rig.client(), rig.client(salt_sidecar=rig.spool.with_name("salts"))):
        client.log_interaction("hello", "")
        assert client.flush()
    key = rig.spool.with_name("commitment.key").read_text().strip()
    assert rig.batches[0][0]["prompt_hash"] == commit(key, '"hello"')
    files = list(rig.spool.parent.iterdir())
    assert len(files) == 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert not any(rig.key.encode() in path.read_bytes() for path in files)
    assert rig.key not in caplog.text + repr(client.settings)


def test_a_key_gives_the_same_hashes_however_it_was_saved(rig, monkeypatch):
    monkeypatch.delenv("COUNTERFOIL_COMMITMENT_KEY")
    (saved := rig.folder / "key").write_text("ck\r\n", "utf-16")
    clients = rig.client(commitment_key_file=saved), rig.client(commitment_key="ck\n")
    for client in clients:
        client.log_interaction("hello", "")
    assert [each["prompt_hash"] for each in rig.stored(*clients)] == [HELLO, HELLO]
    with pytest.raises(ValueError, match="commitment_key: expected text"):
        AuditClient(commitment_key=b"ck")


def test_a_key_that_the_server_does_not_know_stands_in_for_an_unusable_key_file(rig, monkeypatch, caplog):
    monkeypatch.delenv("COUNTERFOIL_COMMITMENT_KEY")
    client = rig.client(commitment_key_file=rig.folder)
    client.log_interaction("hello", "")
    spare = rig.spool.with_name("spare.key")
    assert rig.stored(client)[0]["prompt_hash"] == commit(spare.read_text().strip(), '"hello"')
    assert "spare.key beside the spool is used instead" in caplog.text

    spare.write_text("")
    key, path = load_key(client.settings)
    assert (len(key), path) == (64, None)
    assert "cannot be proved later" in caplog.text


def test_without_an_api_key_the_rules_run_and_nothing_is_saved_or_sent(rig, monkeypatch):
    monkeypatch.delenv("COUNTERFOIL_API_KEY")
    with pytest.raises(PromptBlocked):
        rig.client(mode="block").audit(str.upper)(INJECTION)
    assert rig.signals()[1]["delivery"] == "local_only"
    assert not rig.spool.parent.exists()
    assert not rig.relay.received


def test_the_desktop_signal_can_be_turned_off(rig):
    assert rig.client(desktop_ping=False).log_interaction("a", "b")["status"] == "queued"
    assert not rig.datagrams()


def test_keyword_arguments_become_metadata_cut_to_size_and_objects_are_left_out(rig):
    client, system = rig.client(client_id="app.1"), rig.new_system()
    ask = client.audit(" HIPAA", agent="my model (v2)", system_id=system.upper())(lambda **kwargs: "ok")
    ask(
        text="a", trace_id="t" * 300, tool_names=["x" * 200] * 70, retrieval_refs=[7, SimpleNamespace()], model=object()
    )
    [record] = rig.stored(client)
    assert (record["policy_tag"], record["agent"], record["client_id"]) == ("hipaa", "my model (v2)", "app.1")
    assert record["meta"] == {
        "trace_id": "t" * 256,
        "tool_names": ["x" * 128] * 64,
        "retrieval_refs": ["7"],
        "policy_tag_raw": " HIPAA",
        "system_id": system,
    }


def test_the_prompt_is_found_by_name_then_by_type_and_is_taken_before_the_call(rig):
    client, messages = rig.client(), [{"role": "user", "content": "p"}]
    client.audit(lambda model, prompt: "")("gpt", "p")
    client.audit(lambda count, question: "")(1, "p")
    client.audit(prompt_arg="question")(lambda system, question: "")("s", "p")
    client.audit(lambda messages: messages.append("more"))(messages)
    assert [each["prompt_hash"] for each in rig.stored(client)] == [*[digest("p")] * 3, digest(messages[:1])]


def test_metadata_that_the_server_would_refuse_is_dropped_with_a_warning(rig, caplog):
    bad = {"patient": "Ann", "id": "x" * 257, "tool_names": ["t"] * 65, "system_id": "no", "decision": "maybe"}
    bad |= {
        "model": object(),
        "trace_id": "a\0",
        "provider": "\ud800",
        "usage": {"cost": 1},
        "choice_count": float("nan"),
    }
    client = rig.client()
    client.log_interaction("a", "b", metadata=bad | {"session_id": "s1", "request_id": None})
    assert rig.stored(client)[0]["meta"] == {"session_id": "s1"}
    assert all(f"'{key}' was dropped" in caplog.text for key in bad)
    assert "Ann" not in caplog.text


def test_a_token_count_is_capped(rig, monkeypatch):
    monkeypatch.setattr("counterfoil_sdk.audit.values.estimate_tokens", lambda written: 6_000_000)
    client = rig.client()
    client.log_interaction("a", "b")
    assert rig.stored(client)[0]["token_count"] == 10_000_000


@pytest.mark.parametrize("field", ["agent", "policy", "event_type", "system_id"])
def test_a_bad_label_raises(rig, field):
    with pytest.raises(ValueError, match=f"{field} must be"):
        rig.client().log_interaction("a", "b", **{field: "no!\n"})


def test_a_bad_tag_on_the_decorator_and_a_bad_id_in_the_environment_are_logged_and_not_used(rig, monkeypatch, caplog):
    monkeypatch.setenv("COUNTERFOIL_CLIENT_ID", "not valid")
    client = rig.client()
    client.audit("no!")(str.upper)(SSN)
    [record] = rig.stored(client)
    assert (record["policy_tag"], len(record["client_id"]), record["pii_signals"]) == ("default", 32, ["ssn_pattern"])
    assert "COUNTERFOIL_CLIENT_ID is not used" in caplog.text
    assert "replaced by 'default'" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("mode", "blok"), ("client_id", "a b"), ("spool_max_rows", 0), ("backend_url", "ftp://x"), ("api_key", "a\nb")],
)
def test_a_bad_setting_is_named(rig, name, value):
    with pytest.raises(ValueError, match=name):
        AuditClient(**{name: value})


def test_plain_http_leaves_loopback_only_when_allowed(rig, monkeypatch):
    monkeypatch.delenv("COUNTERFOIL_API_KEY")  # so that nothing is sent
    with pytest.raises(ValueError, match="ALLOW_INSECURE"):
        AuditClient(backend_url="http://localhost.invalid")
    monkeypatch.setenv("COUNTERFOIL_ALLOW_INSECURE", "1")
    assert AuditClient(backend_url="http://localhost.invalid").settings.allow_insecure
