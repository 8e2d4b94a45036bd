"""The Responses API's `web_search` and `web_search_preview` tools, as a function."""

from collections.abc import Iterator
from typing import Any

from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_objects, as_text
from counterfoil.wire.search import openai_choice
from counterfoil.wire.search.dialogue import Dialogue, Lookups
from counterfoil.wire.search.lookup import NOT_KEPT, NOT_RUN, Finding, Result, arguments_for, explained
from counterfoil.wire.search.wish import Wish, unsupported

_ANSWERED_IN_TEXT = ("function_call", "custom_tool_call")


class ResponsesDialogue(Dialogue):
    history_field = "input"
    trace = b'"web_search_call"'

    def _search_tool(self) -> JsonObject | None:
        if (tool := super()._search_tool()) is None:
            return None
        if self._asked.get("background") is True:
            raise unsupported("background", "in the background")
        return {"max_uses": as_count(self._asked.get("max_tool_calls"))} | tool

    def _function_tool(self, wish: Wish) -> JsonObject:
        return {"type": "function", **wish.function(self.function), "strict": False}

    def _first_choice(self) -> object:
        return openai_choice.naming(self._asked.get("tool_choice"), self._named())

    def _later_choice(self, *, may_search: bool) -> object:
        return openai_choice.relaxed(self._first_choice(), self._named(), may_search=may_search)

    def _retold(self, history: list[Any]) -> list[Any]:
        return [told for place, item in enumerate(history) for told in self._items(place, item)]

    def _continued(self, reply: JsonObject, lookups: Lookups) -> list[Any]:
        said, answers = [], []
        for place, item in enumerate(as_objects(reply.get("output"))):
            if lookup := lookups.get(place):
                call_id = item.get("call_id") or f"call_{lookup.id}"
                said.append(item | {"call_id": call_id, "arguments": lookup.arguments})
                answers.append(_answer(call_id, lookup.finding.for_the_model()))
            elif item.get("type") in _ANSWERED_IN_TEXT:
                said.append(item)
                answers.append(_answer(item.get("call_id"), NOT_RUN, item["type"]))
            elif "call_id" not in item:
                said.append(item)
        # The provider has added the rest to a conversation itself.
        return answers if self._asked.get("conversation") else [*self._history, *said, *answers]

    def _items(self, place: int, item: object) -> Iterator[object]:
        search = as_object(item)
        if search.get("type") != "web_search_call":
            yield item
            return
        action, call_id = as_object(search.get("action")), f"call_search_{place}"  # Codex sends no ids back
        arguments = arguments_for(as_text(action.get("query") or action.get("url")))
        yield {"type": "function_call", "call_id": call_id, "name": self.function, "arguments": arguments}
        yield _answer(call_id, _outcome(search))

    def _named(self) -> JsonObject:
        return {"type": "function", "name": self.function}


def _answer(call_id: object, text: str, call_type: str = "function_call") -> JsonObject:
    return {"type": f"{call_type}_output", "call_id": call_id, "output": text}


def _outcome(search: JsonObject) -> str:
    if search.get("status") == "failed":
        return explained("unavailable")
    if not isinstance(search.get("results"), list):
        return NOT_KEPT
    fields = (
        [as_text(each.get(name)) for name in ("title", "url", "snippet")] for each in as_objects(search["results"])
    )
    return Finding([Result(*each) for each in fields]).for_the_model()
