"""Chat's `web_search_options`, or a `web_search` tool, as a function.

Rounds as one chat completion. Chat shows no searches, only the pages that the answer cites.
"""

import re
from collections.abc import Mapping
from typing import Any

from counterfoil.core.errors import HttpError
from counterfoil.wire import sse
from counterfoil.wire.chat.request import OUTPUT_LIMIT
from counterfoil.wire.chat.stream import ChatAccumulator
from counterfoil.wire.error_body import error_body
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text, without
from counterfoil.wire.search import requests
from counterfoil.wire.search.calls import NOT_RUN
from counterfoil.wire.search.merger import Events, SearchMerger
from counterfoil.wire.search.options import SearchOptions, unsupported
from counterfoil.wire.search.requests import SearchCalls, SearchRequests


class ChatSearchRequests(SearchRequests):
    trace = b'"url_citation"'

    def _search_tool(self) -> JsonObject | None:
        options, tool = self._asked.get("web_search_options"), super()._search_tool()
        if tool is None and not isinstance(options, dict):
            return None
        if OUTPUT_LIMIT.count_outputs(self._asked) > 1:
            raise unsupported("n", "for more than one answer")
        return as_object(options) | (tool or {})

    def _function_tool(self, wish: SearchOptions) -> JsonObject:
        return {"type": "function", "function": wish.function(self.function)}

    def _first_choice(self) -> object:
        return requests.rename_choice(self._asked.get("tool_choice"), self._named())

    def _later_choice(self, *, may_search: bool) -> object:
        return requests.relax_choice(self._first_choice(), self._named(), may_search=may_search)

    def _retold(self, history: list[Any]) -> list[Any]:
        return [_without_citations(each) if as_object(each).get("annotations") else each for each in history]

    def _continued(self, reply: JsonObject, lookups: SearchCalls) -> list[Any]:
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


_BETWEEN_ROUNDS = "\n\n"
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_HEAD_FIELDS = ("id", "object", "created", "model")
_CUT_SHORT = ("length", "content_filter", "error")
_END_OF_URL = r"(?![.,;:?]*[\w/%=&#~+-])"


class ChatSearchMerger(SearchMerger):
    new_accumulator = ChatAccumulator
    _message: JsonObject | None = None  # of all rounds so far
    _head: JsonObject | None = None  # of the first chunk
    _has_spoken = False  # in this round
    _has_failed = False

    def end(self) -> bytes:
        """Some providers send no `[DONE]`."""
        is_whole = not self._is_round_over and choice_in(self._rebuilder.result() or {}).get("finish_reason")
        return self._done(b"") if is_whole else b""

    def failure(self, error: HttpError) -> bytes:
        return sse.event(error_body(error, self._request_id))

    def _searches(self) -> Mapping[int, object]:
        if choice_in(self.round).get("finish_reason") in _CUT_SHORT or self._has_failed:
            return {}
        calls = enumerate(self._calls())
        return {place: call["function"].get("arguments") for place, call in calls if self._is_search(call)}

    def _calls(self) -> list[JsonObject]:
        return as_objects(as_object(choice_in(self.round).get("message")).get("tool_calls"))

    def _is_search(self, call: JsonObject) -> bool:
        return as_object(call.get("function")).get("name") == self._function

    def _take_round(self) -> None:
        earlier, message = self._message or {}, as_object(choice_in(self.round).get("message")).copy()
        for name in _TEXT_FIELDS:
            if (before := as_text(earlier.get(name))) and isinstance(text := message.get(name) or "", str):
                message[name] = before + (_BETWEEN_ROUNDS if text and name == "content" else "") + text
        message.pop("tool_calls", None)
        if calls := [call for call in self._calls() if not self._is_search(call) and not self.lookups]:
            message["tool_calls"] = calls
        self._message, self._has_spoken = message, False

    def _answer(self) -> JsonObject:
        choice, message = choice_in(self.round), self._message or {}
        if citations := self._citations():
            message = message | {"annotations": as_objects(message.get("annotations")) + citations}
        reason = choice.get("finish_reason")
        if reason == "tool_calls" and "tool_calls" not in message:
            reason = "stop"
        answer = self.round | {"choices": [choice | {"message": message, "finish_reason": reason}]}
        if self._usage:
            answer["usage"] = self._usage | {"server_tool_use": {"web_search_requests": self._search_count}}
        return answer

    def _citations(self) -> list[JsonObject]:
        text = as_text((self._message or {}).get("content"))
        titles = {result.url: result.title for lookup in self._past for result in lookup.finding.results}
        cited = (
            {"url": url, "title": title, "start_index": found.start(), "end_index": found.end()}
            for url, title in titles.items()
            if url in text and (found := re.search(re.escape(url) + _END_OF_URL, text))
        )
        return [{"type": "url_citation", "url_citation": citation} for citation in cited]

    def _passed(self, event: JsonObject) -> Events:
        choice = choice_in(event)
        if self._head is None and event.get("id"):  # Azure opens with a chunk that has none
            self._head = {name: event[name] for name in _HEAD_FIELDS if name in event}
        if event.get("error") or choice.get("error"):
            self._has_failed = True
            yield event
            return
        delta = without(as_object(choice.get("delta")), "tool_calls")
        if self._past:
            delta.pop("role", None)
        if as_text(delta.get("content")) and not self._has_spoken:
            self._has_spoken = True
            if as_text((self._message or {}).get("content")):
                delta["content"] = _BETWEEN_ROUNDS + delta["content"]
        if any(delta.values()):
            chunk = without(event, "usage") | (self._head or {})
            yield chunk | {"choices": [choice | {"delta": delta, "finish_reason": None}]}

    def _done(self, raw: bytes) -> bytes:
        if self._is_round_over:
            return b""
        self._end_round(self._rebuilder.result() or {})
        if self.lookups:
            return b""
        return raw if self._has_failed else self._written(self._closing_chunks()) + raw

    def _closing_chunks(self) -> list[JsonObject]:
        answer, head = self._answer(), self._head or {}
        choice = choice_in(answer)
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls", ()))]
        deltas = [{name: value} for name, value in (("tool_calls", calls), ("annotations", self._citations())) if value]
        chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if self._usage:
            # A client that has not asked for usage expects a choice in every chunk.
            if as_object(self._request.get("stream_options")).get("include_usage") is True:
                chunks.append(head | {"choices": []})
            chunks[-1]["usage"] = answer["usage"]
        return chunks

    def _found(self) -> Events:
        return iter(())
