"""Web search by the gateway, for Chat requests."""

import re
from collections.abc import Mapping
from typing import Any

from counterfoil.core.errors import HttpError
from counterfoil.wire import sse
from counterfoil.wire.chat.request import OUTPUT_LIMIT
from counterfoil.wire.chat.stream import ChatAccumulator
from counterfoil.wire.error_body import error_body
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text, without
from counterfoil.wire.search.calls import NOT_RUN, SearchOptions, unsupported
from counterfoil.wire.search.merger import Events, SearchMerger
from counterfoil.wire.search.requests import OpenAiSearchRequests, SearchCalls

_BETWEEN_ROUNDS = "\n\n"
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_COMMON_FIELDS = ("id", "object", "created", "model")
_CUT_SHORT = ("length", "content_filter", "error")
_END_OF_URL = r"(?![.,;:?]*[\w/%=&#~+-])"


class ChatSearchRequests(OpenAiSearchRequests):
    """Replaces `web_search_options`, or a `web_search` tool, with a function."""

    history_marker = b'"url_citation"'

    def _search_tool(self) -> JsonObject | None:
        options, tool = self._original.get("web_search_options"), super()._search_tool()
        if tool is None and not isinstance(options, dict):
            return None
        if OUTPUT_LIMIT.count_outputs(self._original) > 1:
            raise unsupported("n", "for more than one answer")
        return as_object(options) | (tool or {})

    def _function_tool(self, options: SearchOptions) -> JsonObject:
        return {"type": "function", "function": options.function(self.function)}

    def _rewrite_history(self, history: list[Any]) -> list[Any]:
        return [_without_citations(each) if as_object(each).get("annotations") else each for each in history]

    def _extend_history(self, response: JsonObject, searches: SearchCalls) -> list[Any]:
        message = as_object(first_choice(response).get("message"))
        calls, answers = [], []
        for position, call in enumerate(as_objects(message.get("tool_calls"))):
            made, text = call, NOT_RUN
            if search := searches.get(position):
                function = {"name": self.function, "arguments": search.arguments}
                made = call | {"id": call.get("id") or f"call_{search.id}", "type": "function", "function": function}
                text = search.outcome.to_text()
            calls.append(made)
            answers.append({"role": "tool", "tool_call_id": made.get("id"), "content": text})
        said = {name: value for name, value in _without_citations(message).items() if value is not None}
        return [*self._history, {"role": "assistant", "content": None} | said | {"tool_calls": calls}, *answers]

    def _named(self) -> JsonObject:
        return {"type": "function", "function": {"name": self.function}}


def first_choice(response: JsonObject) -> JsonObject:
    return next(iter(as_objects(response.get("choices"))), {})


def _without_citations(message: JsonObject) -> JsonObject:
    """Remove `annotations`, since a strict provider refuses a field that it does not know."""
    return without(message, "annotations")


class ChatSearchMerger(SearchMerger):
    """Merges rounds into one chat completion. Chat shows no searches, only the pages that the answer cites."""

    new_accumulator = ChatAccumulator
    _message: JsonObject | None = None  # of all rounds so far
    _common: JsonObject | None = None  # of the first chunk
    _has_text = False  # in this round
    _has_failed = False

    def end(self) -> bytes:
        """Close a complete stream that has no `[DONE]`, which some providers leave out."""
        is_whole = not self._is_round_over and first_choice(self._accumulator.result() or {}).get("finish_reason")
        return self._done(b"") if is_whole else b""

    def failure(self, error: HttpError) -> bytes:
        return sse.event(error_body(error, self._request_id))

    def _find_searches(self) -> Mapping[int, object]:
        if first_choice(self.round).get("finish_reason") in _CUT_SHORT or self._has_failed:
            return {}
        calls = enumerate(self._calls())
        return {position: call["function"].get("arguments") for position, call in calls if self._is_search(call)}

    def _calls(self) -> list[JsonObject]:
        return as_objects(as_object(first_choice(self.round).get("message")).get("tool_calls"))

    def _is_search(self, call: JsonObject) -> bool:
        return as_object(call.get("function")).get("name") == self._function

    def _take_round(self) -> None:
        earlier, message = self._message or {}, as_object(first_choice(self.round).get("message")).copy()
        for name in _TEXT_FIELDS:
            if (before := as_text(earlier.get(name))) and isinstance(text := message.get(name) or "", str):
                message[name] = before + (_BETWEEN_ROUNDS if text and name == "content" else "") + text
        message.pop("tool_calls", None)
        if calls := [call for call in self._calls() if not self._is_search(call) and not self.searches]:
            message["tool_calls"] = calls
        self._message, self._has_text = message, False

    def _answer(self) -> JsonObject:
        choice, message = first_choice(self.round), self._message or {}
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
        titles = {result.url: result.title for search in self._past for result in search.outcome.results}
        cited = (
            {"url": url, "title": title, "start_index": found.start(), "end_index": found.end()}
            for url, title in titles.items()
            if url in text and (found := re.search(re.escape(url) + _END_OF_URL, text))
        )
        return [{"type": "url_citation", "url_citation": citation} for citation in cited]

    def _client_events(self, event: JsonObject) -> Events:
        choice = first_choice(event)
        if self._common is None and event.get("id"):  # Azure opens with a chunk that has none
            self._common = {name: event[name] for name in _COMMON_FIELDS if name in event}
        if event.get("error") or choice.get("error"):
            self._has_failed = True
            yield event
            return
        delta = without(as_object(choice.get("delta")), "tool_calls")
        if self._past:
            delta.pop("role", None)
        if as_text(delta.get("content")) and not self._has_text:
            self._has_text = True
            if as_text((self._message or {}).get("content")):
                delta["content"] = _BETWEEN_ROUNDS + delta["content"]
        if any(delta.values()):
            chunk = without(event, "usage") | (self._common or {})
            yield chunk | {"choices": [choice | {"delta": delta, "finish_reason": None}]}

    def _done(self, raw: bytes) -> bytes:
        if self._is_round_over:
            return b""
        self._end_round(self._accumulator.result() or {})
        if self.searches:
            return b""
        return raw if self._has_failed else self._encode(self._closing_chunks()) + raw

    def _closing_chunks(self) -> list[JsonObject]:
        answer, common = self._answer(), self._common or {}
        choice = first_choice(answer)
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls", ()))]
        deltas = [{name: value} for name, value in (("tool_calls", calls), ("annotations", self._citations())) if value]
        chunks = [common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append(common | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if self._usage:
            # A client that has not asked for usage expects a choice in every chunk.
            if as_object(self._request.get("stream_options")).get("include_usage") is True:
                chunks.append(common | {"choices": []})
            chunks[-1]["usage"] = answer["usage"]
        return chunks

    def _outcome_events(self) -> Events:
        return iter(())
