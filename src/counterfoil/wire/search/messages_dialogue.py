"""Anthropic's `web_search_*` server tool, as a tool that any model can call."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text, without
from counterfoil.wire.search.dialogue import Dialogue, Lookups
from counterfoil.wire.search.lookup import NOT_KEPT, NOT_RUN, Finding, Result, explained
from counterfoil.wire.search.wish import FUNCTION, Wish

# Starts a result's `encrypted_content`. The extract follows in the clear, so that masking can read it.
EXTRACT_MARK = "counterfoil-1:"


class MessagesDialogue(Dialogue):
    trace = b'"server_tool_use"'

    def _no_calls(self) -> object:
        return {"type": "none"}

    def _function_tool(self, wish: Wish) -> JsonObject:
        return wish.function(self.function, "input_schema") | _cache_marker(self._search_tool() or {})

    def _first_choice(self) -> object:
        choice = self._asked.get("tool_choice")
        name = as_text(as_object(choice).get("name"))
        return choice | {"name": self.function} if name.startswith(FUNCTION) and name not in self._own_names else choice

    def _later_choice(self, *, may_search: bool) -> object:
        choice = as_object(self._first_choice())
        if choice.get("type") == "any" or choice.get("name") == self.function:
            return without(choice, "name") | {"type": "auto"}
        return choice or None

    def _retold(self, history: list[Any]) -> list[Any]:
        return [turn for message in history for turn in self._turns(message)]

    def _continued(self, reply: JsonObject, lookups: Lookups) -> list[Any]:
        said, answers = [], []
        for place, block in enumerate(as_objects(reply.get("content"))):
            if lookup := lookups.get(place):
                call_id = block.get("id") or f"toolu_{lookup.id}"
                said.append(self._call(call_id, {"query": lookup.query}))
                answers.append(_answer(call_id, lookup.finding.for_the_model(), failed=bool(lookup.finding.fault)))
            elif block.get("text") != "":  # which is sent, but not taken back
                said.append(block)
                if block.get("type") == "tool_use":
                    answers.append(_answer(block.get("id"), NOT_RUN, failed=True))
        return [*self._history, {"role": "assistant", "content": said}, {"role": "user", "content": answers}]

    def _turns(self, message: object) -> Iterator[object]:
        """One message of the assistant holds all its rounds. The answer to a call must come in a turn of the user."""
        blocks = as_objects(as_object(message).get("content"))
        if not any(map(_is_search, blocks)):
            yield message
            return
        results = {as_text(block.get("tool_use_id")): block for block in blocks if _is_result(block)}
        for are_results, run in groupby((block for block in blocks if block.get("text") != ""), _is_result):
            if are_results:
                continue
            said, answers = [], []
            for block in run:
                if _is_search(block):
                    call_id = as_text(block.get("id"))
                    said.append(self._call(call_id.removeprefix("srv"), block.get("input")) | _cache_marker(block))
                    answers.append(_earlier_answer(call_id.removeprefix("srv"), results.get(call_id, {})))
                else:
                    said.append(_without_search_citations(block))
            yield {"role": "assistant", "content": said}
            if answers:
                yield {"role": "user", "content": answers}

    def _call(self, call_id: object, arguments: object) -> JsonObject:
        return {"type": "tool_use", "id": call_id, "name": self.function, "input": as_object(arguments)}


def _is_search(block: JsonObject) -> bool:
    return block.get("type") == "server_tool_use" and block.get("name") == FUNCTION


def _is_result(block: JsonObject) -> bool:
    return block.get("type") == "web_search_tool_result"


def _answer(call_id: object, text: str, *, failed: bool) -> JsonObject:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text} | ({"is_error": True} if failed else {})


def _earlier_answer(call_id: str, block: JsonObject) -> JsonObject:
    content = block.get("content")
    if isinstance(content, list):
        text = Finding(list(map(_result, as_objects(content)))).for_the_model()
    else:
        text = explained(as_text(as_object(content).get("error_code"))) if content else NOT_KEPT
    return _answer(call_id, text, failed=not isinstance(content, list)) | _cache_marker(block)


def _result(entry: JsonObject) -> Result:
    """Only Anthropic can read the content of its own results."""
    content = as_text(entry.get("encrypted_content"))
    extract = content.removeprefix(EXTRACT_MARK) if content.startswith(EXTRACT_MARK) else ""
    return Result(
        as_text(entry.get("title")), as_text(entry.get("url")), extract, as_text(entry.get("page_age")) or None
    )


def _without_search_citations(block: JsonObject) -> JsonObject:
    if any(citation.get("type") == "web_search_result_location" for citation in as_objects(block.get("citations"))):
        return without(block, "citations")
    return block


def _cache_marker(holder: JsonObject) -> JsonObject:
    return {"cache_control": holder["cache_control"]} if holder.get("cache_control") else {}
