import anthropic
import openai
import pytest

from tests.support.gateway import ADMIN_KEY
from tests.support.samples import CHAT, EMBEDDINGS, MESSAGES, RESPONSES

PICTURE = {"created": 1, "data": [{"b64_json": "cGljdHVyZQ=="}]}
PICTURES = """
[models.painter]
providers = [{ name = "mock", model = "painter-2" }]
cost_per_image = 0.04
"""


def clients(gateway, key=ADMIN_KEY):
    return (
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0),
        anthropic.Anthropic(base_url=gateway.url, api_key=key, max_retries=0),
    )


def test_openai_chat(gateway, provider):
    client, _ = clients(gateway)
    provider.script = CHAT.script
    reply = client.chat.completions.create(**CHAT.request)
    assert (reply.choices[0].message.content, gateway.row(reply._request_id)["cost_usd"]) == ("Hi there", CHAT.cost_usd)
    # A hidden usage chunk matters here: it has no choices.
    chunks = client.chat.completions.create(**CHAT.request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi there"
    assert gateway.row(chunks.response)["status_code"] == 200


def test_openai_responses(gateway, provider):
    client, _ = clients(gateway)
    provider.script = RESPONSES.script
    assert client.responses.create(**RESPONSES.request).output_text == "Hi there"
    with client.responses.stream(**RESPONSES.request) as stream:
        assert stream.get_final_response().output_text == "Hi there"


def test_openai_embeddings(gateway, provider):
    provider.script = EMBEDDINGS.script
    assert clients(gateway)[0].embeddings.create(**EMBEDDINGS.request).data[0].embedding == [0.5, -0.25]


def test_openai_images_are_made_edited_and_priced(start, provider):
    gateway = start(extra=PICTURES)
    client, _ = clients(gateway)
    provider.replies(PICTURE)
    made = client.images.generate(model="painter", prompt="A stub")
    edited = client.images.edit(model="painter", prompt="Tear it", image=("a.png", b"\x89PNG\r\n\0painter"))
    assert [gateway.row(reply._request_id)["cost_usd"] for reply in (made, edited)] == [0.04, 0.04]
    assert b"\r\n\r\npainter-2\r\n" in provider.received[1].body
    assert b"\x89PNG\r\n\0painter\r\n" in provider.received[1].body
    assert gateway.row(edited._request_id)["request_body"]["$binary"]


def test_anthropic_messages_and_token_counts(gateway, provider):
    _, client = clients(gateway)
    provider.script = MESSAGES.script
    assert client.messages.create(**MESSAGES.request).content[0].text == "Hi there"
    with client.messages.stream(**MESSAGES.request) as stream:
        assert stream.get_final_text() == "Hi there"
    assert gateway.row(stream.response)["cost_usd"] == MESSAGES.cost_usd

    provider.replies({"input_tokens": 9})
    count = client.messages.with_raw_response.count_tokens(model="claude-haiku-4-5", messages=[])
    assert (count.parse().input_tokens, gateway.row(count)["cost_usd"]) == (9, 0)


def test_both_sdks_list_named_models_and_what_the_provider_offers(start, provider):
    provider.replies({"data": [{"id": "offered"}]})
    for client in clients(start(extra=PICTURES)):
        assert [model.id for model in client.models.list()] == ["offered", "painter"]
        assert client.models.retrieve("offered").id == "offered"
    assert len(provider.received) == 1


def test_both_sdks_understand_the_gateways_errors(gateway):
    openai_client, anthropic_client = clients(gateway, "sk-wrong")
    with pytest.raises(openai.AuthenticationError) as caught:
        openai_client.chat.completions.create(**CHAT.request)
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError, match="not a valid Counterfoil key"):
        anthropic_client.messages.create(**MESSAGES.request)
