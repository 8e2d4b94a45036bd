import pytest

from counterfoil.wire.transcript import first_difference
from tests.support.samples import MESSAGES, message

MARKER = {"cache_control": {"type": "ephemeral"}}
ASKED = {"role": "user", "content": "Why?"}
FIRST = {"model": "m", "tools": [{"name": "a"}, {"name": "b"}], "system": "It is 10:00.", "messages": [ASKED, ASKED]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"messages": [ASKED] * 3, "max_tokens": 9}, None),
        ({"messages": [ASKED, {"role": "user", "content": [{"type": "text", "text": "Why?", **MARKER}]}]}, None),
        ({"messages": [ASKED, ASKED | {"content": "Who?"}]}, ("messages[1].content", 2, "Why?", "Who?")),
        ({"system": "It is 10:05.", "messages": []}, ("system", 10, "It is 10:00.", "It is 10:05.")),
        ({"system": "", "tools": [{"name": "a"}]}, ("tools[1]", None, '{"name": "b"}', None)),
        ({"model": "n", "tools": []}, ("model", 0, "m", "n")),
    ],
    ids=str,
)
def test_the_first_difference_is_found_in_the_order_of_the_prompt(change, expected):
    assert first_difference(FIRST, FIRST | change) == expected


def test_a_miss_is_explained_by_the_call_before_it_in_its_run(gateway, provider):
    def turn(cached, system, headers=None, **fields):
        provider.replies(
            message({"input_tokens": 5000 - cached, "cache_read_input_tokens": cached, "output_tokens": 1})
        )
        headers = {"x-claude-code-session-id": "cache-misses", **(headers or {})}
        return gateway.row(MESSAGES.call(gateway, headers=headers, system=system, **fields))

    assert turn(0, "It is 10:00.")["cache_miss"] is None
    hit = turn(4900, "It is 10:00.")
    assert hit["cache_miss"] is None
    assert turn(0, "You are a helper.", {"x-claude-code-agent-id": "sub"})["cache_miss"] is None
    assert turn(0, "Write a title.", model="small")["cache_miss"]["path"] == "model"
    missed = turn(1000, "It is 10:05.")
    expected = {"previous_request_id": hit["request_id"], "reason": "changed", "path": "system", "missed_tokens": 4000}
    assert expected.items() <= missed["cache_miss"].items()
    assert "First differs at system, character 10" in gateway.run("logs", missed["request_id"]).stdout
    assert turn(0, "It is 10:05.")["cache_miss"]["reason"] == "unchanged"
    gateway.http.post("/api/logs/erase", json={"request_id": hit["request_id"]})
    assert gateway.row(missed["request_id"])["cache_miss"]["reason"] == "bodies_not_kept"
