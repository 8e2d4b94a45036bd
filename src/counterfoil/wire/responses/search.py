"""Web search by the gateway, for Responses requests."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from counterfoil.core.errors import HttpError
from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_objects, as_text
from counterfoil.wire.responses.meter import CLOSING_EVENTS
from counterfoil.wire.responses.stream import ResponsesAccumulator, to_events
from counterfoil.wire.search import calls
from counterfoil.wire.search.merger import Events, PartsMerger
from counterfoil.wire.search.requests import OpenAiSearchRequests, SearchCalls

_ANSWERED_IN_TEXT = ("function_call", "custom_tool_call")


class ResponsesSearchRequests(OpenAiSearchRequests):
    """Replaces the `web_search` and `web_search_preview` tools with a function."""

    history_field = "input"
    history_marker = b'"web_search_call"'

    def _search_tool(self) -> JsonObject | None:
        if (tool := super()._search_tool()) is None:
            return None
        if self._original.get("background") is True:
            raise calls.unsupported("background", "in the background")
        return {"max_uses": as_count(self._original.get("max_tool_calls"))} | tool

    def _function_tool(self, options: calls.SearchOptions) -> JsonObject:
        return {"type": "function", **options.function(self.function), "strict": False}

    def _rewrite_history(self, history: list[Any]) -> list[Any]:
        return [told for position, item in enumerate(history) for told in self._items(position, item)]

    def _extend_history(self, response: JsonObject, searches: SearchCalls) -> list[Any]:
        said, answers = [], []
        for position, item in enumerate(as_objects(response.get("output"))):
            if search := searches.get(position):
                call_id = item.get("call_id") or f"call_{search.id}"
                said.append(item | {"call_id": call_id, "arguments": search.arguments})
                answers.append(_answer(call_id, search.outcome.to_text()))
            elif item.get("type") in _ANSWERED_IN_TEXT:
                said.append(item)
                answers.append(_answer(item.get("call_id"), calls.NOT_RUN, item["type"]))
            elif "call_id" not in item:
                said.append(item)
        # The provider has added the rest to a conversation itself.
        return answers if self._original.get("conversation") else [*self._history, *said, *answers]

    def _items(self, position: int, item: object) -> Iterator[object]:
        search = as_object(item)
        if search.get("type") != "web_search_call":
            yield item
            return
        action, call_id = as_object(search.get("action")), f"call_search_{position}"  # Codex sends no ids back
        arguments = calls.build_arguments(as_text(action.get("query") or action.get("url")))
        yield {"type": "function_call", "call_id": call_id, "name": self.function, "arguments": arguments}
        yield _answer(call_id, _outcome(search))

    def _named(self) -> JsonObject:
        return {"type": "function", "name": self.function}


def _answer(call_id: object, text: str, call_type: str = "function_call") -> JsonObject:
    return {"type": f"{call_type}_output", "call_id": call_id, "output": text}


def _outcome(search: JsonObject) -> str:
    if search.get("status") == "failed":
        return calls.explain_error("unavailable")
    if not isinstance(search.get("results"), list):
        return calls.NOT_KEPT
    results = as_objects(search["results"])
    fields = ([as_text(each.get(name)) for name in ("title", "url", "snippet")] for each in results)
    return calls.SearchOutcome([calls.Result(*each) for each in fields]).to_text()


class ResponsesSearchMerger(PartsMerger):
    """Merges rounds into one response, with `web_search_call` items."""

    new_accumulator = ResponsesAccumulator
    parts_field = "output"
    _opening_id: object = None
    _next_number = 0

    def failure(self, error: HttpError) -> bytes:
        """Return two events: the SDKs raise on the first, and Codex reads the second and retries unknown codes."""
        detail = {"code": error.code, "message": error.message, "param": error.param}
        code = "insufficient_quota" if error.code.endswith("budget_exceeded") else error.code
        failed = self._answer() | {"status": "failed", "error": {"code": code, "message": error.message}}
        events: list[JsonObject] = [
            {"type": "error", **detail, "error": detail},
            {"type": "response.failed", "response": failed},
        ]
        return self._encode(events)

    def _is_call(self, part: JsonObject) -> bool:
        return part.get("type") == "function_call" or "call_id" in part

    def _find_searches(self) -> Mapping[int, object]:
        if self.round.get("status") not in ("completed", None) or self.round.get("error"):
            return {}
        items = enumerate(as_objects(self.round.get("output")))
        return {position: item.get("arguments") for position, item in items if self._is_search(item)}

    def _search_part(self, search: calls.SearchCall) -> JsonObject:
        action = {"type": "search", "query": search.query, "queries": [search.query]}
        return {"type": "web_search_call", "id": f"ws_{search.id}", "status": "in_progress", "action": action}

    def _answer(self) -> JsonObject:
        answer = self._with_original_tools(self.round) | {"output": self._parts, "usage": self._usage or None}
        answer.pop("output_text", None)
        # OpenAI's SDK refuses a stream whose id changes.
        return answer | {"id": self._opening_id} if self._opening_id else answer

    def _with_original_tools(self, response: JsonObject) -> JsonObject:
        asked = {"tools": self._request.get("tools"), "tool_choice": self._request.get("tool_choice") or "auto"}
        return response | {name: value for name, value in asked.items() if name in response}

    def _client_events(self, event: JsonObject) -> Events:
        if event.get("type") in CLOSING_EVENTS:
            self._end_round(self._accumulator.result() or {})
            self._indexes.clear()
            for position in range(self._first_unsent, len(self._parts)):
                yield from (each | {"output_index": position} for each in _item_events(self._parts[position]))
            if not self.searches:
                yield event | {"response": self._answer()}
        elif isinstance(response := event.get("response"), dict):
            if not self._past:
                self._opening_id = response.get("id")
                yield event | {"response": self._with_original_tools(response)}
        elif (index := self._index_of(event)) is None:
            yield event
        elif (shown_at := self._merged_index(index, as_object(event.get("item")))) is not None:
            yield event | {"output_index": shown_at}

    @cached_property
    def _indexes(self) -> dict[str, int]:
        """The index of each item of this round by its id, for servers that send no `output_index`."""
        return {}

    def _index_of(self, event: JsonObject) -> int | None:
        item = as_object(event.get("item"))
        if "output_index" in event or not (item or "item_id" in event):
            return as_count(event.get("output_index"))
        item_id = as_text(event.get("item_id") or item.get("id") or item.get("call_id"))
        return self._indexes.setdefault(item_id, len(self._indexes))

    def _outcome_events(self) -> Events:
        outcomes = {f"ws_{search.id}": search.outcome for search in self.searches.values()}
        for position, item in enumerate(self._parts):
            if (outcome := outcomes.get(as_text(item.get("id")))) is None:
                continue
            item["status"] = "failed" if outcome.error else "completed"
            item["action"]["sources"] = [{"type": "url", "url": result.url} for result in outcome.results]
            item["results"] = [
                {"type": "text_result", "title": result.title, "url": result.url, "snippet": result.snippet}
                for result in outcome.results
            ]
            if not outcome.error:
                yield {"type": "response.web_search_call.completed", "item_id": item["id"], "output_index": position}
            yield {"type": "response.output_item.done", "item": item, "output_index": position}

    def _encode(self, events: Iterable[JsonObject]) -> bytes:
        return super()._encode(map(self._numbered, events))

    def _numbered(self, event: JsonObject) -> JsonObject:
        self._next_number += 1
        return event | {"sequence_number": self._next_number - 1}


def _item_events(item: JsonObject) -> Events:
    if item.get("type") == "web_search_call" and item.get("status") == "in_progress":
        yield {"type": "response.output_item.added", "item": item}
        for stage in ("in_progress", "searching"):
            yield {"type": f"response.web_search_call.{stage}", "item_id": item.get("id")}
    else:
        yield from (event for event in to_events({"output": [item]}) if "output_index" in event)
