import copy
from dataclasses import dataclass

import pytest
from counterfoil_sdk import AnswerBlocked, PromptBlocked
from counterfoil_sdk.rules import RULESET_VERSION, ruleset_hash
from pydantic import BaseModel

from tests.sdk.rig import INJECTION, SCRIPT, SSN, digest
from tests.support.gateway import eventually


@dataclass(frozen=True)
class Message:
    content: str


def echo(prompt):
    return prompt


def outcome(client):
    try:
        return client.audit("hipaa")(echo)(SSN)
    except PromptBlocked:
        return "blocked"


def test_a_blocked_prompt_never_reaches_the_function(rig):
    client, calls = rig.client(mode="block"), []
    with pytest.raises(PromptBlocked, match="phi"):
        client.audit("hipaa")(calls.append)(f"SSN {SSN}")
    client.audit("hipaa")(calls.append)("fine")
    blocked, allowed = rig.stored(client)
    assert calls == ["fine"]
    assert (blocked["event_type"], blocked["response_hash"]) == ("blocked", digest(""))
    assert blocked["meta"] == {
        "decision": "blocked",
        "policy_rules": ["phi.ssn_pattern"],
        "blocked_reason": "phi",
        "ruleset_version": RULESET_VERSION,
        "ruleset_hash": ruleset_hash(),
    }
    assert allowed["meta"] == {"decision": "allowed", "policy_rules": []}
    breach = rig.signals()[2]
    assert (breach["event"], breach["reason"], breach["rules"]) == ("policy_breach", "phi", ["phi.ssn_pattern"])


def test_a_prompt_in_a_request_object_bytes_a_default_or_behind_an_empty_one_is_checked(rig, caplog):
    class Request(BaseModel):
        question: str

    client = rig.client(mode="block")
    audit = client.audit("hipaa")
    for call in (
        lambda: audit(lambda request: "")(Request(question=SSN)),
        lambda: audit(lambda self, request: "")(Message("the agent"), Message(SSN)),
        lambda: audit(lambda body: "")(SSN.encode()),
        lambda: audit(lambda prompt, messages: "")("", [SSN]),
        lambda: client.audit("hipaa", prompt_arg="question")(lambda question=SSN: "")(),
    ):
        with pytest.raises(PromptBlocked, match="phi"):
            call()
    assert "set prompt_arg" not in caplog.text
    audit(lambda ticket: "")(object())
    assert "set prompt_arg" in caplog.text


def test_redaction_reaches_inside_structures_and_leaves_the_callers_objects_alone(rig):
    client = rig.client(mode="redact")
    messages = [{"role": "user", "content": [{"type": "text", "text": f"is {SSN}"}]}, (Message(SSN),)]
    before = copy.deepcopy(messages)
    seen = client.audit("hipaa")(echo)(messages)
    assert (seen[0]["content"][0]["text"], seen[1]) == ("is [REDACTED:ssn]", (Message("[REDACTED:ssn]"),))
    assert messages == before
    [record] = rig.stored(client)
    assert (record["event_type"], record["meta"]["decision"]) == ("redacted", "redacted")
    assert record["prompt_hash"] == digest([messages[0], [{"content": SSN}]])


def test_what_redaction_cannot_remove_or_read_is_blocked(rig):
    ask, loop = rig.client(mode="redact").audit("hipaa")(echo), []
    loop.append(loop)
    for prompt, reason in (({SSN: "a key"}, "phi"), (loop, "scan_coverage"), (iter([SSN]), "scan_coverage")):
        with pytest.raises(PromptBlocked, match=reason):
            ask(prompt)


def test_a_classifier_from_the_environment_blocks_and_so_does_one_that_fails(rig, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_INJECTION_CLASSIFIER", "keyword:iskeyword")
    assert rig.client().check("lambda").rules == ("injection.classifier",)
    with pytest.raises(PromptBlocked, match="scan_coverage"):
        rig.client(mode="block", injection_classifier=lambda text: 1 / 0).audit(echo)("hi")


@pytest.mark.parametrize(
    ("workspace", "local", "result", "decision"),
    [
        (None, None, SSN, "response_flagged"),
        ("redact", None, "[REDACTED:ssn]", "redacted"),
        ("redact", "observe", SSN, "response_flagged"),
        ("observe", "block", "blocked", "blocked"),
        ("block", "observe", "blocked", "blocked_by_org_policy"),
        ("block", "block", "blocked", "blocked"),
    ],
)
def test_the_workspaces_block_beats_a_local_mode_which_beats_its_other_settings(
    rig, workspace, local, result, decision
):
    rig.enforce(workspace)
    client = rig.client(mode=local, backend_url=f"{rig.relay.origin}/v1/logs/batch")
    assert outcome(client) == result
    assert rig.stored(client)[0]["meta"]["decision"] == decision


def test_the_workspaces_setting_is_refreshed_and_outlives_an_outage_and_a_restart(rig):
    with rig.client(org_policy_ttl=0.05) as client:
        assert outcome(client) == SSN
        rig.enforce("block")
        eventually(lambda: outcome(client) == "blocked")
        rig.relay.replies({}, status=500)
    assert outcome(rig.client()) == "blocked"


def test_the_workspaces_setting_is_not_read_when_that_is_off(rig, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_ORG_POLICY", "off")
    rig.enforce("block")
    assert rig.client().audit(echo)(INJECTION) == INJECTION
    assert "GET" not in {request.method for request in rig.relay.received}


def test_an_answer_is_ignored_flagged_or_withheld(rig):
    off, observe, block = (rig.client(response_scan=scan) for scan in ("off", None, "block"))
    assert off.audit(echo)(SCRIPT) == observe.audit(echo)(SCRIPT) == SCRIPT
    with pytest.raises(AnswerBlocked, match="unsafe_markup"):
        block.audit(echo)({"id": [SCRIPT]})
    assert [(each["event_type"], each["meta"].get("decision")) for each in rig.stored(block)] == [
        ("interaction", None),
        ("interaction", "response_flagged"),
        ("response_blocked", "blocked_response"),
    ]


def test_an_answer_that_cannot_be_read_says_so(rig):
    client = rig.client()
    client.audit(lambda: object())()
    client.audit(lambda: ["text", object()])()
    rules = [each["meta"]["policy_rules"] for each in rig.stored(client)]
    assert rules == [["response_scan.unreadable"], ["response_scan.degraded"]]
    with pytest.raises(AnswerBlocked, match="scan_coverage"):
        rig.client(response_scan="block").audit(lambda: object())()


def test_inline_media_is_left_alone_but_cannot_hide_text(rig):
    client, lookalike = rig.client(), "+AKIAZZZZQUOKKA7WOMBA+"
    assert client.check(lookalike)
    assert not client.check([f"data:image/png;base64,{lookalike}", {"type": "base64", "data": lookalike}])
    assert client.check({"type": "base64", "data": INJECTION})
    assert client.check({"type": "base64", "data": "", "text": INJECTION})
