"""What Messages and Responses share: a reply is a numbered list of parts, some of which are calls."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

from counterfoil.wire.jsontext import JsonObject, as_objects
from counterfoil.wire.search.lookup import Lookup
from counterfoil.wire.search.splice import Splice


class PartsSplice(Splice):
    parts_field: ClassVar[str]

    _first_unsent = 0  # among the answer's parts, once a round is over
    _streamed = 0  # how many parts of this round went out as they came
    _has_called = False  # in this round. Whatever follows waits too, so that the order is kept

    @cached_property
    def _parts(self) -> list[JsonObject]:
        """Of the answer, without those of a round that is under way."""
        return []

    def _place_of(self, index: int, part: JsonObject) -> int | None:
        """Where a part of this round stands in the answer, or None if its events must wait."""
        self._has_called |= self._is_call(part)
        if not self._has_called:
            self._streamed = max(self._streamed, index + 1)
        return len(self._parts) + index if index < self._streamed and not self._is_call(part) else None

    def _take_round(self) -> None:
        parts = as_objects(self.round.get(self.parts_field))
        first_call = next((place for place, part in enumerate(parts) if self._is_call(part)), len(parts))
        self._first_unsent = len(self._parts) + min(self._streamed, first_call)
        self._streamed, self._has_called = 0, False
        for place, part in enumerate(parts):
            if place in self.lookups:
                self._parts.append(self._announcement(self.lookups[place]))
            elif not (self._is_search(part) or (self.lookups and self._is_call(part))):
                self._parts.append(part)

    def _is_search(self, part: JsonObject) -> bool:
        return self._is_call(part) and part.get("name") == self._function and not part.get("namespace")

    @abstractmethod
    def _is_call(self, part: JsonObject) -> bool:
        """Of our function, or of a tool that the client runs."""

    @abstractmethod
    def _announcement(self, lookup: Lookup) -> JsonObject:
        """The part that shows a search to the client."""
