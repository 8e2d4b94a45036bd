import json
import signal
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import httpx2
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.core.errors import HttpError
from counterfoil.records.sdk import METADATA_KEYS, Submitted, read_batch
from tests.support.gateway import PROVIDER_KEY
from tests.support.people import bearer
from tests.support.sdk_records import sent
from tests.support.strategies import json_values

HASHED = """
    org_id event_id client_id client_seq event_type commitment_alg prompt_hash response_hash token_count policy_tag
    agent pii_signals event_metadata occurred_at seq chain_version verdict_hash
"""
FORMAL = {"system_id", "policy_tag_raw"}
BAD_FIELDS = {
    "event_id": ["1234", 5],
    "client_id": ["", "a b", "x" * 129, "a\n", "\u00e9"],
    "client_seq": [0, -1, 1.5, True, 2**63],
    "event_type": ["", "Upper", "a-b", "x" * 33],
    "commitment_alg": ["", "a_b", "x" * 33],
    "prompt_hash": [..., None, "a" * 63, "g" * 64, "a" * 64 + "\n"],
    "response_hash": [..., "b" * 65],
    "token_count": [..., -1, 10_000_001, "many"],
    "policy_tag": [..., "", "HIPAA", "a b", "x" * 33],
    "pii_signals": ["email", [1], ["x"] * 1025],
    "agent": ["", "a@b", "x" * 129, "=1+1"],
    "event_metadata": [[], "text"],
    "occurred_at": ["yesterday", "0001-01-01T00:00:00+10:00"],
}
BAD_METADATA = [
    ("prompt", "my secret"),
    ("policy_snapshot", {}),
    ("model", "x" * 257),
    ("tool_names", ["t"] * 65),
    ("tool_names", ["x" * 257]),
    ("usage", {str(number): 10**6 for number in range(20)}),
    ("policy_tag_raw", "Another Tag"),
    ("policy_tag_raw", "default!"),
    ("system_id", None),
    ("system_id", "6F9619FF-8B86-4011-B42D-00C04FC964FF"),
    ("system_id", "6f9619ff-8b86-4011-b42d-00c04fc964ff"),
]


def digest(value, then=""):
    return sha256((json.dumps(value, sort_keys=True, separators=(",", ":")) + then).encode()).hexdigest()


def assert_one_chain(export):
    previous = "0" * 64
    for seq, row in enumerate(export["logs"], 1):
        event = {name: {**row, "org_id": export["org_id"]}[name] for name in HASHED.split()}
        assert (row["seq"], row["chain_version"], row["prev_hash"]) == (seq, 5, previous)
        assert row["chain_hash"] == (previous := digest(event, previous))
        assert row["verdict_hash"] == digest(row["local_verdict"])
        assert row["event_metadata"]["policy_snapshot_hash"] == digest(row["event_metadata"]["policy_snapshot"])


def test_records_are_chained_by_the_stated_recipe(any_gateway, new_team):
    team = new_team(any_gateway)
    metadata = {"model": "gr\u00f6\u00dfe \U0001f600\0", "usage": {"total_tokens": 10**30, "share": 1e-05}}
    records = [
        sent(event_id=..., prompt_hash="AB" * 32, unknown_field=1),
        sent(client_id="c", client_seq=1, agent="a/b (1)+", pii_signals=[], event_metadata=metadata),
        sent(
            occurred_at="2026-01-31T10:00:00+01:00", event_metadata={"session_id": "\0", "policy_tag_raw": " Default"}
        ),
        sent(occurred_at="2026-01-31T09:00:00", event_metadata=dict.fromkeys(METADATA_KEYS - FORMAL, ["x" * 256] * 64)),
    ]
    answer, export = team.send(*records), team.export()
    assert_one_chain(export)
    first, second, third, fourth = export["logs"]
    assert (answer["status"], answer["count"], answer["warnings"]) == ("pending", 4, [])
    receipt = {name: second[name] for name in ("event_id", "client_id", "client_seq", "seq", "chain_hash")}
    assert answer["receipts"][1] == receipt | {"status": "accepted"}
    assert (first["event_id"], first["prompt_hash"]) == (None, "ab" * 32)
    assert (first["event_type"], first["commitment_alg"]) == ("interaction", "sha256-legacy")
    assert second["event_metadata"].items() > metadata.items()
    assert third["occurred_at"] == fourth["occurred_at"] == "2026-01-31T09:00:00+00:00"


