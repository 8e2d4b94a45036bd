"""Chat's `web_search_options`, or a `web_search` tool, as a function."""

from typing import Any

from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, without
from counterfoil.wire.output_limit import answers_wanted
from counterfoil.wire.search import openai_choice
from counterfoil.wire.search.dialogue import Dialogue, Lookups
from counterfoil.wire.search.lookup import NOT_RUN
from counterfoil.wire.search.wish import Wish, unsupported


class ChatDialogue(Dialogue):
    trace = b'"url_citation"'

    def _search_tool(self) -> JsonObject | None:
        options, tool = self._asked.get("web_search_options"), super()._search_tool()
        if tool is None and not isinstance(options, dict):
            return None
        if answers_wanted(self._asked) > 1:
            raise unsupported("n", "for more than one answer")
        return as_object(options) | (tool or {})

    def _function_tool(self, wish: Wish) -> JsonObject:
        return {"type": "function", "function": wish.function(self.function)}

    def _first_choice(self) -> object:
        return openai_choice.naming(self._asked.get("tool_choice"), self._named())

    def _later_choice(self, *, may_search: bool) -> object:
        return openai_choice.relaxed(self._first_choice(), self._named(), may_search=may_search)

    def _retold(self, history: list[Any]) -> list[Any]:
        return [_without_citations(each) if as_object(each).get("annotations") else each for each in history]

    def _continued(self, reply: JsonObject, lookups: Lookups) -> list[Any]:
        message = as_object(choice_in(reply).get("message"))
        calls, answers = [], []
        for place, call in enumerate(as_objects(message.get("tool_calls"))):
            made, text = call, NOT_RUN
            if lookup := lookups.get(place):
                function = {"name": self.function, "arguments": lookup.arguments}
                made = call | {"id": call.get("id") or f"call_{lookup.id}", "type": "function", "function": function}
                text = lookup.finding.for_the_model()
            calls.append(made)
            answers.append({"role": "tool", "tool_call_id": made.get("id"), "content": text})
        said = {name: value for name, value in _without_citations(message).items() if value is not None}
        return [*self._history, {"role": "assistant", "content": None} | said | {"tool_calls": calls}, *answers]

    def _named(self) -> JsonObject:
        return {"type": "function", "function": {"name": self.function}}


def choice_in(reply: JsonObject) -> JsonObject:
    return next(iter(as_objects(reply.get("choices"))), {})


def _without_citations(message: JsonObject) -> JsonObject:
    """A strict provider refuses a field that it does not know."""
    return without(message, "annotations")
