"""Web search by the gateway, for Messages requests."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from counterfoil.core.errors import HttpError
from counterfoil.wire import sse
from counterfoil.wire.error_body import anthropic_error_body
from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_objects, as_text, without
from counterfoil.wire.messages.stream import MessagesAccumulator, to_events
from counterfoil.wire.search import calls
from counterfoil.wire.search.merger import Events, PartsMerger
from counterfoil.wire.search.requests import SearchCalls, SearchRequests

# Starts a result's `encrypted_content`. The extract follows in the clear, so that masking can read it.
EXTRACT_MARK = "counterfoil-1:"
_CUT_SHORT = ("max_tokens", "refusal", "model_context_window_exceeded")


class MessagesSearchRequests(SearchRequests):
    """Replaces Anthropic's `web_search_*` server tool with a tool that any model can call."""

    history_marker = b'"server_tool_use"'

    def _no_calls(self) -> object:
        return {"type": "none"}

    def _function_tool(self, options: calls.SearchOptions) -> JsonObject:
        return options.function(self.function, "input_schema") | _cache_marker(self._search_tool() or {})

    def _first_choice(self) -> object:
        choice = self._original.get("tool_choice")
        name = as_text(as_object(choice).get("name"))
        names_search = name.startswith(calls.FUNCTION) and name not in self._own_names
        return choice | {"name": self.function} if names_search else choice

    def _later_choice(self, *, may_search: bool) -> object:
        choice = as_object(self._first_choice())
        if choice.get("type") == "any" or choice.get("name") == self.function:
            return without(choice, "name") | {"type": "auto"}
        return choice or None

    def _rewrite_history(self, history: list[Any]) -> list[Any]:
        return [turn for message in history for turn in self._turns(message)]

    def _extend_history(self, response: JsonObject, searches: SearchCalls) -> list[Any]:
        said, answers = [], []
        for position, block in enumerate(as_objects(response.get("content"))):
            if search := searches.get(position):
                call_id = block.get("id") or f"toolu_{search.id}"
                said.append(self._call(call_id, {"query": search.query}))
                answers.append(_answer(call_id, search.outcome.to_text(), failed=bool(search.outcome.error)))
            elif block.get("text") != "":  # Anthropic sends empty text blocks, but refuses them in a request
                said.append(block)
                if block.get("type") == "tool_use":
                    answers.append(_answer(block.get("id"), calls.NOT_RUN, failed=True))
        return [*self._history, {"role": "assistant", "content": said}, {"role": "user", "content": answers}]

    def _turns(self, message: object) -> Iterator[object]:
        """Split an assistant's message at each search, since a call's result must come in a user turn."""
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
    return block.get("type") == "server_tool_use" and block.get("name") == calls.FUNCTION


def _is_result(block: JsonObject) -> bool:
    return block.get("type") == "web_search_tool_result"


def _answer(call_id: object, text: str, *, failed: bool) -> JsonObject:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text} | ({"is_error": True} if failed else {})


def _earlier_answer(call_id: str, block: JsonObject) -> JsonObject:
    content = block.get("content")
    if isinstance(content, list):
        text = calls.SearchOutcome(list(map(_result, as_objects(content)))).to_text()
    else:
        text = calls.explain_error(as_text(as_object(content).get("error_code"))) if content else calls.NOT_KEPT
    return _answer(call_id, text, failed=not isinstance(content, list)) | _cache_marker(block)


def _result(entry: JsonObject) -> calls.Result:
    """Read an earlier result. If it is Anthropic's own, its content is encrypted and is left out."""
    content = as_text(entry.get("encrypted_content"))
    extract = content.removeprefix(EXTRACT_MARK) if content.startswith(EXTRACT_MARK) else ""
    published = as_text(entry.get("page_age")) or None
    return calls.Result(as_text(entry.get("title")), as_text(entry.get("url")), extract, published)


def _without_search_citations(block: JsonObject) -> JsonObject:
    if any(citation.get("type") == "web_search_result_location" for citation in as_objects(block.get("citations"))):
        return without(block, "citations")
    return block


def _cache_marker(parent: JsonObject) -> JsonObject:
    return {"cache_control": parent["cache_control"]} if parent.get("cache_control") else {}


class MessagesSearchMerger(PartsMerger):
    """Merges rounds into one message, with `server_tool_use` and `web_search_tool_result` blocks."""

    new_accumulator = MessagesAccumulator
    parts_field = "content"
    _last_delta: JsonObject | None = None

    def failure(self, error: HttpError) -> bytes:
        return sse.event(anthropic_error_body(error, self._request_id), "error")

    def _is_call(self, part: JsonObject) -> bool:
        return part.get("type") == "tool_use"

    def _find_searches(self) -> Mapping[int, object]:
        if self.round.get("stop_reason") in _CUT_SHORT or self.round.get("error"):
            return {}
        blocks = enumerate(as_objects(self.round.get("content")))
        return {position: block.get("input") for position, block in blocks if self._is_search(block)}

    def _search_part(self, search: calls.SearchCall) -> JsonObject:
        call = {"id": f"srvtoolu_{search.id}", "name": calls.FUNCTION, "input": {"query": search.query}}
        return {"type": "server_tool_use"} | call

    def _answer(self) -> JsonObject:
        counts = {"web_fetch_requests": 0} | as_object(self._usage.get("server_tool_use"))
        usage = self._usage | {"server_tool_use": counts | {"web_search_requests": self._search_count}}
        reason = self.round.get("stop_reason")
        if reason == "tool_use" and not any(map(self._is_call, self._parts)):
            reason = "end_turn"
        return self.round | {"content": self._parts, "stop_reason": reason, "usage": usage}

    def _client_events(self, event: JsonObject) -> Events:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind == "message_delta":
            self._last_delta = event
        elif kind == "message_stop":
            self._end_round(self._accumulator.result() or {})
            yield from self._events_from(self._first_unsent)
            if not self.searches:
                yield from (self._closing_delta(), event)
        elif index is not None:
            if (position := self._merged_index(index, as_object(event.get("content_block")))) is not None:
                yield event | {"index": position}
        elif not (kind == "message_start" and self._past):
            yield event

    def _closing_delta(self) -> JsonObject:
        answer, event = self._answer(), self._last_delta or {"type": "message_delta"}
        delta = as_object(event.get("delta")) | {"stop_reason": answer["stop_reason"]}
        return event | {"delta": delta, "usage": answer["usage"]}

    def _outcome_events(self) -> Events:
        start = len(self._parts)
        self._parts += map(_result_block, self.searches.values())
        return self._events_from(start)

    def _events_from(self, start: int) -> Events:
        events = to_events({"content": self._parts[start:]})
        return (event | {"index": start + event["index"]} for event in events if "index" in event)


def _result_block(search: calls.SearchCall) -> JsonObject:
    content: object = [
        {
            "type": "web_search_result",
            "title": result.title,
            "url": result.url,
            "encrypted_content": EXTRACT_MARK + result.snippet,
            "page_age": result.published,
        }
        for result in search.outcome.results
    ]
    if search.outcome.error:
        content = {"type": "web_search_tool_result_error", "error_code": search.outcome.error}
    return {"type": "web_search_tool_result", "tool_use_id": f"srvtoolu_{search.id}", "content": content}
