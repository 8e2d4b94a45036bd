"""A row's bodies as turns, a page of them at a time."""

from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from counterfoil.console.logs.bodies import Gap, gap_in, is_absent
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_objects, as_text
from counterfoil.wire.transcript import Turn, reply_turns, request_turns

Reader = Callable[[object], Iterable[Turn]]

_MAX_TURNS = 60
_MAX_CHARACTERS = 300_000
_MAX_OF_A_TURN = 50_000  # where templates/conversation.html cuts one off
_TOO_DEEP = Gap("Unreadable", "It is nested too deeply to show as a conversation. See the raw body.")


class Passage(NamedTuple):
    """The turns of one body, from `start` on."""

    turns: list[Turn]
    start: int = 0
    total: int = 0
    gap: Gap | None = None


def passage(row: JsonObject, side: str, end: int | None) -> Passage:
    """The last turns before `end`, since the end of a request is what is new in it."""
    body: msgspec.Raw | None = row[f"{side}_body"]
    if body is None or is_absent(body):
        return Passage([])
    if gap := gap_in(body):
        return Passage([], gap=gap)
    try:
        turns = list(_READERS[row["log_type"], side](jsontext.loads(body)))
    except (BadJson, RecursionError):
        return Passage([], gap=_TOO_DEEP)
    start = end = min(end or len(turns), len(turns))
    room = _MAX_CHARACTERS
    while start > max(end - _MAX_TURNS, 0) and room > 0:
        start -= 1
        room -= min(len(turns[start].text), _MAX_OF_A_TURN)
    return Passage(turns[start:end], start, len(turns))


def _as_text(body: object) -> str:
    return body if isinstance(body, str) else jsontext.as_json(body)


def _request(body: object) -> list[Turn]:
    return list(request_turns(body)) or [Turn("request", _as_text(body))]


def _tool_result(body: object) -> Iterable[Turn]:
    return (turn._replace(speaker="tool result") for turn in reply_turns(body))


def _search_results(body: object) -> Iterable[Turn]:
    return (Turn("result", "\n".join(filter(None, map(as_text, each.values())))) for each in as_objects(body))


_READERS: MappingProxyType[tuple[str, str], Reader] = MappingProxyType(
    {
        ("endpoint", "request"): _request,
        ("endpoint", "response"): reply_turns,
        ("mcp", "request"): lambda body: [Turn("tool call", _as_text(body))],
        ("mcp", "response"): _tool_result,
        ("web_search", "request"): lambda body: [Turn("query", _as_text(body))],
        ("web_search", "response"): _search_results,
    }
)
