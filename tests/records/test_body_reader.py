"""Reading bodies from their pieces, and what each request adds."""

import json
import random

import pytest

from counterfoil.records.blobs import BodyReader, BodySplitter
from counterfoil.wire.transcript import TurnDiffer, first_difference


class Store:
    def __init__(self):
        self.trees, self._splitter = BodyReader(), BodySplitter(bytes, lambda _: False)

    def read_back(self, value, **layout):
        return self.trees.value(self._add(self._splitter.split(json.dumps(value, **layout).encode())))

    def _add(self, piece):
        if piece.digest not in self.trees.blobs:
            self.trees.blobs[piece.digest] = piece.text, [self._add(child) for child in piece.children]
        return piece.digest


def anything(dice, depth=0):
    size = dice.choice((0, 1, 3, 12, 90) if depth < 2 else (0, 2, 10))
    match dice.randrange(1, 4) if depth < 3 else dice.randrange(2):
        case 0:
            return dice.choice((None, 1.5, 7, True, "NaN", "\0", "\ud83d"))
        case 1:
            return dice.choice(("a", "[", ",", ":", '"', "é")) * dice.choice((1, 60, 200, 700))
        case 2:
            return [anything(dice, depth + 1) for _ in range(size)]
    return {f"k{place}": anything(dice, depth + 1) for place in range(min(size, 4))}


@pytest.mark.parametrize("layout", [{"separators": (",", ":")}, {"indent": 2}])
def test_any_body_comes_back_as_it_was(layout):
    dice, store = random.Random(1), Store()
    for _ in range(60):
        messages = [{"content": "x" * dice.randrange(300)} for _ in range(dice.randrange(200))]
        body = {"messages": [*messages, anything(dice, 1)], "other": anything(dice)}
        for value in (body, body["messages"], body["other"]):
            assert store.read_back(value, **layout) == value


def test_a_long_conversation_is_parsed_once_and_each_turn_adds_only_its_own():
    store, additions, messages, requests = Store(), TurnDiffer(), [], []
    for number in range(200):
        text = f"{number % 7} " * 100
        result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": text}
        system = [{"type": "text", "text": each} for each in (f"x-anthropic-billing-header: {number}", "Be brief.")]
        # The marker moves on with each turn, and the oldest messages are dropped in the end.
        marked = {"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}]}
        requests.append(store.read_back({"system": system, "messages": [*messages[-300:], marked]}))
        added = [turn.text for turn in additions.new_turns(requests[-1]) if turn.speaker != "tool call"]
        assert added == ["Be brief."] * (number == 0) + [text]
        call = {"type": "tool_use", "id": f"c{number + 1}", "name": "read", "input": {}}
        messages += [{"role": "user", "content": [result]}, {"role": "assistant", "content": [call]}]
    parsed = {id(message) for request in requests for message in request["messages"]}
    assert len(parsed) < sum(len(request["messages"]) for request in requests) / 8
    before, after = ({"messages": requests[number]["messages"]} for number in (100, 101))
    assert first_difference(before, after) is None
