import itertools

import pytest

from tests.support.samples import RESPONSES, response, response_events

numbers = itertools.count()


@pytest.fixture
def owner(gateway):
    return gateway.new_key(f"owner-{next(numbers)}")


def as_key(key):
    return {"authorization": f"Bearer {key}"}


def ways_to_reach(gateway, key, response_id):
    path = f"/v1/responses/{response_id}"
    return [
        gateway.http.get(path, headers=as_key(key)).status_code,
        gateway.http.get(f"{path}/input_items", headers=as_key(key)).status_code,
        gateway.http.post(f"{path}/cancel", headers=as_key(key)).status_code,
        gateway.http.delete(path, headers=as_key(key)).status_code,
        RESPONSES.call(gateway, key, previous_response_id=response_id).status_code,
        RESPONSES.call(gateway, key, input=[{"type": "item_reference", "id": f"msg_of_{response_id}"}]).status_code,
        RESPONSES.call(gateway, key, conversation=f"conv_of_{response_id}").status_code,
    ]


def test_only_its_key_reaches_a_stored_response_also_after_a_restart(start, provider, database_url):
    gateway = start(database_url=database_url)
    owner, other = gateway.new_key("owner"), gateway.new_key("other")
    provider.streams(response_events("resp_own"))
    RESPONSES.call(gateway, owner, stream=True, conversation="conv_of_resp_own")
    for _ in ("at once", "after a restart"):
        provider.reset()
        provider.replies(response("resp_next"))
        assert ways_to_reach(gateway, other, "resp_own") == [404] * 7
        assert not provider.received
        assert ways_to_reach(gateway, owner, "resp_own") == [200] * 7
        gateway.stop()
        gateway.start()


def test_fetching_a_response_again_is_not_billed_again(gateway, provider, owner):
    provider.replies(response("resp_again"))
    RESPONSES.call(gateway, owner)
    row = gateway.row(gateway.http.get("/v1/responses/resp_again", headers=as_key(owner)))
    assert (row["status_code"], row["cost_usd"], row["total_tokens"]) == (200, 0, None)


@pytest.mark.parametrize("client_polls", [True, False])
def test_a_background_response_is_billed_once(gateway, provider, owner, client_polls):
    response_id = f"resp_background_{client_polls}"
    provider.replies(response(response_id, status="queued", background=True, output=[], usage=None))
    created = RESPONSES.call(gateway, owner, background=True)
    provider.replies(response(response_id, background=True))
    for _ in range(2 * client_polls):
        assert gateway.row(gateway.http.get(f"/v1/responses/{response_id}", headers=as_key(owner)))["cost_usd"] == 0
    row = gateway.row(created)
    assert (row["cost_usd"], gateway.row(row["log_metadata"]["billed_on"])["cost_usd"]) == (0, RESPONSES.cost_usd)


@pytest.mark.parametrize(
    "fields",
    [
        '"previous_response_id":"resp_kept","previous_response_id":null',
        '"Previous_Response_Id":"resp_kept"',
        '"input":[{"id":"msg_of_resp_kept","type":"message"}]',
        '"input":{"type":"item_reference","id":"msg_of_resp_kept"}',
        '"input":[{"id":"msg_of_resp_kept","type":"reasoning","encrypted_content":"abcdef"}]',
    ],
)
def test_no_spelling_reaches_another_keys_response(gateway, provider, owner, fields):
    provider.replies(response("resp_kept"))
    RESPONSES.call(gateway, owner)
    reply = gateway.http.post(RESPONSES.path, content=f'{{"model":"gpt-4o-mini",{fields}}}')
    assert (reply.status_code, len(provider.received)) == (404, 1)
