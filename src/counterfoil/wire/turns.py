"""Reads a conversation's next request without reading its earlier messages again.

An agent sends its whole history in every turn. The messages that an earlier request had are known to be valid JSON, and
it is known which of them a search for files or escapes could find anything in.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec

from counterfoil.core.cache import SizedCache
from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext
from counterfoil.wire.input_bound import may_have_attachments
from counterfoil.wire.jsontext import Span
from counterfoil.wire.request import ModelRequest, may_hide_or_name_files

_SHORTEST = 16 << 10  # bytes. A shorter request is read as quickly as it is looked up
_KEY_BYTES = 8 << 10
_CACHE_BYTES = 8 << 20
_BYTES_PER_MESSAGE = 200
_MAX_MESSAGES = 5000
_PLACEHOLDER = b"[0"  # stands for the start of a list


class _Turn(NamedTuple):
    """A request that was read."""

    body: bytes
    field: str  # its list of messages
    start: int  # of that list
    ends: list[int]  # of each message
    notable: list[Span]  # the messages that a search must see


class RecentTurns:
    """The latest request of each recent conversation."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._turns = SizedCache[_Turn](_CACHE_BYTES)

    def parse(self, owner: Hashable, body: bytes, parse: Callable[[bytes], ModelRequest]) -> ModelRequest:
        """Return what `parse` makes of a body. Only earlier requests of the same `owner` are consulted."""
        if not _SHORTEST <= len(body) < _CACHE_BYTES // 2:
            return parse(body)
        turns, key = self._turns, (owner, body[:_KEY_BYTES])
        known = _shared_start(earlier, body) if (earlier := turns.get(key)) else None
        request, turn = (known and _continued(known, parse)) or _first(parse(body))
        if turn:
            turns.put(key, turn, len(body) + _KEY_BYTES + _BYTES_PER_MESSAGE * len(turn.ends))
            request.abridged = body, _abridged(turn)
        return request


def _shared_start(earlier: _Turn, body: bytes) -> _Turn | None:
    """Return a body as a turn with only the leading messages that it shares with an earlier one, if there are any."""
    ends, text = earlier.ends, memoryview(earlier.body)

    def differs_by(end: int) -> bool:
        return not body.startswith(text[:end])

    count = max(len(ends) - 2, 0)  # most often, only the last messages have changed
    if count and differs_by(ends[count - 1]):
        count = bisect_left(ends, True, hi=count, key=differs_by)
    else:
        while count < len(ends) and body.startswith(text[(at := ends[count - 1] if count else 0) : ends[count]], at):
            count += 1
    if not count:
        return None
    notable = [span for span in earlier.notable if span[1] <= ends[count - 1]]
    return _Turn(body, earlier.field, earlier.start, ends[:count], notable)


def _continued(known: _Turn, parse: Callable[[bytes], ModelRequest]) -> tuple[ModelRequest, _Turn | None] | None:
    """Parse a body without its known messages, and then put those back. Return None if the rest is unusual."""
    body, field, start, cut = known.body, known.field, known.start, known.ends[-1]
    if not body.startswith((b",", b"]", b" ", b"\n"), cut):  # anything else could continue the placeholder
        return None
    try:
        request = parse(short := b"".join((body[:start], _PLACEHOLDER, body[cut:])))
    except HttpError:
        return None  # the error must give its position in the whole body
    if not (span := dict(jsontext.member_spans(short, request.members)).get(field)):
        return None
    shift = cut - len(_PLACEHOLDER)
    request.body, request.members[field] = body, msgspec.Raw(memoryview(body)[start : span[1] - start + shift])
    return request, _with_messages(known, jsontext.element_spans(short[start : span[1]])[1:], shift)


def _first(request: ModelRequest) -> tuple[ModelRequest, _Turn | None]:
    """Find the messages of a request that continues none."""
    body, members = request.body, request.members
    field = "messages" if "messages" in members else "input"
    # A subclass may keep more of what it has read.
    span = dict(jsontext.member_spans(body, members)).get(field) if type(request) is ModelRequest else None
    if not (span and body.startswith(b"[", span[0])):
        return request, None
    start, end = span
    return request, _with_messages(_Turn(body, field, start, [], []), jsontext.element_spans(body[start:end]), start)


def _with_messages(turn: _Turn, spans: list[Span], shift: int) -> _Turn | None:
    """Add the messages that lie `shift` bytes after these spans. Return None if that makes no conversation."""
    if not 0 < len(turn.ends) + len(spans) <= _MAX_MESSAGES:
        return None
    for start, end in spans:
        message = turn.body[start + shift : end + shift]
        if not message.startswith(b"{"):
            return None
        turn.ends.append(end + shift)
        if may_hide_or_name_files(message) or may_have_attachments(message):
            turn.notable.append((start + shift, end + shift))
    return turn


def _abridged(turn: _Turn) -> bytes:
    text = memoryview(turn.body)
    kept = b",".join([text[start:end] for start, end in turn.notable])
    return b"".join((text[: turn.start + 1], kept, text[turn.ends[-1] :]))
