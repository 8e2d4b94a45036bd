"""What each request of one agent adds to those before it, which it mostly repeats."""

from collections.abc import Hashable, Iterable
from itertools import takewhile

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.transcript import BILLING_HEADER, OF_THE_AGENT, Turn, request_turns

_SETTING = ("system", "instructions", "tools")
_SAID = ("messages", "input", "prompt")
_LONGEST_ANSWER = 64  # messages between two of the agent's


class Additions:
    """An object that an earlier request had too is not looked into again: see records/trees.py."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[object, list[Turn]]] = {}  # by identity. Holding an object keeps its id its own
        self._seen: set[Hashable] = set()

    def of_request(self, request: JsonObject) -> list[Turn]:
        added = []
        for name in _SETTING:
            if id(request.get(name)) not in self._read:
                added += self._unseen(self._turns(name, request.get(name)))
        for name in _SAID:
            said = request.get(name)
            messages = said if isinstance(said, list) and said and not isinstance(said[0], int) else [said]
            is_continued = request.get("previous_response_id") or request.get("conversation")
            unread = [place for place, message in enumerate(messages) if id(message) not in self._read]
            history_ends = 0 if is_continued else self._end_of_history(messages)
            for place in takewhile(history_ends.__gt__, unread):
                added += self._unseen(self._turns("input", messages[place]))
            # What answers the agent is news even if it was said before, such as "Go on."
            for message in messages[history_ends:]:
                added += (turns := self._turns("input", message))
                self.note(turns)
        return added

    def note(self, turns: Iterable[Turn]) -> None:
        """Such as those of a reply, which the next request will repeat."""
        self._seen.update(map(_identity, turns))

    def _end_of_history(self, messages: list[object]) -> int:
        for end in range(len(messages), max(len(messages) - _LONGEST_ANSWER, 0), -1):
            if any(turn.speaker in OF_THE_AGENT for turn in self._turns("input", messages[end - 1])):
                return end
        return len(messages)

    def _turns(self, name: str, part: object) -> list[Turn]:
        if id(part) not in self._read:
            turns = request_turns({name: part})
            self._read[id(part)] = part, [turn for turn in turns if not BILLING_HEADER.fullmatch(turn.text)]
        return self._read[id(part)][1]

    def _unseen(self, turns: list[Turn]) -> list[Turn]:
        unseen = [turn for turn in turns if _identity(turn) not in self._seen]
        self.note(unseen)
        return unseen


def _identity(turn: Turn) -> Hashable:
    """A client may write a tool call's arguments anew as it repeats them."""
    if turn.tool and turn.call_id:
        return turn.tool, turn.call_id
    return turn.speaker, turn.call_id, turn.text
