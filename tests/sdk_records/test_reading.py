import copy
import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.formats.sdk_export import check_export
from counterfoil.ledger.chains import SDK_FIELDS, ChainHead
from counterfoil.ledger.checkpoint import Checkpoint, Signer, VerifierKey
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.verifier import TrustAnchors
from tests.support.sdk_records import sent
from tests.support.sinks import database_of


def checked(export, **trust):
    return check_export(json.dumps(export).encode(), TrustAnchors(**trust))


def test_the_listing_is_filtered_and_paged(any_gateway, new_team):
    team = new_team(any_gateway)
    records = [sent(), sent(policy_tag="hipaa", pii_signals=["email"]), sent(agent="Triage bot"), sent(agent="other")]
    team.send(*records)

    def found(**params):
        page = team.http.get("/v1/logs", params=params).json()
        return [row["seq"] for row in page["items"]], page["total"]

    tomorrow = (datetime.now(UTC) + timedelta(days=1)).date()
    assert found(limit=3, page=2) == ([1], 4)
    assert found(policy_tag="hipaa") == found(verdict="breach") == found(q=records[1]["event_id"]) == ([2], 1)
    assert found(agent="Triage bot") == found(q="triage") == ([3], 1)
    assert found(q="%") == found(since=tomorrow) == found(until="2020-01-01") == ([], 0)
    assert team.http.get("/v1/logs/3").json()["event_id"] == records[2]["event_id"]
    assert team.http.get("/v1/logs/5").status_code == 404
    assert team.http.get("/v1/stats").json()["by_verdict"] == {"clean": 3, "breach": 1}
    assert team.http.get("/v1/logs", params={"workspace": "default"}).status_code == 404
    assert team.as_admin("GET", "/v1/logs").json()["total"] == 4


def test_a_record_is_a_leaf_of_the_ledger_and_no_model_call(team):
    team.send(sent(event_metadata={"session_id": team.name}))
    (row,) = team.http.get("/api/logs", params={"log_type": "sdk", "run": team.name}).json()["items"]
    receipt = team.http.get(f"/api/logs/{row['request_id']}/receipt").json()
    assert team.export()["logs"][0]["chain_hash"] in receipt["parts"]["row"]
    assert team.http.get("/api/logs").json()["total"] == team.http.get("/api/logs/stats").json()["total"] == 0
    assert "clean. No rule applies." in team.gateway.run("logs", row["request_id"]).stdout


def test_no_cleanup_cuts_a_chain(start, new_team):
    team = new_team(start())
    team.send(sent())
    assert team.gateway.http.delete("/api/logs/cleanup?older_than_days=0").is_success
    assert team.http.get("/v1/verify").json()["count"] == 1


def test_pages_follow_one_another_and_each_verifies(team):
    team.send(*(sent() for _ in range(5)))
    pages = [team.export(limit=2)]
    while address := pages[-1]["page"]["next"]:
        pages.append(team.http.get(address).json())
    assert [[row["seq"] for row in page["logs"]] for page in pages] == [[1, 2], [3, 4], [5]]
    assert [page["page"]["complete"] for page in pages] == [False, False, True]
    assert pages[1]["page"]["prev_chain_hash"] == pages[0]["logs"][-1]["chain_hash"]
    assert [checked(page).records for page in pages] == [2, 2, 1]
    day = pages[0]["logs"][0]["created_at"][:10]
    assert team.export(date_from=day, date_to=day)["count"] == 5
    assert team.export(date_to="2020-01-01")["logs"] == []
    assert team.http.get("/v1/logs/export?format=csv&limit=2").links["next"]["url"].count("after_seq=2") == 1


def test_any_change_to_an_export_is_found(team):
    team.send(*(sent(client_id="c", client_seq=number) for number in (1, 2, 3)))
    export = team.export()
    changes = [
        *(lambda each, name=name: each["logs"][1].update({name: "x"}) for name in SDK_FIELDS),
        lambda each: each["logs"][1]["local_verdict"].update(risk_score=1),
        lambda each: each["logs"].reverse(),
        lambda each: each.update(org_id="another"),
        *(lambda each, place=place: each.update(count=2, page=None) or each["logs"].pop(place) for place in (1, 2)),
        lambda each: each["logs"].pop(0),
    ]
    for change in changes:
        change(changed := copy.deepcopy(export))
        with pytest.raises(Tampered):
            checked(changed)


def test_a_chain_that_was_written_anew_fails_against_the_ledger(team):
    team.send(sent(), sent())
    export, end = team.export(), ChainHead()
    key = VerifierKey.parse(team.http.get("/api/ledger/key").text)
    assert "signed by the given key" in " ".join(checked(export, key=key).established)
    with pytest.raises(Tampered, match="not signed by the given key"):
        checked(export, key=Signer(key.name, bytes(32)).key)
    export["logs"] = [end.extend(row | {"org_id": export["org_id"], "token_count": 0}) for row in export["logs"]]
    with pytest.raises(Tampered, match="written anew"):
        checked(export)
    del export["ledger"]
    assert "written anew" in checked(export).not_established[0]
    with pytest.raises(Unverifiable):
        checked(export, key=key)


def test_an_export_proves_that_the_ledger_grew_from_a_kept_checkpoint(team):
    kept = Checkpoint.parse(team.http.get("/api/ledger/checkpoint").text)
    team.send(sent())
    with pytest.raises(Unverifiable, match=f"kept_size={kept.size}"):
        checked(team.export(), kept=kept)
    export = team.export(kept_size=kept.size)
    assert "saved checkpoint" in checked(export, kept=kept).established[-1]
    with pytest.raises(Tampered):
        checked(export, kept=Checkpoint.parse(Signer(kept.origin, bytes(32)).sign(kept.size, bytes(32))))


def test_the_command_verifies_json_and_csv_as_users_save_them(team, tmp_path):
    team.send(sent(agent="-1+1", client_id="-x", event_metadata={"model": 'a;=1,"\r\n@b'}), sent(pii_signals=[]))
    table = team.http.get("/v1/logs/export?format=csv").text
    cells = [cell for row in csv.reader(io.StringIO(table)) for cell in row]
    assert not any(cell.startswith(tuple("=+-@")) or ";" in cell for cell in cells)
    files = {
        "sorted.json": json.dumps(team.export(), indent=2, sort_keys=True).encode("utf-16"),
        "saved.csv": table.replace("\r\n", "\n").encode("utf-8-sig"),
        "changed.csv": table.replace(",7,", ",8,").encode(),
        "cut.json": json.dumps(team.export()).encode()[:-50],
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    results = [team.gateway.run("verify", tmp_path / name) for name in files]
    assert [result.returncode for result in results] == [0, 0, 1, 2]
    assert "Record 1 was changed" in results[2].stdout


def test_a_record_that_is_hidden_in_the_database_is_missed(start, database_url, new_team):
    team = new_team(start(database_url=database_url))
    team.send(sent(), sent(), sent())
    for seq in (3, 1):
        with database_of(team.gateway).write() as connection:
            connection.exec_driver_sql(f"DELETE FROM sdk_records WHERE seq = {seq}")
        verdict = team.http.get("/v1/verify").json()
        assert (verdict["ok"], verdict["count"], verdict["first_broken_seq"]) == (False, seq - 1, seq)
    assert team.gateway.run("verify").returncode == 1
