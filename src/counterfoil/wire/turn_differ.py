"""What each request of one agent adds to those before it, which it mostly repeats."""

from collections.abc import Hashable, Iterable

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.prompt_diff import shared_items
from counterfoil.wire.transcript import BILLING_HEADER, OF_THE_AGENT, Turn, request_turns

_SETTING = ("system", "instructions", "tools")
_SAID = ("messages", "input", "prompt")
_LONGEST_ANSWER = 64  # messages between two of the agent's


class TurnDiffer:
    """An object that an earlier request had too is not looked into again: see records/trees.py."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[object, list[Turn]]] = {}  # by identity. Holding an object keeps its id its own
        self._seen: set[Hashable] = set()
        self._latest: list[object] = []

    def of_request(self, request: JsonObject) -> list[Turn]:
        added = [turn for name in _SETTING for turn in self._unread(name, request.get(name))]
        said = next(filter(None, map(request.get, _SAID)), None)
        messages = said if isinstance(said, list) and not isinstance(said[0], int) else [said]
        is_continued = request.get("previous_response_id") or request.get("conversation")
        history_ends = 0 if is_continued else self._end_of_history(messages)
        for message in messages[shared_items(self._latest, messages) : history_ends]:
            added += self._unread("input", message)
        # What answers the agent is news even if it was said before, such as "Go on."
        for message in messages[history_ends:]:
            added += (turns := self._turns("input", message))
            self.note(turns)
        self._latest = messages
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

    def _unread(self, name: str, part: object) -> list[Turn]:
        unseen = [turn for turn in self._turns(name, part) if _identity(turn) not in self._seen]
        self.note(unseen)
        return unseen


def _identity(turn: Turn) -> Hashable:
    """A client may write a tool call's arguments anew as it repeats them."""
    if turn.tool and turn.call_id:
        return turn.tool, turn.call_id
    return turn.speaker, turn.call_id, turn.text
