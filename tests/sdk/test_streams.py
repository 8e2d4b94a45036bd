import asyncio
import inspect

import anthropic
import openai
import pytest
from counterfoil_sdk import AnswerBlocked

from tests.sdk.rig import digest
from tests.support import samples
from tests.support.provider import named_events
from tests.support.samples import CHAT, MESSAGES, RESPONSES

FACTS = {
    CHAT.path: {"id": "chatcmpl-1", "usage": samples.CHAT_USAGE, "choice_count": 1},
    MESSAGES.path: {"id": "msg_1", "usage": samples.USAGE},
    RESPONSES.path: {"id": "resp_1", "usage": samples.USAGE},
}


def resource(sample, provider, asynchronous=False):
    if sample is MESSAGES:
        maker = anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic
        return maker(api_key="made-up", base_url=provider.origin, max_retries=0).messages
    sdk = (openai.AsyncOpenAI if asynchronous else openai.OpenAI)(api_key="made-up", base_url=provider.url)
    return sdk.chat.completions if sample is CHAT else sdk.responses


def endings(rig, client):
    return [(each["event_type"], each["response_hash"]) for each in rig.stored(client)]


@pytest.mark.parametrize("sample", samples.CONVERSATIONS, ids=str)
def test_answers_and_streams_of_the_official_sdks_give_their_metadata(rig, provider, sample):
    provider.script = sample.script
    client = rig.client(response_scan="block")
    sync = resource(sample, provider)
    answer = client.audit(sync.create)(**sample.request)
    with client.audit(sync.create)(**sample.request, stream=True) as stream:
        assert isinstance(stream, openai.Stream | anthropic.Stream)
        assert stream.response.status_code == 200
        chunks = [chunk.model_dump(mode="json") for chunk in stream]
    with client.audit(sync.stream)(**sample.request) as helper:
        helper.until_done()

    async def call():
        api = resource(sample, provider, asynchronous=True)
        await client.audit(api.create)(**sample.request)
        assert [chunk async for chunk in await client.audit(api.create)(**sample.request, stream=True)]
        async with client.audit(api.stream)(**sample.request) as helper:
            await helper.until_done()

    asyncio.run(call())
    records = rig.stored(client)
    assert [each["event_type"] for each in records] == ["interaction", "stream", "stream"] * 2
    assert [each["meta"] for each in records] == [FACTS[sample.path] | {"model": sample.request["model"]}] * 6
    assert {each["prompt_hash"] for each in records} == {digest(sample.request.get("messages", "Hello"))}
    assert [each["response_hash"] for each in records[:2]] == [digest(answer.model_dump(mode="json")), digest(chunks)]


def test_the_names_of_called_tools_are_collected(rig, provider):
    client = rig.client()
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    item = {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"}
    chat = samples.completion()
    chat["choices"][0]["message"]["tool_calls"] = [call]
    for sample, reply, events in (
        (CHAT, chat, [samples.chunk({"tool_calls": [call]})]),
        (MESSAGES, samples.message(content=[use]), named_events({"type": "content_block_start", "content_block": use})),
        (
            RESPONSES,
            samples.response(output=[item]),
            named_events({"type": "response.output_item.added", "item": item}),
        ),
    ):
        provider.script = samples.Sample(sample.path, sample.request, reply, events).script
        create = client.audit(resource(sample, provider).create)
        create(**sample.request)
        list(create(**sample.request, stream=True))
    assert [each["meta"]["tool_names"] for each in rig.stored(client)] == [["find"]] * 6


def test_a_match_across_two_chunks_cuts_a_real_stream(rig, provider):
    provider.streams([samples.chunk({"content": text}) for text in ("see <scr", "ipt>alert(1)", "more")])
    client, seen = rig.client(response_scan="block"), []
    stream = client.audit(resource(CHAT, provider).create)(**CHAT.request, stream=True)
    with pytest.raises(AnswerBlocked):
        seen.extend(chunk.choices[0].delta.content for chunk in stream)
    assert (seen, list(stream), stream.response.is_closed) == (["see <scr"], [], True)
    assert rig.stored(client)[0]["meta"]["decision"] == "response_truncated"


def test_a_generator_leaves_one_record_of_what_it_gave_however_it_ends(rig):
    client = rig.client()

    @client.audit
    def talk(prompt):
        heard = yield "a"
        yield heard or "b"
        if prompt == "fail":
            raise KeyError("lost")
        return "done"

    assert inspect.isgeneratorfunction(talk)
    whole = talk("p")
    assert (next(whole), whole.send("x")) == ("a", "x")
    with pytest.raises(StopIteration, match="done"):
        next(whole)
    next(closed := talk("p"))
    closed.close()
    with pytest.raises(KeyError):
        list(talk("fail"))
    client.audit(lambda prompt: iter("never read"))("p")
    expected = [("stream", "ax"), ("stream", "a"), ("exception", "ab"), ("stream", "")]
    assert endings(rig, client) == [(kind, digest(text)) for kind, text in expected]


def test_async_generators_and_cancelled_calls_leave_one_record_each(rig):
    client = rig.client(response_scan="block")

    @client.audit
    async def talk(prompt):
        yield "a"
        yield prompt[0]

    @client.audit
    async def hang(started):
        started.set()
        await asyncio.Event().wait()

    async def main():
        assert [chunk async for chunk in talk("b")] == ["a", "b"]
        await anext(closed := talk("b"))
        await closed.aclose()
        with pytest.raises(IndexError):
            [chunk async for chunk in talk("")]
        with pytest.raises(AnswerBlocked):
            [chunk async for chunk in talk([" <script>x"])]
        task = asyncio.create_task(hang(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await anext(talk("left for the loop to close"))

    assert inspect.isasyncgenfunction(talk)
    assert inspect.iscoroutinefunction(hang)
    asyncio.run(main())
    expected = [
        ("stream", "ab"),
        ("stream", "a"),
        ("exception", "a"),
        ("stream", "a"),
        ("exception", ""),
        ("stream", "a"),
    ]
    assert endings(rig, client) == [(kind, digest(text)) for kind, text in expected]