def test_one_bad_value_refuses_the_whole_batch_and_is_named(team):
    for field, values in BAD_FIELDS.items():
        for value in values:
            reply = team.post(sent(), sent(**{field: value}))
            assert (reply.status_code, reply.json()["detail"].split()[0]) == (422, f"`[1].{field}`"), value
    for key, value in BAD_METADATA:
        reply = team.post(sent(), sent(event_metadata={key: value}))
        assert reply.status_code == 422
        assert f"unsupported fields: {key} " in reply.json()["detail"]
        assert "my secret" not in reply.text
    for body in (b"", b"{}", b"[1]", b"[", b"\xff", b'[{"event_metadata":{"id":' + b"[" * 100_000):
        assert team.http.post("/v1/logs/batch", content=body).status_code == 422, body[:30]
    assert team.export()["count"] == 0


@given(st.dictionaries(st.sampled_from(Submitted.__struct_fields__), json_values(), max_size=2))
def test_any_value_in_any_field_is_taken_or_refused_in_our_own_words(fields):
    try:
        assert len(read_batch(json.dumps([sent(**fields)]).encode())) == 1
    except HttpError as refusal:
        assert refusal.status == 422


def test_a_body_may_have_two_mebibytes(team):
    body = json.dumps([sent() for _ in range(2500)]).encode().ljust(2 << 20)
    assert team.http.post("/v1/logs/batch", content=body + b" ").status_code == 413
    assert team.http.post("/v1/logs/batch", content=body).json()["count"] == 2500
    assert team.http.get("/v1/verify").json()["count"] == 2500


def test_a_resend_gets_its_first_receipt_and_other_content_is_refused(team, gateway, new_team):
    record = sent(client_id="c", client_seq=5, event_metadata={"policy_tag_raw": "Default"})
    (first,) = team.send(record)["receipts"]
    team.as_admin("PUT", "/v1/policies", {"pii_detection": False})
    twice = sent()
    receipts = team.send(twice, record | {"event_metadata": None}, twice)["receipts"]
    assert receipts[0] == {name: first[name] for name in ("event_id", "seq", "chain_hash")} | {"status": "duplicate"}
    assert [(each["status"], each["seq"]) for each in receipts[1:]] == [("duplicate", 2), ("accepted", 2)]
    refused = team.post(sent(), record | {"token_count": 8})
    assert (refused.status_code, record["event_id"] in refused.json()["detail"]) == (409, True)
    assert team.export()["count"] == 2
    assert new_team(gateway).send(record | {"token_count": 8})["receipts"][0]["seq"] == 1


def test_a_missing_or_late_record_is_marked(team):
    team.send(sent(client_id="c", client_seq=1), sent(client_id="other", client_seq=1))
    warnings = team.send(*(sent(client_id="c", client_seq=number) for number in (3, 2, 4)))["warnings"]
    gaps = [{"expected": 2, "received": 3}, {"expected": 4, "received": 2}]
    assert warnings == [{"client_id": "c", **gap} for gap in gaps]
    assert [row["event_metadata"].get("client_seq_gap") for row in team.export()["logs"]] == [None, None, *gaps, None]


