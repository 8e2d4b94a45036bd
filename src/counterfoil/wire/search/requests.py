"""Builds the provider request for each round of a call that searches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text
from counterfoil.wire.request import ModelRequest, read_json_request
from counterfoil.wire.search.calls import SearchCall, SearchOptions, free_name, is_search_tool

SearchCalls = Mapping[int, SearchCall]  # by their position in a round's response


class SearchRequests(ABC):
    """Rewrites one call's request so that the model calls a function to search, and then gets the results."""

    history_field: ClassVar[str] = "messages"
    history_marker: ClassVar[bytes]  # the bytes that an earlier search leaves in the history

    def __init__(self, request: ModelRequest) -> None:
        self._original = request
        self._tools = _listed(request.get("tools"))
        self._own_tools = [tool for tool in self._tools if not is_search_tool(tool)]
        self._own_names = {_tool_name(tool) for tool in self._own_tools}
        self.function = free_name(self._own_names)
        tool = self._search_tool()
        self.options = None if tool is None else SearchOptions.parse(tool)
        self._history: list[Any] = []

    @classmethod
    def may_apply(cls, request: ModelRequest) -> bool:
        """Return whether a request may have a search tool or earlier searches, without parsing it."""
        members = request.members
        in_tools = b'"web_search' in bytes(members.get("tools", b""))
        return in_tools or "web_search_options" in members or cls.history_marker in request.body

    def first(self) -> ModelRequest | None:
        """Return the request for the first round, or None if the client's can be sent as it is."""
        given = self._original.get(self.history_field)
        if not isinstance(given, list | str | None):
            raise HttpError(400, "invalid_request", f"`{self.history_field}` must be a list.", param=self.history_field)
        history = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        self._history = self._rewrite_history(history)
        if self.options is None:
            return self._request({}) if isinstance(given, list) and self._history != given else None
        return self._request({"tools": self._with_function(self.options), "tool_choice": self._first_choice()})

    def next(self, response: JsonObject, searches: SearchCalls, *, may_search: bool) -> ModelRequest:
        """Return the request that follows a round's response and its searches."""
        assert self.options is not None
        self._history = self._extend_history(response, searches)
        tools, choice = self._with_function(self.options), self._later_choice(may_search=may_search)
        if not may_search:
            # Some providers refuse a history of calls from a request that has no tools.
            tools, choice = (self._own_tools, choice) if self._own_tools else (tools, self._no_calls())
        return self._request({"tools": tools, "tool_choice": choice})

    def _search_tool(self) -> JsonObject | None:
        return next(filter(is_search_tool, self._tools), None)

    def _no_calls(self) -> object:
        return "none"

    def _with_function(self, options: SearchOptions) -> list[Any]:
        """Return the tools with the function in the search tool's place: a cache marker covers those before it."""
        position = next(
            (position for position, tool in enumerate(self._tools) if is_search_tool(tool)), len(self._tools)
        )
        return [*self._own_tools[:position], self._function_tool(options), *self._own_tools[position:]]

    def _request(self, changes: JsonObject) -> ModelRequest:
        """Return the request with these changes. None removes a field, and unchanged fields keep their bytes."""
        changes = changes | {self.history_field: self._history, "web_search_options": None}
        members = {name: value for name, value in self._original.members.items() if name not in changes}
        members |= {name: msgspec.Raw(jsontext.dumps(value)) for name, value in changes.items() if value is not None}
        return read_json_request(jsontext.dumps(members))

    @abstractmethod
    def _function_tool(self, options: SearchOptions) -> JsonObject: ...

    @abstractmethod
    def _first_choice(self) -> object:
        """Return the request's `tool_choice`, naming the function where it named the search tool."""

    @abstractmethod
    def _later_choice(self, *, may_search: bool) -> object:
        """Return a `tool_choice` that no longer demands a call, since that would never end."""

    @abstractmethod
    def _rewrite_history(self, history: list[Any]) -> list[Any]:
        """Return the history with earlier searches rewritten as calls of the function."""

    @abstractmethod
    def _extend_history(self, response: JsonObject, searches: SearchCalls) -> list[Any]:
        """Return the history followed by a round's response, and a result for each of its calls."""


class OpenAiSearchRequests(SearchRequests):
    """The handling of `tool_choice` that Chat and Responses share."""

    def _first_choice(self) -> object:
        return _rename_choice(self._original.get("tool_choice"), self._named())

    def _later_choice(self, *, may_search: bool) -> object:
        return _relax_choice(self._first_choice(), self._named(), may_search=may_search)

    @abstractmethod
    def _named(self) -> JsonObject:
        """Return the `tool_choice` that names the search function."""


def _tool_name(tool: object) -> str:
    """Return a tool's name. Chat nests it under the name of the tool's type."""
    fields = as_object(tool)
    return as_text(fields.get("name") or as_object(fields.get(as_text(fields.get("type")))).get("name"))


def _listed(tools: object) -> list[Any]:
    if not isinstance(tools, list | None):
        raise HttpError(400, "invalid_request", "`tools` must be a list.", param="tools")
    return tools or []


def _rename_choice(choice: object, function: JsonObject) -> object:
    """Return a `tool_choice` with `function` wherever it named the search tool."""
    if not isinstance(choice, dict):
        return choice
    if "allowed_tools" in choice:
        return choice | {"allowed_tools": _rename_choice(choice["allowed_tools"], function)}
    if "tools" in choice:
        return choice | {"tools": [function if is_search_tool(tool) else tool for tool in as_objects(choice["tools"])]}
    return function if is_search_tool(choice) else choice


def _relax_choice(choice: object, function: JsonObject, *, may_search: bool) -> object:
    fields = as_object(choice)
    if "allowed_tools" in fields:
        inner = _relax_choice(fields["allowed_tools"], function, may_search=may_search)
        return inner if inner == "none" else fields | {"allowed_tools": inner}
    if "tools" in fields:
        tools = [tool for tool in as_objects(fields["tools"]) if may_search or tool != function]
        return fields | {"mode": "auto", "tools": tools} if tools else "none"
    return "auto" if choice in ("required", function) else choice
