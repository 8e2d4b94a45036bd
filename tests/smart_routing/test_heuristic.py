import json

from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.smart_routing.candidates import Decision
from counterfoil.smart_routing.features import Assessment, PromptFeatures, assess, read_features
from counterfoil.smart_routing.router import Conversation, SessionAffinity
from counterfoil.wire.request import read_json_request
from tests.smart_routing.rig import EASY, HARD

NAMES = st.sampled_from(["role", "content", "type", "text", "user", "assistant", "tool_calls", "effort", "format"])
ANYTHING = st.recursive(
    st.none() | st.integers() | NAMES | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)
FIELDS = st.sampled_from(["messages", "input", "system", "tools", "reasoning", "thinking", "text", "response_format"])


def features_of(**fields):
    return read_features(read_json_request(json.dumps(fields).encode()))


def said(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


def test_the_bounds_of_the_tiers():
    tiers = [Assessment(complexity, 1, {}).tier for complexity in (0.32, 0.33, 0.66, 0.67)]
    assert tiers == ["SIMPLE", "MEDIUM", "MEDIUM", "COMPLEX"]


def test_what_an_agent_adds_is_not_taken_for_the_users_words():
    messages = [said("developer", HARD), said("user", f"<system-reminder>{HARD}</system-reminder>", EASY)]
    assert features_of(system=HARD, messages=messages).user_texts == (EASY,)


def test_a_greeting_and_a_prefill_leave_it_a_first_turn():
    messages = [said("assistant", "How can I help?"), said("user", HARD), said("assistant", "{")]
    assert features_of(messages=messages).response_digest is None
    assert features_of(messages=[*messages, said("user", "Go on")]).response_digest is not None


def test_later_turns_change_nothing():
    call = {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"}
    second = [said("user", EASY), {"type": "reasoning"}, call, {"type": "function_call_output", "output": HARD}]
    assert features_of(input=second) == features_of(input=second + [said("user", HARD)] * 500)
    assert features_of(input=second)._replace(response_digest=None) == features_of(input=EASY)


def test_asking_for_reasoning_counts_in_every_protocol():
    for field in (
        {"reasoning_effort": "high"},
        {"reasoning": {"effort": "high"}},
        {"output_config": {"effort": "max"}},
    ):
        assert assess(features_of(input=EASY, **field)).tier == "MEDIUM"


@settings(max_examples=30)
@given(st.dictionaries(FIELDS, ANYTHING, max_size=4))
def test_any_request_gets_scores_within_bounds(fields):
    complexity, confidence, _ = assess(features_of(**fields))
    assert 0 <= complexity <= 1
    assert 0 < confidence < 1


def test_memory_is_bounded_and_the_idlest_conversation_goes_first():
    conversations, decision = SessionAffinity(None, limit=2), Decision(assess(PromptFeatures()), "SIMPLE", "small")
    for name in (b"a", b"b", b"a", b"c"):
        conversations.remember(name, decision)
    found = [conversations.find(Conversation((name,), name, False)) for name in (b"a", b"b", b"c")]
    assert found == [decision, None, decision]