def test_each_record_is_judged_under_the_policy_of_its_arrival(team):
    loud = {"pii_signals": ["email"], "token_count": 50_001}
    team.send(sent(), sent(**loud), sent(event_type="blocked", **loud), sent(event_type="redacted", **loud))
    assert team.http.put("/v1/policies", json={"pii_detection": False}).status_code == 403
    assert team.as_admin("PUT", "/v1/policies", {"sdk_enforcement": "stop"}).status_code == 422
    changed = team.as_admin("PUT", "/v1/policies", {"pii_detection": False, "sdk_enforcement": "redact"})
    team.send(sent(**loud))
    rows = team.export()["logs"]
    verdicts = [(row["local_verdict"]["decision"], row["local_verdict"]["risk_score"]) for row in rows]
    assert verdicts == [("clean", 0), ("breach", 70), ("blocked", 0), ("redacted", 0), ("breach", 60)]
    assert [row["event_metadata"]["policy_snapshot"]["pii_detection"] for row in rows] == [True] * 4 + [False]
    assert team.http.get("/v1/policies").json() == changed.json()
    assert team.gateway.http.get("/v1/policies").json()["sdk_enforcement"] is None
    assert {"field": "policy.sdk_enforcement", "from": None, "to": "redact"} in (
        team.gateway.row(changed)["log_metadata"]["changes"]
    )


def test_a_record_may_name_only_a_live_system_of_its_workspace(team, gateway, new_team):
    system = team.as_admin("POST", "/v1/systems", {"name": "triage"}).json()
    assert team.as_admin("POST", "/v1/systems", {"name": "triage"}).status_code == 409
    record = sent(event_metadata={"system_id": system["id"]})
    assert new_team(gateway).post(record).status_code == 422
    team.send(record)
    retired = team.as_admin("DELETE", f"/v1/systems/{system['id']}").json()
    assert retired["retired_at"]
    assert team.http.get("/v1/systems").json() == [retired]
    assert team.send(record)["receipts"][0]["status"] == "duplicate"
    assert system["id"] in team.post(sent(event_metadata=record["event_metadata"])).json()["detail"]


def test_keys_that_the_server_knows_are_masked_before_they_are_chained(team):
    team.send(sent(event_metadata={"request_id": team.key, "trace_id": PROVIDER_KEY}))
    export = team.export()
    assert_one_chain(export)
    assert team.key not in str(export)
    assert PROVIDER_KEY not in str(export)


def test_a_key_s_rate_limit_holds(gateway, new_team):
    team = new_team(gateway, rate_limit_rpm=1)
    team.send(sent())
    refused = team.post(sent())
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)


def test_eight_clients_at_once_give_one_unbroken_chain(any_gateway, new_team):
    teams = new_team(any_gateway), new_team(any_gateway)

    def deliver(number):
        team = teams[number // 8]
        for start in range(1, 100, 10):
            batch = [sent(client_id=f"c{number}", client_seq=start + place) for place in range(10)]
            assert team.post(*batch, batch[0] | {"token_count": 0}).status_code == 409
            assert team.send(*batch)["warnings"] == []

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(deliver, range(10)))
    for team, count in zip(teams, (800, 200), strict=True):
        assert_one_chain(export := team.export())
        assert len(export["logs"]) == count
        assert team.http.get("/v1/verify").json().items() > {"ok": True, "count": count}.items()
    assert any_gateway.run("verify").returncode == 0


def test_a_receipt_is_never_sent_for_a_record_that_a_crash_loses(start, database_url):
    gateway = start(database_url=database_url)
    key, receipts = gateway.new_key("app"), []

    def deliver(number):
        with httpx2.Client(base_url=gateway.url, headers=bearer(key), trust_env=False) as client:
            while len(receipts) < 300 or number:
                try:
                    receipts.extend(client.post("/v1/logs/batch", json=[sent() for _ in range(10)]).json()["receipts"])
                except httpx2.TransportError:
                    return
        gateway.process.send_signal(signal.SIGKILL)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(deliver, range(4)))
    gateway.stop(signal.SIGKILL)
    export = gateway.start().http.get("/v1/logs/export").json()
    assert_one_chain(export)
    assert {each["chain_hash"] for each in receipts} <= {row["chain_hash"] for row in export["logs"]}
