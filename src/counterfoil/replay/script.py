"""Finds the recorded call that a request repeats. Each is given once, and equal ones in their order."""

from collections import defaultdict, deque
from collections.abc import Iterator
from hashlib import sha256

from counterfoil.canonical import canonical
from counterfoil.formats.sidecar_reader import NOT_KEPT
from counterfoil.records.kept import KeptCall
from counterfoil.replay.miss import first_diff, likeness
from counterfoil.replay.volatile import Volatile
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object

Route = tuple[str, str]  # a method and a path

_NEAREST_AMONG = 30  # calls on each side of where the replay stands


class Script:
    """A recorded request is read only once a request comes that none before it matches."""

    def __init__(self, calls: list[KeptCall], volatile: Volatile) -> None:
        self._volatile = volatile
        self._calls = sorted(filter(_can_be_answered, calls), key=lambda call: call.record.timestamp_us)
        self._unread = enumerate(self._calls)
        self._waiting: defaultdict[tuple[Route, bytes], deque[int]] = defaultdict(deque)
        self._unused = set(range(len(self._calls)))

    @property
    def size(self) -> int:
        return len(self._calls)

    def take(self, route: Route, request: bytes) -> KeptCall | None:
        waiting = self._waiting[self._key(route, request)]
        while not waiting and (unread := next(self._unread, None)):
            place, call = unread
            self._waiting[self._key(_route_of(call), call.request())].append(place)
        if not waiting:
            return None
        self._unused.remove(place := waiting.popleft())
        return self._calls[place]

    def explain(self, route: Route, request: bytes) -> Iterator[str]:
        asked, reached = self._steady(request), min(self._unused, default=self.size)
        places = [place for place, call in enumerate(self._calls) if _route_of(call) == route]
        nearby = sorted(places, key=lambda place: abs(place - reached))[: 2 * _NEAREST_AMONG]
        if not nearby:
            yield "The recording has no call to that route."
            return

        def nearness(place: int) -> tuple[object, ...]:
            agreeing, differing = likeness(self._steady(self._calls[place].request()), asked)
            return differing == 0, place in self._unused, agreeing, differing, -place

        place = max(nearby, key=nearness)
        recorded = self._steady(self._calls[place].request())
        if canonical(recorded) == canonical(asked):
            yield f"It repeats call {place + 1}, and was not made so often when it was recorded."
        elif recorded.keys() & NOT_KEPT:
            yield f"The sidecar did not keep the content of call {place + 1}. See MAX_PAYLOAD_LOG_BYTES."
        else:
            used = "" if place in self._unused else ", which has been answered"
            yield f"The nearest is call {place + 1} of {self.size}{used}."
            yield from first_diff(recorded, asked)

    def _key(self, route: Route, request: bytes) -> tuple[Route, bytes]:
        return route, sha256(canonical(self._steady(request))).digest()

    def _steady(self, request: bytes) -> JsonObject:
        return self._volatile.removed_from(as_object(jsontext.loads(request)))


def _route_of(call: KeptCall) -> Route:
    return call.record.method, call.record.endpoint


def _can_be_answered(call: KeptCall) -> bool:
    """Not the gateway's own requests, nor those that were given up before any reply."""
    record = call.record
    was_given_up = (record.status_code == 499 or record.outcome == "interrupted") and not record.metadata.get(
        "streaming"
    )
    return record.parent_request_id is None and not was_given_up
