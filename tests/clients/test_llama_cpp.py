"""The official SDKs, through a real gateway, against a real model on llama.cpp."""

import re
import subprocess

import anthropic
import httpx2
import openai
import pytest

from tests.clients.manual import exports
from tests.support.gateway import Gateway, eventually
from tests.support.jail import installed
from tests.support.samples import CHAT

MODEL = "smollm2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    command = [installed("llama.cpp/bin/llama-server"), "--model", installed("model/smollm2.gguf"), "--alias", MODEL]
    command += ["--host", "127.0.0.1", "--port", "0", "--offline", "--no-ui", "--embeddings", "--pooling", "mean"]
    # With one slot and no sampling, a repeated question meets the cache and gets the same answer.
    command += ["--parallel", "1", "--temp", "0", "--threads", "1", "--ctx-size", "512"]
    home = tmp_path_factory.mktemp("llama")
    log = home / "output.log"

    def address():
        output = log.read_text(errors="replace")
        assert server.poll() is None, output
        found = re.search(r"listening on (http://\S+)\n", output)
        return found and found[1]

    with (
        log.open("wb") as output,
        subprocess.Popen(command, env={"HOME": str(home)}, stdout=output, stderr=output) as server,
    ):
        try:
            yield f"{eventually(address, timeout=120)}/v1"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, llama_url):
    with Gateway(tmp_path_factory.mktemp("gateway"), args=["--upstream", llama_url]) as gateway:
        yield gateway


def client_settings(heading, prefix, gateway):
    """What the docs tell the user to export, as arguments, which outrank any settings of whoever runs the tests."""
    settings = exports(heading, gateway.new_key(prefix.lower()))
    return {
        "base_url": settings[f"{prefix}_BASE_URL"].replace("http://127.0.0.1:8780", gateway.url),
        "api_key": settings[f"{prefix}_API_KEY"],
        "http_client": httpx2.Client(trust_env=False, timeout=120),
        "max_retries": 0,  # a retry would hide a failure
    }


@pytest.fixture(scope="module")
def openai_sdk(gateway):
    with openai.OpenAI(**client_settings("OpenAI SDK", "OPENAI", gateway)) as client:
        yield client.with_raw_response


@pytest.fixture(scope="module")
def anthropic_sdk(gateway):
    with anthropic.Anthropic(**client_settings("Anthropic SDK", "ANTHROPIC", gateway)) as client:
        yield client


def metered(gateway, reply):
    """The input, cached and output tokens in the row of a call that went well."""
    row = gateway.row(reply)
    assert (row["status_code"], row["error_message"], row["model"]) == (200, None, MODEL)
    assert row["prompt_tokens"] > 0
    return row["prompt_tokens"], row["cache_read_input_tokens"], row["completion_tokens"]


def chat_tokens(usage):
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens


def response_tokens(usage):
    return usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens


def message_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens


def test_the_first_call_of_a_capped_key_is_free_under_a_hosted_models_name(gateway):
    key = gateway.new_key("capped", budget_usd=0)
    reply = CHAT.call(gateway, key, model="mistral-small-latest", max_tokens=1)
    assert reply.is_success, reply.text
    assert (gateway.row(reply)["cost_usd"], gateway.row(reply)["cost_source"]) == (0, "computed")


def test_a_chat_completion_is_metered_as_the_sdk_saw_it(gateway, openai_sdk):
    reply = openai_sdk.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=16)
    completion = reply.parse()

    assert "Paris" in completion.choices[0].message.content
    assert metered(gateway, reply) == chat_tokens(completion.usage)


def test_a_chat_stream_is_metered_as_the_sdk_saw_it(gateway, openai_sdk):
    reply = openai_sdk.chat.completions.create(
        model=MODEL, messages=QUESTION, max_tokens=16, stream=True, stream_options={"include_usage": True}
    )
    chunks = list(reply.parse())

    assert "Paris" in "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert metered(gateway, reply) == chat_tokens(chunks[-1].usage)


def test_a_chat_stream_that_asks_for_no_usage_sees_none_and_is_still_metered(gateway, openai_sdk):
    request = {"model": MODEL, "messages": QUESTION, "max_tokens": 16}
    unstreamed = openai_sdk.chat.completions.create(**request).parse().usage
    reply = openai_sdk.chat.completions.create(**request, stream=True)

    assert {(len(chunk.choices), chunk.usage) for chunk in reply.parse()} == {(1, None)}
    prompt, _, output = metered(gateway, reply)
    assert (prompt, output) == (unstreamed.prompt_tokens, unstreamed.completion_tokens)


def test_a_response_is_metered_as_the_sdk_saw_it(gateway, openai_sdk):
    reply = openai_sdk.responses.create(model=MODEL, input=QUESTION, max_output_tokens=16)
    response = reply.parse()

    assert "Paris" in response.output_text
    assert metered(gateway, reply) == response_tokens(response.usage)


def test_a_response_stream_is_metered_as_the_sdk_saw_it(gateway, openai_sdk):
    reply = openai_sdk.responses.create(model=MODEL, input=QUESTION, max_output_tokens=16, stream=True)
    events = list(reply.parse())

    assert "Paris" in "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert metered(gateway, reply) == response_tokens(events[-1].response.usage)


def test_a_message_is_metered_with_its_cached_input_included(gateway, anthropic_sdk):
    anthropic_sdk.messages.create(model=MODEL, messages=QUESTION, max_tokens=1)
    reply = anthropic_sdk.messages.with_raw_response.create(model=MODEL, messages=QUESTION, max_tokens=16)
    message = reply.parse()

    assert "Paris" in message.content[0].text
    assert message.usage.cache_read_input_tokens > 0
    assert metered(gateway, reply) == message_tokens(message.usage)


def test_a_message_stream_is_metered_as_the_sdk_saw_it(gateway, anthropic_sdk):
    with anthropic_sdk.messages.stream(model=MODEL, messages=QUESTION, max_tokens=16) as stream:
        message = stream.get_final_message()

    assert "Paris" in message.content[0].text
    assert metered(gateway, stream.response) == message_tokens(message.usage)


def test_embeddings_are_metered_as_the_sdk_saw_them(gateway, openai_sdk):
    reply = openai_sdk.embeddings.create(model=MODEL, input=["A cheque.", "The stub that stays in the book."])
    embeddings = reply.parse()

    assert [len(item.embedding) for item in embeddings.data] == [576, 576]
    assert metered(gateway, reply) == (embeddings.usage.prompt_tokens, None, None)


def test_a_call_straight_after_a_stream_succeeds(gateway, openai_sdk):
    # llama.cpp closes the connection after a stream, though it has promised to keep it alive.
    replies = []
    for _ in range(5):
        replies.append(openai_sdk.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=1, stream=True))
        list(replies[-1].parse())

    assert [metered(gateway, reply)[2] for reply in replies] == [1] * 5


def test_a_local_model_costs_nothing(gateway, openai_sdk):
    row = gateway.row(openai_sdk.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=1))

    assert (row["cost_usd"], row["cost_source"]) == (0, "computed")
