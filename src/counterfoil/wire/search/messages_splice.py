"""Rounds as one message, with `server_tool_use` and `web_search_tool_result` blocks."""

from collections.abc import Mapping

from counterfoil.core.errors import HttpError
from counterfoil.wire import sse
from counterfoil.wire.error_body import error_body
from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_objects
from counterfoil.wire.protocols import MESSAGES
from counterfoil.wire.restream import messages as restream
from counterfoil.wire.search.lookup import Lookup
from counterfoil.wire.search.messages_dialogue import EXTRACT_MARK
from counterfoil.wire.search.parts import PartsSplice
from counterfoil.wire.search.splice import Events
from counterfoil.wire.search.wish import FUNCTION

_CUT_SHORT = ("max_tokens", "refusal", "model_context_window_exceeded")


class MessagesSplice(PartsSplice):
    protocol = MESSAGES
    parts_field = "content"
    _last_delta: JsonObject | None = None

    def failure(self, error: HttpError) -> bytes:
        return sse.event(error_body(error, self._request_id, anthropic=True), "error")

    def _is_call(self, part: JsonObject) -> bool:
        return part.get("type") == "tool_use"

    def _searches(self) -> Mapping[int, object]:
        if self.round.get("stop_reason") in _CUT_SHORT or self.round.get("error"):
            return {}
        blocks = enumerate(as_objects(self.round.get("content")))
        return {place: block.get("input") for place, block in blocks if self._is_search(block)}

    def _announcement(self, lookup: Lookup) -> JsonObject:
        call = {"id": f"srvtoolu_{lookup.id}", "name": FUNCTION, "input": {"query": lookup.query}}
        return {"type": "server_tool_use"} | call

    def _answer(self) -> JsonObject:
        counts = {"web_fetch_requests": 0} | as_object(self._usage.get("server_tool_use"))
        usage = self._usage | {"server_tool_use": counts | {"web_search_requests": self._search_count}}
        reason = self.round.get("stop_reason")
        if reason == "tool_use" and not any(map(self._is_call, self._parts)):
            reason = "end_turn"
        return self.round | {"content": self._parts, "stop_reason": reason, "usage": usage}

    def _passed(self, event: JsonObject) -> Events:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind == "message_delta":
            self._last_delta = event
        elif kind == "message_stop":
            self._end_round(self._rebuilder.result() or {})
            yield from self._events_from(self._first_unsent)
            if not self.lookups:
                yield from (self._closing_delta(), event)
        elif index is not None:
            if (place := self._place_of(index, as_object(event.get("content_block")))) is not None:
                yield event | {"index": place}
        elif not (kind == "message_start" and self._past):
            yield event

    def _closing_delta(self) -> JsonObject:
        answer, event = self._answer(), self._last_delta or {"type": "message_delta"}
        delta = as_object(event.get("delta")) | {"stop_reason": answer["stop_reason"]}
        return event | {"delta": delta, "usage": answer["usage"]}

    def _found(self) -> Events:
        start = len(self._parts)
        self._parts += map(_result_block, self.lookups.values())
        return self._events_from(start)

    def _events_from(self, start: int) -> Events:
        events = restream.events({"content": self._parts[start:]})
        return (event | {"index": start + event["index"]} for event in events if "index" in event)


def _result_block(lookup: Lookup) -> JsonObject:
    content: object = [
        {
            "type": "web_search_result",
            "title": result.title,
            "url": result.url,
            "encrypted_content": EXTRACT_MARK + result.snippet,
            "page_age": result.published,
        }
        for result in lookup.finding.results
    ]
    if lookup.finding.fault:
        content = {"type": "web_search_tool_result_error", "error_code": lookup.finding.fault}
    return {"type": "web_search_tool_result", "tool_use_id": f"srvtoolu_{lookup.id}", "content": content}
