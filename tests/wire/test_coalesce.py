"""Reading a run of events as one gives what reading them one by one does."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.wire.chat import CHAT
from counterfoil.wire.messages import MESSAGES
from counterfoil.wire.observer import StreamObserver, coalesce
from tests.support.provider import event
from tests.support.sizes import size


def chunk(delta, **choice):
    return {"id": "c", "choices": [{"index": 0, "delta": delta} | choice]}


def block_delta(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


CHAT_EVENTS = [
    lambda text: chunk({"content": text}),
    lambda text: chunk({"content": text}) | {"obfuscation": text},
    lambda text: chunk({"content": text}, index=1),
    lambda text: chunk({"content": text}, logprobs={"content": [{"token": "a"}]}),
    lambda text: chunk({"content": text, "reasoning": "so"}),
    lambda text: chunk({"content": [{"type": "text", "text": text}]}),
    lambda text: chunk({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
    lambda text: chunk({"tool_calls": [{"index": 0, "id": "t", "function": {"name": "f", "arguments": text}}]}),
    lambda text: chunk({"content": text}, finish_reason="stop") | {"usage": {"prompt_tokens": 3}},
]
MESSAGES_EVENTS = [
    lambda text: {"type": "content_block_start", "index": len(text) % 2, "content_block": {"type": "text"}},
    lambda text: block_delta(0, type="text_delta", text=text),
    lambda text: block_delta(1, type="thinking_delta", thinking=text),
    lambda text: block_delta(0, type="input_json_delta", partial_json=text),
    lambda text: block_delta(0, type="signature_delta", signature=text),
    lambda text: block_delta(0, type="citations_delta", citation=text),
]
RUNS = st.lists(st.tuples(st.integers(0, 17), st.lists(st.sampled_from(["", "a", "bc"]), max_size=4)), max_size=6)


def observed(protocol, pieces):
    tap = StreamObserver(protocol.stream, protocol.new_meter(), protocol.new_accumulator())
    for piece in pieces:
        tap.feed(piece)
        tap.flush()
    return vars(tap.meter), tap.accumulated()


@pytest.mark.parametrize(("protocol", "makers"), [(CHAT, CHAT_EVENTS), (MESSAGES, MESSAGES_EVENTS)])
@settings(max_examples=size(40, full=100))
@given(RUNS)
def test_a_batch_is_read_like_its_events(protocol, makers, runs):
    events = [event(json.dumps(makers[kind % len(makers)](text))) for kind, texts in runs for text in texts]
    assert observed(protocol, [b"".join(events)]) == observed(protocol, events)


def test_padded_chunks_make_one_run():
    chunks = [chunk({"content": text}) | {"obfuscation": text} for text in "abc"]
    assert list(coalesce(chunks, CHAT.new_meter().find_text)) == [(chunk({"content": "abc"}), 3)]
