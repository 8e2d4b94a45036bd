"""Whatever a provider puts where the protocol has something else, observing goes on."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.wire import sse, transcript
from counterfoil.wire.chat import CHAT
from counterfoil.wire.messages import MESSAGES
from counterfoil.wire.observer import StreamObserver
from counterfoil.wire.responses import RESPONSES
from tests.support import samples
from tests.support.provider import event
from tests.support.sizes import size
from tests.support.strategies import json_values

NAMES = ["type", "index", "delta", "content", "text", "tool_calls", "function", "arguments", "usage", "partial_json"]
WORDS = ["input_json_delta", "tool_use", "function_call", "reasoning", "response.function_call_arguments.delta"]


def places(value):
    """Every container and key in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    ("protocol", "sample"), [(CHAT, samples.CHAT), (MESSAGES, samples.MESSAGES), (RESPONSES, samples.RESPONSES)]
)
@settings(max_examples=size(50, full=150))
@given(st.lists(st.tuples(st.integers(0, 999), json_values(NAMES, WORDS)), min_size=1, max_size=4))
def test_a_mangled_stream_is_still_metered_and_rebuilt(protocol, sample, changes):
    events = [json.loads(data) for data in sse.event_data(b"".join(sample.events)) if data != b"[DONE]"]
    for choice, value in changes:
        candidates = list(places(events))
        holder, key = candidates[choice % len(candidates)]
        holder[key] = json.loads(json.dumps(value))
    meter = protocol.new_meter()
    tap = StreamObserver(protocol.stream, meter, protocol.new_accumulator())
    tap.feed(b"".join(event(json.dumps(each)) for each in events))
    tap.flush()
    assert all(count > 0 for count in meter.estimate(prompt_tokens=1).buckets().values())
    turns = transcript.response_turns(json.loads(tap.accumulated() or "{}"))
    assert all(isinstance(turn.text, str) for turn in turns)
